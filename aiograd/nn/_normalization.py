"""Normalisation layers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import ClassVar, Unpack

from aiograd._ops.core.arguments import as_ints, data_of
from aiograd._ops.core.inplace import check_writable, overwrite_together
from aiograd._ops.factories import ones, zeros
from aiograd._ops.nn.normalization import counted_batch_norm
from aiograd._tensor import Tensor
from aiograd._values.dtypes import int64
from aiograd.nn import functional as F
from aiograd.nn._module import Module
from aiograd.nn._weights import Placement, add_weight, fill_constant
from aiograd.nn.parameter import Parameter


class _Norm(Module):
    """Normalises, then scales and shifts by what it has learnt."""

    weight: Parameter | None
    bias: Parameter | None

    def __init__(self, shape: Sequence[int], scales: bool, shifts: bool, placement: Placement) -> None:
        super().__init__()
        add_weight(self, "weight", shape, placement, scales)
        add_weight(self, "bias", shape, placement, scales and shifts)
        _Norm.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Go back to scale 1 and shift 0."""
        fill_constant(1, self.weight)
        fill_constant(0, self.bias)


class LayerNorm(_Norm):
    """Mean 0 and variance 1 over the last dimensions, whose sizes are `normalized_shape`."""

    _shown = ("normalized_shape", "eps", "elementwise_affine", "bias")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        shape = as_ints((normalized_shape,), "LayerNorm", "normalized_shape")
        super().__init__(shape, elementwise_affine, bias, placement)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Root mean square 1 over the last dimensions, whose sizes are `normalized_shape`."""

    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        shape = as_ints((normalized_shape,), "RMSNorm", "normalized_shape")
        super().__init__(shape, elementwise_affine, False, placement)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Mean 0 and variance 1 within each sample's groups of channels."""

    _shown = ("num_groups", "num_channels", "eps", "affine", "bias")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: num_groups={num_groups} must divide num_channels={num_channels}")
        super().__init__((num_channels,), affine, bias, placement)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _RunningNorm(_Norm):
    """Its running statistics change together, once for each finite batch."""

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    _input_dims: ClassVar[tuple[int, ...]]
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _optional_keys = ("num_batches_tracked",)  # which many published files lack

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__((num_features,), affine, bias, placement)
        self.num_features, self.eps, self.momentum, self.affine = num_features, eps, momentum, affine
        self.track_running_stats = track_running_stats
        statistics = {
            "running_mean": zeros(num_features, **placement),
            "running_var": ones(num_features, **placement),
            "num_batches_tracked": zeros((), dtype=int64, device=placement.get("device")),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        starts = {self.running_mean: 0, self.running_var: 1, self.num_batches_tracked: 0}
        statistics = [tensor for tensor in starts if tensor is not None]
        for tensor in statistics:
            check_writable("reset_running_stats", tensor, False)
        overwrite_together("reset_running_stats", statistics, [starts[tensor] for tensor in statistics])

    def reset_parameters(self) -> None:
        """Go back to scale 1 and shift 0, and forget the batches seen so far."""
        super().reset_parameters()
        self.reset_running_stats()


class _BatchNorm(_RunningNorm):
    """It also counts the batches."""

    def forward(self, input: Tensor) -> Tensor:
        name = type(self).__name__
        if data_of(input, name).ndim not in self._input_dims:
            expected = " or ".join(map(str, self._input_dims))
            raise ValueError(
                f"{name}: the input must have {expected} dimensions, batch first, got {tuple(input.shape)}"
            )
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if self.training and not self.track_running_stats:
            mean = variance = count = None
        momentum = 0.0 if self.momentum is None and count is None else self.momentum
        from_batch, count = self.training or mean is None, count if self.training else None
        return counted_batch_norm(input, mean, variance, count, self.weight, self.bias, from_batch, momentum, self.eps)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (batch, channels[, length]); after `eval()`, by running statistics."""

    _input_dims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of (batch, channels, height, width); after `eval()`, by running statistics."""

    _input_dims = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of (batch, channels, depth, height, width); after `eval()`, by running statistics."""

    _input_dims = (5,)


class _InstanceNorm(_RunningNorm):
    """As in PyTorch, it counts no batches, so without a `momentum` its running statistics stay as they are."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias, **placement)

    def forward(self, input: Tensor) -> Tensor:
        name, (alone, batched) = type(self).__name__, self._input_dims
        shape = data_of(input, name).shape
        if len(shape) not in self._input_dims:
            raise ValueError(f"{name}: the input must have {batched} dimensions, or {alone} with no batch; got {shape}")
        if shape[-alone] != self.num_features:
            problem = (
                f"{name}: input of shape {shape} has {shape[-alone]} channels, but num_features={self.num_features}"
            )
            if self.affine or self.track_running_stats:
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=2)
        mean, variance = (self.running_mean, self.running_var) if self.track_running_stats else (None, None)
        options = self.training or mean is None, self.momentum or 0.0, self.eps
        batch = input if len(shape) == batched else input.unsqueeze(0)
        result = F.instance_norm(batch, mean, variance, self.weight, self.bias, *options)
        return result if len(shape) == batched else result.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of ([batch,] channels, length)."""

    _input_dims = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each sample of ([batch,] channels, height, width)."""

    _input_dims = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of ([batch,] channels, depth, height, width)."""

    _input_dims = (4, 5)
