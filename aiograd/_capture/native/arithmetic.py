"""NumPy's elementwise functions, by their names, as vector code. No instruction has a fast-math flag."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from aiograd._capture.native import transcendental
from aiograd._capture.native.ir import Vector
from aiograd._values.dtypes import DType, bool_

SUPPORTED = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))


def cast(x: Vector, dtype: DType) -> Vector:
    source, target = x.dtype.kind, dtype.kind
    if x.dtype == dtype or (source in "iu" and target in "iu" and x.dtype.itemsize == dtype.itemsize):
        return x._replace(dtype=dtype)
    if target == "b":
        return x.compare("ne", 0)
    is_wider = source == "b" or dtype.itemsize > x.dtype.itemsize
    if source == "f" and target != "f":  # by way of int64, as NumPy's out-of-range results go
        wide = np.dtype("i8")
        fits = x.intrinsic("fabs").compare("lt", 2.0**63)
        return cast(fits.choose(fits.choose(x, 0).converted("fptosi", wide), -(2**63)), dtype)
    if source == "f":
        return x.converted("fpext" if is_wider else "fptrunc", dtype)
    if target == "f":
        return x.converted("sitofp" if source == "i" else "uitofp", dtype)
    return x.converted(("sext" if source == "i" else "zext") if is_wider else "trunc", dtype)


def _extreme(relation: str, keeps_nan: bool, x: Vector, y: Vector) -> Vector:
    first = x.compare(relation, y)
    if x.dtype.kind == "f":
        suspect = x if keeps_nan else y
        first = first.binary("or", suspect.compare("ne", suspect))
    return first.choose(x, y)


def _negative(x: Vector) -> Vector:
    return x.code.vector(f"fneg {x}", x.dtype) if x.dtype.kind == "f" else x.like(0) - x


def _absolute(x: Vector) -> Vector:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else x.compare("lt", 0).choose(_negative(x), x)


def _sign(x: Vector) -> Vector:
    return x.compare("gt", 0).choose(1, x.compare("lt", 0).choose(-1, x.compare("eq", 0).choose(0, x)))


def _logical(instruction: str, x: Vector, y: Vector) -> Vector:
    return cast(x, bool_).binary(instruction, cast(y, bool_))


def _comparison(relation: str, x: Vector, y: Vector) -> Vector:
    return x.compare(relation, y)


def _bitwise(instruction: str, x: Vector, y: Vector) -> Vector:
    return x.binary(instruction, y)


def _intrinsic(name: str, x: Vector, *others: Vector) -> Vector:
    return x.intrinsic(name, *others)


_RELATIONS = dict(equal="eq", not_equal="ne", less="lt", less_equal="le", greater="gt", greater_equal="ge")
_ROUNDINGS = dict(floor="floor", ceil="ceil", trunc="trunc", rint="roundeven")
_WEIGHTS = dict(exp=12, expm1=24, tanh=12, log=16, log1p=20, divide=4, sqrt=4, take=4, put=4, add_at=4)

# The kinds of dtype that each takes, and its code.
OPERATIONS: dict[str, tuple[str, Callable[..., Vector]]] = {
    "add": ("iuf", Vector.__add__),
    "subtract": ("iuf", Vector.__sub__),
    "multiply": ("biuf", Vector.__mul__),
    "divide": ("f", Vector.__truediv__),
    "reciprocal": ("f", lambda x: x.like(1) / x),
    "square": ("iuf", lambda x: x * x),
    "positive": ("iuf", lambda x: x),
    "negative": ("if", _negative),
    "absolute": ("if", _absolute),
    "sign": ("if", _sign),
    "maximum": ("biuf", partial(_extreme, "gt", True)),
    "minimum": ("biuf", partial(_extreme, "lt", True)),
    "fmax": ("biuf", partial(_extreme, "gt", False)),
    "fmin": ("biuf", partial(_extreme, "lt", False)),
    "isnan": ("f", lambda x: x.compare("ne", x)),
    "isinf": ("f", lambda x: x.intrinsic("fabs").compare("eq", math.inf)),
    "isfinite": ("f", lambda x: x.intrinsic("fabs").compare("lt", math.inf)),
    "logical_not": ("biuf", lambda x: x.compare("eq", 0)),
    "invert": ("biu", lambda x: x.binary("xor", -1)),
    "where": ("", Vector.choose),
    **{name: ("biuf", partial(_comparison, relation)) for name, relation in _RELATIONS.items()},
    **{f"logical_{name}": ("biuf", partial(_logical, name)) for name in ("and", "or", "xor")},
    **{f"bitwise_{name}": ("biu", partial(_bitwise, name)) for name in ("and", "or", "xor")},
    **{
        name: ("f", partial(_intrinsic, own))
        for name, own in dict(_ROUNDINGS, sqrt="sqrt", copysign="copysign").items()
    },
    **{name: ("f", getattr(transcendental, name)) for name in ("exp", "expm1", "log", "log1p", "tanh")},
}


def supports(name: str, dtype: DType) -> bool:
    return name in OPERATIONS and dtype in SUPPORTED and dtype.kind in OPERATIONS[name][0]


def weight_of(name: str) -> int:
    """Its time to run and to compile, beside that of an addition."""
    return _WEIGHTS.get(name, 1)
