"""Layers, activations and losses as functions."""

from aiograd._ops.nn.activations import (
    celu,
    elu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    silu,
    softmax,
    softmin,
    softplus,
    softshrink,
    softsign,
    tanhshrink,
    threshold,
)
from aiograd._ops.nn.adaptive_max_pooling import adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d
from aiograd._ops.nn.attention import scaled_dot_product_attention
from aiograd._ops.nn.average_pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
)
from aiograd._ops.nn.bilinear import bilinear
from aiograd._ops.nn.class_losses import cross_entropy, nll_loss, one_hot
from aiograd._ops.nn.columns import fold, unfold
from aiograd._ops.nn.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from aiograd._ops.nn.directions import cosine_similarity, normalize, pairwise_distance, pdist
from aiograd._ops.nn.dropout import dropout, dropout1d, dropout2d, dropout3d
from aiograd._ops.nn.embedding import embedding
from aiograd._ops.nn.embedding_bag import embedding_bag
from aiograd._ops.nn.gelu import gelu
from aiograd._ops.nn.grids import affine_grid, grid_sample
from aiograd._ops.nn.interpolation import interpolate
from aiograd._ops.nn.likelihoods import gaussian_nll_loss, poisson_nll_loss
from aiograd._ops.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from aiograd._ops.nn.margin_losses import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    multilabel_soft_margin_loss,
    soft_margin_loss,
    triplet_margin_loss,
)
from aiograd._ops.nn.max_pooling import max_pool1d, max_pool2d, max_pool3d
from aiograd._ops.nn.normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from aiograd._ops.nn.padding import pad
from aiograd._ops.nn.shuffling import pixel_shuffle, pixel_unshuffle
from aiograd._ops.nn.unpooling import max_unpool1d, max_unpool2d, max_unpool3d
from aiograd._ops.products import linear
from aiograd._ops.unary import sigmoid, tanh

# fmt: off
__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "affine_grid", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "bilinear",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "celu", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss", "cosine_similarity",
    "cross_entropy", "dropout", "dropout1d", "dropout2d", "dropout3d", "elu", "embedding", "embedding_bag", "fold",
    "gaussian_nll_loss", "gelu", "glu", "grid_sample", "group_norm", "hardshrink", "hardsigmoid", "hardswish",
    "hardtanh", "hinge_embedding_loss", "huber_loss", "instance_norm", "interpolate", "kl_div", "l1_loss", "layer_norm",
    "leaky_relu", "linear", "log_softmax", "logsigmoid", "margin_ranking_loss", "max_pool1d", "max_pool2d",
    "max_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d", "mish", "mse_loss", "multilabel_soft_margin_loss",
    "nll_loss", "normalize", "one_hot", "pad", "pairwise_distance", "pdist", "pixel_shuffle", "pixel_unshuffle",
    "poisson_nll_loss", "prelu", "relu", "relu6", "rms_norm", "scaled_dot_product_attention", "selu", "sigmoid", "silu",
    "smooth_l1_loss", "soft_margin_loss", "softmax", "softmin", "softplus", "softshrink", "softsign", "tanh",
    "tanhshrink", "threshold", "triplet_margin_loss", "unfold",
]
# fmt: on
