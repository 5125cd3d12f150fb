"""Distributions that are made of others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from aiograd._ops.core.operands import broadcast_shape
from aiograd._tensor import Tensor
from aiograd.autograd.grad_mode import no_grad
from aiograd.distributions import constraints
from aiograd.distributions._discrete import Categorical
from aiograd.distributions._distribution import Distribution
from aiograd.distributions._location_scale import Normal
from aiograd.distributions._validation import require
from aiograd.distributions.constraints import Constraint
from aiograd.distributions.transforms import ComposeTransform, ExpTransform, Transform
from aiograd.distributions.utils import _sum_rightmost


def _check_kind(owner: object, argument: str, value: object, kind: type[Distribution] = Distribution) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{type(owner).__name__}: {argument} must be a {kind.__name__}, got {type(value).__name__}")


class Independent(Distribution):
    """Another distribution, with its last batch dimensions counted as part of the event: `log_prob` sums over them."""

    arg_constraints: dict[str, Constraint] = {}

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        _check_kind(self, "base_distribution", base_distribution)
        batch = base_distribution.batch_shape
        if not 0 <= reinterpreted_batch_ndims <= len(batch):
            raise ValueError(
                f"Independent: reinterpreted_batch_ndims must be from 0 to {len(batch)} for the batch shape "
                f"{tuple(batch)}, got {reinterpreted_batch_ndims}"
            )
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        cut = len(batch) - reinterpreted_batch_ndims
        super().__init__(batch[:cut], batch[cut:] + base_distribution.event_shape, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        result, count = self._resized(batch_shape, _instance), self.reinterpreted_batch_ndims
        result.base_dist = self.base_dist.expand(result.batch_shape + self.event_shape[:count])
        result.reinterpreted_batch_ndims = count
        return result

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.base_dist.has_rsample

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        return not self.reinterpreted_batch_ndims and self.base_dist.has_enumerate_support

    @constraints.dependent_property()
    def support(self) -> Constraint:
        base, count = self.base_dist.support, self.reinterpreted_batch_ndims
        return constraints.independent(base, count) if count else base

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._lacks("enumerate_support over several dimensions; use that of base_dist")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"


class MixtureSameFamily(Distribution):
    """A draw from one component, along the components' last batch dimension, which a `Categorical` chooses."""

    arg_constraints: dict[str, Constraint] = {}

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        _check_kind(self, "mixture_distribution", mixture_distribution, Categorical)
        _check_kind(self, "component_distribution", component_distribution)
        weights, components = tuple(mixture_distribution.param_shape), tuple(component_distribution.batch_shape)
        if weights[-1:] != components[-1:] or any(
            a != b and 1 not in (a, b) for a, b in zip(weights[::-1], components[::-1])
        ):
            raise ValueError(
                f"MixtureSameFamily: the weights' shape {weights} and the components' batch shape {components} must "
                "end in the same size, and broadcast"
            )
        shape = broadcast_shape("MixtureSameFamily", weights, components)
        self._mixture_distribution = mixture_distribution
        self._component_distribution = (
            component_distribution if shape == components else component_distribution.expand(shape)
        )
        super().__init__(shape[:-1], component_distribution.event_shape, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        result, components = self._resized(batch_shape, _instance), self._component_distribution
        result._mixture_distribution = self._mixture_distribution.expand(result.batch_shape)
        result._component_distribution = components.expand(result.batch_shape + components.batch_shape[-1:])
        return result

    @property
    def mixture_distribution(self) -> Categorical:
        """What chooses the component."""
        return self._mixture_distribution

    @property
    def component_distribution(self) -> Distribution:
        """The components, as a batch."""
        return self._component_distribution

    @constraints.dependent_property()
    def support(self) -> Constraint:
        return constraints.MixtureSameFamilyConstraint(self._component_distribution.support)

    @property
    def _component_dim(self) -> int:
        return -1 - len(self._event_shape)

    def _averaged(self, values: Tensor) -> Tensor:
        probs = self._mixture_distribution.probs
        return (probs.reshape(*probs.shape, *(1,) * len(self._event_shape)) * values).sum(self._component_dim)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self._component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        components = self._component_distribution
        return self._averaged(
            components.variance + (components.mean - self.mean.unsqueeze(self._component_dim)).square()
        )

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        chooser = self._mixture_distribution
        if chooser.batch_shape != self._batch_shape:
            chooser = chooser.expand(self._batch_shape)
        chosen = chooser.sample(sample_shape)
        index = chosen.reshape(*chosen.shape, *(1,) * -self._component_dim)
        draws = self._component_distribution.sample(sample_shape)
        return draws.take_along_dim(index, self._component_dim).squeeze(self._component_dim)

    def log_prob(self, value: Tensor) -> Tensor:
        log_probs = self._component_distribution.log_prob(self._checked(value).unsqueeze(self._component_dim))
        return (log_probs + self._mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        below = self._component_distribution.cdf(value.unsqueeze(self._component_dim))
        return (below * self._mixture_distribution.probs).sum(-1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._mixture_distribution}, {self._component_distribution})"


class TransformedDistribution(Distribution):
    """The draws of another distribution, sent through one transform or a list of them."""

    arg_constraints: dict[str, Constraint] = {}

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        _check_kind(self, "base_distribution", base_distribution)
        chain = ComposeTransform([transforms] if isinstance(transforms, Transform) else transforms)
        base, needed = base_distribution, chain.domain.event_dim
        if len(shape := base._extended_shape()) < needed:
            raise ValueError(
                f"{type(self).__name__}: the transforms need {needed} or more dimensions, but the base distribution's "
                f"draws have shape {tuple(shape)}"
            )
        result_shape = chain.forward_shape(shape)
        # A transform's own tensors may add batch dimensions, and each of their entries needs a draw of its own.
        if (source_shape := chain.inverse_shape(result_shape)) != shape:
            base = base.expand(source_shape[: len(source_shape) - len(base.event_shape)])
        if needed > len(base.event_shape):
            base = Independent(base, needed - len(base.event_shape))
        self.base_dist, self.transforms = base, chain.parts
        cut = len(result_shape) - (len(base.event_shape) + chain.codomain.event_dim - needed)
        super().__init__(result_shape[:cut], result_shape[cut:], validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        result = self._resized(batch_shape, _instance)
        shape = ComposeTransform(self.transforms).inverse_shape(result._extended_shape())
        result.base_dist = self.base_dist.expand(shape[: len(shape) - len(self.base_dist.event_shape)])
        result.transforms = self.transforms
        return result

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.base_dist.has_rsample

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Constraint:
        if not self.transforms:
            return self.base_dist.support
        last = self.transforms[-1].codomain
        extra = len(self._event_shape) - last.event_dim
        return constraints.independent(last, extra) if extra > 0 else last

    def _forward(self, x: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(x)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return self._forward(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._forward(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        y, event_dim, stretches = self._checked(value), len(self._event_shape), []
        for transform in self.transforms[::-1]:
            x, unmapped = transform.inv(y), event_dim - transform.codomain.event_dim
            stretches.append(_sum_rightmost(transform.log_abs_det_jacobian(x, y), unmapped))
            y, event_dim = x, unmapped + transform.domain.event_dim
        result = self.base_dist.log_prob(y)
        for stretch in stretches:
            result = result - stretch
        return result

    def _monotonize_cdf(self, value: Tensor) -> Tensor:
        """Where the transforms fall, the probability below a value is the base's above it."""
        sign = ComposeTransform(self.transforms).sign
        return value if isinstance(sign, int) and sign == 1 else value * sign + (1 - sign) / 2

    def cdf(self, value: Tensor) -> Tensor:
        return self._monotonize_cdf(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return self._forward(self.base_dist.icdf(self._monotonize_cdf(value)))

    def __repr__(self) -> str:
        if self.arg_constraints:
            return super().__repr__()
        return f"{type(self).__name__}({self.base_dist}, {self.transforms})"


class LogNormal(TransformedDistribution):
    """`exp` of a normal draw with mean `loc` and standard deviation `scale`."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.positive
    has_rsample = True
    base_dist: Normal

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args=False), ExpTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        """The mean of the logarithm."""
        return self.base_dist.loc

    @property
    def scale(self) -> Tensor:
        """The standard deviation of the logarithm."""
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expm1() * self.mean.square()

    def cdf(self, value: Tensor) -> Tensor:
        if self._validate_args:
            require(self, "the value", value, constraints.nonnegative)
        return super().cdf(value)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc
