"""Derivatives and integrals of sampled functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiograd._graph.base import TensorBase
from aiograd._ops.copies import cat
from aiograd._ops.core.arguments import Dims, as_dim, as_dims, as_ints, data_of
from aiograd._ops.core.operands import at_dim, broadcast_shape, takes_axis
from aiograd._ops.core.promotion import promote
from aiograd._ops.scans import diff

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _part(tensor: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return tensor[at_dim(axis % tensor.ndim, slice(start, stop))]


def _steps(op: str, coordinates: Tensor, samples: Tensor, axis: int) -> Tensor:
    """The distances between a vector's coordinates, shaped to go along `axis` of the samples."""
    shape, length = coordinates._data.shape, samples.shape[axis]
    if shape != (length,):
        raise RuntimeError(
            f"{op}: dimension {axis} has {length} samples, so it needs {length} coordinates; got {shape}"
        )
    steps = diff(coordinates)
    return steps.reshape(len(steps), *(1,) * (samples.ndim - 1 - axis))


def _slopes(samples: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    if samples.shape[axis] <= edge_order:
        raise RuntimeError(
            f"gradient: edge_order={edge_order} needs {edge_order + 1} samples, but dimension {axis} of shape "
            f"{tuple(samples.shape)} has fewer; leave it out of dim"
        )
    if isinstance(spacing, TensorBase) and spacing._data.ndim:
        steps = _steps("gradient", spacing, samples, axis)  # type: ignore[arg-type]
        secants, before, after = diff(samples, 1, axis) / steps, steps[:-1], steps[1:]
        inner = (_part(secants, axis, None, -1) * after + _part(secants, axis, 1, None) * before) / (before + after)
        first, last = _part(secants, axis, None, 1), _part(secants, axis, -1, None)
    else:
        inner = (_part(samples, axis, 2, None) - _part(samples, axis, None, -2)) / (2 * spacing)
        first, last = (diff(_part(samples, axis, *ends), 1, axis) / spacing for ends in ((None, 2), (-2, None)))
    if edge_order == 2:  # on a parabola, a secant's slope is the mean of those at its ends
        first, last = 2 * first - _part(inner, axis, None, 1), 2 * last - _part(inner, axis, -1, None)
    return cat([first, inner, last], axis)


@takes_axis
def gradient(
    input: Tensor, *, spacing: float | Sequence[float | Tensor] | None = None, dim: Dims = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """Estimates of the slope along each `dim`, from central differences, and one-sided ones at the ends.

    `spacing` is the distance between samples, or a list with a distance or a vector of coordinates for each `dim`.
    """
    ndim = data_of(input, "gradient").ndim
    if edge_order not in (1, 2):
        raise RuntimeError(f"gradient: edge_order must be 1 or 2, got {edge_order!r}")
    as_dims(dim, ndim, "gradient")  # which refuses a repeated one
    axes = (
        range(ndim) if dim is None else [as_dim(each, ndim, "gradient") for each in as_ints((dim,), "gradient", "dim")]
    )
    if axes and not ndim:
        raise IndexError("gradient: a 0-d tensor has no dimension to go along; pass at least two samples")
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(axes)
    if len(spacings) != len(axes):
        raise RuntimeError(f"gradient: spacing has {len(spacings)} entries for {len(axes)} dimensions; give one each")
    (samples,) = promote("gradient", input, to_float=True)
    return tuple(_slopes(samples, axis, each, edge_order) for axis, each in zip(axes, spacings))


def _areas(op: str, y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> tuple[Tensor, int]:
    """Of each trapezoid, and their dimension, counted from the end."""
    data = data_of(y, op, "y")
    if x is not None and dx is not None:
        raise TypeError(f"{op}: got both x, the coordinates, and dx, their distance; pass one")
    if not data.ndim:
        raise IndexError(f"{op}: a 0-d tensor has no dimension to integrate along; use .unsqueeze(0) first")
    if data.dtype.kind == "b":
        raise RuntimeError(f"{op}: y is a bool tensor; convert it with .float()")
    axis = as_dim(dim, data.ndim, op) - data.ndim
    if x is None:
        steps: Any = 1.0 if dx is None else dx
    elif data_of(x, op, "x").ndim == 1:
        steps = _steps(op, x, y, axis + data.ndim)
    else:
        broadcast_shape(op, data.shape, x._data.shape)
        if x.ndim < -axis or x.shape[axis] != data.shape[axis]:
            raise RuntimeError(f"{op}: x of shape {x._data.shape} needs a coordinate for each sample of {data.shape}")
        steps = diff(x, 1, axis)
    (y,) = promote(op, y, to_float=True) if x is None or x.dtype.kind != "f" else promote(op, y, x)[:1]
    return (_part(y, axis, None, -1) + _part(y, axis, 1, None)) * steps / 2, axis


@takes_axis
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """The integral along `dim` by the trapezoidal rule, of samples at `x`, or `dx` (by default 1) apart."""
    areas, axis = _areas("trapezoid", y, x, dx, dim)
    return areas.sum(axis)


@takes_axis
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """`trapezoid` up to each sample after the first."""
    areas, axis = _areas("cumulative_trapezoid", y, x, dx, dim)
    return areas.cumsum(axis)
