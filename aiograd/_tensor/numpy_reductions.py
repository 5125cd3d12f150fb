"""Adapters for NumPy's reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from aiograd._ops import copies, ordering, reductions, scans, softmax, statistics
from aiograd._ops.checks import checked
from aiograd._ops.core.arguments import as_dim, as_dims
from aiograd._ops.core.operands import at_dim, promoted_tensors, with_size
from aiograd._ops.core.precision import in_float32
from aiograd._ops.products import grouped
from aiograd._tensor.numpy_dispatch import ADAPTERS, WITHOUT_GRADIENT, as_floats, as_operands, as_tensors, implements

WITHOUT_GRADIENT.update(
    (np.all, np.any, np.argmax, np.argmin, np.argpartition, np.argsort, np.argwhere, np.count_nonzero, np.digitize),
    (np.flatnonzero, np.lexsort, np.nanargmax, np.nanargmin, np.nonzero, np.searchsorted),
)


def _is_no_axis(axis: Any) -> bool:
    """To NumPy `()` is no dimension, but the ops take it for all."""
    return isinstance(axis, tuple) and not axis


def _reduced(op: Callable[..., Any], a: Any, axis: Any, keepdims: bool, **options: Any) -> Any:
    if _is_no_axis(axis):
        return op(a.unsqueeze(0), 0, **options)
    return op(a, axis, keepdim=bool(keepdims), **options)


def _accumulating(op: Callable[..., Any], default_axis: int | None = None) -> Callable[..., Any]:
    def adapter(a: Any, axis: Any = default_axis, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return _reduced(op, a, axis, keepdims, dtype=dtype)

    return adapter


def _picking(op: Callable[..., Any], default_axis: int | None = None) -> Callable[..., Any]:
    def adapter(a: Any, axis: Any = default_axis, *, keepdims: bool = False, dtype: Any = None) -> Any:
        return _reduced(op, a if dtype is None else a.to(dtype=dtype), axis, keepdims)

    return adapter


def _averaging(op: Callable[..., Any]) -> Callable[..., Any]:
    def adapter(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return _reduced(op, as_floats(a, dtype), axis, keepdims)

    return adapter


def _spreading(op: Callable[..., Any]) -> Callable[..., Any]:
    def adapter(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: Any = None
    ) -> Any:
        return _reduced(op, as_floats(a, dtype), axis, keepdims, correction=ddof if correction is None else correction)

    return adapter


def _running(op: Callable[..., Any], default_axis: int | None = None) -> Callable[..., Any]:
    def adapter(a: Any, axis: int | None = default_axis, dtype: Any = None) -> Any:
        return op(a.reshape(-1) if axis is None or not a.ndim else a, axis or 0, dtype=dtype)

    return adapter


def _passing_over_nan(op: Callable[..., Any], filler: float) -> Callable[..., Any]:
    def reduce(a: Any, dim: Any, keepdim: bool = False) -> Any:
        if a.dtype.kind != "f":
            return op(a, dim, keepdim)
        return op(a.masked_fill(a.isnan(), filler), dim, keepdim).masked_fill(a.isnan().all(dim, keepdim), np.nan)

    return reduce


def _range(a: Any, dim: Any, keepdim: bool = False) -> Any:
    return ordering.amax(a, dim, keepdim) - ordering.amin(a, dim, keepdim)


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    a, q = as_tensors(a, q)
    if method not in statistics.INTERPOLATIONS or q.ndim > 1 or not a.numel():
        return NotImplemented
    dims = () if _is_no_axis(axis) else as_dims(axis, a.ndim, "np.quantile")
    others = [dim for dim in range(a.ndim) if dim not in dims]
    found = statistics.quantile(grouped(as_floats(a), others, dims), q, 1, interpolation=method)
    kept = [1 if dim in dims else size for dim, size in enumerate(a.shape) if keepdims or dim in others]
    return found.reshape([*q.shape, *kept])


@implements(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _quantile(a, as_tensors(q, a)[0].double() / 100, axis, method=method, keepdims=keepdims)


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantile(a, 0.5, axis, method="midpoint", keepdims=keepdims)


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    if weights is None:
        return NotImplemented
    x, weights = as_tensors(x, weights)
    return statistics.bincount(x, weights, minlength)


ADAPTERS.update(
    {
        np.sum: _accumulating(reductions.sum),
        np.nansum: _accumulating(reductions.nansum),
        np.prod: _accumulating(reductions.prod),
        np.mean: _averaging(reductions.mean),
        np.nanmean: _averaging(reductions.nanmean),
        np.var: _spreading(reductions.var),
        np.std: _spreading(reductions.std),
        np.max: _picking(ordering.amax),
        np.amax: _picking(ordering.amax),
        np.min: _picking(ordering.amin),
        np.amin: _picking(ordering.amin),
        np.nanmax: _picking(_passing_over_nan(ordering.amax, -np.inf)),
        np.nanmin: _picking(_passing_over_nan(ordering.amin, np.inf)),
        np.ptp: _picking(_range),
        np.cumsum: _running(scans.cumsum),
        np.cumprod: _running(scans.cumprod),
        (np.add, "reduce"): _accumulating(reductions.sum, 0),
        (np.multiply, "reduce"): _accumulating(reductions.prod, 0),
        (np.maximum, "reduce"): _picking(ordering.amax, 0),
        (np.minimum, "reduce"): _picking(ordering.amin, 0),
        (np.logaddexp, "reduce"): _picking(softmax.logsumexp, 0),
        (np.add, "accumulate"): _running(scans.cumsum, 0),
        (np.multiply, "accumulate"): _running(scans.cumprod, 0),
        (np.maximum, "accumulate"): lambda a, axis=0: ordering.cummax(a, axis).values,
        (np.minimum, "accumulate"): lambda a, axis=0: ordering.cummin(a, axis).values,
    }
)


def _check_weights(totals: Any) -> None:
    if not totals.all():
        raise ZeroDivisionError("np.average: the weights add up to 0, so they cannot be normalised")


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = as_tensors(a, weights)
    if weights.shape != a.shape:
        if not isinstance(axis, int | np.integer) or weights.shape != (a.shape[axis],):
            return NotImplemented
        weights = weights.reshape(-1, *(1,) * (a.ndim - 1 - axis % a.ndim)).expand(a.shape)

    def weighted(a: Any, weights: Any) -> Any:
        total = np.sum(weights, axis, keepdims=keepdims)
        checked(total, _check_weights)
        return np.sum(a * weights, axis, keepdims=keepdims) / total

    return in_float32(weighted, a, weights)


@implements(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return ordering.sort(a.reshape(-1) if axis is None else a, axis or 0).values


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n == 0:
        return a
    shape = list(np.shape(a))
    shape[axis] = 1
    parts = promoted_tensors("np.diff", *as_operands(*(part for part in (prepend, a, append) if part is not None)))
    return scans.diff(copies.cat([part if part.ndim else part.expand(shape) for part in parts], axis), n, axis)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights, dx = as_operands(y, dx)
    if x is not None:
        heights, places = as_tensors(y, x)
        dx = scans.diff(places, 1, 0 if places.ndim == 1 else axis)
        dx = dx.reshape(with_size((1,) * heights.ndim, axis % heights.ndim, len(dx))) if places.ndim == 1 else dx
    dim = as_dim(axis, heights.ndim, "np.trapezoid")
    return ((heights[at_dim(dim, slice(1, None))] + heights[at_dim(dim, slice(-1))]) * dx).sum(axis) / 2


@implements(np.cov)
def _cov(m: Any, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    return statistics.cov(m if rowvar else m.T, correction=int(not bias) if ddof is None else ddof)


@implements(np.corrcoef)
def _corrcoef(x: Any, *, rowvar: bool = True) -> Any:
    return statistics.corrcoef(x if rowvar else x.T)
