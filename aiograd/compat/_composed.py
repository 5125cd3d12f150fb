"""Functions and layers that aiograd lacks, each a few of its ops. Their names and arguments are PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import aiograd
from aiograd import Tensor, linalg, nn
from aiograd.nn import functional as F
from aiograd.nn._stateless import OneInput


def _window(shape: Callable[..., Any]) -> Callable[..., Tensor]:
    def window(window_length: int, periodic: bool = True, *args: float, dtype: Any = None, **options: Any) -> Tensor:
        if window_length < 0:
            raise RuntimeError(f"aiograd: a window's length must be at least 0, got {window_length}")
        settings = {name: options.pop(name) for name in ("alpha", "beta") if name in options}
        values = shape(window_length + (periodic and window_length > 1), *args, **settings)[:window_length]
        return aiograd.tensor(values, dtype=dtype or aiograd.get_default_dtype(), **options)

    return window


def _hamming(length: int, alpha: float = 0.54, beta: float = 0.46) -> Any:
    return np.ones(1) if length == 1 else alpha + beta * (2 * np.hanning(length) - 1)


WINDOWS = {
    "bartlett_window": _window(np.bartlett),
    "blackman_window": _window(np.blackman),
    "hamming_window": _window(_hamming),
    "hann_window": _window(np.hanning),
    "kaiser_window": _window(lambda length, beta=12.0: np.kaiser(length, beta)),
}


def msort(input: Tensor) -> Tensor:
    return input.sort(0).values


def heaviside(input: Tensor, values: Tensor) -> Tensor:
    return aiograd.where(input == 0, values, (input > 0).to(input.dtype))


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    return tuple(indices.long() // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes))


def matrix_rank(A: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    values = linalg.eigvalsh(A.detach()).abs() if hermitian else linalg.svdvals(A.detach())
    if rtol is None:
        rtol = aiograd.where(aiograd.as_tensor(0 if atol is None else atol) > 0, 0, max(A.shape[-2:]))
        rtol = rtol.to(values) * aiograd.finfo(values.dtype).eps
    least: Tensor = (values.amax(-1) * rtol).clamp_min(0 if atol is None else atol)
    return (values > least[..., None]).sum(-1)


def svd_lowrank(A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None) -> tuple[Tensor, ...]:
    """The exact leading triples, which PyTorch's random method approximates."""
    left, values, right = linalg.svd(A if M is None else A - M, full_matrices=False)
    count = 6 if q is None else q
    return left[..., :count], values[..., :count], right.mT[..., :count]


def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> tuple[Tensor, ...]:
    return svd_lowrank(A, q, M=A.mean(-2, keepdim=True) if center else None)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    if input.ndim < 3:
        raise ValueError(f"aiograd's local_response_norm takes (batch, channels, ...), got shape {input.shape}")
    squares = F.pad(input.square().movedim(1, -1), (size // 2, (size - 1) // 2))
    return input / (k + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


class LocalResponseNorm(OneInput, function=local_response_norm):
    """Divides by a power of the mean square of `size` neighbouring channels (Krizhevsky et al.)."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__(size=size, alpha=alpha, beta=beta, k=k)


class ChannelShuffle(OneInput, function=channel_shuffle):
    """Takes a channel from each group in turn."""

    def __init__(self, groups: int) -> None:
        super().__init__(groups=groups)


class DataParallel(nn.Module):
    """With no accelerator to share a batch among, it calls `module`, as PyTorch's does."""

    def __init__(self, module: nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        super().__init__()
        self.module = module
        self.device_ids: list[int] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Runs a `MultiheadAttention` that has no parameters, only these tensors."""
    if static_k is not None or static_v is not None:
        raise NotImplementedError("aiograd's multi_head_attention_forward has no static_k or static_v; pass None")
    layer = nn.MultiheadAttention.__new__(nn.MultiheadAttention)
    nn.Module.__init__(layer)
    vars(layer).update(
        embed_dim=embed_dim_to_check,
        kdim=key.shape[-1],
        vdim=value.shape[-1],
        num_heads=num_heads,
        head_dim=embed_dim_to_check // num_heads,
        batch_first=False,
        add_zero_attn=add_zero_attn,
        dropout=dropout_p if training else 0.0,
        in_proj_weight=None if use_separate_proj_weight else in_proj_weight,
        q_proj_weight=q_proj_weight,
        k_proj_weight=k_proj_weight,
        v_proj_weight=v_proj_weight,
        in_proj_bias=in_proj_bias,
        bias_k=bias_k,
        bias_v=bias_v,
        out_proj=functools.partial(F.linear, weight=out_proj_weight, bias=out_proj_bias),
    )
    return layer.forward(query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
