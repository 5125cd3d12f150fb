"""Distributions of choices and counts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.core.precision import in_float32
from aiograd._ops.factories import arange
from aiograd._ops.nn.activations import logsigmoid
from aiograd._ops.nn.class_losses import one_hot
from aiograd._ops.random import poisson
from aiograd._tensor import Tensor
from aiograd._tensor.values import Size
from aiograd._values.dtypes import float64, int64
from aiograd.distributions import constraints
from aiograd.distributions._distribution import Family, parameter
from aiograd.distributions._operands import as_floats, expanded, weighted, weighted_log
from aiograd.distributions._validation import require
from aiograd.distributions.constraints import Constraint
from aiograd.distributions.utils import logits_to_probs, probs_to_logits


class _Choice(Family):
    """A choice among few outcomes, given by `probs` or by `logits`."""

    has_enumerate_support = True

    def _one_of(self, probs: Tensor | float | None, logits: Tensor | float | None) -> tuple[str, Tensor]:
        owner = type(self).__name__
        if (probs is None) == (logits is None):
            raise ValueError(f"{owner}: pass either probs or logits, got {'neither' if probs is None else 'both'}")
        return ("logits", *as_floats(owner, logits)) if probs is None else ("probs", *as_floats(owner, probs))  # type: ignore[return-value]

    @property
    def _param(self) -> Tensor:
        return getattr(self, next(iter(self._held)))  # type: ignore[no-any-return]

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return self._param.shape

    def _for_the_batch(self, outcomes: Tensor, expand: bool) -> Tensor:
        count = outcomes.shape[0]
        outcomes = outcomes.reshape(count, *(1,) * len(self._batch_shape), *self._event_shape)
        return outcomes.expand(self._extended_shape((count,))) if expand else outcomes


class Bernoulli(_Choice):
    """1 with the probability `probs`, or with the log-odds `logits`; else 0."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    support = constraints.boolean
    probs = parameter(lambda self: logits_to_probs(self.logits, is_binary=True))
    logits = parameter(lambda self: probs_to_logits(self.probs, is_binary=True))

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, value = self._one_of(probs, logits)
        self._hold(validate_args, **{name: value})

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        probs = self.probs
        return (probs > 0.5).to(probs.dtype).masked_fill(probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        probs = self.probs
        return probs * (1 - probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        probs = self.probs.detach()
        return probs.expand(self._extended_shape(sample_shape)).bernoulli()

    def _mean_log_prob(self, share_of_ones: Tensor) -> Tensor:
        logits = self.logits
        return weighted(share_of_ones, logsigmoid(logits)) + weighted(1 - share_of_ones, logsigmoid(-logits))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._mean_log_prob(as_floats("Bernoulli", self._param, self._checked(value))[1])

    def entropy(self) -> Tensor:
        return -self._mean_log_prob(self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._for_the_batch(arange(2, dtype=self._param.dtype, device=self._param.device), expand)


class _Categories(_Choice):
    """A choice among the entries of the last dimension, however the outcome is written."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    probs = parameter(lambda self: logits_to_probs(self.logits), event_dim=1)
    # In float16, every probability below a thousandth would be clamped.
    logits = parameter(lambda self: in_float32(probs_to_logits, self.probs), event_dim=1)
    _event_dim = 0

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        name, given = self._one_of(probs, logits)
        if not given.ndim or not given.shape[-1]:
            raise ValueError(
                f"{type(self).__name__}: the last dimension of {name} must have an entry for each category, got shape "
                f"{tuple(given.shape)}"
            )
        if name == "logits":
            self._held = {name: given.log_softmax(-1)}
        else:
            given = given.clone()  # so that no step comes between the sum and the division
            if self._validate_args if validate_args is None else validate_args:
                require(self, name, given, constraints.nonnegative)
            self._held = {name: given / given.sum(-1, keepdim=True, dtype=float64).to(given.dtype)}
        super().__init__(given.shape[:-1], given.shape[-1:] * self._event_dim, validate_args)

    @property
    def _num_events(self) -> int:
        return self._param.shape[-1]

    def _indices(self, sample_shape: Sequence[int]) -> Tensor:
        shape = self._extended_shape(sample_shape)
        shape, probs = shape[: len(shape) - self._event_dim], self.probs.detach()
        if not shape.numel():
            return probs.new_zeros(shape, dtype=int64)
        rows = probs.reshape(-1, probs.shape[-1])
        return rows.multinomial(shape.numel() // rows.shape[0], True).T.contiguous().reshape(shape)

    def _log_prob_of(self, indices: Tensor) -> Tensor:
        logits = self.logits
        shape = broadcast_shape(type(self).__name__, tuple(indices.shape), tuple(logits.shape[:-1]))
        picked = expanded(logits, (*shape, logits.shape[-1])).gather(-1, expanded(indices, shape).unsqueeze(-1))
        return picked.squeeze(-1)

    def entropy(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)


class Categorical(_Categories):
    """An int64 index into the last dimension of `probs` or `logits`, neither of which need be normalized."""

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self._batch_shape, math.nan)

    @property
    def mode(self) -> Tensor:
        return self._param.argmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.mean

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._indices(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_of(self._checked(value).long())

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._for_the_batch(arange(self._num_events, device=self._param.device), expand)


class OneHotCategorical(_Categories):
    """A `Categorical` whose outcome is a vector with a 1 at the index."""

    support = constraints.one_hot
    _event_dim = 1

    def _as_vectors(self, indices: Tensor) -> Tensor:
        return one_hot(indices, self._num_events).to(self._param.dtype)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._as_vectors(self._param.argmax(-1))

    @property
    def variance(self) -> Tensor:
        probs = self.probs
        return probs * (1 - probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._as_vectors(self._indices(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_of(self._checked(value).argmax(-1))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._for_the_batch(self._as_vectors(arange(self._num_events, device=self._param.device)), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """A `OneHotCategorical` whose `rsample` has the gradient of `probs`, which is a biased estimate."""

    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        probs = self.probs
        return self.sample(sample_shape) + (probs - probs.detach())


class Poisson(Family):
    """The number of events in a time in which `rate` are expected."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate = parameter()

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self._hold(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return poisson(self.rate.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        rate, value = as_floats("Poisson", self.rate, self._checked(value))
        return weighted_log(value, rate) - rate - (value + 1).lgamma()
