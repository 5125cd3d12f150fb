"""Multi-head attention."""

from __future__ import annotations

import importlib
import math
from typing import Any, Unpack

from aiograd._ops.copies import cat
from aiograd._ops.core.arguments import data_of
from aiograd._ops.factories import full, zeros, zeros_like
from aiograd._ops.nn.attention import attention_with_weights
from aiograd._tensor import Tensor
from aiograd._values.dtypes import bool_
from aiograd.nn import functional as F
from aiograd.nn import init
from aiograd.nn._basic import Linear
from aiograd.nn._module import Module
from aiograd.nn._weights import Placement, add_weight, check_probability, fill_constant
from aiograd.nn.parameter import Parameter


class MultiheadAttention(Module):
    """Attention with several heads (Vaswani et al.), over (length, batch, features) unless `batch_first`."""

    in_proj_weight: Parameter | None  # for query, key and value together, if all three have the same width
    in_proj_bias: Parameter | None
    bias_k: Parameter | None
    bias_v: Parameter | None
    _shown = ("embed_dim", "num_heads", "dropout", "batch_first")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__()
        sizes = f"got embed_dim={embed_dim} and num_heads={num_heads}"
        if embed_dim < 1 or num_heads < 1:
            raise ValueError(f"MultiheadAttention: both sizes must be at least 1, {sizes}")
        if embed_dim % num_heads:
            raise AssertionError(f"MultiheadAttention: num_heads must divide embed_dim, {sizes}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout = check_probability(self, "dropout", dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        joint = self.kdim == self.vdim == embed_dim
        add_weight(self, "in_proj_weight", (3 * embed_dim, embed_dim), placement, joint)
        for role, width in zip("qkv", (embed_dim, self.kdim, self.vdim)):
            add_weight(self, f"{role}_proj_weight", (embed_dim, width), placement, not joint)
        add_weight(self, "in_proj_bias", (3 * embed_dim,), placement, bias)
        for name in ("bias_k", "bias_v"):
            add_weight(self, name, (1, 1, embed_dim), placement, add_bias_kv)
        self.out_proj = Linear(embed_dim, embed_dim, bias, **placement)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name in ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight", "bias_k", "bias_v"):
            if (parameter := getattr(self, name)) is not None:
                (init.xavier_uniform_ if name.endswith("weight") else init.xavier_normal_)(parameter)
        fill_constant(0, self.in_proj_bias, self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights if `need_weights`.

        A bool mask is True where attention is not allowed; a float mask is added to the scores. `key_padding_mask`
        has shape (batch, keys), and `attn_mask` (queries, keys) or (batch * heads, queries, keys). `is_causal`
        without an `attn_mask` hides later keys. A query that may see no key has weights of 0.
        """
        self._check_shapes(query, key, value)
        batched = query.ndim == 3
        q, k, v = (self._batch_major(part) for part in self._project(query, key, value))
        batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
        if is_causal and attn_mask is None:
            attn_mask = full((queries, keys), -math.inf, dtype=q.dtype, device=q.device).triu(1)
        mask = self._joint_mask(q, keys, batched, key_padding_mask, attn_mask)
        k, v = self._with_extra_keys(k, self.bias_k), self._with_extra_keys(v, self.bias_v)
        if mask is not None and k.shape[1] > keys:
            mask = F.pad(mask, (0, k.shape[1] - keys))
        q, k, v = (part.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for part in (q, k, v))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            mixed, weights = attention_with_weights(q, k, v, mask, False, 1 / math.sqrt(self.head_dim), dropout)
            weights = (weights.mean(1) if average_attn_weights else weights).to(q.dtype)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        if not batched:
            return self.out_proj(mixed[0].transpose(0, 1).flatten(1)), None if weights is None else weights[0]
        order, sizes = ((0, 2, 1, 3), (batch, queries)) if self.batch_first else ((2, 0, 1, 3), (queries, batch))
        return self.out_proj(mixed.permute(order).reshape(*sizes, self.embed_dim)), weights

    def _check_shapes(self, *inputs: Tensor) -> None:
        query, key, value = shapes = [data_of(part, "MultiheadAttention", "each input").shape for part in inputs]
        batch = 0 if self.batch_first else 1
        if not (
            {len(shape) for shape in shapes} in ({2}, {3})
            and (query[-1], key[-1], value[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and key[:-1] == value[:-1]
            and (len(query) == 2 or query[batch] == key[batch])
        ):
            layout = "(batch, length, width)" if self.batch_first else "(length, batch, width)"
            raise AssertionError(
                f"MultiheadAttention: query, key and value have shapes {query}, {key} and {value}; they must be "
                f"{layout} or (length, width), with widths {self.embed_dim}, {self.kdim} and {self.vdim}"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        joint, bias = self.in_proj_weight, self.in_proj_bias
        if joint is not None and query is key is value:
            return F.linear(query, joint, bias).chunk(3, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if joint is None else joint.chunk(3)
        return tuple(map(F.linear, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3)))

    def _batch_major(self, part: Tensor) -> Tensor:
        return part.unsqueeze(0) if part.ndim == 2 else part if self.batch_first else part.transpose(0, 1)

    def _with_extra_keys(self, part: Tensor, learnt: Tensor | None) -> Tensor:
        shape = (part.shape[0], 1, self.embed_dim)
        extras = [] if learnt is None else [learnt.expand(shape)]
        if self.add_zero_attn:
            extras.append(zeros(shape, dtype=part.dtype, device=part.device))
        return cat([part, *extras], 1) if extras else part

    def _joint_mask(
        self, q: Tensor, keys: int, batched: bool, padding: Tensor | None, pairs: Tensor | None
    ) -> Tensor | None:
        """What to add to scores of shape (batch, heads, queries, keys)."""
        batch, queries, heads = q.shape[0], q.shape[1], self.num_heads
        if padding is not None:
            padding = _additive("key_padding_mask", padding, q, [(batch, keys) if batched else (keys,)])
            padding = padding.reshape(batch, 1, 1, keys)
        if pairs is None:
            return padding
        pairs = _additive("attn_mask", pairs, q, [(queries, keys), (batch * heads, queries, keys)])
        pairs = pairs if pairs.ndim == 2 else pairs.reshape(batch, heads, queries, keys)
        return pairs if padding is None else pairs + padding


def _additive(name: str, mask: Tensor, like: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
    shape = data_of(mask, "MultiheadAttention", name).shape
    if shape not in shapes:
        error = RuntimeError if name == "attn_mask" else AssertionError
        raise error(f"MultiheadAttention: {name} must have shape {' or '.join(map(str, shapes))}, got {shape}")
    if mask.dtype == bool_:
        return zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise AssertionError(f"MultiheadAttention: {name} must be bool (True hides a key) or float, got {mask.dtype}")
    return mask.to(like.dtype)


def __getattr__(name: str) -> Any:
    """Released pickles look for the encoder here."""
    if name in ("TransformerEncoder", "TransformerEncoderLayer"):
        return getattr(importlib.import_module("aiograd.nn._transformer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
