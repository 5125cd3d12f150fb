"""Scaled dot-product attention.

The kernels go through the scores in tiles of whole rows, and the backward one computes them again, so the memory
that a node holds grows with the length of the sequence and not with its square.

A hidden key has the weight 0, but 0 times NaN is NaN. So a kernel whose result is not finite computes it again
`strictly`, in a slower way that leaves out what is hidden.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import wrap
from aiograd._kernels.blas import product, product_cost
from aiograd._kernels.copying import copy_into, counting
from aiograd._kernels.masking import dropped
from aiograd._kernels.selecting import greatest
from aiograd._kernels.slabs import batchwise, empty, into, zeros
from aiograd._kernels.sums import row_peaks
from aiograd._kernels.tiles import LONG, blocks, blockwise
from aiograd._ops.choices import where
from aiograd._ops.core.arguments import check_broadcasts, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import WideOp, widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.nn.dropout import dropout
from aiograd._ops.products import matrix_product, transposed
from aiograd._ops.softmax import softmax_grad, softmax_rule
from aiograd._ops.views import expand, reshape, unsqueeze
from aiograd._values.dtypes import Array, DType, Shape, float32

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_HOST_TILE, _DEVICE_TILE = 1 << 16, 1 << 26  # scores
_FEWEST_ROWS = 64  # below this, products are slow
_ALL = slice(None)


def _future(like: Array, queries: int, keys: int) -> Array:
    """What hides from each query the keys that come after it. It may be shared, so it is never written to."""
    if type(like) is np.ndarray and queries * keys <= _HOST_TILE:
        return _small_future(like.dtype, queries, keys)
    hidden, seen = like.dtype.type(-np.inf), like.dtype.type(0)
    places = counting(keys, like), counting(queries, like)[:, None]
    return blockwise(lambda key, query: np.where(key > query, hidden, seen), *places)


@functools.lru_cache(8)
def _small_future(dtype: DType, queries: int, keys: int) -> Array:
    return np.triu(np.full((queries, keys), -np.inf, dtype), 1)


def _is_finite(x: Array) -> bool:
    return not x.size or bool(blockwise(np.isfinite, x).all())


def _hidden_by(scores: Array, mask: Array) -> Array:
    """Minus infinity wherever the mask is, whatever the score."""
    return blockwise(lambda score, mask: np.where(mask == -np.inf, -np.inf, score), scores, mask)


def _mixed(weights: Array, rows: Array) -> Array:
    """`weights @ rows`, to which a row with the weight 0 adds nothing, even if it is not finite."""
    plain: Array = matrix_product(weights, rows)
    if not plain.size or _is_finite(rows):
        return plain
    is_bad = ~np.isfinite(rows)
    meetings = matrix_product(blockwise(lambda x: (x != 0).astype(x.dtype), weights), is_bad.astype(rows.dtype))
    return np.where(meetings > 0, plain, matrix_product(weights, dropped(rows, is_bad)))


def _unless_unused(values: Any, g: Any) -> Any:
    """A query whose result was not used passes nothing back, even if it has seen a NaN."""
    is_unused = ~blockwise(lambda g: g != 0, g).any(-1, keepdims=True)
    return blockwise(lambda x, is_unused: dropped(x, is_unused & ~np.isfinite(x)), values, is_unused)


def _weight_grads(g: Any, weights: Any, rows: Any) -> Any:
    """Of `weights @ rows`, without the NaNs of hidden rows and unused queries."""
    grads = _unless_unused(_scores(g, rows), g)
    return blockwise(lambda grad, weight: dropped(grad, (weight == 0) & ~np.isfinite(grad)), grads, weights)


def _mix_rule(g: Any, needs: Any, weights: Any, rows: Any) -> list[Any]:
    weights = _unless_unused(weights, g)
    return [
        _weight_grads(g, weights, rows) if needs[0] else None,
        matrix_product(transposed(weights), g) if needs[1] else None,
    ]


def _mix_fused(g: Array, needs: Any, weights: Array, rows: Array) -> list[Any]:
    row_grads = matrix_product(transposed(weights), g) if needs[1] else None
    if not _is_finite(rows) or (needs[1] and not _is_finite(row_grads)):
        return _mix_rule(g, needs, weights, rows)
    return [matrix_product(g, transposed(rows)) if needs[0] else None, row_grads]


_mix: Op = Op(
    "attention_product",
    _mixed,
    inputs=("weights", "rows"),
    backward=_mix_rule,
    fused=_mix_fused,
    cost=lambda weights, rows: product_cost(2 * weights.size * rows.shape[-1], weights, rows),
)
_scores: Op = Op(
    "attention_product",
    lambda query, key: matrix_product(query, transposed(key)),
    query=lambda g, key: _mix(g, key),
    key=lambda g, query: _mix(transposed(g), query),
    cost=lambda query, key: product_cost(2 * query.size * key.shape[-2], query, key),
)


def _peaks(scores: Array) -> Array:
    """The largest score of each row, but finite, so that a row with every key hidden gets weights of 0."""
    rows = scores.reshape(-1, scores.shape[-1])
    peaks = row_peaks(rows) if rows.size <= LONG else greatest(rows, (1,), False)
    return np.maximum(peaks.reshape(*scores.shape[:-1], 1), np.finfo(scores.dtype).min)


def _shares(weights: Array) -> Array:
    """What makes each row sum to 1. Its peak has weight 1, so a smaller sum means that all keys are hidden."""
    return 1 / np.maximum(np.einsum("...k->...", weights), 1)[..., None]


def _weigh_rows(scores: Array) -> Array:
    weights = np.exp(scores - _peaks(scores))
    weights *= _shares(weights)
    return weights


def _weigh(scores: Array, mask: Array | None, causal: bool) -> Array:
    """`mask` has been added to the scores already."""
    if not scores.size:
        return scores.copy()
    future = _future(scores, *scores.shape[-2:]) if causal else None
    if future is not None:
        scores = blockwise(np.add, scores, future)
    weights = _weigh_in_pieces(scores)
    masks = [each for each in (mask, future) if each is not None]
    if masks and not _is_finite(weights[..., 0]):  # a row has NaN everywhere or nowhere
        return _weigh_in_pieces(functools.reduce(_hidden_by, masks, scores))
    return weights


def _weigh_in_pieces(scores: Array) -> Array:
    return batchwise(_weigh_rows, scores.shape[:-1], 2 * _HOST_TILE // scores.shape[-1], scores)


def _weigh_fused(g: Array, needs: Any, out: Array, mask_shape: Shape | None, causal: bool) -> tuple[Array]:
    if (causal or mask_shape is not None) and not _is_finite(out[..., :1]):
        out = _unless_unused(out, g)
    return (softmax_grad(g, out, out.ndim - 1),)


_masked_softmax = Op(
    "safe_softmax",
    _weigh,
    scores=lambda g, out: softmax_rule(g, _unless_unused(out, g), out.ndim - 1),
    fused=_weigh_fused,
    cost=lambda scores, *_: 3 * scores.size,
)


def attention_weights(query: Any, key: Any, mask: Any, causal: bool, scale: float) -> Any:
    """The weight of each key for each query, from Tensors or arrays. `mask`, if any, is added to the scores."""
    scores = _scores(query * scale, key)
    return _masked_softmax(scores if mask is None else scores + mask, mask, causal)


def attention_with_weights(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout_p: float
) -> tuple[Tensor, Tensor]:
    """Attention from whole arrays of weights, and those weights, which for float16 are float32."""
    weights = dropout(attention_weights(widened(query), widened(key), mask, causal, scale), dropout_p)
    return cast(_mix(weights, widened(value)), query._data.dtype), weights


def _add_mask(scores: Array, mask: Array, strictly: bool) -> None:
    into(scores, np.add, scores, mask)
    if strictly:
        copy_into(scores, _hidden_by(scores, mask))


def _tiles(
    query: Array, key: Array, mask: Array | None, causal: bool, scale: float, strictly: bool
) -> Iterator[tuple[Any, ...]]:
    """For each tile: the index of its queries, that of the keys they can see, the scaled queries, and the scores."""
    *batch, length, _ = query.shape
    keys, future, future_shape = key.shape[-2], None, None
    if mask is not None:
        mask = np.broadcast_to(mask, (*batch, length, keys))
    scores_each = _HOST_TILE if type(query) is np.ndarray else _DEVICE_TILE
    for block in blocks((*batch, length), max(_FEWEST_ROWS, scores_each // keys)):
        asking = block + (_ALL,) * (len(batch) + 1 - len(block))
        heads, rows = asking[:-1], asking[-1]
        numbers = range(*rows.indices(length))
        visible = slice(min(keys, numbers.stop) if causal else keys)
        seen = (*heads, visible)
        scaled = query[asking] * scale
        scores = product(scaled, transposed(key[seen]))
        if mask is not None:
            _add_mask(scores, mask[(*asking, visible)], strictly)
        if causal and numbers.start < visible.stop:
            shape = len(numbers), visible.stop - numbers.start  # earlier keys are visible to the whole tile
            if shape != future_shape:
                future, future_shape = _future(query, *shape), shape
            _add_mask(scores[..., numbers.start :], future, strictly)
        yield asking, seen, scaled, scores


def _to_odds(scores: Array, peaks: Array) -> Array:
    return into(scores, np.exp, into(scores, np.subtract, scores, peaks))


def _add_to(total: Array, term: Array) -> None:
    into(total, np.add, total, term)


def _attend(
    query: Array, key: Array, value: Array, mask: Array | None, causal: bool, scale: float
) -> tuple[Array, ...]:
    # Laid out like the queries, so that joining the heads again needs no copy.
    has_rows = query.strides[-1] == query.itemsize and 0 not in query.strides
    result = np.empty_like(query, shape=(*query.shape[:-1], value.shape[-1]), order="K" if has_rows else "C")
    peaks, shares = empty(query, 2, *query.shape[:-1], 1)
    for strictly, mix in (False, product), (True, _mixed):
        for asking, seen, _, weights in _tiles(query, key, mask, causal, scale, strictly):
            peaks[asking] = _peaks(weights)
            shares[asking] = _shares(_to_odds(weights, peaks[asking]))
            np.multiply(mix(weights, value[seen]), shares[asking], out=result[asking])
        if (mask is None and not causal) or _is_finite(result):
            break
    return result, peaks, shares


def _attend_rule(
    g: Any, needs: Any, query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: float
) -> list[Any]:
    weights = _unless_unused(attention_weights(query, key, mask, causal, scale), g)
    score_grads = softmax_rule(_weight_grads(g, weights, value), weights, weights.ndim - 1)
    return [
        _mix(score_grads, key) * scale if needs[0] else None,
        _mix(transposed(score_grads), query) * scale if needs[1] else None,
        matrix_product(transposed(weights), g) if needs[2] else None,
        score_grads if needs[3] else None,
    ]


def _tiled_grads(
    g: Array,
    needs: Any,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    causal: bool,
    scale: float,
    peaks: Array,
    shares: Array,
    strictly: bool,
) -> list[Array | None]:
    shapes = query.shape, key.shape, value.shape, (*query.shape[:-1], key.shape[-2])
    grads = [zeros(g, *shape) if need else None for shape, need in zip(shapes, needs)]
    query_grad, key_grad, value_grad, mask_grad = grads
    mix = _mixed if strictly else product
    for asking, seen, scaled, weights in _tiles(query, key, mask, causal, scale, strictly):
        is_unused = ~(g[asking] != 0).any(-1, keepdims=True) if strictly else None  # as in `_unless_unused`
        is_out = (weights == -np.inf) | is_unused if strictly else None
        _to_odds(weights, peaks[asking])
        upstream = g[asking] * shares[asking]  # which has fewer elements to scale than the weights
        if strictly:
            weights, upstream = dropped(weights, is_out), dropped(upstream, is_unused)
        if value_grad is not None:
            _add_to(value_grad[seen], mix(transposed(weights), upstream))
        score_grads = product(upstream, transposed(value[seen]))
        score_grads = dropped(score_grads, is_out) if strictly else score_grads
        means = np.einsum("...k,...k->...", score_grads, weights)[..., None] * shares[asking]
        into(score_grads, np.multiply, into(score_grads, np.subtract, score_grads, means), weights)
        score_grads = dropped(score_grads, is_out) if strictly else score_grads
        if query_grad is not None:
            np.multiply(mix(score_grads, key[seen]), scale, out=query_grad[asking])
        if key_grad is not None:
            _add_to(key_grad[seen], mix(transposed(score_grads), scaled))
        if mask_grad is not None:
            copy_into(mask_grad[(*asking, seen[-1])], score_grads)
    return grads


def _attend_fused(
    g: Array,
    needs: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    causal: bool,
    scale: float,
    peaks: Any,
    shares: Any,
) -> list[Array | None]:
    operands = g, needs, query, key, value, mask, causal, scale, peaks, shares
    grads = _tiled_grads(*operands, False)
    # Whatever spoils one of them also spoils those before it in this order.
    first = [grads[at] for at in (0, 1, 3, 2) if needs[at]][:1]
    return grads if (mask is None and not causal) or all(map(_is_finite, first)) else _tiled_grads(*operands, True)


def _cost(query: Array, key: Array, value: Array, *_: Any) -> float:
    scores: int = math.prod(query.shape[:-1]) * key.shape[-2]
    return product_cost(scores * (3 * key.shape[-1] + 2 * value.shape[-1]), query, key) + 4 * scores + 40_000


_attention = WideOp(
    "scaled_dot_product_attention",
    _attend,
    inputs=("query", "key", "value", "mask"),
    keeps=("peaks", "shares"),
    backward=_attend_rule,
    fused=_attend_fused,
    cost=_cost,
)
_OP = _attention.name


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Keys or values with each head repeated for its group of query heads."""
    *batch, own, length, width = tensor._data.shape
    if not own or heads % own:
        raise RuntimeError(f"{_OP}: with enable_gqa, the {own} heads of key and value must divide the query's {heads}")
    repeated = expand(unsqueeze(tensor, -3), (*batch, own, heads // own, length, width))
    return reshape(repeated, (*batch, heads, length, width))


def _common_batch(query: Tensor, key: Tensor, value: Tensor) -> Shape:
    q, k, v = shapes = [tensor._data.shape for tensor in (query, key, value)]
    if min(map(len, shapes)) >= 2 and q[-1] == k[-1] and k[-2] == v[-2]:
        try:
            return np.broadcast_shapes(q[:-2], k[:-2], v[:-2])
        except ValueError:
            pass
    raise RuntimeError(
        f"{_OP}: query, key and value have shapes {q}, {k} and {v}; they must be (..., queries, width), "
        "(..., keys, width) and (..., keys, any), with leading sizes that broadcast"
    )


def _additive(mask: Tensor, query: Tensor, scores: Shape) -> Tensor:
    data, dtype = data_of(mask, _OP, "attn_mask"), query._data.dtype
    check_broadcasts(_OP, "attn_mask", data.shape, scores)
    if data.dtype.kind == "b":
        return where(mask, wrap(np.zeros((), dtype), mask._device), -math.inf)
    if data.dtype not in (dtype, float32):
        raise RuntimeError(f"{_OP}: attn_mask must be bool or have the query's dtype, {dtype}; got {data.dtype}")
    return mask


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`. A query that may see no key gives zeros.

    Args:
        attn_mask: added to the scores; or, if bool, True for the keys that a query may see.
        is_causal: query `i` sees only keys `0` to `i`.
        scale: by default, one over the square root of the queries' width.
        enable_gqa: key and value may have fewer heads, in dimension -3, each shared by a group of query heads.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        float_data_of(tensor, _OP, name)
    check_same_dtype(_OP, query=query, key=key, value=value)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"{_OP}: dropout_p is a probability, so it must be between 0 and 1, got {dropout_p}")
    if enable_gqa and min(tensor._data.ndim for tensor in (query, key, value)) > 2:
        key, value = (_with_heads(tensor, query._data.shape[-3]) for tensor in (key, value))
    batch = _common_batch(query, key, value)
    query, key, value = (
        tensor if tensor._data.shape[:-2] == batch else expand(tensor, (*batch, -1, -1))
        for tensor in (query, key, value)
    )
    scores = (*query._data.shape[:-1], key._data.shape[-2])
    mask = None if attn_mask is None else _additive(attn_mask, query, scores)
    scale = 1 / math.sqrt(query._data.shape[-1] or 1) if scale is None else float(scale)
    if not dropout_p and 0 not in scores:
        return _attention(query, key, value, mask, bool(is_causal), scale)
    return attention_with_weights(query, key, value, mask, bool(is_causal), scale, dropout_p)[0]
