"""Autograd for async Python: NumPy tensors whose backward pass can be awaited and cancelled."""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from numpy import dtype, newaxis

from aiograd import _former_modules, autograd  # noqa: F401
from aiograd._backward import GraphTask
from aiograd._ops import arithmetic as _arithmetic
from aiograd._ops import choices as _choices
from aiograd._ops import comparison as _comparison
from aiograd._ops import copies as _copies
from aiograd._ops import distances as _distances
from aiograd._ops import factories as _factories
from aiograd._ops import gathering as _gathering
from aiograd._ops import matrix_functions as _matrix_functions
from aiograd._ops import ordering as _ordering
from aiograd._ops import pasting as _pasting
from aiograd._ops import products as _products
from aiograd._ops import random as _random
from aiograd._ops import rearranging as _rearranging
from aiograd._ops import reductions as _reductions
from aiograd._ops import scans as _scans
from aiograd._ops import searching as _searching
from aiograd._ops import softmax as _softmax
from aiograd._ops import special as _special
from aiograd._ops import statistics as _statistics
from aiograd._ops import strided_views as _strided_views
from aiograd._ops import unary as _unary
from aiograd._ops.arithmetic import rsub
from aiograd._ops.choices import masked_fill
from aiograd._ops.comparison import allclose, equal, isclose, isfinite, isinf, isnan
from aiograd._ops.copies import clone, detach, fill_, zero_
from aiograd._ops.core.generator import Generator, default_generator
from aiograd._ops.distances import cdist, dist
from aiograd._ops.einsum import einsum
from aiograd._ops.factories import (
    as_tensor,
    asarray,
    empty_like,
    from_dlpack,
    from_numpy,
    full_like,
    ones_like,
    tensor,
    tril_indices,
    triu_indices,
    zeros_like,
)
from aiograd._ops.gathering import index_fill, masked_scatter, put
from aiograd._ops.indexing import index_put, index_put_, narrow, select
from aiograd._ops.inspecting import (
    broadcast_shapes,
    finfo,
    iinfo,
    is_complex,
    is_floating_point,
    is_inference,
    is_tensor,
    numel,
    result_type,
)
from aiograd._ops.linalg import determinants as _determinants
from aiograd._ops.linalg import solving as _solving
from aiograd._ops.linalg.exponential import matrix_exp
from aiograd._ops.matrix_functions import logdet, pinverse
from aiograd._ops.pasting import diagonal_scatter, select_scatter
from aiograd._ops.random import (
    get_rng_state,
    initial_seed,
    manual_seed,
    rand_like,
    randint_like,
    randn_like,
    seed,
    set_rng_state,
)
from aiograd._ops.rearranging import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    block_diag,
    flip,
    fliplr,
    flipud,
    meshgrid,
    repeat_interleave,
    roll,
    rot90,
    tile,
)
from aiograd._ops.reductions import count_nonzero, std_mean, var_mean
from aiograd._ops.searching import argwhere
from aiograd._ops.statistics import bincount, corrcoef, cov, unique
from aiograd._ops.strided_views import as_strided, diag_embed, diagflat, diagonal, trace
from aiograd._ops.unary import positive, relu
from aiograd._ops.views import (
    broadcast_tensors,
    broadcast_to,
    chunk,
    dsplit,
    flatten,
    hsplit,
    movedim,
    permute,
    ravel,
    reshape,
    split,
    split_with_sizes,
    squeeze,
    swapaxes,
    t,
    tensor_split,
    transpose,
    unbind,
    unflatten,
    unsqueeze,
    vsplit,
)
from aiograd._scheduler import Engine, current_engine, offload
from aiograd._tensor import Tensor
from aiograd._tensor.out import overloads_taking_out as _overloads_taking_out
from aiograd._tensor.out import taking_out as _taking_out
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
from aiograd._values.devices import device, get_default_device, set_default_device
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
from aiograd._values.memory_formats import (
    channels_last,
    channels_last_3d,
    contiguous_format,
    memory_format,
    preserve_format,
)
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
    from aiograd import compat as compat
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
    from aiograd import testing as testing
    from aiograd import utils as utils
    from aiograd._capture import Captured as Captured
    from aiograd._capture import CaptureStatistics as CaptureStatistics
    from aiograd._capture import capture as capture
    from aiograd._graph.snapshot import snapshot as snapshot
    from aiograd._kernels.blas_threads import blas_threads as blas_threads
    from aiograd._ops.calculus import cumulative_trapezoid as cumulative_trapezoid
    from aiograd._ops.calculus import gradient as gradient
    from aiograd._ops.calculus import trapezoid as trapezoid
    from aiograd._ops.combinatorics import cartesian_prod as cartesian_prod
    from aiograd._ops.combinatorics import combinations as combinations
    from aiograd.func import vmap as vmap
    from aiograd.serialization import load as load
    from aiograd.serialization import load_async as load_async
    from aiograd.serialization import save as save
    from aiograd.serialization import save_async as save_async
else:
    __getattr__, __dir__ = _lazy.loading_on_use(
        globals(),
        submodules=[
            "asgi", "compat", "cuda", "diagnostics", "distributed", "distributions", "func", "library", "linalg", "nn",
            "optim", "serialization", "serving", "special", "stochastic", "testing", "utils",
        ],
        members={
            **dict.fromkeys(["load", "load_async", "save", "save_async"], "serialization"),
            **dict.fromkeys(["Captured", "CaptureStatistics", "capture"], "_capture"),
            **dict.fromkeys(["cumulative_trapezoid", "gradient", "trapezoid"], "_ops.calculus"),
            **dict.fromkeys(["cartesian_prod", "combinations"], "_ops.combinatorics"),
            "blas_threads": "_kernels.blas_threads",
            "snapshot": "_graph.snapshot",
            "vmap": "func",
        },
    )  # fmt: skip


__version__ = "0.1.0"

half, float, double = float16, float32, float64
short, int, long = int16, int32, int64
i0_, ldexp_, relu_, sinc_ = Tensor.i0_, Tensor.ldexp_, Tensor.relu_, Tensor.sinc_

# The functions that take `out=`.
add = _taking_out(_arithmetic.add)
addcdiv = _taking_out(_arithmetic.addcdiv)
addcmul = _taking_out(_arithmetic.addcmul)
atan2 = _taking_out(_arithmetic.atan2)
copysign = _taking_out(_arithmetic.copysign)
div = _taking_out(_arithmetic.div)
float_power = _taking_out(_arithmetic.float_power, "same")
floor_divide = _taking_out(_arithmetic.floor_divide)
fmod = _taking_out(_arithmetic.fmod)
hypot = _taking_out(_arithmetic.hypot)
ldexp = _taking_out(_arithmetic.ldexp)
lerp = _taking_out(_arithmetic.lerp)
logaddexp = _taking_out(_arithmetic.logaddexp)
logaddexp2 = _taking_out(_arithmetic.logaddexp2)
mul = _taking_out(_arithmetic.mul)
nextafter = _taking_out(_arithmetic.nextafter)
pow = _taking_out(_arithmetic.pow)
remainder = _taking_out(_arithmetic.remainder)
sub = _taking_out(_arithmetic.sub)
xlogy = _taking_out(_arithmetic.xlogy)

clamp = _taking_out(_choices.clamp)
clamp_max = _taking_out(_choices.clamp_max)
clamp_min = _taking_out(_choices.clamp_min)
fmax = _taking_out(_choices.fmax)
fmin = _taking_out(_choices.fmin)
maximum = _taking_out(_choices.maximum)
minimum = _taking_out(_choices.minimum)
where = _overloads_taking_out(_choices.where, "same")

bitwise_and = _taking_out(_comparison.bitwise_and)
bitwise_left_shift = _taking_out(_comparison.bitwise_left_shift)
bitwise_not = _taking_out(_comparison.bitwise_not, "same")
bitwise_or = _taking_out(_comparison.bitwise_or)
bitwise_right_shift = _taking_out(_comparison.bitwise_right_shift)
bitwise_xor = _taking_out(_comparison.bitwise_xor)
eq = _taking_out(_comparison.eq)
ge = _taking_out(_comparison.ge)
gt = _taking_out(_comparison.gt)
isneginf = _taking_out(_comparison.isneginf, "same")
isposinf = _taking_out(_comparison.isposinf, "same")
le = _taking_out(_comparison.le)
logical_and = _taking_out(_comparison.logical_and)
logical_not = _taking_out(_comparison.logical_not)
logical_or = _taking_out(_comparison.logical_or)
logical_xor = _taking_out(_comparison.logical_xor)
lt = _taking_out(_comparison.lt)
ne = _taking_out(_comparison.ne)
signbit = _taking_out(_comparison.signbit, "same")

cat = _taking_out(_copies.cat)
stack = _taking_out(_copies.stack)

norm = _taking_out(_distances.norm, "same")
renorm = _taking_out(_distances.renorm, "same")

arange = _taking_out(_factories.arange, "factory")
empty = _taking_out(_factories.empty, "factory")
eye = _taking_out(_factories.eye, "factory")
full = _taking_out(_factories.full, "factory")
linspace = _taking_out(_factories.linspace, "factory")
logspace = _taking_out(_factories.logspace, "factory")
ones = _taking_out(_factories.ones, "factory")
zeros = _taking_out(_factories.zeros, "factory")

gather = _taking_out(_gathering.gather, "same")
index_add = _taking_out(_gathering.index_add, "same")
index_copy = _taking_out(_gathering.index_copy, "same")
index_reduce = _taking_out(_gathering.index_reduce, "same")
index_select = _taking_out(_gathering.index_select, "same")
masked_select = _taking_out(_gathering.masked_select, "same")
scatter = _taking_out(_gathering.scatter, "same")
scatter_add = _taking_out(_gathering.scatter_add, "same")
scatter_reduce = _taking_out(_gathering.scatter_reduce, "same")
take = _taking_out(_gathering.take, "same")
take_along_dim = _taking_out(_gathering.take_along_dim, "same")

det = _taking_out(_determinants.det, "same")
slogdet = _taking_out(_determinants.slogdet, "same")

matrix_power = _taking_out(_solving.matrix_power)

cholesky_inverse = _taking_out(_matrix_functions.cholesky_inverse)
cholesky_solve = _taking_out(_matrix_functions.cholesky_solve)
cross = _taking_out(_matrix_functions.cross, "same")
inverse = _taking_out(_matrix_functions.inverse, "same")
triangular_solve = _taking_out(_matrix_functions.triangular_solve, "same")

amax = _taking_out(_ordering.amax, "same")
amin = _taking_out(_ordering.amin, "same")
aminmax = _taking_out(_ordering.aminmax, "same")
argmax = _taking_out(_ordering.argmax, "same")
argmin = _taking_out(_ordering.argmin, "same")
argsort = _taking_out(_ordering.argsort, "same")
cummax = _taking_out(_ordering.cummax, "same")
cummin = _taking_out(_ordering.cummin, "same")
kthvalue = _taking_out(_ordering.kthvalue, "same")
max = _overloads_taking_out(_ordering.max)
median = _overloads_taking_out(_ordering.median, "same")
min = _overloads_taking_out(_ordering.min)
mode = _taking_out(_ordering.mode, "same")
nanmedian = _overloads_taking_out(_ordering.nanmedian, "same")
sort = _taking_out(_ordering.sort, "same")
topk = _taking_out(_ordering.topk, "same")

slice_scatter = _taking_out(_pasting.slice_scatter, "same")

addbmm = _taking_out(_products.addbmm, "same")
addmm = _taking_out(_products.addmm, "same")
addmv = _taking_out(_products.addmv, "same")
addr = _taking_out(_products.addr)
baddbmm = _taking_out(_products.baddbmm, "same")
bmm = _taking_out(_products.bmm, "same")
dot = _taking_out(_products.dot, "same")
inner = _taking_out(_products.inner, "same")
kron = _taking_out(_products.kron)
matmul = _taking_out(_products.matmul, "same")
mm = _taking_out(_products.mm, "same")
mv = _taking_out(_products.mv, "same")
outer = _taking_out(_products.outer)
tensordot = _taking_out(_products.tensordot, "same")
vdot = _taking_out(_products.vdot, "same")

bernoulli = _taking_out(_random.bernoulli)
multinomial = _taking_out(_random.multinomial, "same")
normal = _taking_out(_random.normal)
rand = _taking_out(_random.rand, "factory")
poisson = _random.poisson
randint = _taking_out(_random.randint, "factory")
randn = _taking_out(_random.randn, "factory")
randperm = _taking_out(_random.randperm, "factory")

column_stack = _taking_out(_rearranging.column_stack)
dstack = _taking_out(_rearranging.dstack)
hstack = _taking_out(_rearranging.hstack)
tril = _taking_out(_rearranging.tril, "same")
triu = _taking_out(_rearranging.triu, "same")
vstack = _taking_out(_rearranging.vstack)

all = _taking_out(_reductions.all)
any = _taking_out(_reductions.any)
mean = _taking_out(_reductions.mean, "decides")
nanmean = _taking_out(_reductions.nanmean, "decides")
nansum = _taking_out(_reductions.nansum, "decides")
prod = _taking_out(_reductions.prod, "decides")
std = _taking_out(_reductions.std)
sum = _taking_out(_reductions.sum, "decides")
var = _taking_out(_reductions.var)

cumprod = _taking_out(_scans.cumprod, "decides")
cumsum = _taking_out(_scans.cumsum, "decides")
diff = _taking_out(_scans.diff)
logcumsumexp = _taking_out(_scans.logcumsumexp, "same")

bucketize = _taking_out(_searching.bucketize, "same")
isin = _taking_out(_searching.isin, "same")
nonzero = _overloads_taking_out(_searching.nonzero, "same")
searchsorted = _taking_out(_searching.searchsorted, "same")

log_softmax = _taking_out(_softmax.log_softmax, "same")
logsumexp = _taking_out(_softmax.logsumexp)
softmax = _taking_out(_softmax.softmax, "same")

digamma = _taking_out(_special.digamma)
erf = _taking_out(_special.erf)
erfc = _taking_out(_special.erfc)
erfinv = _taking_out(_special.erfinv)
i0 = _taking_out(_special.i0)
lgamma = _taking_out(_special.lgamma)
mvlgamma = _taking_out(_special.mvlgamma)
polygamma = _taking_out(_special.polygamma)
sinc = _taking_out(_special.sinc)

nanquantile = _taking_out(_statistics.nanquantile, "same")
quantile = _taking_out(_statistics.quantile, "same")

diag = _taking_out(_strided_views.diag, "same")

abs = _taking_out(_unary.abs, "same")
acos = _taking_out(_unary.acos)
acosh = _taking_out(_unary.acosh)
asin = _taking_out(_unary.asin)
asinh = _taking_out(_unary.asinh)
atan = _taking_out(_unary.atan)
atanh = _taking_out(_unary.atanh)
ceil = _taking_out(_unary.ceil, "same")
cos = _taking_out(_unary.cos)
cosh = _taking_out(_unary.cosh)
deg2rad = _taking_out(_unary.deg2rad)
exp = _taking_out(_unary.exp)
exp2 = _taking_out(_unary.exp2)
expm1 = _taking_out(_unary.expm1)
floor = _taking_out(_unary.floor, "same")
frac = _taking_out(_unary.frac, "same")
log = _taking_out(_unary.log)
log1p = _taking_out(_unary.log1p)
log2 = _taking_out(_unary.log2)
log10 = _taking_out(_unary.log10)
logit = _taking_out(_unary.logit)
nan_to_num = _taking_out(_unary.nan_to_num, "same")
neg = _taking_out(_unary.neg, "same")
rad2deg = _taking_out(_unary.rad2deg)
reciprocal = _taking_out(_unary.reciprocal)
round = _taking_out(_unary.round, "same")
rsqrt = _taking_out(_unary.rsqrt)
sigmoid = _taking_out(_unary.sigmoid)
sign = _taking_out(_unary.sign, "same")
sin = _taking_out(_unary.sin)
sinh = _taking_out(_unary.sinh)
sqrt = _taking_out(_unary.sqrt)
square = _taking_out(_unary.square)
tan = _taking_out(_unary.tan)
tanh = _taking_out(_unary.tanh)
trunc = _taking_out(_unary.trunc, "same")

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
    "ShortTensor", "Size", "Tensor", "abs", "absolute", "acos", "acosh", "add", "addbmm", "addcdiv", "addcmul", "addmm",
    "addmv", "addr", "all", "allclose", "amax", "amin", "aminmax", "any", "arange", "arccos", "arccosh", "arcsin",
    "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "argwhere", "as_strided", "as_tensor",
    "asarray", "asin", "asinh", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d", "atleast_3d", "autograd",
    "baddbmm", "bernoulli", "bincount", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "blas_threads", "block_diag", "bmm", "bool", "broadcast_shapes",
    "broadcast_tensors", "broadcast_to", "bucketize", "can_cast", "capture", "cartesian_prod", "cat", "cdist", "ceil",
    "channels_last", "channels_last_3d", "check_cancelled", "cholesky_inverse", "cholesky_solve", "chunk", "clamp",
    "clamp_max", "clamp_min", "clip", "clone", "column_stack", "combinations", "concat", "concatenate",
    "contiguous_format", "copysign", "corrcoef", "cos", "cosh", "count_nonzero", "cov", "cross", "cummax", "cummin",
    "cumprod", "cumsum", "cumulative_trapezoid", "current_engine", "default_generator", "deg2rad", "det", "detach",
    "device", "diag", "diag_embed", "diagflat", "diagonal", "diagonal_scatter", "diff", "digamma", "dist", "div",
    "divide", "dot", "double", "dsplit", "dstack", "dtype", "e", "einsum", "empty", "empty_like", "enable_grad", "eq",
    "equal", "erf", "erfc", "erfinv", "eval_mode", "exp", "exp2", "expm1", "eye", "fill_", "finfo", "flatten", "flip",
    "fliplr", "flipud", "float", "float16", "float32", "float64", "float_power", "floor", "floor_divide", "fmax",
    "fmin", "fmod", "frac", "from_dlpack", "from_numpy", "full", "full_like", "gather", "ge", "get_default_device",
    "get_default_dtype", "get_rng_state", "gradient", "greater", "greater_equal", "gt", "half", "hsplit", "hstack",
    "hypot", "i0", "i0_", "iinfo", "index_add", "index_copy", "index_fill", "index_put", "index_put_", "index_reduce",
    "index_select", "inf", "inference_mode", "initial_seed", "inner", "int", "int16", "int32", "int64", "int8",
    "inverse", "is_anomaly_check_nan_enabled", "is_anomaly_enabled", "is_complex", "is_floating_point",
    "is_grad_enabled", "is_inference", "is_inference_mode_enabled", "is_tensor", "isclose", "isfinite", "isin", "isinf",
    "isnan", "isneginf", "isposinf", "kron", "kthvalue", "ldexp", "ldexp_", "le", "lerp", "less", "less_equal",
    "lgamma", "linspace", "log", "log10", "log1p", "log2", "log_softmax", "logaddexp", "logaddexp2", "logcumsumexp",
    "logdet", "logical_and", "logical_not", "logical_or", "logical_xor", "logit", "logspace", "logsumexp", "long", "lt",
    "manual_seed", "masked_fill", "masked_scatter", "masked_select", "matmul", "matrix_exp", "matrix_power", "max",
    "maximum", "mean", "median", "memory_format", "meshgrid", "min", "minimum", "mm", "mode", "moveaxis", "movedim",
    "mul", "multinomial", "multiply", "mv", "mvlgamma", "nan", "nan_to_num", "nanmean", "nanmedian", "nanquantile",
    "nansum", "narrow", "ne", "neg", "negative", "newaxis", "nextafter", "nn", "no_grad", "nonzero", "norm", "normal",
    "not_equal", "numel", "offload", "ones", "ones_like", "outer", "permute", "pi", "pinverse", "poisson", "polygamma",
    "positive", "pow", "preserve_format", "prod", "promote_types", "put", "quantile", "rad2deg", "rand", "rand_like",
    "randint", "randint_like", "randn", "randn_like", "randperm", "ravel", "reciprocal", "relu", "relu_", "remainder",
    "renorm", "repeat_interleave", "reshape", "result_type", "roll", "rot90", "round", "rsqrt", "rsub", "scatter",
    "scatter_add", "scatter_reduce", "searchsorted", "seed", "select", "select_scatter", "set_default_device",
    "set_default_dtype", "set_grad_enabled", "set_rng_state", "sgn", "short", "sigmoid", "sign", "signbit", "sin",
    "sinc", "sinc_", "sinh", "slice_scatter", "slogdet", "snapshot", "softmax", "sort", "split", "split_with_sizes",
    "sqrt", "square", "squeeze", "stack", "std", "std_mean", "sub", "subtract", "sum", "swapaxes", "swapdims", "t",
    "take", "take_along_dim", "tan", "tanh", "tensor", "tensor_split", "tensordot", "tile", "topk", "trace",
    "transpose", "trapezoid", "triangular_solve", "tril", "tril_indices", "triu", "triu_indices", "true_divide",
    "trunc", "uint16", "uint32", "uint64", "uint8", "unbind", "unflatten", "unique", "unsqueeze", "var", "var_mean",
    "vdot", "vmap", "vsplit", "vstack", "where", "xlogy", "zero_", "zeros", "zeros_like",
]
# fmt: on
