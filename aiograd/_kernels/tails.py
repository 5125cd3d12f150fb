"""Tail integrals of the gamma and beta densities, for a CDF and for how a quantile moves with a concentration.

As functions of `log(x)` and `logit(x)` both densities are smooth and log-concave. So one trapezoid rule, on nodes that
crowd towards the quantile and thin out along the tail, serves all concentrations, where a series would need as many
terms as the root of a large one. The tail taken is the one away from the bulk. All is in float64.
"""

from __future__ import annotations

import math

import numpy as np

from aiograd._kernels.special import lgamma, polygamma
from aiograd._kernels.tiles import blockwise
from aiograd._values.dtypes import Array

_PIECE = 256  # elements, each of which has about seventy nodes
_SPACING = 1 / 8
_FIRST_NODE = -3.5  # nearer to the quantile than float64 resolves
_REACH = 200  # widths, after which nothing is left of a tail that falls at the rate 1
_SLOWEST_FALL = 1e-150


def _nodes(slope: Array, curvature: Array, fall: Array) -> tuple[Array, Array]:
    """Distances from the quantile and their weights, along a new last axis.

    `slope` and `curvature` are the log-density's at the quantile, and `fall` is its slope far out.
    """
    slowest = float(np.where(fall > _SLOWEST_FALL, np.minimum(fall, 1), 1).min()) if fall.size else 1
    width = (1 / (1 + np.abs(slope) + np.sqrt(curvature)))[..., None]
    t = np.asarray(np.arange(_FIRST_NODE, math.log(_REACH / slowest), _SPACING), like=width)
    distances = width * np.exp(t - np.exp(-t))
    return distances, distances * (_SPACING * (1 + np.exp(-t)))


def _gamma_tail(a: Array, log_x: Array) -> tuple[Array, Array]:
    """Steps in `log(x)`, and the mass at each, relative to the density at `x`. Both are negative on the left."""
    x = np.exp(log_x)
    distances, weights = _nodes(a - x, x, a)
    side = np.where(x > a + 1, 1.0, -1.0)[..., None]
    steps = side * distances
    return steps, side * weights * np.exp(a[..., None] * steps - x[..., None] * np.expm1(steps))


def _log_gamma_slope(a: Array, log_x: Array) -> Array:
    steps, masses = _gamma_tail(a, log_x)
    return (masses * ((log_x - polygamma(a, 0))[..., None] + steps)).sum(-1)


def log_gamma_slope(a: Array, log_x: Array) -> Array:
    """The derivative by `a` of the logarithm of a standard gamma quantile."""
    return blockwise(_log_gamma_slope, a, log_x, elements=_PIECE)


def _gamma_cdf(a: Array, x: Array) -> Array:
    log_x = np.log(x)
    steps, masses = _gamma_tail(a, log_x)
    tail = masses.sum(-1) * np.exp(a * log_x - x - lgamma(a))
    return np.where(x == 0, 0, np.where(x == np.inf, 1, ((steps[..., 0] > 0) - tail).clip(0, 1)))


def gamma_cdf(a: Array, x: Array) -> Array:
    """The regularized lower incomplete gamma function."""
    return blockwise(_gamma_cdf, a, x, elements=_PIECE)


def _beta_logit_slope(a: Array, b: Array, logit: Array) -> Array:
    # The right tail of Beta(a, b) is the left one of Beta(b, a).
    is_right = logit > np.log((a + 1) / (b + 1))
    near: Array = np.where(is_right, b, a)
    far: Array = np.where(is_right, a, b)
    y = 1 / (1 + np.exp(np.where(is_right, logit, -logit)))
    distances, weights = _nodes(near * (1 - y) - far * y, (a + b) * y * (1 - y), near)
    shrink = np.log1p(y[..., None] * np.expm1(-distances))
    masses = weights * np.exp(-near[..., None] * distances - (a + b)[..., None] * shrink)
    score = polygamma(a + b, 0) - polygamma(a, 0) - np.logaddexp(0, -logit)
    total = (masses * (score[..., None] - shrink - distances * ~is_right[..., None])).sum(-1)
    return np.where(is_right, total, -total)


def beta_logit_slope(a: Array, b: Array, logit: Array) -> Array:
    """The derivative by `a` of the logit of a quantile of Beta(a, b)."""
    return blockwise(_beta_logit_slope, a, b, logit, elements=_PIECE)
