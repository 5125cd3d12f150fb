"""Cases for `stalls.py`: elementwise ops, reductions, indexing, copies, factories and draws."""

import numpy as np
from stalls import constant, floats, integers, job, mask, op

import aiograd as ag

HUGE = 32_000_000  # for what runs at the speed of memory
LARGE = 8_000_000
SLOW = 2_000_000
SORT = "one sort"
WRITE = "a write is whole or nothing"


def layouts(size, dtype=np.float32, **options):
    """Operands, each with a dimension: a vector, many short rows, long columns, long rows and a square."""
    side = int(size**0.5)
    shapes = [((size,), 0), ((size // 4, 4), 1), ((size // 4, 4), 0), ((2, size // 2), 1), ((side, side), 0)]
    return [(floats(*shape, dtype=dtype, **options), dim) for shape, dim in shapes]


def halves(*shape, **options):
    return floats(*shape, dtype=np.float16, **options)


def shares(*shape):
    return floats(*shape, low=0.1, high=0.9)


UNARY = """abs acos asin asinh atan atanh ceil cos cosh deg2rad exp exp2 expm1 floor frac log log10 log1p log2 logit
nan_to_num neg rad2deg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc erf erfc isfinite
isinf isnan isneginf isposinf logical_not signbit"""
BINARY = """add sub rsub mul div pow atan2 copysign floor_divide fmod hypot logaddexp remainder xlogy fmax fmin maximum
minimum clamp_max clamp_min eq ne lt le gt ge isclose allclose equal logical_and logical_or logical_xor"""
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift floor_divide remainder pow"

# float16 is the slowest dtype by far, and the others take the same path.
ELEMENTWISE = [
    *(op(name, halves(LARGE, low=0.1, high=0.9)) for name in UNARY.split()),
    *(op(name, *[halves(SLOW * 2, low=0.1, high=0.9)] * 2) for name in BINARY.split()),
    *(op(name, *[integers(1, 9, LARGE)] * 2) for name in BITWISE.split()),
    *(op(name, shares(SLOW)) for name in ("erfinv", "lgamma", "digamma")),
    *(op(name, floats(LARGE, dtype=np.float64, low=1.1, high=9)) for name in ("acosh", "sin", "tanh", "log", "exp")),
    op("polygamma", 3, shares(SLOW)),
    op("bitwise_not", integers(0, 9, HUGE)),
    op("add", floats(HUGE), floats(HUGE)),
    op("mul", floats(5600, 1), floats(5600)),
    op("mul", floats(LARGE, 4), floats(4)),
    op("div", floats(LARGE, 4), floats(LARGE, 1)),
    op("add", floats(HUGE), integers(0, 9, HUGE, dtype=np.int32)),
    op("mul", floats(5600, 5600), floats(5600, 5600), function=lambda x, y: x * y.T),
    op("add", floats(HUGE), floats(HUGE), function=lambda x, y: x.detach().add_(y.detach())).uncut(WRITE),
    *(op(name, *[shares(LARGE)] * 3) for name in ("addcdiv", "addcmul", "lerp", "clamp")),
    op("where", mask(HUGE), floats(HUGE), floats(HUGE)),
    op("masked_fill", floats(HUGE), mask(HUGE), 1.0),
]

REDUCTIONS = [
    *(op(name, x, dim) for name in ("sum", "mean", "var", "amax", "argmax") for x, dim in layouts(HUGE)),
    *(op(name, x, dim) for name in ("sum", "std", "max", "any") for x, dim in layouts(LARGE, np.float16)),
    *(op("prod", x, dim) for x, dim in layouts(LARGE, low=1.0, high=1.0)),
    *(op("prod", x, dim) for x, dim in layouts(LARGE)[:3]),
    *(op(name, halves(LARGE, 2)) for name in ("max", "min", "argmin", "all", "count_nonzero", "aminmax", "amin")),
    *(op(name, floats(LARGE, 2), 1) for name in ("nansum", "nanmean", "var_mean", "std_mean")),
    op("sum", integers(0, 9, HUGE, dtype=np.int8)),
    op("Tensor.sum_to_size", floats(LARGE, 4), 4),
    *(op(name, x, dim) for name in ("cumsum", "cummax") for x, dim in layouts(LARGE)),
    *(op(name, x, dim) for name in ("cumprod", "logcumsumexp") for x, dim in layouts(SLOW)),
    op("cumprod", floats(LARGE, low=1.0, high=1.0), 0),
    op("cumsum", halves(LARGE), 0),
    op("cumsum", mask(LARGE), 0),
    op("cummin", halves(LARGE), 0),
    op("diff", floats(HUGE)),
    op("cov", floats(4, LARGE)),
    op("corrcoef", floats(3000, 8)),
]

ORDERS = [
    *(
        case.uncut(SORT) if x.label.count(",") == 0 else case
        for x, dim in [(floats(SLOW), 0), (floats(SLOW, 4), 1), (floats(2000, 2000), 0)]
        for case in (op("sort", x, dim), op("argsort", x, dim, True), op("median", x, dim), op("kthvalue", x, 2, dim))
    ),
    *(op("topk", x, 3, dim) for x, dim in layouts(LARGE)),
    op("median", floats(LARGE)).uncut(SORT),
    op("quantile", floats(2000, 2000), 0.3, 1),
    op("unique", floats(SLOW), return_inverse=True).uncut(SORT),
    op("unique", integers(0, 1000, LARGE), return_counts=True).uncut(SORT),
    op("unique", integers(0, 100, SLOW // 4, 2), dim=0).uncut(SORT),
    op("bincount", integers(0, 10, 2 * LARGE)),
    op("bincount", integers(0, LARGE, LARGE), floats(LARGE)),
    op("searchsorted", floats(LARGE), floats(SLOW)),
    op("searchsorted", floats(2000, 2000), floats(2000, 500)),
    op("bucketize", floats(LARGE), floats(100)),
    *(
        op("isin", integers(0, SLOW, LARGE), integers(0, high, size))
        for high, size in [(9, 9), (999, 999), (2**40, 9999)]
    ),
    op("nonzero", floats(LARGE, 2)),
    op("nonzero", mask(HUGE), as_tuple=True),
    op("argwhere", mask(4000, 4000)),
]

ROWS = [(LARGE, ()), (LARGE // 4, (4,)), (LARGE // 32, (64,)), (4, (LARGE,))]
INDEXING = [
    *(op("Tensor.__getitem__", floats(rows, *rest), integers(0, rows, rows)) for rows, rest in ROWS),
    *(op("index_add", floats(n, *rest), 0, integers(0, n, n), floats(n, *rest)) for n, rest in ROWS),
    *(op("index_copy", floats(n, *rest), 0, integers(0, n, n), floats(n, *rest)) for n, rest in ROWS),
    op("Tensor.__getitem__", floats(8, 64), integers(0, 8, LARGE // 16)),
    op("Tensor.__getitem__", halves(50_000, 64), integers(0, 50_000, LARGE // 32)),
    op("Tensor.__getitem__", floats(HUGE), integers(0, 9, 3)),
    op("Tensor.__getitem__", floats(HUGE), np.s_[::2]),
    op("Tensor.__getitem__", floats(HUGE), mask(HUGE)),
    op("Tensor.__getitem__", floats(LARGE // 2, 4), mask(LARGE // 2)),
    op("Tensor.__getitem__", floats(3000, 3000), (integers(0, 3000, LARGE), integers(0, 3000, LARGE))),
    op("Tensor.__getitem__", floats(200, 100, 200), (integers(0, 200, 40_000), np.s_[:], integers(0, 200, 40_000))),
    op("index_select", floats(3000, 3000), 1, integers(0, 3000, 3000)),
    op("index_fill", floats(5600, 5600), 1, integers(0, 5600, 3000), 1.0),
    op("index_put", floats(LARGE), (integers(0, LARGE, LARGE),), floats(LARGE), accumulate=True),
    op("index_put", floats(HUGE), (mask(HUGE),), floats()),
    op("index_put_", constant(floats(LARGE)), (integers(0, LARGE, LARGE),), constant(floats(LARGE)), True).uncut(WRITE),
    op("Tensor.scatter_add_", constant(floats(LARGE)), 0, integers(0, LARGE, LARGE), constant(floats(LARGE))).uncut(
        WRITE
    ),
    op("take", floats(3000, 3000), integers(-9, LARGE, LARGE)),
    op("take_along_dim", floats(3000, 3000), integers(-9, 3000, 3000, 3000), 0),
    *(
        case
        for shape, dim in [((LARGE,), 0), ((SLOW, 4), 1), ((2800, 2800), 0)]
        for x, index in [(floats(*shape), integers(0, shape[dim], *shape))]
        for case in (op("gather", x, dim, index), op("scatter", x, dim, index, x), op("scatter_add", x, dim, index, x))
    ),
    *(
        op("scatter_reduce", floats(LARGE), 0, integers(0, LARGE, LARGE), floats(LARGE), how)
        for how in ("mean", "amax")
    ),
    op("scatter_reduce", floats(SLOW), 0, integers(0, SLOW, SLOW), floats(SLOW), "prod").uncut(f"{SORT}, in backward"),
    op("masked_select", floats(4000, 4000), mask(4000)),
    op("masked_scatter", floats(2 * LARGE), mask(2 * LARGE), floats(2 * LARGE)),
    op("select", floats(2, HUGE // 2), 0, 1),
    op("narrow", floats(HUGE), 0, 1, LARGE),
]

SQUARE = floats(5600, 5600)
COPIES = [
    op("clone", floats(HUGE)),
    op("Tensor.contiguous", SQUARE, function=lambda x: x.T.contiguous()),
    op("Tensor.double", floats(HUGE)),
    op("Tensor.half", floats(HUGE)),
    op("Tensor.long", floats(HUGE)),
    op("Tensor.to", floats(HUGE), function=lambda x: x.to("cpu:1").to("cpu")),
    op("Tensor.copy_", constant(halves(HUGE)), floats(HUGE)).uncut(WRITE),
    op("fill_", constant(floats(HUGE)), 1.0).uncut(WRITE),
    *(op(name, [floats(HUGE // 2)] * 2) for name in ("cat", "stack", "column_stack")),
    op("cat", [floats(LARGE, 2)] * 2, 1),
    op("stack", [floats(64_000)] * 500, 1),
    op("block_diag", floats(2800, 2800), floats(2800, 2800)),
    *(op(name, SQUARE) for name in ("tril", "triu", "fliplr", "rot90", "diagonal", "trace")),
    op("flip", floats(HUGE), (0,)),
    op("roll", SQUARE, (5, -7), (0, 1)),
    op("Tensor.repeat", floats(LARGE), 4),
    op("repeat_interleave", floats(LARGE), 4),
    op("repeat_interleave", floats(LARGE), integers(0, 3, LARGE)),
    op("diag_embed", floats(5600)),
    op("Tensor.unfold", floats(LARGE), 0, 4, 1),
    op("as_strided", floats(LARGE), (LARGE - 1, 2), (1, 1)),
    op("as_strided", floats(HUGE), (LARGE, 2), (4, 1)),
    op("Tensor.expand", floats(LARGE, 1), LARGE, 4),
    op("reshape", SQUARE, function=lambda x: x.T.reshape(-1)),
    op("reshape", floats(HUGE), function=lambda x: x.view(5000, -1).T),
    op("split", floats(HUGE), function=lambda x: x.split(LARGE)[1]),
    op("unbind", floats(LARGE, 4), 1),
    op("Tensor.__setitem__", floats(HUGE), function=lambda x: (y := x.clone(), y[:9].mul_(2))[0]),
]


def beside_small_draws(name, generator):
    return job(name, lambda: ag.offload(ag.randn, HUGE), lambda: ag.rand(1, generator=generator))


MAKING = [
    *(op(name, HUGE) for name in ("zeros", "ones", "arange", "rand", "randn")),
    *(op(name, HUGE, dtype=ag.float16) for name in ("rand", "randn")),
    *(op(name, 0, 1, LARGE * 2) for name in ("linspace", "logspace")),
    *(op(name, 4000, 4000) for name in ("tril_indices", "triu_indices")),
    op("full", (HUGE,), 2.0),
    op("eye", 5600),
    op("tensor", floats(HUGE), dtype=ag.float16),
    op("tensor", floats(HUGE), function=lambda x: ag.tensor(x.detach().numpy())),
    op("tensor", function=lambda values=[0.5] * SLOW: ag.tensor(values)),
    op("randint", 0, 1000, (HUGE,)),
    op("randint", 0, 256, (4 * HUGE,), dtype=ag.uint8),
    op("randint", 0, 200, (HUGE,), dtype=ag.uint8).uncut("NumPy's stream depends on where it is cut"),
    op("randperm", SLOW * 2).uncut("one shuffle"),
    op("normal", 1.0, 2.0, (HUGE,)),
    op("normal", floats(LARGE), shares(LARGE)),
    op("bernoulli", shares(2 * LARGE)),
    *(op("multinomial", shares(*shape), 3, again) for shape in [(LARGE,), (SLOW, 4)] for again in (False, True)),
    *(op(f"Tensor.{name}_", constant(floats(LARGE))) for name in ("uniform", "normal", "exponential", "random")),
    op("stochastic.bernoulli", shares(2 * LARGE), function=lambda p: rewarded(ag.stochastic.bernoulli(p))),
    op("stochastic.normal", floats(2 * LARGE), function=lambda mean: rewarded(ag.stochastic.normal(mean))),
    op("stochastic.categorical", shares(2 * LARGE), function=lambda p: rewarded(ag.stochastic.categorical(p))),
    op("stochastic.categorical", shares(LARGE // 2, 4), function=lambda p: rewarded(ag.stochastic.categorical(p))),
    beside_small_draws("randn beside draws from the same generator", None),
    beside_small_draws("randn beside draws from another generator", ag.Generator()),
]


def rewarded(sample):
    sample.reinforce(1.0)
    sample.backward()


CASES = ELEMENTWISE + REDUCTIONS + ORDERS + INDEXING + COPIES + MAKING

_VIEWS = """Tensor.T Tensor.mT Tensor.expand_as Tensor.reshape_as Tensor.view Tensor.view_as broadcast_tensors
broadcast_to detach flatten movedim permute positive squeeze swapaxes t transpose unflatten unsqueeze atleast_1d
atleast_2d atleast_3d meshgrid"""
_OTHER_FORMS = """Tensor.__add__ Tensor.__mul__ Tensor.__radd__ Tensor.__rmul__ Tensor.__truediv__ Tensor.__floordiv__
Tensor.__mod__ Tensor.__rfloordiv__ Tensor.__rmod__ Tensor.__rpow__ Tensor.__pow__ Tensor.__rsub__ Tensor.__rtruediv__
Tensor.__sub__ Tensor.where Tensor.split Tensor.fill_diagonal_ chunk tensor_split ravel diag diagflat dstack hstack
vstack flipud tile zero_"""
EXEMPT = dict.fromkeys(_VIEWS.split(), "a view") | dict.fromkeys(
    _OTHER_FORMS.split(), "a form of an op that has a case"
)
