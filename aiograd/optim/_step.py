"""Changing many parameters at once: compute the new values aside, then publish all of them or none.

Nothing is locked while a step computes. It notes what it read, and computes again if any of that has moved by the
time it comes to publish. So a step never waits for another loop, which may be blocked or closed.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from aiograd._atomic.joint_writes import overwriting, replacing
from aiograd._atomic.lock import LOCK
from aiograd._atomic.seen import Seen
from aiograd._atomic.version import Version
from aiograd._backward.commit import Action, publish
from aiograd._backward.gradients import as_array
from aiograd._graph.base import TensorBase, wrap
from aiograd._scheduler.line import turn
from aiograd._scheduler.loop_driver import LoopDriver
from aiograd._scheduler.offload import open_work
from aiograd._scheduler.threads import Job
from aiograd._values.devices import CPU, Device
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import uninterrupted
from aiograd._values.memory import current, finish
from aiograd._values.quiet import quiet
from aiograd._values.steps import HEAVY, Place, Steps, place_for, run_here
from aiograd.optim._taken_grads import TakenGrads, current_grads

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

Group: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Array]
# (parameter, gradient, state, group) to a new parameter array and the state entries that change. It writes to nothing.
Rule: TypeAlias = Callable[[Array, Array, State, Group], tuple[Array, State]]

# After losing this many races to other threads, a step computes under the lock.
_OPTIMISTIC_ATTEMPTS = 8
# One NumPy call on a tiny array, in elements.
_COST_PER_CALL = 1_000


def state_device(parameter: Tensor, name: str) -> Device:
    """Rules read the step count as a number, which on a GPU would mean a wait for each parameter."""
    return CPU if name == "step" and parameter._device.is_cuda else parameter._device


class _Proposal:
    """What one parameter and its optimizer state are to become, and what that was computed from."""

    def __init__(self, parameter: Tensor, entries: dict[str, Any]) -> None:
        self.parameter = Seen.now(parameter)
        self.entries = entries.copy()
        self.state = {name: Seen.now(entries[name]) for name in entries if isinstance(entries[name], TensorBase)}

    def compute(self, rule: Rule, grad: Array, group: Group) -> None:
        tensor, old_state = self.parameter.tensor, {name: seen.array for name, seen in self.state.items()}
        with current(tensor._device):
            array, state = rule(self.parameter.array, grad, old_state, group)
        self.new_array = as_array(array)
        self.new_state = {
            name: wrap(as_array(value), state_device(tensor, name), writes=Version()) for name, value in state.items()
        }

    def is_current(self, entries: dict[str, Any]) -> bool:
        return (
            self.parameter.is_current()
            and entries.keys() == self.entries.keys()
            and all(map(operator.is_, map(entries.get, self.entries), self.entries.values()))
            and all(map(Seen.is_current, self.state.values()))
        )


class Step:
    """One step of an optimizer.

    Args:
        op: the public name, for errors.
        groups: each parameter's settings, which are read when the step computes.
        states: the optimizer's state by parameter. Steps on the same one queue behind each other.
        passes: about how often `rule` goes over a parameter.
    """

    def __init__(
        self, op: str, groups: dict[Tensor, Group], states: dict[Tensor, dict[str, Any]], rule: Rule, passes: int
    ) -> None:
        self._op = op
        self._groups = groups
        self._states = states
        self._rule = rule
        self._passes = passes
        self._grads: dict[Tensor, Seen] = {}
        self._gpus: set[Device] = set()
        self._cost, self._place = 0, Place.LOOP
        self._taken = TakenGrads()
        self._proposals: list[_Proposal] = []

    def apply_in_place(self) -> None:
        """Apply each `.grad`, writing to the parameters' own memory."""
        with uninterrupted():
            for attempt in itertools.count():
                with LOCK if attempt >= _OPTIMISTIC_ATTEMPTS else contextlib.nullcontext():
                    with LOCK:
                        self._use(current_grads(self._groups))
                    self._compute_here()
                    with LOCK:  # a pass that has committed meanwhile must count for all parameters, not the later ones
                        if self._first_written_grad() is None and self._try_publish(overwriting):
                            return
                time.sleep(0)

    async def apply_async(self, grads: dict[Tensor, Tensor] | None, priority: float) -> None:
        """Apply `grads`, or take and apply each `.grad`, giving the parameters new memory."""
        device = next((parameter._device for parameter in self._groups), CPU)
        async with open_work(self._op, device, priority) as driver:
            try:
                self._use(self._taken.take(self._groups) if grads is None else grads)
                async with turn(self._states, driver):
                    await self._compute_and_publish(driver)
            except GeneratorExit:  # the loop was closed under the step
                self._taken.give_back()
                raise
            except BaseException:
                driver.work.stop()
                await self._taken.give_back_async(driver, device)
                raise
            # From the publishing to the return there is no await.
            if self._cost > 64 * HEAVY:
                driver.work.engine._run_aside(device, Job(self._free_old_arrays))

    async def _compute_and_publish(self, driver: LoopDriver) -> None:
        for attempt in itertools.count(1):
            await driver.run(self._compute_and_finish(), may_skip_queue=True)
            with LOCK:
                driver.raise_if_stopped()
                self._check_grads_unwritten()
                if self._try_publish(replacing):
                    return
                if attempt >= _OPTIMISTIC_ATTEMPTS:
                    self._compute_here()
                    if self._try_publish(replacing):
                        return

    def _use(self, grads: dict[Tensor, Tensor]) -> None:
        self._grads = {parameter: Seen.now(grad) for parameter, grad in grads.items()}
        self._gpus = {parameter._device for parameter in grads if parameter._device.is_cuda}
        costs = [self._passes * (grad.array.size + _COST_PER_CALL) for grad in self._grads.values()]
        self._cost = sum(costs)
        # There is a break after each parameter, so the largest decides; unless all together would take many slices.
        self._place = Place.KERNEL_THREAD if self._gpus else place_for(max([self._cost / 8, *costs]))

    def _compute_here(self) -> None:
        quiet().run(run_here, self._compute(), self._op)

    def _compute(self) -> Steps[None]:
        yield self._place
        self._proposals = []
        # Copies, so that a schedule which moves meanwhile cannot give one group two rates in one step.
        settings = {key: group.copy() for key, group in {id(group): group for group in self._groups.values()}.items()}
        for tensor, grad in self._grads.items():
            with LOCK:
                proposal = _Proposal(tensor, self._states.get(tensor, {}))
            self._check_fit(proposal.parameter.array, grad.array)
            proposal.compute(self._rule, grad.array, settings[id(self._groups[tensor])])
            self._proposals.append(proposal)
            yield self._place

    def _compute_and_finish(self) -> Steps[None]:
        """The publishing follows the GPUs' work, so that a step which fails there has changed nothing."""
        yield from self._compute()
        for device in self._gpus:
            finish(device)

    def _check_fit(self, parameter: Array, grad: Array) -> None:
        if grad.shape != parameter.shape or grad.dtype.kind != "f" or parameter.dtype.kind != "f":
            raise RuntimeError(
                f"{self._op}: a {grad.dtype} gradient of shape {grad.shape} does not fit its parameter, "
                f"{parameter.dtype} of shape {parameter.shape}; give each parameter a float gradient of its own shape"
            )

    def _first_written_grad(self) -> Array | None:
        for grad in self._grads.values():
            if not grad.is_unwritten():
                return grad.array
        return None

    def _check_grads_unwritten(self) -> None:
        if (grad := self._first_written_grad()) is not None:
            raise RuntimeError(
                f"{self._op}: a gradient of shape {grad.shape} was modified in place while the step was "
                "using it, so nothing was applied; pass a .clone(), or leave it alone until the step returns"
            )

    def _try_publish(self, write: Callable[[Sequence[tuple[Tensor, Array]]], list[Action]]) -> bool:
        """False if something that was read has moved. Call it under the lock."""
        actions: list[Action] = [(self._taken.owed.clear,)]
        for proposal in self._proposals:
            tensor = proposal.parameter.tensor
            state = self._states.get(tensor)
            if not proposal.is_current(state or {}):
                return False
            if state is not None:
                actions.append((state.update, proposal.new_state))
            elif proposal.new_state:
                actions.append((operator.setitem, self._states, tensor, proposal.new_state))
        publish(write([(each.parameter.tensor, each.new_array) for each in self._proposals]) + actions)
        return True

    def _free_old_arrays(self) -> None:
        while self._proposals:
            self._proposals.pop()
            self._grads.popitem()
            time.sleep(0)
