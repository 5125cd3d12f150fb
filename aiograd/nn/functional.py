"""Layers, activations and losses as functions."""

from aiograd._ops.nn.activations import (
    elu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    relu,
    relu6,
    selu,
    silu,
    softmax,
    softplus,
    softsign,
)
from aiograd._ops.nn.attention import scaled_dot_product_attention
from aiograd._ops.nn.average_pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d
from aiograd._ops.nn.class_losses import cross_entropy, nll_loss, one_hot
from aiograd._ops.nn.convolution import conv1d, conv2d
from aiograd._ops.nn.directions import cosine_similarity, normalize
from aiograd._ops.nn.dropout import dropout, dropout1d, dropout2d
from aiograd._ops.nn.embedding import embedding
from aiograd._ops.nn.embedding_bag import embedding_bag
from aiograd._ops.nn.gelu import gelu
from aiograd._ops.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from aiograd._ops.nn.max_pooling import max_pool1d, max_pool2d
from aiograd._ops.nn.normalization import batch_norm, group_norm, layer_norm, rms_norm
from aiograd._ops.nn.padding import pad
from aiograd._ops.products import linear
from aiograd._ops.unary import sigmoid, tanh

# fmt: off
__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d", "batch_norm", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "conv1d", "conv2d", "cosine_similarity", "cross_entropy", "dropout",
    "dropout1d", "dropout2d", "elu", "embedding", "embedding_bag", "gelu", "glu", "group_norm", "hardsigmoid",
    "hardswish", "hardtanh", "huber_loss", "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax",
    "logsigmoid", "max_pool1d", "max_pool2d", "mish", "mse_loss", "nll_loss", "normalize", "one_hot", "pad", "relu",
    "relu6", "rms_norm", "scaled_dot_product_attention", "selu", "sigmoid", "silu", "smooth_l1_loss", "softmax",
    "softplus", "softsign", "tanh",
]
# fmt: on
