"""The formulas behind `kl_divergence`. Between families, most are a cross-entropy less the entropy of `p`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from aiograd._ops.choices import where
from aiograd._ops.copies import stack
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.nn.activations import logsigmoid
from aiograd._tensor import Tensor
from aiograd.distributions._composite import Independent, TransformedDistribution
from aiograd.distributions._discrete import Bernoulli, Categorical, OneHotCategorical, Poisson
from aiograd.distributions._distribution import Distribution
from aiograd.distributions._gamma_family import Beta, Dirichlet, Exponential, Gamma, log_beta, mean_log_shares
from aiograd.distributions._location_scale import LOG_ROOT_TWO_PI, Laplace, Normal, Uniform
from aiograd.distributions._multivariate_normal import MultivariateNormal, divided, log_determinant, squared_distance
from aiograd.distributions._operands import weighted_log
from aiograd.distributions.kl import kl_divergence, register_kl
from aiograd.distributions.utils import _sum_rightmost

F = TypeVar("F", bound=Callable[[Any, Any], Tensor])


def _for_pairs(sources: Sequence[type[Distribution]], targets: Sequence[type[Distribution]]) -> Callable[[F], F]:
    def register(formula: F) -> F:
        for pair in itertools.product(sources, targets):
            register_kl(*pair)(formula)
        return formula

    return register


def _check_events(p: Distribution, q: Distribution) -> None:
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence: the event shapes {tuple(p.event_shape)} and {tuple(q.event_shape)} differ")


def _infinite_where(is_outside: Tensor, divergence: Tensor) -> Tensor:
    return where(is_outside, math.inf, divergence)


@_for_pairs([Normal, Laplace], [Beta, Exponential, Gamma, Uniform])
@_for_pairs([Exponential, Gamma], [Beta, Uniform])
@_for_pairs([Poisson], [Bernoulli])
def _beyond_the_support(p: Distribution, q: Distribution) -> Tensor:
    return p.mean.new_full(broadcast_shape("kl_divergence", tuple(p.batch_shape), tuple(q.batch_shape)), math.inf)


def _outcomes(choice: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last dimension: the probabilities, which are truly 0, and the logarithms of the others."""
    probs, logits = choice.probs, choice.logits
    if isinstance(choice, Bernoulli):
        probs, logits = stack([1 - probs, probs], -1), logsigmoid(stack([-logits, logits], -1))
    is_impossible = probs == 0 if "probs" in choice._held else logits == -math.inf
    return probs, is_impossible, logits.masked_fill(logits == -math.inf, 0)


@register_kl(Bernoulli, Bernoulli)
@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _choices(p: Distribution, q: Distribution) -> Tensor:
    (probs, never_in_p, log_p), (others, never_in_q, log_q) = _outcomes(p), _outcomes(q)
    if probs.shape[-1] != others.shape[-1]:
        raise ValueError(f"kl_divergence: p has {probs.shape[-1]} categories, and q has {others.shape[-1]}")
    return where(never_in_p, 0, _infinite_where(never_in_q, probs * (log_p - log_q))).sum(-1)


@register_kl(Poisson, Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return weighted_log(p.rate, p.rate) - weighted_log(p.rate, q.rate) + q.rate - p.rate


@register_kl(Bernoulli, Poisson)
def _bernoulli_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - weighted_log(p.probs, q.rate) - p.entropy()


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return (ratio.square() - 1 + ((p.loc - q.loc) / q.scale).square()) / 2 - ratio.log()


@_for_pairs([Beta, Exponential, Gamma, Laplace, Uniform], [Normal])
def _to_normal(p: Distribution, q: Normal) -> Tensor:
    mean_square = p.variance + (p.mean - q.loc).square()
    return mean_square / (2 * q.variance) + q.scale.log() + LOG_ROOT_TWO_PI - p.entropy()


@register_kl(Laplace, Laplace)
def _laplaces(p: Laplace, q: Laplace) -> Tensor:
    gap, ratio = (p.loc - q.loc).abs(), p.scale / q.scale
    return gap / q.scale + ratio * (-gap / p.scale).exp() - 1 - ratio.log()


@register_kl(Normal, Laplace)
def _normal_laplace(p: Normal, q: Laplace) -> Tensor:
    gap = p.loc - q.loc
    z = gap / (math.sqrt(2) * p.scale)
    mean_distance = math.sqrt(2 / math.pi) * p.scale * (-z.square()).exp() + gap * z.erf()
    return mean_distance / q.scale + (2 * q.scale).log() - p.entropy()


@register_kl(Uniform, Uniform)
def _uniforms(p: Uniform, q: Uniform) -> Tensor:
    return _infinite_where((p.low < q.low) | (p.high > q.high), q.entropy() - p.entropy())


@register_kl(Beta, Uniform)
def _beta_uniform(p: Beta, q: Uniform) -> Tensor:
    return _infinite_where((q.low > 0) | (q.high < 1), q.entropy() - p.entropy())


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    """Of the part that is not negative, so that no NaN gets into a gradient."""
    start, end = low.clamp_min(0), high.clamp_min(0)
    return (weighted_log(end, end) - weighted_log(start, start)) / (high - low) - 1


def _mean_log(p: Beta | Exponential | Gamma | Uniform) -> Tensor:
    if isinstance(p, Uniform):
        return _mean_log_between(p.low, p.high)
    if isinstance(p, Beta):
        return mean_log_shares(p._dirichlet.concentration)[..., 0]
    return (p.concentration.digamma() if isinstance(p, Gamma) else -np.euler_gamma) - p.rate.log()


def _unless_negative(p: Distribution, divergence: Tensor) -> Tensor:
    return _infinite_where(p.low < 0, divergence) if isinstance(p, Uniform) else divergence


@_for_pairs([Beta, Exponential, Gamma, Uniform], [Exponential])
def _to_exponential(p: Distribution, q: Exponential) -> Tensor:
    return _unless_negative(p, q.rate * p.mean - q.rate.log() - p.entropy())


@_for_pairs([Beta, Exponential, Uniform], [Gamma])
def _to_gamma(p: Beta | Exponential | Uniform, q: Gamma) -> Tensor:
    a = q.concentration
    return _unless_negative(p, q.rate * p.mean - (a - 1) * _mean_log(p) - a * q.rate.log() + a.lgamma() - p.entropy())


@register_kl(Gamma, Gamma)
def _gammas(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * a.digamma() + (b.lgamma() - a.lgamma()) + a * (ratio - 1) - b * ratio.log()


@register_kl(Dirichlet, Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    _check_events(p, q)
    a, b = p.concentration, q.concentration
    return ((a - b) * mean_log_shares(a)).sum(-1) + (log_beta(b) - log_beta(a))


@register_kl(Beta, Beta)
def _betas(p: Beta, q: Beta) -> Tensor:
    return _dirichlets(p._dirichlet, q._dirichlet)


@register_kl(Uniform, Beta)
def _uniform_beta(p: Uniform, q: Beta) -> Tensor:
    mean_log_density = (
        (q.concentration1 - 1) * _mean_log(p)
        + (q.concentration0 - 1) * _mean_log_between(1 - p.high, 1 - p.low)
        - log_beta(q._dirichlet.concentration)
    )
    return _infinite_where((p.low < 0) | (p.high > 1), -mean_log_density - p.entropy())


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    _check_events(p, q)
    own, other = p._unbroadcasted_scale_tril, q._unbroadcasted_scale_tril
    mean_square = divided(other, own).square().sum((-2, -1)) + squared_distance(other, p.loc - q.loc)
    return (mean_square - p.event_shape[0]) / 2 + log_determinant(other) - log_determinant(own)


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError(
            f"kl_divergence: reinterpreted_batch_ndims must be the same, got {p.reinterpreted_batch_ndims} and "
            f"{q.reinterpreted_batch_ndims}"
        )
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise NotImplementedError(
            f"kl_divergence: the transforms and event shapes must be the same, got {p.transforms} on "
            f"{tuple(p.event_shape)} and {q.transforms} on {tuple(q.event_shape)}"
        )
    return kl_divergence(p.base_dist, q.base_dist)
