"""The ops behind gather and scatter. They check nothing: the input has a dimension, and the indices are in range."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._ops import indexing
from aiograd._ops.copies import cat
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.views import broadcast, reshape
from aiograd._values.dtypes import Array, Shape
from aiograd._values.memory import combine_at

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_WORTH_FLATTENING = 1024  # indices


def _key(ndim: int, dim: int, index: Array) -> list[Array]:
    """`index` for one of `ndim` dimensions, and each of its entries' own position for the others.

    The index has as many dimensions, or lacks that one.
    """
    key = [np.arange(size, like=index).reshape(size, *(1,) * after) for after, size in enumerate(index.shape[::-1])]
    key.reverse()
    key[dim : dim + (index.ndim == ndim)] = [index]
    return key


def _places(shape: Shape, dim: int, index: Array) -> Array:
    """What `_key` names, as positions in a row-major array. NumPy is several times quicker with those."""
    others, stride = None, 1
    for axis, positions in reversed(list(enumerate(_key(len(shape), dim, index)))):
        offsets = positions if stride == 1 else positions * stride
        if axis == dim:
            own = offsets
        else:
            others = offsets if others is None else others + offsets
        stride *= shape[axis]
    return own if others is None else own + others


def _combine_into(target: Array, ufunc: np.ufunc, values: Array, dim: int, index: Array) -> Array:
    """`target` must be in row-major order."""
    flat_values = (values if values.shape == index.shape else np.broadcast_to(values, index.shape)).reshape(-1)
    combine_at(ufunc, target.reshape(-1), _places(target.shape, dim, index).reshape(-1), flat_values)
    return target


def _gathered(x: Array, dim: int, index: Array) -> Array:
    if index.size >= _WORTH_FLATTENING and x.flags.c_contiguous:
        return x.take(_places(x.shape, dim, index))
    return x[tuple(_key(x.ndim, dim, index))]


def _ungathered(values: Array, shape: Shape, dim: int, index: Array) -> Array:
    return _combine_into(np.zeros_like(values, shape=shape, order="C"), np.add, values, dim, index)


def gathering(name: str) -> Op:
    """An op `(x, dim, index)` that gathers, under the given name. No index is negative."""
    return Op(
        name,
        _gathered,
        x=lambda g, x_shape, dim, index: _ungather(g, x_shape, dim, index),
        linear=True,
        cost=lambda x, dim, index: x.size + 8 * index.size,
    )


gather_op: Op = gathering("gather")
_ungather: Op = Op(
    "gather_backward",
    _ungathered,
    values=lambda g, dim, index: gather_op(g, dim, index),
    linear=True,
    cost=lambda values, shape, *_: 8 * values.size + math.prod(shape),
)


def _scattered(x: Array, values: Array, accumulate: bool, dim: int, index: Array) -> Array:
    result = x.copy()
    if accumulate:
        return _combine_into(result, np.add, values, dim, index)
    result.reshape(-1)[_places(x.shape, dim, index)] = values
    return result


scatter_op: Op = Op(
    "scatter",
    _scattered,
    x=lambda g, accumulate, dim, index: g if accumulate else scatter_op(g, 0, False, dim, index),
    values=lambda g, dim, index: gather_op(g, dim, index),
    linear=True,
    cost=lambda x, values, accumulate, dim, index: x.size + 8 * index.size,
)


def _pairings(index: Array, shape: Shape, dim: int) -> list[Array]:
    """How to multiply up the values that go to one place, two at a time.

    Each round has two rows of positions in the last round's products, with -1 where a factor has no partner. After
    the rounds come the places of the last products.
    """
    places = _places(shape, dim, index).reshape(-1)
    factors = np.argsort(places)
    places = places[factors]
    ranks = np.arange(places.size, like=places) - np.searchsorted(places, places)
    rounds: list[Array] = []
    while not rounds or ranks.any():
        first = np.flatnonzero((ranks & 1) == 0)
        second = np.minimum(first + 1, ranks.size - 1)
        rounds.append(np.stack([factors[first], np.where(ranks[second] & 1, factors[second], -1)]))
        places, ranks, factors = places[first], ranks[first] >> 1, np.arange(first.size, like=first)
    return [*rounds, places]


_pair_up = MultiOp("scatter_reduce", _pairings)


def scatter_product(target: Tensor, values: Tensor, dim: int, index: Tensor) -> Tensor:
    """Made of plain products, so that nothing is divided and zeros are right at every order."""
    *rounds, places = _pair_up(index, target._data.shape, dim)
    factors, one = reshape(broadcast(values, index._data.shape), -1), target.new_ones(1)
    for pairs in rounds:
        first, second = indexing.take(cat([factors, one]), (True,), pairs).unbind()
        factors = first * second
    products = scatter_op(target.new_ones(target._data.size), factors, False, 0, places)
    return target * reshape(products, target._data.shape)


def _winners_share(g: Any, needs: Any, x: Any, values: Any, out: Any, keeps_x: Any, dim: int, index: Any) -> Any:
    g = widened(g)  # float16 cannot count past 2048
    x_wins, value_wins = (x == out) & keeps_x, values == gather_op(out, dim, index)
    share = g / np.maximum(scatter_op(cast(x_wins, g.dtype), cast(value_wins, g.dtype), True, dim, index), 1)
    return np.where(x_wins, share, 0), np.where(value_wins, gather_op(share, dim, index), 0)


def _scattered_extremes(x: Array, values: Array, keeps_x: Array, ufunc: Any, dim: int, index: Array) -> Array:
    start: Array = np.where(keeps_x, x, _scattered(x, values, False, dim, index))
    return _combine_into(start.copy(), ufunc, values, dim, index)


scatter_extreme = Op(
    "scatter_reduce",
    _scattered_extremes,
    inputs=("x", "values"),
    backward=_winners_share,
    cost=lambda x, values, *_: 32 * values.size + x.size,
)
