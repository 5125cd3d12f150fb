"""Samples that a backward pass can cross by the score-function (REINFORCE) estimator.

A pass maximises the reward: it gives the parameters the gradient of `-reward * log p(sample)`, so that a
descending optimizer makes rewarded samples more likely. A sample's node needs no incoming gradient, so a sample of
any dtype and shape is a root, and any gradient that does reach it is ignored, as the draw has no derivative.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

import numpy as np

from aiograd._atomic import LOCK
from aiograd._graph.base import alias, edge_of, new, wrap
from aiograd._graph.node import Edges, Gradients, Node
from aiograd._graph.saved import Freed, modified_error
from aiograd._kernels.copying import counting
from aiograd._kernels.lines import scanned
from aiograd._kernels.selecting import range_of
from aiograd._kernels.sums import sums
from aiograd._kernels.tiles import blockwise
from aiograd._ops.checks import checked
from aiograd._ops.copies import clone
from aiograd._ops.core.arguments import common_device, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.generator import Generator
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.core.promotion import Operand, promote
from aiograd._ops.core.view_link import retyped
from aiograd._ops.factories import tensor
from aiograd._ops.random import are_weights, rand, rand_like, randn
from aiograd._ops.reductions import sum_op
from aiograd._ops.scattering import gather_op
from aiograd._scheduler import context_outside_work
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Array, float64, int64
from aiograd._values.memory import as_array
from aiograd._values.mode import current_mode
from aiograd._values.naming import type_name
from aiograd._values.routines import Routine, UserCall, abandon, place_for

__all__ = ["Sample", "bernoulli", "categorical", "normal"]


class Sample(Tensor):
    """A drawn tensor, waiting for its reward."""

    __slots__ = ()
    _gives_plain_results = True

    def reinforce(self, reward: Operand | Awaitable[Operand]) -> None:
        """Give the reward, once: a number, a tensor that broadcasts to the sample, or an awaitable of either.

        A pass that reaches the sample waits for an awaitable. That is awaited once and kept, and a cancel of the
        pass does not cancel it, so the pass can be tried again.
        """
        node = self._edge
        if not isinstance(node, _Stochastic):
            abandon(reward)
            raise RuntimeError("reinforce: this sample has no history; draw it from tensors that require grad")
        node._take_reward(reward)


class _Stochastic(Node):
    """The node of a sample. It keeps a copy of that, then the parameters, with their versions from before the draw."""

    __slots__ = ("_reward", "_reward_context")
    _reward: Any
    _reward_context: contextvars.Context
    _needs_gradient = False

    def _scores(self, sample: Any, *parameters: Any) -> list[Any]:
        """The derivative of log p(sample) by each parameter, of shape (*sample.shape, ...)."""
        raise NotImplementedError

    def _take_reward(self, reward: Any) -> None:
        with LOCK:
            if self._reward is not None:
                abandon(reward)
                raise RuntimeError("reinforce: this sample already has a reward; add the rewards up and call it once")
            if inspect.isawaitable(reward):
                # The reward's task outlives a cancelled pass, so it belongs to the caller of `reinforce`.
                self._reward, self._reward_context = reward, context_outside_work()
            else:
                self._reward = self._checked(reward)

    def _checked(self, reward: Any) -> Array:
        if not isinstance(reward, Tensor | int | float | np.ndarray | np.generic | list):
            raise TypeError(f"reinforce: the reward must be a number or a tensor, got {type_name(reward)}")
        values, shape = tensor(reward, dtype=np.float64, device=self._out_device)._data, self._out_shape or ()
        if values.ndim > len(shape) or any(a not in (1, b) for a, b in zip(values.shape[::-1], shape[::-1])):
            raise ValueError(f"reinforce: a reward of shape {values.shape} does not broadcast to the sample's {shape}")
        return values

    def _is_waiting(self) -> bool:
        return inspect.isawaitable(self._reward) and not (asyncio.isfuture(self._reward) and self._reward.done())

    async def _await_reward(self) -> None:
        loop = asyncio.get_running_loop()
        with LOCK:
            if not asyncio.isfuture(self._reward):
                # Not `create_task`: an eager task factory would run user code under the lock.
                self._reward = asyncio.Task(_as_coroutine(self._reward), loop=loop, context=self._reward_context)
        pending = self._reward
        # `wait` leaves the future running when it is cancelled.
        if pending.get_loop() is loop:
            await asyncio.wait([pending])
        elif not pending.done():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.wait([pending]), pending.get_loop()))

    def _user_code(self) -> Iterator[object]:
        yield from super()._user_code()
        if self._is_waiting():
            yield self._await_reward

    def _routine(self, grad: Array | None, needs: Edges, as_tensors: bool) -> Routine[Gradients]:
        name = type(self).__name__
        if self._reward is None:
            raise RuntimeError(f"{name}: this sample has no reward; call sample.reinforce(reward) before backward")
        if self._is_waiting():
            yield UserCall(self._await_reward)
        yield place_for(self._cost)
        reward = self._checked(self._reward.result()) if asyncio.isfuture(self._reward) else self._reward
        if isinstance(self._kept, Freed):
            raise self._kept.error(name)
        sample, *parameters = self._kept
        values = [alias(each, edge) if as_tensors else each._data for each, edge in zip(parameters, self._edges)]
        sample = sample if as_tensors else sample._data
        grads = [
            None if edge is None else blockwise(np.multiply, score, self._weight(reward, score, as_tensors))
            for score, edge in zip(self._scores(sample, *values), needs)
        ]
        for each, expected in zip(parameters, self._guards):
            if each._writes.begun != expected:
                raise modified_error(name, f"a parameter of shape {each._data.shape}", each._writes, expected)
        return grads

    def _weight(self, reward: Array, score: Any, as_tensor: bool) -> Any:
        """Minus the reward, shaped to broadcast over the dimensions that a score has beyond the sample's."""
        extra = score.ndim - len(self._out_shape or ())
        weight = np.reshape(-reward, reward.shape + (1,) * extra).astype(score.dtype)
        return wrap(as_array(weight), self._out_device) if as_tensor else weight


def _as_coroutine(awaitable: Awaitable[Any]) -> Coroutine[Any, Any, Any]:
    async def wait() -> Any:
        return await awaitable

    return awaitable if inspect.iscoroutine(awaitable) else wait()


def _as_read(parameter: Tensor) -> Tensor:
    """A stand-in that no step replaces, so that the draw and its gradient use the same values."""
    if not isinstance(parameter, Tensor):
        return parameter
    return alias(parameter, edge_of(parameter) if current_mode().records else None)


def _sample(node_class: type[_Stochastic], draw: Callable[[], Tensor], *parameters: Tensor) -> Sample:
    """`draw` gives the new result of an op that has no derivative."""
    edges = tuple(map(edge_of, parameters)) if current_mode().records else ()
    guards = [each._writes.ended for each in parameters if any(edges)]  # first, so that a write during the draw shows
    sample = retyped(draw(), Sample)
    if any(edges):
        kept = [clone(sample), *map(alias, parameters)]
        node = sample._edge = new(node_class)
        cost = 8 * max(each._data.size for each in (sample, *parameters))
        node._link(edges, sample._data.shape, None, sample._device, cost)
        node._ensure_extras()
        if current_mode().anomaly:
            node._note_call_site()
        node._reward = None
        node._kept = kept
        node._guards = guards
    return sample


class BernoulliBackward(_Stochastic):
    """The node of a `bernoulli` sample."""

    __slots__ = ()

    def _scores(self, sample: Any, *parameters: Any) -> list[Any]:
        # 1 / p for a one, -1 / (1 - p) for a zero
        return [blockwise(lambda p, sample: 1 / (p + (sample - 1)), *parameters, sample)]


def _check_probabilities(probs: Array) -> None:
    low, high = range_of(probs) if probs.size else (0, 0)
    if not 0 <= low <= high <= 1:
        raise RuntimeError(f"bernoulli: probs must be from 0 to 1, got values from {low} to {high}")


_outcomes = Op("bernoulli", lambda probs, uniform: blockwise(lambda p, u: (u < p).astype(p.dtype), probs, uniform))


def bernoulli(probs: Tensor, *, generator: Generator | None = None) -> Sample:
    """Ones with the given probabilities, else zeros."""
    probs = _as_read(probs)
    float_data_of(probs, "bernoulli", "probs")

    def draw() -> Tensor:
        return _outcomes(checked(probs, _check_probabilities), rand_like(probs, generator=generator))

    return _sample(BernoulliBackward, draw, probs)


class CategoricalBackward(_Stochastic):
    """The node of a `categorical` sample."""

    __slots__ = ()

    def _scores(self, sample: Any, *parameters: Any) -> list[Any]:
        (probs,) = parameters
        last = probs.ndim - 1
        picked, totals = gather_op(probs, last, sample[..., None]), sum_op(probs, (last,), True)
        return [blockwise(_category_score, _categories(sample, probs.shape[-1]), sample[..., None], picked, totals)]


def _category_score(category: Any, sample: Any, picked: Any, total: Any) -> Any:
    return np.where(category == sample, 1 / picked, 0) - 1 / total


def _check_weights(probs: Array) -> None:
    if not probs.ndim or not are_weights(probs):
        raise RuntimeError(
            f"categorical: each row of probs (shape {probs.shape}) must be finite, non-negative and not all zero; "
            "apply softmax to logits"
        )


def _chosen(probs: Array, point: Array) -> Array:
    running = scanned(np.add, probs, probs.ndim - 1, float64, float64)
    passed = blockwise(lambda own, total, at: (own / total <= at).astype(int64), running, running[..., -1:], point)
    return sums(passed, (probs.ndim - 1,))


_categories = Op("categorical", lambda like, count: counting(count, like))
_choose = Op("categorical", _chosen)


def categorical(probs: Tensor, *, generator: Generator | None = None) -> Sample:
    """An int64 index for each row of `probs`, drawn in proportion to the weights in its last dimension."""
    probs = _as_read(probs)
    shape = float_data_of(probs, "categorical", "probs").shape

    def draw() -> Tensor:
        weights = checked(probs, _check_weights)
        return _choose(weights, rand(*shape[:-1], 1, generator=generator, dtype=float64, device=probs._device))

    return _sample(CategoricalBackward, draw, probs)


class NormalBackward(_Stochastic):
    """The node of a `normal` sample."""

    __slots__ = ()

    def _scores(self, sample: Any, *parameters: Any) -> list[Any]:
        mean, std = parameters
        z = blockwise(lambda sample, mean, std: (sample - mean) / std, sample, mean, std)
        return [blockwise(np.divide, z, std), blockwise(lambda z, std: (z * z - 1) / std, z, std)]


def _check_std(std: Array) -> None:
    if std.size and not (least := range_of(std)[0]) > 0:
        raise RuntimeError(f"normal: std must be positive, got values down to {least:g}")


_shifted = Op("normal", lambda mean, std, noise: blockwise(lambda m, s, z: m + s * z, mean, std, noise))


def normal(mean: Operand, std: Operand = 1.0, *, generator: Generator | None = None) -> Sample:
    """Normal draws, with `mean` and `std` broadcast together."""
    promoted = promote("normal", mean, std, to_float=True)
    like = next(each for each in promoted if isinstance(each, Tensor))
    mean, std = (
        each if isinstance(each, Tensor) else tensor(each, dtype=like.dtype, device=like.device) for each in promoted
    )
    mean, std = _as_read(mean), _as_read(std)
    shape, device = broadcast_shape("normal", mean._data.shape, std._data.shape), common_device("normal", (mean, std))
    centre, scale = mean.to(device), std.to(device)  # one of them may be 0-d, and on `cpu`

    def draw() -> Tensor:
        return _shifted(
            centre, checked(scale, _check_std), randn(shape, generator=generator, dtype=like.dtype, device=device)
        )

    return _sample(NormalBackward, draw, centre, scale)
