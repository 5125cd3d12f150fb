"""Adapters for NumPy's ufuncs and its other elementwise functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._ops import arithmetic, choices, comparison, special, unary
from aiograd._ops.core.pointwise import pointwise
from aiograd._tensor.numpy_dispatch import ADAPTERS, WITHOUT_GRADIENT, as_operands, as_tensors, implements

_cube_root = pointwise("cbrt", np.cbrt, to_float=True, x=lambda g, out: g / (3 * out * out))
_SAME_NAME = {
    arithmetic: "add copysign floor_divide fmod hypot logaddexp logaddexp2 remainder",
    choices: "maximum minimum",
    comparison: "bitwise_and bitwise_or bitwise_xor isfinite isinf isnan logical_and logical_not logical_or "
    "logical_xor signbit",
    unary: "ceil cos cosh deg2rad exp exp2 expm1 floor log log10 log1p log2 positive rad2deg reciprocal sign sin sinh "
    "sqrt square tan tanh trunc",
}
_UFUNCS: dict[Any, Any] = {
    getattr(np, name): getattr(family, name) for family, names in _SAME_NAME.items() for name in names.split()
} | {
    np.subtract: arithmetic.sub,
    np.multiply: arithmetic.mul,
    np.divide: arithmetic.div,
    np.power: arithmetic.pow,
    np.float_power: lambda x, y: arithmetic.float_power(*as_tensors(x, y)),
    np.divmod: lambda x, y: (arithmetic.floor_divide(x, y), arithmetic.remainder(x, y)),
    np.arctan2: arithmetic.atan2,
    np.fmax: choices.fmax,
    np.fmin: choices.fmin,
    np.negative: unary.neg,
    np.absolute: unary.abs,
    np.fabs: unary.abs,
    np.conjugate: lambda x: x.clone(),
    np.cbrt: lambda x: _cube_root(x),
    np.rint: unary.round,
    np.radians: unary.deg2rad,
    np.degrees: unary.rad2deg,
    np.arcsin: unary.asin,
    np.arccos: unary.acos,
    np.arctan: unary.atan,
    np.arcsinh: unary.asinh,
    np.arccosh: unary.acosh,
    np.arctanh: unary.atanh,
    np.equal: comparison.eq,
    np.not_equal: comparison.ne,
    np.less: comparison.lt,
    np.less_equal: comparison.le,
    np.greater: comparison.gt,
    np.greater_equal: comparison.ge,
    np.invert: comparison.bitwise_not,
    np.left_shift: comparison.bitwise_left_shift,
    np.right_shift: comparison.bitwise_right_shift,
}
ADAPTERS.update({(ufunc, "__call__"): adapter for ufunc, adapter in _UFUNCS.items()})
WITHOUT_GRADIENT.update(ufunc for ufunc, adapter in _UFUNCS.items() if adapter.__module__ == comparison.__name__)
WITHOUT_GRADIENT.update(
    (np.allclose, np.array_equal, np.array_equiv, np.isclose, np.iscomplex, np.iscomplexobj, np.isin, np.isneginf),
    (np.isposinf, np.isreal, np.isrealobj),
)


def _outer(adapter: Any) -> Any:
    def outer(x: Any, y: Any) -> Any:
        x, y = as_tensors(x, y)
        return adapter(x.reshape((*x.shape, *(1,) * y.ndim)), y)

    return outer


ADAPTERS.update({(ufunc, "outer"): _outer(adapter) for ufunc, adapter in _UFUNCS.items() if ufunc.nin == 2})
# NumPy's reciprocal of integers is an integer.
ADAPTERS[np.reciprocal, "__call__"] = lambda x: unary.reciprocal(x) if x.dtype.kind == "f" else NotImplemented


@implements(np.where)
def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    condition, x, y = as_operands(condition, x, y)
    if not isinstance(condition, TensorBase):
        condition = as_tensors(condition, x, y)[0]
    return choices.where(condition.bool(), x, y)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a, low, high = as_operands(a, min if a_min is None else a_min, max if a_max is None else a_max)
    a = a if isinstance(a, TensorBase) else as_tensors(a)[0]
    return a.clone() if low is None and high is None else choices.clamp(a, low, high)


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    return unary.round(a, decimals=decimals)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    return unary.nan_to_num(x, nan, posinf, neginf)


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    return special.sinc(x)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    coefficients, x = as_tensors(p, x)
    total = np.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@implements(np.real)
def _real(val: Any) -> Any:
    return val


@implements(np.copy)
def _copy(a: Any) -> Any:
    return a.clone()


@implements(np.astype)
def _astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    return x.to(dtype=dtype, copy=copy)


@implements(np.copyto)
def _copyto(dst: Any, src: Any) -> Any:
    if not isinstance(dst, TensorBase):
        return NotImplemented
    dst.copy_(*as_operands(src))  # type: ignore[attr-defined]
    return None
