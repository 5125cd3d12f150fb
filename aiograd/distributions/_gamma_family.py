"""The gamma distribution, its special cases, and the shares of a sum of its draws."""

from __future__ import annotations

from collections.abc import Sequence

from aiograd._ops.choices import where
from aiograd._ops.copies import stack
from aiograd._ops.core.precision import in_float32, widened
from aiograd._ops.factories import eye
from aiograd._ops.gamma import dirichlet_logits, gamma_cdf, log_standard_gamma
from aiograd._ops.inspecting import finfo
from aiograd._ops.views import broadcast_tensors
from aiograd._tensor import Tensor
from aiograd._values.dtypes import float64
from aiograd.distributions import constraints
from aiograd.distributions._distribution import Family, parameter
from aiograd.distributions._operands import as_floats, weighted_log


class Exponential(Family):
    """The wait for an event that comes at `rate`."""

    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    rate = parameter()

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self._hold(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.rate.reciprocal()

    @property
    def mode(self) -> Tensor:
        return self.rate.new_zeros(self._batch_shape)

    @property
    def stddev(self) -> Tensor:
        return self.rate.reciprocal()

    @property
    def variance(self) -> Tensor:
        return self.rate.reciprocal().square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rate = self.rate
        return -(-self._uniform(sample_shape, float64)).log1p().to(rate.dtype) / rate

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Gamma(Family):
    """The gamma distribution, whose mean is `concentration / rate`."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    concentration = parameter()
    rate = parameter()

    def __init__(self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self._hold(validate_args, concentration=concentration, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp_min(0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        concentration = self.concentration
        standard = log_standard_gamma(concentration.double().expand(self._extended_shape(sample_shape))).exp()
        value = standard.to(concentration.dtype) / self.rate
        return value.clamp_min(finfo(value.dtype).tiny)  # so that its log_prob is finite

    def log_prob(self, value: Tensor) -> Tensor:
        a, rate = self.concentration, self.rate
        _, value = as_floats("Gamma", rate, self._checked(value))
        return a * rate.log() + weighted_log(a - 1, value) - rate * value - a.lgamma()

    def cdf(self, value: Tensor) -> Tensor:
        scaled = self.rate * self._checked(value)
        return gamma_cdf(self.concentration.double(), scaled.double()).to(scaled.dtype)

    def entropy(self) -> Tensor:
        a = self.concentration.double()  # the terms nearly cancel where it is large
        return (a + a.lgamma() + (1 - a) * a.digamma()).to(self.concentration.dtype) - self.rate.log()


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal draws."""

    arg_constraints = {"df": constraints.positive}

    def __init__(self, df: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(as_floats("Chi2", df)[0] / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return 2 * self.concentration


def log_beta(concentration: Tensor) -> Tensor:
    """The logarithm of the area under a Dirichlet's unnormalized density."""
    return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


def mean_log_shares(concentration: Tensor) -> Tensor:
    return concentration.digamma() - concentration.sum(-1, keepdim=True).digamma()


class Dirichlet(Family):
    """Vectors of shares that sum to 1, in proportion to the last dimension of `concentration` on average."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True
    concentration = parameter(event_dim=1)

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        (concentration,) = as_floats("Dirichlet", concentration)
        if not concentration.ndim:
            raise ValueError("Dirichlet: concentration needs a dimension for the shares, got a single number")
        self._held = {"concentration": concentration}
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return in_float32(lambda a: a / a.sum(-1, keepdim=True), self.concentration)

    @property
    def mode(self) -> Tensor:
        a = widened(self.concentration)
        excess, is_hollow = (a - 1).clamp_min(0), (a < 1).all(-1, keepdim=True)
        corner = eye(1, a.shape[-1], dtype=a.dtype, device=a.device)[0]  # there, the density is infinite at each
        shares = excess / excess.sum(-1, keepdim=True).masked_fill(is_hollow, 1)
        return where(is_hollow, corner, shares).to(self.concentration.dtype)

    @property
    def variance(self) -> Tensor:
        a: Tensor = widened(self.concentration)
        total = a.sum(-1, keepdim=True)
        return (a * (total - a) / (total.square() * (total + 1))).to(self.concentration.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        a = self.concentration
        shares = dirichlet_logits(a.double().expand(self._extended_shape(sample_shape))).softmax(-1)
        limits = finfo(a.dtype)
        return shares.to(a.dtype).clamp(limits.tiny, 1 - limits.eps / 2)  # so that its log_prob is finite

    def log_prob(self, value: Tensor) -> Tensor:
        a = self.concentration
        _, value = as_floats("Dirichlet", a, self._checked(value))
        return weighted_log(a - 1, value).sum(-1) - log_beta(a)

    def entropy(self) -> Tensor:
        a = self.concentration.double()  # the terms nearly cancel where it is large
        return (log_beta(a) - ((a - 1) * mean_log_shares(a)).sum(-1)).to(self.concentration.dtype)


class Beta(Family):
    """A share from 0 to 1, which `concentration1` draws towards 1 and `concentration0` towards 0."""

    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval
    has_rsample = True
    concentration1 = parameter()
    concentration0 = parameter()

    def __init__(
        self, concentration1: Tensor | float, concentration0: Tensor | float, validate_args: bool | None = None
    ) -> None:
        one, zero = as_floats("Beta", concentration1, concentration0)
        # Copies, as in PyTorch, where an old policy thus keeps its values.
        self._hold(validate_args, concentration1=one.clone(), concentration0=zero.clone())

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(stack(broadcast_tensors(self.concentration1, self.concentration0), -1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0].contiguous()

    def log_prob(self, value: Tensor) -> Tensor:
        _, value = as_floats("Beta", self.concentration1, self._checked(value))
        return self._dirichlet.log_prob(stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()
