"""For each constraint, a transform onto it from unconstrained numbers, which an optimizer can then move freely."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiograd.distributions import constraints, transforms
from aiograd.distributions.constraints import Constraint
from aiograd.distributions.transforms import Transform

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]


class ConstraintRegistry:
    """Call it with a constraint to get a transform onto that."""

    def __init__(self) -> None:
        self._factories: dict[type, Callable[[Any], Transform]] = {}

    def register(
        self, constraint: Constraint | type[Constraint], factory: Callable[[Any], Transform] | None = None
    ) -> Any:
        """Say how to make the transform for a class of constraints. Without `factory`, a decorator."""
        kind = type(constraint) if isinstance(constraint, Constraint) else constraint
        if not isinstance(kind, type) or not issubclass(kind, Constraint):
            raise TypeError(f"register: expected a constraint or a class of them, got {constraint!r}")
        if factory is None:
            return lambda factory: self.register(kind, factory)
        self._factories[kind] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        if (factory := self._factories.get(type(constraint))) is None:
            raise NotImplementedError(f"no transform onto {constraint} is known; add one with .register")
        return factory(constraint)


def _beyond(bound: Any, direction: int) -> Transform:
    return transforms.ComposeTransform([transforms.ExpTransform(), transforms.AffineTransform(bound, direction)])


def _between(constraint: Any) -> Transform:
    low, high = constraint.lower_bound, constraint.upper_bound
    if isinstance(low, int | float) and isinstance(high, int | float) and (low, high) == (0, 1):
        return transforms.SigmoidTransform()
    return transforms.ComposeTransform([transforms.SigmoidTransform(), transforms.AffineTransform(low, high - low)])


def _with_the_common_ones() -> ConstraintRegistry:
    onto = ConstraintRegistry()
    onto.register(constraints.real, lambda _: transforms.identity_transform)
    onto.register(constraints.greater_than, lambda c: _beyond(c.lower_bound, 1))
    onto.register(constraints.greater_than_eq, lambda c: _beyond(c.lower_bound, 1))
    onto.register(constraints.less_than, lambda c: _beyond(c.upper_bound, -1))
    onto.register(constraints.interval, _between)
    onto.register(constraints.half_open_interval, _between)
    onto.register(
        constraints.independent,
        lambda c: transforms.IndependentTransform(onto(c.base_constraint), c.reinterpreted_batch_ndims),
    )
    onto.register(constraints.cat, lambda c: transforms.CatTransform([*map(onto, c.cseq)], c.dim, c.lengths))
    onto.register(constraints.stack, lambda c: transforms.StackTransform([*map(onto, c.cseq)], c.dim))
    return onto


biject_to = _with_the_common_ones()
biject_to.__doc__ = "A one-to-one transform onto a constraint. It has a Jacobian, so it can carry a density."
biject_to.register(constraints.simplex, lambda _: transforms.StickBreakingTransform())

transform_to = _with_the_common_ones()
transform_to.__doc__ = "A transform onto a constraint that suits an optimizer, and need not be one to one."
transform_to.register(constraints.simplex, lambda _: transforms.SoftmaxTransform())
transform_to.register(constraints.lower_cholesky, lambda _: transforms.LowerCholeskyTransform())
transform_to.register(constraints.positive_definite, lambda _: transforms.PositiveDefiniteTransform())
transform_to.register(constraints.positive_semidefinite, lambda _: transforms.PositiveDefiniteTransform())
