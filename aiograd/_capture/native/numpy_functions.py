"""NumPy's functions on traced arrays. Each gets the trace, and then the arguments that NumPy's would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from aiograd._capture.native.statements import Untraceable
from aiograd._capture.native.trace import Trace
from aiograd._capture.native.traced import FUNCTIONS, Traced
from aiograd._values.dtypes import bool_

_MOST_CONSTANT_BYTES = 1 << 20


def _method(name: str, trace: Trace, x: Traced, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)


def _view(function: Callable[..., Any], trace: Trace, x: Traced, *args: Any, **kwargs: Any) -> Any:
    return x.through(function, *args, **kwargs)


def _made_now(function: Callable[..., Any], trace: Trace, *args: Any, **kwargs: Any) -> Any:
    """For a function that has been given a traced array only as `like`."""
    array = np.array(function(*args, **kwargs))
    if array.nbytes > _MOST_CONSTANT_BYTES:
        raise Untraceable
    return trace.copy(trace.constant(array))


def _asarray(trace: Trace, x: Any, dtype: Any = None) -> Any:
    return x.astype(dtype or x.dtype, copy=False) if type(x) is Traced else _made_now(np.asarray, trace, x, dtype)


def _empty_like(trace: Trace, x: Traced, dtype: Any = None, order: str = "K", shape: Any = None) -> Any:
    shape = x.shape if shape is None else tuple(map(int, np.atleast_1d(shape)))
    if order not in "CK":
        raise Untraceable
    axes = trace.order_of([x], x.shape) if order == "K" and len(shape) == x.ndim else None
    return trace.empty(shape, np.dtype(dtype or x.dtype), axes)


def _full_like(trace: Trace, x: Traced, value: Any, *args: Any, **kwargs: Any) -> Any:
    return trace.assign(_empty_like(trace, x, *args, **kwargs), value)


def _result_type(trace: Trace, *operands: Any) -> Any:
    return np.result_type(*[each.dtype if type(each) is Traced else each for each in operands])


def _where(trace: Trace, condition: Any, x: Any, y: Any) -> Any:
    condition, x, y = map(trace.operand, (condition, x, y))
    dtype = _result_type(trace, x, y)
    return trace.elementwise("where", [trace.cast(condition, bool_), trace.cast(x, dtype), trace.cast(y, dtype)], dtype)


def _concatenate(trace: Trace, parts: Sequence[Any], axis: int = 0) -> Any:
    parts = list(map(trace.operand, parts))
    shape, start = parts[0].shape, 0
    axis = normalize_axis_index(axis, len(shape))
    length = sum([part.shape[axis] for part in parts])
    result = trace.empty((*shape[:axis], length, *shape[axis + 1 :]), _result_type(trace, *parts))
    for part in parts:
        if part.size:
            trace.assign(result.seen_as(part.shape, result.steps, start * result.steps[axis]), part)
        start += part.shape[axis]
    return result


def _stack(trace: Trace, parts: Sequence[Traced], axis: int = 0) -> Any:
    return _concatenate(trace, [part.through(np.expand_dims, axis) for part in parts], axis)


def _einsum(trace: Trace, *args: Any) -> Any:
    """Sums of one operand or of an elementwise product, over axes that all operands have."""
    if isinstance(args[0], str):
        subscripts, result = args[0].split("->")
        operands, names = args[1:], subscripts.split(",")
        names, result = [each.replace("...", "*") for each in names], result.replace("...", "*")
    else:
        operands, names, result = args[:-1:2], list(args[1::2]), args[-1]
    first = list(names[0])
    kept = [name for name in first if name in result]
    if any(list(each) != first for each in names) or len(set(first)) != len(first) or kept != list(result):
        raise Untraceable
    if "*" in first[1:] or ("*" in first and "*" not in kept):
        raise Untraceable
    product = operands[0]
    for operand in operands[1:]:
        product = product * operand
    return product.sum(tuple([at - len(first) for at, name in enumerate(first) if name not in kept]))


def _triangle(function: Callable[..., Any], trace: Trace, x: Traced, offset: int = 0) -> Any:
    rows, columns = (_made_now(np.arange, trace, size) for size in x.shape[-2:])
    return _where(trace, function(columns, rows[:, None] + offset), x, x.dtype.type(0))


def _with_value(value: int, trace: Trace, x: Traced, *args: Any, **kwargs: Any) -> Any:
    return _full_like(trace, x, value, *args, **kwargs)


FUNCTIONS.update(
    {
        np.asarray: _asarray,
        np.concatenate: _concatenate,
        np.copy: lambda trace, x, order="K": x.copy(order),
        np.einsum: _einsum,
        np.empty_like: _empty_like,
        np.full_like: _full_like,
        np.ndim: lambda trace, x: x.ndim,
        np.ones_like: partial(_with_value, 1),
        np.result_type: _result_type,
        np.shape: lambda trace, x: x.shape,
        np.stack: _stack,
        np.tril: partial(_triangle, np.less_equal),
        np.triu: partial(_triangle, np.greater_equal),
        np.where: _where,
        np.zeros_like: partial(_with_value, 0),
    }
)
for _name in ("clip", "max", "mean", "min", "ravel", "reshape", "sum", "take"):
    FUNCTIONS[getattr(np, _name)] = partial(_method, _name)
for _name in ("broadcast_to", "diagonal", "expand_dims", "flip", "moveaxis", "squeeze", "swapaxes", "transpose"):
    FUNCTIONS[getattr(np, _name)] = partial(_view, getattr(np, _name))
for _name in ("arange", "full", "ones", "zeros"):
    FUNCTIONS[getattr(np, _name)] = partial(_made_now, getattr(np, _name))
