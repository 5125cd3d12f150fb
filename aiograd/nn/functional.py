"""Layers, activations and losses as functions."""

from aiograd._ops.products import linear
from aiograd._ops.unary import relu

__all__ = ["linear", "relu"]
