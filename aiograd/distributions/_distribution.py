"""The base class, and how the built-in families hold their parameters."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, overload

from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.random import rand
from aiograd._tensor import Tensor
from aiograd._tensor.values import Size
from aiograd._values.dtypes import DType
from aiograd.autograd.grad_mode import no_grad
from aiograd.distributions._operands import as_floats, as_size, expanded, shown
from aiograd.distributions._validation import require
from aiograd.distributions.constraints import Constraint, is_dependent
from aiograd.distributions.utils import lazy_property


class Distribution:
    """A batch of probability distributions. A sample has the shape `sample_shape + batch_shape + event_shape`."""

    has_rsample = False
    has_enumerate_support = False
    _validate_args = __debug__
    _held: Mapping[str, Tensor] = {}  # see `parameter`

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Say whether distributions check their parameters and values, unless their `validate_args` says."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args: expected True or False, got {value!r}")
        Distribution._validate_args = value

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape = as_size(type(self).__name__, "batch_shape", batch_shape)
        self._event_shape = as_size(type(self).__name__, "event_shape", event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            constraints = self._declared("arg_constraints") or {}
            for name in self._given(constraints):
                if not is_dependent(constraints[name]):
                    value = self._held[name] if name in self._held else getattr(self, name)
                    require(self, name, value, constraints[name])
        super().__init__()

    def _declared(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except NotImplementedError:
            message = f"{type(self).__name__} has no {name} to validate against; define it, or pass validate_args=False"
            warnings.warn(message, stacklevel=3)
            return None

    def _given(self, names: Mapping[str, Any]) -> list[str]:
        """Those that are not merely derived from others."""
        return [
            name
            for name in names
            if name in self._held
            or name in vars(self)
            or not isinstance(getattr(type(self), name, None), lazy_property | parameter)
        ]

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    @property
    def batch_shape(self) -> Size:
        """The dimensions over which the distributions differ."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one distribution."""
        return self._event_shape

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        """The constraint on each parameter, by its name."""
        raise self._lacks("arg_constraints")

    @property
    def support(self) -> Constraint:
        """Where the values lie."""
        raise self._lacks("support")

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The likeliest value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The root of the variance."""
        return self.variance.sqrt()

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The distribution with a larger batch shape. No parameter is copied."""
        raise self._lacks("expand")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws without a history."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws through which a gradient reaches the parameters. See `has_rsample`."""
        raise self._lacks("rsample; use sample() with log_prob(), as in REINFORCE")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the probability, for each event."""
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw of at most `value`."""
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        raise self._lacks("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All possible values, along a new dimension 0. Without `expand`, the batch dimensions have size 1."""
        raise self._lacks("enumerate_support")

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """`exp(entropy())`."""
        return self.entropy().exp()

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return as_size(type(self).__name__, "sample_shape", sample_shape) + self._batch_shape + self._event_shape

    def _validate_sample(self, value: Tensor) -> None:
        owner = type(self).__name__
        if not isinstance(value, Tensor):
            raise ValueError(f"{owner}: the value must be a tensor, got {type(value).__name__}; use aiograd.tensor")
        shape, batch, event = tuple(value.shape), tuple(self._batch_shape), tuple(self._event_shape)
        cut = max(0, len(shape) - len(event))
        if shape[cut:] != event or any(a != b and 1 not in (a, b) for a, b in zip(shape[:cut][::-1], batch[::-1])):
            raise ValueError(
                f"{owner}: a value of shape {shape} must end in the event shape {event}, and before that broadcast "
                f"with the batch shape {batch}"
            )
        if (support := self._declared("support")) is not None:
            require(self, "the value", value, support)

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Self:
        if _instance is None and type(self).__init__ != cls.__init__:  # type: ignore[misc]
            raise NotImplementedError(
                f"{type(self).__name__} has an __init__ of its own, so {cls.__name__}.expand cannot know what to "
                "expand; define expand too"
            )
        return self.__new__(type(self)) if _instance is None else _instance

    def _resized(self, batch_shape: Sequence[int], _instance: Any) -> Self:
        """For the `expand` of a built-in class: an instance with that batch shape, and the parameters in `_held`."""
        old, new = tuple(self._batch_shape), as_size(type(self).__name__, "batch_shape", batch_shape)
        if len(new) < len(old) or min(new, default=0) < 0 or any(a not in (1, b) for a, b in zip(old[::-1], new[::-1])):
            raise RuntimeError(f"expand: batch shape {old} cannot become {tuple(new)}; only sizes of 1 can grow")
        built_in = next(each for each in type(self).__mro__ if each.__module__.startswith(f"{__package__}."))
        result = self._get_checked_instance(built_in, _instance)
        Distribution.__init__(result, new, self._event_shape, validate_args=False)
        result._validate_args = self._validate_args
        result._held = {name: vars(self).get(name, value) for name, value in self._held.items()}
        return result

    def __repr__(self) -> str:
        try:
            names = self._given(self.arg_constraints)
        except NotImplementedError:
            names = []
        return f"{type(self).__name__}({', '.join(f'{name}: {shown(getattr(self, name))}' for name in names)})"


class parameter:
    """A tensor in `_held`, or else what `derive` computes from those, expanded to the batch shape.

    Neither the view nor the derived value is kept: it would stay behind when a step replaces a weight's array, and
    belong to the graph and the modes of its first use.
    """

    def __init__(self, derive: Callable[[Any], Tensor] | None = None, event_dim: int = 0) -> None:
        self._derive, self._event_dim = derive, event_dim

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: Distribution, owner: type | None = None) -> Tensor: ...
    def __get__(self, instance: Distribution | None, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if (value := instance._held.get(self._name)) is None:
            if self._derive is None:
                raise AttributeError(f"this {type(instance).__name__} has no {self._name} yet")
            value = self._derive(instance)
        return expanded(value, (*instance._batch_shape, *value._data.shape[value.ndim - self._event_dim :]))


class Family(Distribution):
    """A distribution that its `parameter`s describe in full."""

    def _hold(self, validate_args: bool | None, **parameters: Tensor | float) -> None:
        """The whole of `__init__`, where events and parameters are numbers."""
        owner = type(self).__name__
        self._held = dict(zip(parameters, as_floats(owner, *parameters.values())))
        super().__init__(broadcast_shape(owner, *[each._data.shape for each in self._held.values()]), (), validate_args)

    def _uniform(self, sample_shape: Sequence[int], dtype: DType) -> Tensor:
        return rand(self._extended_shape(sample_shape), dtype=dtype, device=next(iter(self._held.values())).device)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The distribution with a larger batch shape. No parameter is copied."""
        return self._resized(batch_shape, _instance)
