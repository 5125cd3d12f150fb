"""Layer, RMS, group, instance and batch normalization: one op, which differs only in the axes that it averages over."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._atomic import LOCK
from aiograd._graph.base import requires_grad
from aiograd._kernels.blas import row_products
from aiograd._kernels.slabs import empty, into, slabs, zeros
from aiograd._kernels.sums import FAR_FROM_ZERO, MOST_IN_ORDER, column_sums, may_hold, row_sums, sums
from aiograd._kernels.tiles import LONG
from aiograd._ops.copies import clone, detach
from aiograd._ops.core.arguments import as_int, as_ints, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.core.inplace import update_together
from aiograd._ops.core.operands import count_over
from aiograd._ops.core.precision import WideOp, widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.unary import sqrt
from aiograd._ops.views import reshape, shaped
from aiograd._values.dtypes import Array, Shape, float16, float32
from aiograd._values.interrupt import uninterrupted
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _summed(axes: Shape, *factors: Array) -> Array:
    """The sum of one array or of a product of two, over `axes`, which stay with size 1."""
    shape, every = factors[0].shape, list(range(factors[0].ndim))
    if len(factors) == 1:
        if len(shape) == 2 and len(axes) == 1:
            return row_sums(factors[0])[:, None] if axes[0] else column_sums(factors[0])[None]
        return sums(factors[0], axes, True)
    if (0 in axes and shape[0] > MOST_IN_ORDER) or factors[0].size > LONG:
        return sums(into(empty(factors[0], *shape), np.multiply, *factors), axes, True)
    if len(shape) == 2 and axes == (1,) and type(factors[0]) is np.ndarray:
        return row_products(*factors)[:, None]
    # einsum needs no temporary for the product, but adds in order.
    operands = [part for factor in factors for part in (factor, every)]
    total = np.einsum(*operands, [axis for axis in every if axis not in axes])
    return total.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])


def _slabs(x: Array, axes: Shape) -> Iterable[tuple[slice, ...]]:
    """Cuts that leave each set of averaged elements whole: by sample, or for batch statistics by channel."""
    if 0 not in axes:
        return ((rows,) for rows in slabs(x))
    if math.prod(x.shape[2:]) < 64:  # a channel's elements would lie too far apart
        return [(slice(None),)]
    return ((slice(None), channels) for channels in slabs(x.swapaxes(0, 1)))


def _part(parameter: Array, x: Array, slab: tuple[slice, ...]) -> Array:
    """What a slab needs of a weight or bias, which broadcasts against `x` and has no batch axis."""
    return parameter[slab[1:]] if parameter.ndim == x.ndim - 1 else parameter


def _center_into(out: Array, x: Array, axes: Shape, centered: bool) -> tuple[Array, Array]:
    """Writes `x` less its mean; gives the mean and the variance."""
    count = count_over(x.shape, axes)
    mean = _summed(axes, x) / count if centered else 0.0
    into(out, np.subtract, x, mean)
    variance = _summed(axes, out, out) / count
    if centered and may_hold(is_far := mean * mean > variance * FAR_FROM_ZERO**2):
        return mean + _center_again(out, axes, is_far), _summed(axes, out, out) / count
    return mean, variance


def _center_again(deviations: Array, axes: Shape, wanted: Array) -> Array:
    """Takes out, and gives, the mean that rounding has left in them."""
    error = np.where(wanted, _summed(axes, deviations) / count_over(deviations.shape, axes), 0)
    into(deviations, np.subtract, deviations, error)
    return error


def _normalize(
    x: Array, weight: Array | None, bias: Array | None, axes: Shape, eps: float, centered: bool
) -> tuple[Array, ...]:
    result = empty(x, *x.shape)
    means, scales = empty(x, 2, *[1 if axis in axes else size for axis, size in enumerate(x.shape)])
    for slab in _slabs(x, axes):
        out = result[slab]
        means[slab], variance = _center_into(out, x[slab], axes, centered)
        into(out, np.multiply, out, np.divide(1, np.sqrt(variance + eps), out=scales[slab]))
        if weight is not None:
            into(out, np.multiply, out, _part(weight, x, slab))
        if bias is not None:
            into(out, np.add, out, _part(bias, x, slab))
    return result, means, scales


def _normalize_rule(g: Any, needs: Any, x: Any, weight: Any, axes: Shape, eps: float, centered: bool) -> list[Any]:
    def less_mean(values: Any) -> Any:
        return values - np.mean(values, axes, keepdims=True) if centered else values

    deviation = less_mean(less_mean(x))  # the second takes out the rounding error of the first
    scale = 1 / np.sqrt(np.mean(deviation * deviation, axes, keepdims=True) + eps)
    unit, x_grad = deviation * scale, None
    if needs[0]:
        unit_grad = g if weight is None else g * weight
        x_grad = (less_mean(unit_grad) - unit * np.mean(unit_grad * unit, axes, keepdims=True)) * scale
    return [x_grad, g * unit if needs[1] else None, g if needs[2] else None]


def _normalize_fused(
    g: Array, needs: Any, x: Array, weight: Any, bias_shape: Any, axes: Shape, centered: bool, means: Any, scales: Any
) -> list[Array | None]:
    count, shape = count_over(x.shape, axes), bias_shape if weight is None else weight.shape
    shared = () if shape is None else (0, *(axis for axis, size in enumerate(shape, 1) if size == 1))
    x_grad = empty(x, *x.shape) if needs[0] else None
    weight_grad, bias_grad = (zeros(x, *shape) if need else None for need in needs[1:])
    has_far = centered and may_hold(is_far := np.abs(means * scales) > FAR_FROM_ZERO)
    for slab in _slabs(x, axes):
        upstream = g[slab]
        unit = into(empty(x, *upstream.shape), np.subtract, x[slab], means[slab])
        if has_far:
            _center_again(unit, axes, is_far[slab])
        into(unit, np.multiply, unit, scales[slab])
        if weight_grad is not None:
            total = _part(weight_grad, x, slab)
            into(total, np.add, total, _summed(shared, upstream, unit)[0])
        if bias_grad is not None:
            total = _part(bias_grad, x, slab)
            into(total, np.add, total, _summed(shared, upstream)[0])
        if x_grad is not None:
            grad = into(x_grad[slab], np.multiply, upstream, 1 if weight is None else _part(weight, x, slab))
            into(unit, np.multiply, unit, _summed(axes, grad, unit) / count)
            if centered:
                into(grad, np.subtract, grad, _summed(axes, grad) / count)
            into(grad, np.subtract, grad, unit)
            into(grad, np.multiply, grad, scales[slab])
    return [x_grad, weight_grad, bias_grad]


def _normalization(name: str, node: str) -> Op:
    return WideOp(
        name,
        _normalize,
        node=node,
        inputs=("x", "weight", "bias"),
        keeps=("means", "scales"),
        backward=_normalize_rule,
        fused=_normalize_fused,
        cost=lambda x, *_: 4 * x.size + 30_000,
    )


_layer_norm = _normalization("layer_norm", "NativeLayerNormBackward0")
_rms_norm = _normalization("rms_norm", "RmsNormBackward0")
_group_norm = _normalization("group_norm", "NativeGroupNormBackward0")
_batch_norm = _normalization("batch_norm", "NativeBatchNormBackward0")


def _parameter(op: str, name: str, parameter: Tensor | None, input: Tensor, wanted: Shape, shape: Shape) -> Any:
    """An optional tensor that must have shape `wanted`, reshaped to `shape`. float16 input takes float32 too."""
    if parameter is None:
        return None
    actual = data_of(parameter, op, name).shape
    if actual != wanted:
        raise RuntimeError(
            f"{op}: for input of shape {input._data.shape}, {name} must have shape {wanted}, got {actual}"
        )
    dtypes = input._data.dtype, parameter._data.dtype
    if dtypes[0] != dtypes[1] and dtypes != (float16, float32):
        check_same_dtype(op, input=input, **{name: parameter})
    return shaped(parameter, shape)


def _normalize_rows(
    op: Op, input: Tensor, sizes: int | Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    shape, last = float_data_of(input, op.name).shape, as_ints((sizes,), op.name, "normalized_shape")
    if not last or shape[-len(last) :] != last:
        raise RuntimeError(f"{op.name}: normalized_shape {last} must be the last sizes of the input's shape, {shape}")
    rows = math.prod(shape[: -len(last)]), math.prod(last)
    weight = _parameter(op.name, "weight", weight, input, last, rows[1:])
    bias = _parameter(op.name, "bias", bias, input, last, rows[1:])
    return shaped(op(shaped(input, rows), weight, bias, (1,), float(eps), op is not _rms_norm), shape)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Bring the last dimensions, those of `normalized_shape`, to mean 0 and variance 1; then scale and shift."""
    return _normalize_rows(_layer_norm, input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Bring the last dimensions, those of `normalized_shape`, to a mean square of 1; then scale."""
    if eps is None:
        eps = float(np.finfo(np.promote_types(float_data_of(input, "rms_norm").dtype, np.float32)).eps)
    return _normalize_rows(_rms_norm, input, normalized_shape, weight, None, eps)


def _batch_channels_rest(op: str, input: Tensor) -> tuple[int, int, int]:
    shape = float_data_of(input, op).shape
    if len(shape) < 2:
        raise RuntimeError(f"{op}: input must have the shape (batch, channels, ...), got {shape}; use .unsqueeze(0)")
    return shape[0], shape[1], math.prod(shape[2:])


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Bring each group of channels of each sample to mean 0 and variance 1; then scale and shift each channel."""
    op = "group_norm"
    batch, channels, rest = _batch_channels_rest(op, input)
    if as_int(num_groups, op, "num_groups") < 1 or channels % num_groups:
        raise RuntimeError(f"{op}: num_groups must divide the input's {channels} channels, got {num_groups}")
    groups = num_groups, channels // num_groups
    weight = _parameter(op, "weight", weight, input, (channels,), (*groups, 1))
    bias = _parameter(op, "bias", bias, input, (channels,), (*groups, 1))
    grouped = reshape(input, (batch, *groups, rest))
    return reshape(_group_norm(grouped, weight, bias, (2, 3), float(eps), True), input._data.shape)


def _channel_moments(x: Array) -> Array:
    """The mean and the unbiased variance of each channel."""
    moments, count = empty(x, 2, 1, x.shape[1], 1), count_over(x.shape, (0, 2))
    for slab in _slabs(x, (0, 2)):
        moments[0][slab], moments[1][slab] = _center_into(np.empty_like(x[slab]), x[slab], (0, 2), True)
    moments[1] *= count / (count - 1)
    return moments[:, 0, :, 0]


_moments = Op("batch_norm", _channel_moments)


def _blended(mean: Array, variance: Array, moments: Array, momentum: float | None, *count: Array) -> tuple[Array, ...]:
    """The statistics with one more batch in them; as they were, if that would make a finite one non-finite."""
    share = 1 / (count[0] + 1) if momentum is None else momentum
    old = np.stack([mean, variance]).astype(moments.dtype)
    new = old * (1 - share) + moments * share
    means, variances = new[0].astype(mean.dtype), new[1].astype(variance.dtype)
    is_sound = np.isfinite(moments).all() & (np.isfinite(np.stack([means, variances])) >= np.isfinite(old)).all()
    return np.where(is_sound, means, mean), np.where(is_sound, variances, variance), *(n + is_sound for n in count)


_blend = MultiOp("batch_norm", _blended)


def _with_batch(*operands: Any) -> Sequence[Tensor]:
    mean, variance, *count, moments, momentum = operands
    return _blend(mean, variance, moments, momentum, *count)


def _track(op: str, statistics: Sequence[Tensor], moments: Tensor, momentum: float | None) -> None:
    if current_mode().records and any(map(requires_grad, statistics)):
        raise RuntimeError(f"{op}: a running statistic requires grad, but training overwrites it; detach it")
    update_together(op, statistics, _with_batch, moments, momentum if momentum is None else float(momentum))


def _channel_parameters(
    op: str, input: Tensor, mean: Tensor | None, variance: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The weight and the bias as columns, once all four are checked."""
    channels = input._data.shape[1]
    named = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
    shapes = (channels,), (channels,), (channels, 1), (channels, 1)
    *_, weight, bias = (_parameter(op, name, named[name], input, (channels,), to) for name, to in zip(named, shapes))
    if (mean is None) != (variance is None):
        raise ValueError(f"{op}: only one of running_mean and running_var was given; pass both or neither")
    return weight, bias


def _by_running_statistics(
    op: str,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if running_mean is None:
        raise RuntimeError(f"{op}: outside of training it needs running_mean and running_var; got None")
    with uninterrupted(), LOCK:  # both from between the same two batches
        mean, variance = clone(running_mean), widened(running_var) + eps
    column = x._data.shape[1], 1
    mean, variance = reshape(mean, column), reshape(variance, column)
    scale = (1 if weight is None else widened(weight)) / sqrt(variance)
    result = (widened(x) - mean) * scale
    return cast(result if bias is None else result + bias, x._data.dtype)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Bring each channel to mean 0 and variance 1; then scale and shift it.

    In training the statistics are the batch's, and the running ones move towards them, in place, by `momentum`.
    A batch whose statistics are not finite leaves them as they are. Outside of training the running ones are used.
    """
    return counted_batch_norm(input, running_mean, running_var, None, weight, bias, training, momentum, eps)


def counted_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    count: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """`batch_norm` that also counts the batch, in the same write. Without `momentum`, all batches weigh the same."""
    op, shape = "batch_norm", float_data_of(input, "batch_norm").shape
    if not input._data.size and len(shape) == 1:
        return clone(input)
    batch, channels, rest = _batch_channels_rest(op, input)
    weight, bias = _channel_parameters(op, input, running_mean, running_var, weight, bias)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"{op}: eps must be positive (outside of training, 0 will do), got {eps}")
    x = shaped(input, (batch, channels, rest))
    if not training:
        return shaped(_by_running_statistics(op, x, running_mean, running_var, weight, bias, eps), shape)
    if batch * rest == 1:
        raise ValueError(f"{op}: input of shape {shape} has one value a channel, too few to train on; use a batch")
    result = _batch_norm(x, weight, bias, (0, 2), float(eps), True)
    if running_mean is not None and running_var is not None and x._data.size:
        counts = () if count is None else (count,)
        _track(op, (running_mean, running_var, *counts), _moments(widened(detach(x))), momentum)
    elif count is not None:
        count.add_(1)
    return shaped(result, shape)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Bring each channel of each sample to mean 0 and variance 1; then scale and shift it.

    Running statistics move towards the mean of the samples' own, as in `batch_norm`. Without `use_input_stats`,
    they are used instead.
    """
    op, shape = "instance_norm", data_of(input, "instance_norm").shape
    batch, channels, rest = _batch_channels_rest(op, input)
    weight, bias = _channel_parameters(op, input, running_mean, running_var, weight, bias)
    if not use_input_stats:
        x = shaped(input, (batch, channels, rest))
        return shaped(_by_running_statistics(op, x, running_mean, running_var, weight, bias, float(eps)), shape)
    if rest == 1:
        raise ValueError(f"{op}: input of shape {shape} has one value a channel of a sample, too few to normalize")
    x = reshape(input, (batch, channels, 1, rest))
    weight, bias = (None if each is None else reshape(each, (channels, 1, 1)) for each in (weight, bias))
    result = _group_norm(x, weight, bias, (2, 3), float(eps), True)
    if running_mean is not None and running_var is not None and x._data.size:
        moments = _moments(reshape(widened(detach(x)), (1, batch * channels, rest)))
        _track(op, (running_mean, running_var), reshape(moments, (2, batch, channels)).mean(1), momentum)
    return reshape(result, shape)
