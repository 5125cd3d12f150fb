"""Families on the real line that shift and stretch one shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from aiograd._ops.choices import where
from aiograd._ops.copies import stack
from aiograd._ops.factories import full_like
from aiograd._ops.gamma import dirichlet_logits
from aiograd._ops.inspecting import finfo
from aiograd._tensor import Tensor
from aiograd._values.dtypes import float64
from aiograd.distributions import constraints
from aiograd.distributions._distribution import Family, parameter
from aiograd.distributions.constraints import Constraint
from aiograd.distributions.utils import _standard_normal

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class _Centred(Family):
    """A family that is symmetric about `loc`."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    loc = parameter()
    scale = parameter()

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _standardized(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale


class Normal(_Centred):
    """The Gaussian with mean `loc` and standard deviation `scale`."""

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self._hold(validate_args, loc=loc, scale=scale)

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        loc = self.loc
        return loc + self.scale * _standard_normal(self._extended_shape(sample_shape), loc.dtype, loc.device)

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardized(value).square() - self.scale.log() - LOG_ROOT_TWO_PI

    def cdf(self, value: Tensor) -> Tensor:
        return 0.5 * (self._standardized(value) * -math.sqrt(0.5)).erfc()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (2 * value - 1).erfinv() * math.sqrt(2)

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + LOG_ROOT_TWO_PI)


class Laplace(_Centred):
    """A density that falls by a factor of e with each `scale` of distance from `loc`."""

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self._hold(validate_args, loc=loc, scale=scale)

    @property
    def stddev(self) -> Tensor:
        return math.sqrt(2) * self.scale

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        signed = (2 * self._uniform(sample_shape, float64) - 1).clamp_min(finfo(float64).eps - 1)
        loc = self.loc
        return loc + self.scale * _laplace_quantile(signed).to(loc.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardized(value).abs() - (2 * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        z = self._standardized(value)
        tail = 0.5 * where(z < 0, z, -z).exp()  # `abs` would have no slope at the centre
        return where(z < 0, tail, 1 - tail)

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * _laplace_quantile(2 * value - 1)

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


def _laplace_quantile(signed: Tensor) -> Tensor:
    """From `2 * probability - 1`."""
    is_left = signed < 0
    depth = where(is_left, signed, -signed).log1p()
    return where(is_left, depth, -depth)


class StudentT(_Centred):
    """Student's t with `df` degrees of freedom, stretched by `scale` and moved to `loc`."""

    arg_constraints = {"df": constraints.positive, **_Centred.arg_constraints}
    df = parameter()

    def __init__(
        self,
        df: Tensor | float,
        loc: Tensor | float = 0.0,
        scale: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self._hold(validate_args, df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def variance(self) -> Tensor:
        df = self.df
        finite = self.scale.square() * df / (df - 2).masked_fill(df <= 2, 1)
        return finite.masked_fill(df <= 2, math.inf).masked_fill(df <= 1, math.nan)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        # t * t / df is the odds of a Beta(1 / 2, df / 2) draw, so t moves with df as a quantile does.
        df = self.df.double().expand(self._extended_shape(sample_shape))
        above, below = dirichlet_logits(stack([full_like(df, 0.5), df / 2], -1)).unbind(-1)
        size = ((above - below + df.log()) / 2).exp()
        standard = where(self._uniform(sample_shape, float64) < 0.5, -size, size)
        return self.loc + self.scale * standard.to(self.df.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        z, df = self._standardized(value), self.df
        return -(df + 1) / 2 * (z.square() / df).log1p() - _log_t_area(df.double()).to(df.dtype) - self.scale.log()

    def entropy(self) -> Tensor:
        df = self.df.double()
        standard = (df + 1) / 2 * (((df + 1) / 2).digamma() - (df / 2).digamma()) + _log_t_area(df)
        return standard.to(self.df.dtype) + self.scale.log()


def _log_t_area(df: Tensor) -> Tensor:
    """Its terms nearly cancel at a large `df`, so give it float64."""
    return (math.pi * df).log() / 2 + (df / 2).lgamma() - ((df + 1) / 2).lgamma()


class Uniform(Family):
    """An even density from `low` up to but without `high`."""

    has_rsample = True
    low = parameter()
    high = parameter()

    def __init__(self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None) -> None:
        self._hold(validate_args, low=low, high=high)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def stddev(self) -> Tensor:
        return (self.high - self.low) / math.sqrt(12)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        value = self.icdf(self._uniform(sample_shape, self.low.dtype))
        return where(value < self.high, value, self.low)  # rounding can carry a draw up to the open end

    def log_prob(self, value: Tensor) -> Tensor:
        is_inside = (self.low <= self._checked(value)) & (self.high > value)
        entropy = self.entropy()
        return is_inside.to(entropy.dtype).log() - entropy

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()
