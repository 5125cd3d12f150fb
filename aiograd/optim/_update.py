"""What one step makes of many parameters and their state: computed aside, then published whole or not at all."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from aiograd._atomic import LOCK, Action, Seen, Version, overwriting, replacing
from aiograd._graph.base import wrap
from aiograd._tensor import Tensor
from aiograd._tensor.ties import copied_together, tied_sets, version_for
from aiograd._values.devices import CPU, Device
from aiograd._values.dtypes import Array
from aiograd._values.memory import as_array, current, finish
from aiograd._values.quiet import quiet
from aiograd._values.routines import Place, Routine, place_for, run_here

Group: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Array]
# (parameter, gradient, state, group) to a new parameter array and the state entries that change. It writes to nothing.
Rule: TypeAlias = Callable[[Array, Array, State, Group], tuple[Array, State]]

# One NumPy call on a tiny array, in elements.
_COST_PER_CALL = 1_000


def state_device(parameter: Tensor, name: str) -> Device:
    """Rules read the step count as a number, which on a GPU would mean a wait for each parameter."""
    return CPU if name == "step" and parameter._device.is_cuda else parameter._device


class _NewState:
    """What one parameter's optimizer state is to become, and the entries that this is computed from."""

    new: dict[str, Tensor]

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries.copy()
        self.read = {name: Seen.now(entries[name]) for name in entries if isinstance(entries[name], Tensor)}

    def is_current(self, entries: dict[str, Any]) -> bool:
        return (
            entries.keys() == self._entries.keys()
            and all(map(operator.is_, map(entries.get, self._entries), self._entries.values()))
            and all(map(Seen.is_current, self.read.values()))
        )


class Update:
    """It notes all that it reads, and offers actions to publish only while none of that has moved.

    Args:
        op: the public name, for errors.
        groups: each parameter's settings, which are read when the update is computed.
        states: the optimizer's state by parameter.
        passes: about how often `rule` goes over a parameter.
    """

    def __init__(
        self, op: str, groups: dict[Tensor, Group], states: dict[Tensor, dict[str, Any]], rule: Rule, passes: int
    ) -> None:
        self.op = op
        self.groups = groups
        self.states = states
        self._rule = rule
        self._passes = passes
        self.use({})

    def use(self, grads: dict[Tensor, Tensor]) -> None:
        self.grads = {parameter: Seen.now(grad) for parameter, grad in grads.items()}
        self._gpus = {parameter._device for parameter in grads if parameter._device.is_cuda}
        costs = [self._passes * (grad.array.size + _COST_PER_CALL) for grad in self.grads.values()]
        self.cost = sum(costs)
        # There is a break after each parameter, so the largest decides; unless all together would take many slices.
        self._place = Place.KERNEL_THREAD if self._gpus else place_for(max([self.cost / 8, *costs]))

    def compute(self) -> Routine[None]:
        yield self._place
        self._new_arrays: dict[Tensor, Array] = {}
        self._new_states: dict[Tensor, _NewState] = {}
        with LOCK:
            # Copies, so that a schedule which moves meanwhile cannot give one group two rates in one step.
            settings = {key: each.copy() for key, each in {id(each): each for each in self.groups.values()}.items()}
            self._tied = list(tied_sets(self.grads))
            self._read = {tensor: Seen.now(tensor) for tied in self._tied for tensor in tied}
        for tied in self._tied:
            with current(tied[0]._device):
                self._new_arrays.update(zip(tied, copied_together([self._read[each].array for each in tied])))
        for tensor in self.grads:
            with current(tensor._device):
                self._compute_one(tensor, settings[id(self.groups[tensor])])
            yield self._place
        for device in self._gpus:  # so that a step which fails there has changed nothing
            finish(device)

    def compute_here(self) -> None:
        quiet().run(run_here, self.compute(), self.op)

    def _compute_one(self, tensor: Tensor, group: Group) -> None:
        """As in PyTorch, a tied parameter starts from what the earlier ones have made of their memory."""
        is_tied, grad = tensor in self._new_arrays, self.grads[tensor].array
        with LOCK:
            state = self._new_states[tensor] = _NewState(self.states.get(tensor, {}))
            if not is_tied:
                self._read[tensor] = Seen.now(tensor)
        old = self._new_arrays[tensor] if is_tied else self._read[tensor].array
        if grad.shape != old.shape or grad.dtype.kind != "f" or old.dtype.kind != "f":
            raise RuntimeError(
                f"{self.op}: a {grad.dtype} gradient of shape {grad.shape} does not fit its parameter, "
                f"{old.dtype} of shape {old.shape}; give each parameter a float gradient of its own shape"
            )
        new, entries = self._rule(old, grad, {name: seen.array for name, seen in state.read.items()}, group)
        state.new = {
            name: wrap(as_array(entries[name]), state_device(tensor, name), writes=Version()) for name in entries
        }
        if is_tied:
            old[...] = new
        else:
            self._new_arrays[tensor] = as_array(new)

    def written_grad(self) -> Array | None:
        """A gradient that has been modified since it was given, if there is one."""
        return next((grad.array for grad in self.grads.values() if not grad.is_unwritten()), None)

    def actions(self, *, in_place: bool) -> list[Action] | None:
        """What to publish; None if something that was read has moved. Call it, and publish, under the lock."""
        if not all(map(Seen.is_current, self._read.values())):
            return None
        actions = self._overwriting() if in_place else self._replacing()
        for tensor, state in self._new_states.items():
            entries = self.states.get(tensor)
            if not state.is_current(entries or {}):
                return None
            if entries is not None:
                actions.append((entries.update, state.new))
            elif state.new:
                actions.append((operator.setitem, self.states, tensor, state.new))
        return actions

    def _overwriting(self) -> list[Action]:
        return overwriting([(tensor, self._new_arrays[tensor]) for tensor in self.grads])

    def _replacing(self) -> list[Action]:
        actions: list[Action] = []
        versions = {tensor: version for tied in self._tied for version in [version_for(tied)] for tensor in tied}
        for tensor, array in self._new_arrays.items():
            actions.append((setattr, tensor._writes, "stepped", not tensor.is_inference()))
            actions += replacing(tensor, array, versions.get(tensor) or version_for((tensor,)))
        return actions

    def let_go(self) -> Iterator[None]:
        """Of the old arrays and the gradients, a few at a time."""
        held: Sequence[dict[Tensor, Any]] = self._read, self._new_states, self.grads
        for table in held:
            while table:
                table.popitem()
                yield
