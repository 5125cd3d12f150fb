"""Autograd for async Python: NumPy tensors whose backward pass can be awaited and cancelled."""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from numpy import dtype, newaxis

from aiograd import _former_modules, autograd  # noqa: F401
from aiograd._backward import GraphTask
from aiograd._graph.snapshot import snapshot
from aiograd._kernels.blas_threads import blas_threads
from aiograd._ops.arithmetic import (
    add,
    addcdiv,
    addcmul,
    atan2,
    copysign,
    div,
    floor_divide,
    fmod,
    hypot,
    lerp,
    logaddexp,
    mul,
    pow,
    remainder,
    rsub,
    sub,
    xlogy,
)
from aiograd._ops.choices import clamp, clamp_max, clamp_min, fmax, fmin, masked_fill, maximum, minimum, where
from aiograd._ops.comparison import (
    allclose,
    bitwise_and,
    bitwise_left_shift,
    bitwise_not,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    eq,
    equal,
    ge,
    gt,
    isclose,
    isfinite,
    isinf,
    isnan,
    isneginf,
    isposinf,
    le,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    ne,
    signbit,
)
from aiograd._ops.copies import cat, clone, detach, fill_, stack, zero_
from aiograd._ops.core.generator import Generator, default_generator
from aiograd._ops.distances import cdist, dist, norm
from aiograd._ops.einsum import einsum
from aiograd._ops.factories import (
    arange,
    as_tensor,
    asarray,
    empty,
    empty_like,
    eye,
    from_dlpack,
    from_numpy,
    full,
    full_like,
    linspace,
    logspace,
    ones,
    ones_like,
    tensor,
    tril_indices,
    triu_indices,
    zeros,
    zeros_like,
)
from aiograd._ops.gathering import (
    gather,
    index_add,
    index_copy,
    index_fill,
    index_select,
    masked_scatter,
    masked_select,
    scatter,
    scatter_add,
    scatter_reduce,
    take,
    take_along_dim,
)
from aiograd._ops.indexing import index_put, index_put_, narrow, select
from aiograd._ops.inspecting import (
    broadcast_shapes,
    finfo,
    iinfo,
    is_complex,
    is_floating_point,
    is_tensor,
    numel,
    result_type,
)
from aiograd._ops.linalg.determinants import det, slogdet
from aiograd._ops.linalg.solving import matrix_power
from aiograd._ops.matrix_functions import cross, inverse, logdet, pinverse
from aiograd._ops.ordering import (
    amax,
    amin,
    aminmax,
    argmax,
    argmin,
    argsort,
    cummax,
    cummin,
    kthvalue,
    max,
    median,
    min,
    sort,
    topk,
)
from aiograd._ops.products import addmm, addmv, baddbmm, bmm, dot, inner, kron, matmul, mm, mv, outer, tensordot
from aiograd._ops.random import (
    bernoulli,
    get_rng_state,
    initial_seed,
    manual_seed,
    multinomial,
    normal,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    seed,
    set_rng_state,
)
from aiograd._ops.rearranging import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    block_diag,
    column_stack,
    dstack,
    flip,
    fliplr,
    flipud,
    hstack,
    meshgrid,
    repeat_interleave,
    roll,
    rot90,
    tile,
    tril,
    triu,
    vstack,
)
from aiograd._ops.reductions import (
    all,
    any,
    count_nonzero,
    mean,
    nanmean,
    nansum,
    prod,
    std,
    std_mean,
    sum,
    var,
    var_mean,
)
from aiograd._ops.scans import cumprod, cumsum, diff, logcumsumexp
from aiograd._ops.searching import argwhere, bucketize, isin, nonzero, searchsorted
from aiograd._ops.softmax import log_softmax, logsumexp, softmax
from aiograd._ops.special import digamma, erf, erfc, erfinv, lgamma, polygamma
from aiograd._ops.statistics import bincount, corrcoef, cov, quantile, unique
from aiograd._ops.strided_views import as_strided, diag, diag_embed, diagflat, diagonal, trace
from aiograd._ops.unary import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    ceil,
    cos,
    cosh,
    deg2rad,
    exp,
    exp2,
    expm1,
    floor,
    frac,
    log,
    log1p,
    log2,
    log10,
    logit,
    nan_to_num,
    neg,
    positive,
    rad2deg,
    reciprocal,
    relu,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
    trunc,
)
from aiograd._ops.views import (
    broadcast_tensors,
    broadcast_to,
    chunk,
    flatten,
    movedim,
    permute,
    ravel,
    reshape,
    split,
    squeeze,
    swapaxes,
    t,
    tensor_split,
    transpose,
    unbind,
    unflatten,
    unsqueeze,
)
from aiograd._scheduler import Engine, current_engine, offload
from aiograd._tensor import Tensor
from aiograd._tensor.typed_constructors import (
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from aiograd._tensor.values import Size
from aiograd._values import lazy as _lazy
from aiograd._values.devices import device
from aiograd._values.dtypes import bool_ as bool
from aiograd._values.dtypes import (
    can_cast,
    float16,
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    set_default_dtype,
    uint8,
    uint16,
    uint32,
    uint64,
)
from aiograd._values.errors import Cancelled, NonFiniteError, Overloaded
from aiograd._values.interrupt import check_cancelled
from aiograd.autograd.anomaly_mode import is_anomaly_check_nan_enabled, is_anomaly_enabled
from aiograd.autograd.grad_mode import (
    enable_grad,
    eval_mode,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)

if TYPE_CHECKING:
    from aiograd import asgi as asgi
    from aiograd import cuda as cuda
    from aiograd import diagnostics as diagnostics
    from aiograd import distributed as distributed
    from aiograd import distributions as distributions
    from aiograd import func as func
    from aiograd import library as library
    from aiograd import linalg as linalg
    from aiograd import nn as nn
    from aiograd import optim as optim
    from aiograd import serialization as serialization
    from aiograd import serving as serving
    from aiograd import special as special
    from aiograd import stochastic as stochastic
    from aiograd import utils as utils
    from aiograd._capture import Captured as Captured
    from aiograd._capture import CaptureStatistics as CaptureStatistics
    from aiograd._capture import capture as capture
    from aiograd.func import vmap as vmap
    from aiograd.serialization import load as load
    from aiograd.serialization import load_async as load_async
    from aiograd.serialization import save as save
    from aiograd.serialization import save_async as save_async
else:
    __getattr__, __dir__ = _lazy.loading_on_use(
        globals(),
        submodules=[
            "asgi", "cuda", "diagnostics", "distributed", "distributions", "func", "library", "linalg", "nn", "optim",
            "serialization", "serving", "special", "stochastic", "utils",
        ],
        members={
            **dict.fromkeys(["load", "load_async", "save", "save_async"], "serialization"),
            **dict.fromkeys(["Captured", "CaptureStatistics", "capture"], "_capture"),
            "vmap": "func",
        },
    )  # fmt: skip


__version__ = "0.1.0"

half, float, double = float16, float32, float64
short, int, long = int16, int32, int64
relu_ = Tensor.relu_

# Other names.
absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
clip = clamp
divide = div
true_divide = div
multiply = mul
subtract = sub
negative = neg
greater = gt
greater_equal = ge
less = lt
less_equal = le
not_equal = ne
moveaxis = movedim
swapdims = transpose
sgn = sign
concat = cat
concatenate = cat

# fmt: off
__all__ = [
    "BoolTensor", "ByteTensor", "Cancelled", "CaptureStatistics", "Captured", "CharTensor", "DoubleTensor", "Engine",
    "FloatTensor", "Generator", "GraphTask", "HalfTensor", "IntTensor", "LongTensor", "NonFiniteError", "Overloaded",
    "ShortTensor", "Size", "Tensor", "abs", "absolute", "acos", "acosh", "add", "addcdiv", "addcmul", "addmm", "addmv",
    "all", "allclose", "amax", "amin", "aminmax", "any", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "argmax", "argmin", "argsort", "argwhere", "as_strided", "as_tensor", "asarray", "asin",
    "asinh", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d", "atleast_3d", "autograd", "baddbmm", "bernoulli",
    "bincount", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "blas_threads", "block_diag", "bmm", "bool", "broadcast_shapes", "broadcast_tensors", "broadcast_to", "bucketize",
    "can_cast", "capture", "cat", "cdist", "ceil", "check_cancelled", "chunk", "clamp", "clamp_max", "clamp_min",
    "clip", "clone", "column_stack", "concat", "concatenate", "copysign", "corrcoef", "cos", "cosh", "count_nonzero",
    "cov", "cross", "cummax", "cummin", "cumprod", "cumsum", "current_engine", "default_generator", "deg2rad", "det",
    "detach", "device", "diag", "diag_embed", "diagflat", "diagonal", "diff", "digamma", "dist", "div", "divide", "dot",
    "double", "dstack", "dtype", "e", "einsum", "empty", "empty_like", "enable_grad", "eq", "equal", "erf", "erfc",
    "erfinv", "eval_mode", "exp", "exp2", "expm1", "eye", "fill_", "finfo", "flatten", "flip", "fliplr", "flipud",
    "float", "float16", "float32", "float64", "floor", "floor_divide", "fmax", "fmin", "fmod", "frac", "from_dlpack",
    "from_numpy", "full", "full_like", "gather", "ge", "get_default_dtype", "get_rng_state", "greater", "greater_equal",
    "gt", "half", "hstack", "hypot", "iinfo", "index_add", "index_copy", "index_fill", "index_put", "index_put_",
    "index_select", "inf", "inference_mode", "initial_seed", "inner", "int", "int16", "int32", "int64", "int8",
    "inverse", "is_anomaly_check_nan_enabled", "is_anomaly_enabled", "is_complex", "is_floating_point",
    "is_grad_enabled", "is_inference_mode_enabled", "is_tensor", "isclose", "isfinite", "isin", "isinf", "isnan",
    "isneginf", "isposinf", "kron", "kthvalue", "le", "lerp", "less", "less_equal", "lgamma", "linspace", "log",
    "log10", "log1p", "log2", "log_softmax", "logaddexp", "logcumsumexp", "logdet", "logical_and", "logical_not",
    "logical_or", "logical_xor", "logit", "logspace", "logsumexp", "long", "lt", "manual_seed", "masked_fill",
    "masked_scatter", "masked_select", "matmul", "matrix_power", "max", "maximum", "mean", "median", "meshgrid", "min",
    "minimum", "mm", "moveaxis", "movedim", "mul", "multinomial", "multiply", "mv", "nan", "nan_to_num", "nanmean",
    "nansum", "narrow", "ne", "neg", "negative", "newaxis", "nn", "no_grad", "nonzero", "norm", "normal", "not_equal",
    "numel", "offload", "ones", "ones_like", "outer", "permute", "pi", "pinverse", "polygamma", "positive", "pow",
    "prod", "promote_types", "quantile", "rad2deg", "rand", "rand_like", "randint", "randint_like", "randn",
    "randn_like", "randperm", "ravel", "reciprocal", "relu", "relu_", "remainder", "repeat_interleave", "reshape",
    "result_type", "roll", "rot90", "round", "rsqrt", "rsub", "scatter", "scatter_add", "scatter_reduce",
    "searchsorted", "seed", "select", "set_default_dtype", "set_grad_enabled", "set_rng_state", "sgn", "short",
    "sigmoid", "sign", "signbit", "sin", "sinh", "slogdet", "snapshot", "softmax", "sort", "split", "sqrt", "square",
    "squeeze", "stack", "std", "std_mean", "sub", "subtract", "sum", "swapaxes", "swapdims", "t", "take",
    "take_along_dim", "tan", "tanh", "tensor", "tensor_split", "tensordot", "tile", "topk", "trace", "transpose",
    "tril", "tril_indices", "triu", "triu_indices", "true_divide", "trunc", "uint16", "uint32", "uint64", "uint8",
    "unbind", "unflatten", "unique", "unsqueeze", "var", "var_mean", "vmap", "vstack", "where", "xlogy", "zero_",
    "zeros", "zeros_like",
]
# fmt: on
