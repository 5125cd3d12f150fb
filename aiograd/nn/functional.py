"""Layers, activations and losses as functions."""

from aiograd._ops.nn.class_losses import cross_entropy, nll_loss, one_hot
from aiograd._ops.products import linear
from aiograd._ops.softmax import log_softmax, softmax
from aiograd._ops.unary import relu

__all__ = ["cross_entropy", "linear", "log_softmax", "nll_loss", "one_hot", "relu", "softmax"]
