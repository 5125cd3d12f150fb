"""Gamma and Dirichlet draws with implicit gradients, and the gamma CDF. All take and give float64.

A draw moves with its concentration as the quantile that it is. Draws are logarithms, since at a small concentration
most values are below the least float.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels import special, tails
from aiograd._kernels.selecting import range_of
from aiograd._kernels.slabs import batchwise
from aiograd._ops.core.declare import Op
from aiograd._ops.random import drawn_from, seed_for
from aiograd._ops.special import lgamma
from aiograd._ops.views import broadcast_tensors
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_PIECE = 1 << 12  # elements


def _cost(concentration: Array, *others: Any) -> int:
    return 100_000 + 1_000 * int(concentration.size)


def _slope(name: str, kernel: Callable[[Array, Array], Array]) -> Op:
    """An op for rules. Without a rule of its own, a second derivative would silently lack a term."""

    def refuse(g: Any, needs: Any) -> NoReturn:
        raise NotImplementedError(f"{name}: the gradient by the concentration has no derivative; detach one of them")

    parameters = ("concentration", "at")
    return Op(f"{name}_backward", kernel, parameters=parameters, inputs=parameters, backward=refuse, cost=_cost)


def _log_of_draws(source: np.random.Generator, a: Array) -> Array:
    """Gamma(a) is Gamma(a + 1) times a uniform number to the power of 1 / a."""
    return np.log(source.standard_gamma(a + 1)) - source.standard_exponential(a.shape) / a


def _log_gammas(concentration: Array, seed: Array) -> Array:
    low, high = range_of(concentration) if concentration.size else (1, 1)
    if not 0 < low <= high < np.inf:
        raise RuntimeError(f"sample: concentrations must be positive and finite, got values from {low} to {high}")
    return drawn_from(seed, concentration, _log_of_draws)


_gamma_slope = _slope("standard_gamma", tails.log_gamma_slope)
_standard_gamma = Op(
    "standard_gamma",
    _log_gammas,
    concentration=lambda g, concentration, out: g * _gamma_slope(concentration, out),
    cost=_cost,
)


def log_standard_gamma(concentration: Tensor) -> Tensor:
    """The logarithms of gamma draws of rate 1."""
    return _standard_gamma(concentration, seed_for(concentration, None))


def _marginal_slopes(concentration: Array, log_weights: Array) -> Array:
    """Each share is a beta draw: its own weight against all the others."""
    peak = log_weights.max(-1, keepdims=True)
    is_peak = log_weights == peak
    is_peak &= is_peak.cumsum(-1) == 1
    # The others are summed apart from the largest, beside which they may all vanish.
    lesser = np.where(is_peak, -np.inf, log_weights)
    second = lesser.max(-1, keepdims=True)
    beside_peak = second + np.log(np.exp(lesser - second).sum(-1, keepdims=True))
    weights = np.exp(log_weights - peak)
    others = np.where(is_peak, beside_peak, peak + np.log(weights.sum(-1, keepdims=True) - weights))
    rest = concentration.sum(-1, keepdims=True) - concentration
    return tails.beta_logit_slope(concentration, rest, log_weights - others)


def _dirichlet_slopes(concentration: Array, log_weights: Array) -> Array:
    *batch, count = concentration.shape
    if count < 2:
        return np.zeros_like(concentration)
    if not batch:
        return _marginal_slopes(concentration, log_weights)
    return batchwise(_marginal_slopes, tuple(batch), max(1, _PIECE // count), concentration, log_weights)


_dirichlet_slope = _slope("dirichlet", _dirichlet_slopes)
_dirichlet = Op(
    "dirichlet",
    _log_gammas,
    concentration=lambda g, concentration, out: g * _dirichlet_slope(concentration, out),
    cost=_cost,
)


def dirichlet_logits(concentration: Tensor) -> Tensor:
    """Logits whose softmax over the last dimension is a Dirichlet draw. Only their differences mean anything.

    A concentration moves its own share as a beta quantile, and leaves the ratios of the other shares as they are.
    """
    return _dirichlet(concentration, seed_for(concentration, None))


def _density(a: Any, x: Any) -> Any:
    log_gamma = lgamma(a) if isinstance(a, TensorBase) else special.lgamma(a)  # type: ignore[arg-type]
    return np.exp((a - 1) * np.log(np.where((a == 1) & (x == 0), 1, x)) - x - log_gamma)


def _cdf_by_concentration(g: Any, a: Any, x: Any) -> Any:
    is_inside = (x != 0) & (x != np.inf)
    x = np.where(is_inside, x, 1)
    return np.where(is_inside, -g * x * _density(a, x) * _gamma_slope(a, np.log(x)), 0)


_gamma_cdf = Op(
    "gamma_cdf",
    tails.gamma_cdf,
    a=_cdf_by_concentration,
    x=lambda g, a, x: np.where(x == np.inf, 0, g * _density(a, x)),
    cost=_cost,
)


def gamma_cdf(concentration: Tensor, x: Tensor) -> Tensor:
    """The probability that a gamma draw of rate 1 is below `x`."""
    return _gamma_cdf(*broadcast_tensors(concentration, x))
