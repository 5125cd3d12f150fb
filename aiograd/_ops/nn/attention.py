"""Scaled dot-product attention.

The kernels go through the scores in tiles of whole rows, and the backward one computes them again, so the memory
that a node holds grows with the length of the sequence and not with its square.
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


def _weigh(scores: Array, causal: bool) -> Array:
    if not scores.size:
        return scores.copy()
    if causal:
        scores = blockwise(np.add, scores, _future(scores, *scores.shape[-2:]))
    return batchwise(_weigh_rows, scores.shape[:-1], 2 * _HOST_TILE // scores.shape[-1], scores)


_masked_softmax = Op(
    "safe_softmax",
    _weigh,
    scores=lambda g, out: softmax_rule(g, out, out.ndim - 1),
    fused=lambda g, needs, out: (softmax_grad(g, out, out.ndim - 1),),
    cost=lambda scores, causal: 3 * scores.size,
)


def attention_weights(query: Any, key: Any, mask: Any, causal: bool, scale: float) -> Any:
    """The weight of each key for each query, from Tensors or arrays. `mask`, if any, is added to the scores."""
    scores = matrix_product(query * scale, transposed(key))
    return _masked_softmax(scores if mask is None else scores + mask, causal)


def _tiles(query: Array, key: Array, mask: Array | None, causal: bool, scale: float) -> Iterator[tuple[Any, ...]]:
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
            into(scores, np.add, scores, mask[(*asking, visible)])
        if causal and numbers.start < visible.stop:
            shape = len(numbers), visible.stop - numbers.start  # earlier keys are visible to the whole tile
            if shape != future_shape:
                future, future_shape = _future(query, *shape), shape
            scores[..., numbers.start :] += future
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
    for asking, seen, _, weights in _tiles(query, key, mask, causal, scale):
        peaks[asking] = _peaks(weights)
        shares[asking] = _shares(_to_odds(weights, peaks[asking]))
        np.multiply(product(weights, value[seen]), shares[asking], out=result[asking])
    return result, peaks, shares


def _attend_rule(
    g: Any, needs: Any, query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: float
) -> list[Any]:
    weights = attention_weights(query, key, mask, causal, scale)
    score_grads = softmax_rule(matrix_product(g, transposed(value)), weights, weights.ndim - 1)
    return [
        matrix_product(score_grads, key) * scale if needs[0] else None,
        matrix_product(transposed(score_grads), query) * scale if needs[1] else None,
        matrix_product(transposed(weights), g) if needs[2] else None,
        score_grads if needs[3] else None,
    ]


def _attend_fused(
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
) -> list[Array | None]:
    shapes = query.shape, key.shape, value.shape, (*query.shape[:-1], key.shape[-2])
    grads = [zeros(g, *shape) if need else None for shape, need in zip(shapes, needs)]
    query_grad, key_grad, value_grad, mask_grad = grads
    for asking, seen, scaled, weights in _tiles(query, key, mask, causal, scale):
        _to_odds(weights, peaks[asking])
        upstream = g[asking] * shares[asking]  # which has fewer elements to scale than the weights
        if value_grad is not None:
            _add_to(value_grad[seen], product(transposed(weights), upstream))
        score_grads = product(upstream, transposed(value[seen]))
        means = np.einsum("...k,...k->...", score_grads, weights)[..., None] * shares[asking]
        into(score_grads, np.multiply, into(score_grads, np.subtract, score_grads, means), weights)
        if query_grad is not None:
            np.multiply(product(score_grads, key[seen]), scale, out=query_grad[asking])
        if key_grad is not None:
            _add_to(key_grad[seen], product(transposed(score_grads), scaled))
        if mask_grad is not None:
            copy_into(mask_grad[(*asking, seen[-1])], score_grads)
    return grads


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
    weights = attention_weights(widened(query), widened(key), mask, bool(is_causal), scale)
    return cast(matrix_product(dropout(weights, dropout_p), widened(value)), query._data.dtype)
