"""An op on the `meta` device. Its own kernel, run on small arrays, tells the shapes and dtypes of its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiograd._values.blanks import blank, refuse_values
from aiograd._values.dtypes import Array, Shape

_SMALL = 8  # sizes up to this stay as they are
_MOST_ELEMENTS = 1 << 26  # for an op that has to be run at its full size

# Besides the elementwise ones: each size of a result is 1, or is the size of some dimension of an operand.
_PASS_SIZES_ON = frozenset(
    """all amax amin any argmax argmin argsort bmm clone copy_ cross_entropy cumprod cumsum dot dropout embedding flip
    gather gelu layer_norm linalg.vector_norm linear log_softmax logsumexp masked_fill max mean min mm mv prod rms_norm
    attention_product
    safe_softmax scaled_dot_product_attention scatter softmax sort std sum tensor to tril triu var where""".split()  # noqa: SIM905
)
_SHAPED_BY_VALUES = frozenset({"bincount", "nonzero", "repeat_interleave", "unique"})


def results_without_values(name: str, is_elementwise: bool, kernel: Callable[..., Any], values: Sequence[Any]) -> Any:
    """What `kernel(*values)` would give, as blanks."""
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if name in _SHAPED_BY_VALUES or (name == "index" and any(each.dtype.kind == "b" for each in arrays[1:])):
        refuse_values(f"{name}, whose shape depends on values", arrays[0].shape, NotImplementedError)
    if name in ("cat", "stack") and (shape := _joined_shape(name, values[0], arrays)) is not None:
        return blank(shape, arrays[0].dtype)
    small: dict[int, int] = {}
    if is_elementwise or name in _PASS_SIZES_ON:
        large = sorted({size for array in arrays for size in array.shape if size > _SMALL})
        small = {size: _SMALL + 1 + rank for rank, size in enumerate(large)}
    elif (count := sum(array.size for array in arrays)) > _MOST_ELEMENTS:
        raise NotImplementedError(
            f"{name}: on the meta device it takes at most {_MOST_ELEMENTS} elements, got {count}; use a smaller batch"
        )
    full = {shrunk: size for size, shrunk in small.items()}
    result = kernel(*[_resized(value, small, np.ones if is_elementwise else np.zeros) for value in values])
    if type(result) in (tuple, list):
        return [_resized(each, full, blank) for each in result]
    return _resized(result, full, blank)


def _resized(value: Any, sizes: dict[int, int], make: Callable[..., Array]) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return make(tuple(sizes.get(size, size) for size in value.shape), value.dtype)


def _joined_shape(name: str, dim: int, arrays: Sequence[Array]) -> Shape | None:
    """None if they do not fit, which the kernel then explains."""
    shapes = [(*x.shape[:dim], 1, *x.shape[dim:]) if name == "stack" else x.shape for x in arrays]
    if len({(shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1:
        return None
    return (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])
