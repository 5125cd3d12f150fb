import math
import operator

import numpy as np

from tests.ops.table import call, constant, integers, mask, normal, positive, uniform

words = str.split
inf, nan = math.inf, math.nan
SPECIAL = np.array([-inf, -1.5, -0.0, 0.0, 2.0, inf, nan])

# By op: NumPy's function, and an interval on which it is smooth almost everywhere.
UNARY = {
    **{name: (getattr(np, name), -3, 3) for name in words("abs ceil cos cosh deg2rad exp exp2 expm1 floor rad2deg")},
    **{name: (getattr(np, name), -3, 3) for name in words("round sign sin sinh square tanh trunc")},
    **{name: (getattr(np, name), 0.2, 3) for name in words("log log10 log1p log2 reciprocal sqrt")},
    "neg": (np.negative, -3, 3),
    "tan": (np.tan, -1.3, 1.3),
    "acos": (np.arccos, -0.9, 0.9),
    "asin": (np.arcsin, -0.9, 0.9),
    "atan": (np.arctan, -3, 3),
    "acosh": (np.arccosh, 1.1, 4),
    "asinh": (np.arcsinh, -3, 3),
    "atanh": (np.arctanh, -0.9, 0.9),
    "rsqrt": (lambda x: x**-0.5, 0.2, 3),
    "sigmoid": (lambda x: (1 + np.tanh(x / 2)) / 2, -5, 5),
    "logit": (lambda x: 2 * np.arctanh(2 * x - 1), 0.1, 0.9),
    "relu": (lambda x: x * (x > 0), -3, 3),
    "frac": (lambda x: np.fmod(x, 1), -3, 3),
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "atan2": np.arctan2,
    **{name: getattr(np, name) for name in words("copysign floor_divide fmax fmin fmod hypot logaddexp")},
    **{name: getattr(np, name) for name in words("maximum minimum remainder")},
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "rsub": lambda x, y: y - x,
}
COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
COMPARISONS |= {"ge": np.greater_equal} | {f"logical_{op}": getattr(np, f"logical_{op}") for op in ("and", "or", "xor")}
BROADCASTS = [((2, 3), (2, 3)), ((3, 1), (2, 1, 4)), ((), (3,)), ((0, 3), (1, 3))]


def away_from_zero(*shape):
    return np.asarray(positive(*shape) * np.sign(normal(*shape)))


def reflected(function):
    return lambda x, y: function(y, x)


def log_gamma(x):
    return np.vectorize(math.lgamma, otypes=[float])(x)


ROWS = [
    *(
        call(name, uniform(low, high, *shape)).gives(function, numpy=True)
        for name, (function, low, high) in UNARY.items()
        for shape in [(2, 3), (), (0, 2)]
    ),
    *(
        call(name, normal(*left), away_from_zero(*right)).gives(function, numpy=True)
        for name, function in BINARY.items()
        for left, right in BROADCASTS
    ),
    *(
        call(name, normal(2, 3), -0.7).gives(BINARY[name], numpy=True)
        for name in words("add sub mul div floor_divide fmod remainder clamp_min clamp_max copysign rsub")
    ),
    *(call(name, SPECIAL[:, None], SPECIAL).gives(function, numpy=True) for name, function in COMPARISONS.items()),
    *(call(name, SPECIAL, 2).gives(COMPARISONS[name]) for name in words("eq ne lt le gt ge")),
    *(
        call(name, SPECIAL).gives(getattr(np, name), numpy=True)
        for name in words("isfinite isinf isnan isneginf isposinf logical_not signbit")
    ),
    *(
        call(f"bitwise_{name}", integers(-9, 9, 2, 3), integers(0, 5, 3)).gives(function, numpy=True)
        for name in ("and", "or", "xor", "left_shift", "right_shift")
        for function in [getattr(np, f"bitwise_{name}")]
    ),
    call("bitwise_not", integers(-9, 9, 4)).gives(np.invert, numpy=True),
    call("bitwise_not", mask(4)).gives(np.logical_not),
    call("isclose", SPECIAL, SPECIAL * (1 + 1e-7)).gives(np.isclose, numpy=True),
    call("isclose", SPECIAL, SPECIAL + 0.1, atol=0.2, equal_nan=True).gives([True] * 7),
    call("allclose", np.array([1.0, 2.0]), np.array([1.0, 2.001])).gives(False),
    call("allclose", np.array([1.0, 2.0]), np.array([1.0, 2.001]), rtol=0.01).gives(True),
    call("equal", np.ones(2), np.ones(2)).gives(True),
    call("equal", np.ones(2), np.ones(1)).gives(False),
    call("positive", normal(3)).gives(np.positive, view=True, numpy=True),
    call("round", normal(5) * 100, decimals=-1).gives(lambda x: np.round(x, -1), numpy=True),
    call("round", np.array([0.5, 1.5, -2.5])).gives([0.0, 2.0, -2.0], gradient=lambda g, x: 0 * g),
    call("sigmoid", np.array([-1000.0, 1000.0])).gives([0.0, 1.0]),
    call("tanh", np.array([-1000.0, 1000.0])).gives([-1.0, 1.0]),
    call("relu", np.array([0.0, -1, 2])).gives([0.0, 0, 2], gradient=lambda g, x: g * [0, 0, 1]),
    call("relu", normal(100, 90)).gives(lambda x: x * (x > 0)),
    call("abs", np.array([0.0, -1])).gives([0.0, 1], gradient=lambda g, x: g * [0, -1]),
    call("logit", np.array([0.0, 0.5, 1.0]), 0.25).gives([-math.log(3), 0, math.log(3)]),
    call("nan_to_num", SPECIAL, 1.0, 2.0, 3.0).gives(
        lambda x, *_: np.nan_to_num(x, nan=1, posinf=2, neginf=3), numpy=True
    ),
    call("erf", normal(2, 5)).gives(np.vectorize(math.erf)),
    call("erf", np.array([-inf, inf, 0.0])).gives([-1.0, 1.0, 0.0], gradient=lambda g, x: g * [0, 0, 2 / math.pi**0.5]),
    call("erfc", 3 * normal(2, 5)).gives(np.vectorize(math.erfc)),
    call("erfinv", np.array([math.erf(-1.2), math.erf(0.3)])).gives([-1.2, 0.3]),
    call("lgamma", np.array([-3.4, -0.6, 0.2, 1.0, 2.0, 7.3, 40.0])).gives(log_gamma),
    call("lgamma", positive()).gives(log_gamma),
    call("digamma", np.array([1.0, 0.5, -0.5])).gives(-np.euler_gamma + np.array([0, -math.log(4), 2 - math.log(4)])),
    call("polygamma", 1, np.array([1.0, 0.5, -0.5])).gives([math.pi**2 / 6, math.pi**2 / 2, math.pi**2 / 2 + 4]),
    call("add", normal(2, 3), normal(3), alpha=-2).gives(lambda x, y: x - 2 * y),
    call("add", normal(3), integers(1, 5, 3), alpha=0.1).gives(lambda x, y: x + 0.1 * y),
    call("add", mask(5), mask(5)).gives(np.logical_or),
    call("mul", mask(5), mask(5)).gives(np.logical_and),
    call("sub", normal(2, 3), 1.5, alpha=3).gives(lambda x, y: x - 4.5),
    call("div", normal(2, 3), positive(3), rounding_mode="floor").gives(lambda x, y: np.floor(x / y)),
    call("div", normal(2, 3), positive(3), rounding_mode="trunc").gives(lambda x, y: np.trunc(x / y)),
    call("div", np.array([-7, 7, 2**62 + 3]), 2, rounding_mode="trunc").gives([-3, 3, 2**61 + 1], tolerance=0),
    call("div", np.array([-7, 7]), 2, rounding_mode="floor").gives([-4, 3]),
    call("remainder", np.array([-7, 7]), -2).gives([-1, -1]),
    call("fmod", np.array([-7, 7]), -2).gives([-1, 1]),
    *(call("pow", positive(*left), normal(*right)).gives(np.power, numpy=True) for left, right in BROADCASTS),
    *(call("pow", away_from_zero(4), power).gives(np.power, numpy=True) for power in (0, 1, 2, 3, 4, -1, -2)),
    *(call("pow", np.array([0.0, 1.5]), power).gives(np.power) for power in (0, 1, 2, 3)),
    call("pow", np.zeros(4), constant([0, 1, 2, 3])).gives([1.0, 0, 0, 0]),
    call("pow", constant([0, 0, 2]), np.array([0.5, 2, 0])).gives([0.0, 0, 1]),
    call("pow", np.zeros(1), np.zeros(1)).gives([1.0], gradient=lambda g, x, y: (0 * g, 0 * g)),
    call("pow", 1.1, normal(3)).gives(np.power, numpy=True),
    call("pow", np.array([2, 1, -1, -1, 3]), np.array([-1, -2, -3, -2, 2])).gives([0, 1, -1, 1, 9]),
    call("logaddexp", np.array([1000.0, -1000, -inf]), np.array([-1000.0, 999, 2])).gives([1000.0, 999, 2]),
    call("xlogy", normal(2, 3), positive(3)).gives(lambda x, y: x * np.log(y)),
    call("xlogy", np.array([0.0, 2]), constant([0, 1])).gives([0.0, 0], gradient=lambda g, x, y: 0 * g),
    call("atan2", np.zeros(1), np.zeros(1)).gives([0.0], gradient=lambda g, x, y: (0 * g, 0 * g)),
    call("addcmul", normal(2, 3), normal(3), normal(2, 1), value=-2).gives(lambda x, y, z: x - 2 * y * z),
    call("addcdiv", normal(2, 3), normal(3), positive(2, 1), value=0.5).gives(lambda x, y, z: x + y / z / 2),
    call("lerp", normal(2, 3), normal(3), uniform(0, 1, 2, 3)).gives(lambda x, y, z: x * (1 - z) + y * z),
    *(call("lerp", normal(3), normal(3), w).gives(lambda x, y, z: x * (1 - z) + y * z) for w in (0.2, 0.9)),
    *(
        call(name, np.array([1.0, 2, 3]), np.full(3, 2.0)).gives(
            BINARY[name], gradient=lambda g, x, y, share=share: (g * share, g * (1 - share))
        )
        for name, share in {
            "maximum": np.array([0, 0.5, 1]),
            "minimum": np.array([1, 0.5, 0]),
            "clamp_min": np.array([0, 1, 1]),
            "clamp_max": np.array([1, 1, 0]),
        }.items()
    ),
    call("fmax", np.array([nan, 1]), np.array([2, nan])).gives([2.0, 1]),
    call("clamp", normal(3, 4), -0.5, 0.7).gives(np.clip, numpy=True),
    call("clamp", normal(3, 4), None, 0.7).gives(np.clip, numpy=True),
    call("clamp", normal(3, 4), normal(4), normal(3, 1)).gives(np.clip, numpy=True),
    call("clamp", np.arange(5.0), 1, 3).gives([1.0, 1, 2, 3, 3], gradient=lambda g, *_: g * [0, 1, 1, 1, 0]),
    call("clamp", np.array([0, 200], np.uint8), -1, 300).gives(
        np.array([0, 200], np.uint8), differs_from_torch="it refuses"
    ),
    call("where", mask(2, 3), normal(3), normal(2, 1)).gives(np.where, numpy=True),
    call("where", mask(40, 40), normal(40), -inf).gives(np.where, numpy=True),
    call("where", mask(2, 3)).gives(np.nonzero),
    call("Tensor.where", normal(2, 3), mask(3), 0.5).gives(lambda x, condition, y: np.where(condition, x, y)),
    call("masked_fill", normal(2, 3), mask(3), -inf).gives(lambda x, at, value: np.where(at, value, x)),
    call("masked_fill", normal(3), mask(4, 3), normal()).gives(lambda x, at, value: np.where(at, value, x)),
    *(
        row
        for name in words("add sub mul truediv floordiv mod pow")
        for function in [getattr(operator, name)]
        for row in (
            call(f"Tensor.__{name}__", positive(2, 3), positive(3)).gives(function),
            call(f"Tensor.__r{name}__", positive(3), 2.7).gives(reflected(function)),
        )
    ),
]
