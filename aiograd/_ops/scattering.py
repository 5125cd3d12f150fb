"""The ops behind gather and scatter. They check nothing: the input has a dimension, and the indices are in range."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from aiograd._kernels.adding_at import add_in_float32, combine_at, is_half
from aiograd._kernels.copying import copied, copy_into, counting, flat, zeros
from aiograd._kernels.lines import scanned
from aiograd._kernels.masking import chosen, masked
from aiograd._kernels.selecting import SCATTERED, range_of
from aiograd._kernels.tiles import blockwise, is_long, spans_of
from aiograd._ops.choices import masked_fill_op
from aiograd._ops.copies import concatenate
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.core.operands import with_size
from aiograd._ops.core.precision import WideOp, widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.views import broadcast
from aiograd._values.dtypes import Array, Shape, int64

_WORTH_FLATTENING = 1024  # indices


def _key(ndim: int, dim: int, index: Array) -> list[Array]:
    """`index` for one of `ndim` dimensions, and each of its entries' own position for the others.

    The index has as many dimensions, or lacks that one.
    """
    key = [np.arange(size, like=index).reshape(size, *(1,) * after) for after, size in enumerate(index.shape[::-1])]
    key.reverse()
    key[dim : dim + (index.ndim == ndim)] = [index]
    return key


def places_of(shape: Shape, dim: int, index: Array) -> Array:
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


def _addressed(x: Array, dim: int, index: Array) -> Iterable[tuple[Array, tuple[Array, ...], Any]]:
    """What `index` names, in pieces: a part of `x`, a key into that, and the place in `index` that it is for."""
    if is_long(index, SCATTERED):
        return _addressed_in_pieces(x, dim, index)
    if x.flags.c_contiguous:
        return [(x.reshape(-1), (places_of(x.shape, dim, index),), ...)]
    return [(x, tuple(_key(x.ndim, dim, index)), ...)]


def _addressed_in_pieces(x: Array, dim: int, index: Array) -> Iterator[tuple[Array, tuple[Array, ...], Any]]:
    for span in spans_of(index.shape, SCATTERED):
        starts = [part.start or 0 for part in span]
        starts[dim : dim + (index.ndim == x.ndim)] = [0]
        if x.flags.c_contiguous:
            yield x.reshape(-1)[np.ravel_multi_index(starts, x.shape) :], (places_of(x.shape, dim, index[span]),), span
        else:
            yield x[tuple([slice(start, None) for start in starts])], tuple(_key(x.ndim, dim, index[span])), span


def scatter_into(target: Array, values: Any, ufunc: np.ufunc | None, dim: int, index: Array) -> Array:
    """For kernels: write `values` where `index` says, or with `ufunc` combine them with what is there."""
    if ufunc is np.add and is_half(target):
        named = tuple(_key(target.ndim, dim, index))
        add_in_float32(lambda wide, values: scatter_into(wide, values, ufunc, dim, index), target, named, values)
        return target
    shape = getattr(values, "shape", ())
    if (is_spread := shape or ufunc is not None) and shape != index.shape:
        values = np.broadcast_to(values, index.shape)
    for part, key, span in _addressed(target, dim, index):
        piece = values[span] if is_spread else values
        if ufunc is None:
            part[key] = piece
        elif len(key) == 1:  # NumPy's quick loop is for flat indices only
            combine_at(ufunc, part, (key[0].reshape(-1),), piece.reshape(-1))
        else:
            combine_at(ufunc, part, key, piece)
    return target


def _gathered(x: Array, dim: int, index: Array) -> Array:
    if is_long(index, SCATTERED):
        result = np.empty(index.shape, x.dtype)
        for part, key, span in _addressed_in_pieces(x, dim, index):
            if len(key) == 1 and part.flags.c_contiguous:
                part.take(key[0], None, result[span], "wrap")  # to check the indices, NumPy would make a copy
            else:
                result[span] = part[key]
        return result
    if index.size >= _WORTH_FLATTENING and x.flags.c_contiguous:
        return x.take(places_of(x.shape, dim, index))
    return x[tuple(_key(x.ndim, dim, index))]


def _ungathered(values: Array, shape: Shape, dim: int, index: Array) -> Array:
    return scatter_into(zeros(values, shape), values, np.add, dim, index)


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
    return scatter_into(copied(x), values, np.add if accumulate else None, dim, index)


scatter_op: Op = Op(
    "scatter",
    _scattered,
    x=lambda g, accumulate, dim, index: g if accumulate else scatter_op(g, 0, False, dim, index),
    values=lambda g, dim, index: gather_op(g, dim, index),
    linear=True,
    cost=lambda x, values, accumulate, dim, index: x.size + 8 * index.size,
)


def _ranks(places: Array) -> Array:
    """For each entry, how many of the same come directly before it."""
    positions, starts = counting(places.size, places), zeros(places, places.shape)
    copy_into(starts[1:], blockwise(lambda at, a, b: at * (a != b), positions[1:], places[1:], places[:-1]))
    return blockwise(np.subtract, positions, scanned(np.maximum, starts, 0, int64))


def _meetings(index: Array, shape: Shape, dim: int) -> tuple[Array, Array, Array, Array]:
    """The index's entries, sorted by the place that they name: where each was in the flattened index, its place, and
    the `_ranks` of those places from the start and from the end."""
    others = places_of(shape, dim, np.zeros_like(index, shape=with_size(index.shape, dim, 1)))
    step = math.prod(shape[dim + 1 :])
    places = flat(blockwise(lambda own, others: own * step + others, index, others))
    order = np.argsort(places).astype(int64, copy=False)
    places = _gathered(places, 0, order)
    return order, places, _ranks(places), _ranks(places[::-1])


_meet = MultiOp("scatter_reduce", _meetings)


def _times_where(own: Any, other: Any, rank: Any, reach: int) -> Any:
    return own * np.where(rank >= reach, other, 1)


def _running_products(factors: Any, ranks: Any, longest: int) -> Any:
    """Of each factor and the `ranks` before it, by doubling the reach."""
    reach = 1
    while reach < min(longest, len(factors)):
        further = blockwise(_times_where, factors[reach:], factors[:-reach], ranks[reach:], reach)
        factors, reach = concatenate(0, factors[:reach], further), 2 * reach
    return factors


def _products_before(factors: Any, ranks: Any, longest: int) -> Any:
    shifted = blockwise(lambda factor, rank: np.where(rank > 0, factor, 1), factors[:-1], ranks[1:])
    return _running_products(concatenate(0, np.ones_like(factors[:1]), shifted), ranks, longest)


def _times_others(g: Any, values: Any, order: Any, places: Any, ranks: Any, later: Any, longest: int) -> Any:
    """Nothing is divided, so that zeros are right at every order."""
    factors = gather_op(values.reshape(-1), 0, order)
    before, after = _products_before(factors, ranks, longest), _products_before(np.flip(factors), later, longest)
    ordered = blockwise(lambda g, a, b: g * (a * b), gather_op(g.reshape(-1), 0, places), before, np.flip(after))
    return _ungather(ordered, order.shape, 0, order).reshape(values.shape)


def _products_rule(g: Any, values: Any, shape: Shape, dim: int, index: Any) -> Any:
    order, places, ranks, later = _meet(index, shape, dim)
    return _times_others(g, values, order, places, ranks, later, index.shape[dim])


def _products_rule_by_need(g: Array, needs: Any, values: Array, shape: Shape, dim: int, index: Array) -> list[Array]:
    """Stops doubling once the most that meet in a place are within reach."""
    order, places, ranks, later = _meetings(index, shape, dim)
    longest = int(range_of(ranks)[1]) + 1 if ranks.size else 0
    return [_times_others(g, values, order, places, ranks, later, longest)]


def _products_at(values: Array, shape: Shape, dim: int, index: Array) -> Array:
    result = copy_into(np.empty_like(values, shape=shape, order="C"), values.dtype.type(1))
    if type(values) is np.ndarray:
        return scatter_into(result, values, np.multiply, dim, index)
    order, places, ranks, later = _meetings(index, shape, dim)  # a GPU has no atomic product
    is_last = later[::-1] == 0
    products = _running_products(values.reshape(-1)[order], ranks, index.shape[dim])
    result.reshape(-1)[places[is_last]] = products[is_last]
    return result


_products = WideOp(
    "scatter_reduce",
    _products_at,
    values=_products_rule,
    fused=_products_rule_by_need,
    cost=lambda values, shape, *_: 100_000 + 200 * values.size + math.prod(shape),
)


def scatter_product(target: Any, values: Any, dim: int, index: Any) -> Any:
    return target * _products(broadcast(values, tuple(index.shape)), tuple(target.shape), dim, index)


def _winners_share(g: Any, needs: Any, x: Any, values: Any, out: Any, keeps_x: Any, dim: int, index: Any) -> Any:
    g = widened(g)  # float16 cannot count past 2048
    x_wins = blockwise(lambda x, out, keeps: (x == out) & keeps, x, out, keeps_x)
    value_wins = blockwise(np.equal, values, gather_op(out, dim, index))
    winners = scatter_op(cast(x_wins, g.dtype), cast(value_wins, g.dtype), True, dim, index)
    share = blockwise(lambda g, winners: g / np.maximum(winners, 1), g, winners)
    return blockwise(masked, share, x_wins), blockwise(masked, gather_op(share, dim, index), value_wins)


def _scattered_extremes(x: Array, values: Array, keeps_x: Array, ufunc: Any, dim: int, index: Array) -> Array:
    start = blockwise(chosen, keeps_x, x, _scattered(x, values, False, dim, index))
    return scatter_into(start, values, ufunc, dim, index)


_extremes = Op(
    "scatter_reduce",
    _scattered_extremes,
    inputs=("x", "values"),
    backward=_winners_share,
    cost=lambda x, values, *_: 32 * values.size + x.size,
)


def scatter_reduced(target: Any, values: Any, dim: int, index: Any, reduce: str, include_self: bool) -> Any:
    """`scatter_reduce`, of Tensors or of arrays."""
    keeps_self = broadcast(np.ones_like(index, bool, shape=()), tuple(target.shape))
    if not include_self:
        keeps_self = scatter_op(keeps_self, False, False, dim, index)
    if reduce in ("amax", "amin"):
        return _extremes(target, values, keeps_self, np.maximum if reduce == "amax" else np.minimum, dim, index)
    if reduce == "prod":
        return scatter_product(_unless_kept(target, keeps_self, np.ones_like), values, dim, index)
    result = scatter_op(_unless_kept(widened(target), keeps_self, np.zeros_like), widened(values), True, dim, index)
    if reduce == "mean":
        counts = scatter_op(cast(keeps_self, int64), np.ones_like(index, shape=()), True, dim, index)
        result = result / counts if result.dtype.kind == "f" else result // counts
    return cast(result, target.dtype)


def _unless_kept(target: Any, keeps: Any, filler_like: Any) -> Any:
    return masked_fill_op(~keeps, filler_like(target, shape=()), target)
