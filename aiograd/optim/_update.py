"""What one step makes of many parameters and their state: computed aside, then published whole or not at all."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from aiograd._atomic import LOCK, Action, Seen, Version
from aiograd._graph.base import wrap
from aiograd._kernels.row_sparse import RowSparse, densified, stored
from aiograd._kernels.sums import sum_of_squares
from aiograd._tensor import Tensor
from aiograd._tensor.new_values import NewValues
from aiograd._values.devices import CPU, Device
from aiograd._values.dtypes import Array
from aiograd._values.errors import NonFiniteError
from aiograd._values.memory import as_array, current, finish
from aiograd._values.quiet import quiet
from aiograd._values.routines import Place, Routine, place_for, run_here

Group: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Array]

# One NumPy call on a tiny array, in elements.
_COST_PER_CALL = 1_000
# Of an op's cost, for each element: a rule's calls find their operands in the cache.
_COST_PER_ELEMENT = 0.5


def state_device(parameter: Tensor, name: str) -> Device:
    """Rules read the step count as a number, which on a GPU would mean a wait for each parameter."""
    return CPU if name == "step" and parameter._device.is_cuda else parameter._device


class Algorithm(Protocol):
    """An optimizer, as far as an update knows it."""

    state: dict[Tensor, dict[str, Any]]
    param_groups: list[Group]
    _steps_landed: int

    @property
    def _numpy_calls(self) -> int: ...

    def _rule(self, parameter: Array, grad: Array, state: State, group: Group) -> tuple[Array, State]:
        """A new parameter array and the state entries that change. Elementwise, and it writes to nothing."""

    def _check_gradient(self, op: str, grad: Array) -> None: ...

    def _steps_on_rows(self, op: str, group: Group) -> bool:
        """Given a sparse gradient, whether only its rows change. Raises if the algorithm cannot use one."""


class Guard(NamedTuple):
    """What is done with the joint norm of a step's gradients."""

    max_norm: float | None = None
    error_if_nonfinite: bool = False


class _NewState:
    """The entries of one parameter's optimizer state that are to change, and those that this is computed from."""

    def __init__(self, states: dict[Tensor, dict[str, Any]], parameter: Tensor) -> None:
        self._states, self._parameter = states, parameter
        with LOCK:
            self.entries = states.get(parameter, {}).copy()
        self.new: dict[str, Tensor] = {}

    def set(self, name: str, array: Array) -> None:
        self.new[name] = wrap(as_array(array), state_device(self._parameter, name), writes=Version())

    def actions(self) -> list[Action] | None:
        """None if the entries are others by now."""
        entries = self._states.get(self._parameter)
        if entries is None:
            made = [(operator.setitem, self._states, self._parameter, self.new)] if self.new else []
            return None if self.entries else made
        is_same = entries.keys() == self.entries.keys() and all(
            map(operator.is_, map(entries.get, self.entries), self.entries.values())
        )
        return [(entries.update, self.new)] if is_same else None


class Update:
    """One step of one or more optimizers. It notes all that it reads, and publishes only if none of that has moved.

    Args:
        op: the public name, for errors.
        in_place: write to the parameters' own memory.
    """

    grad_norm: float | None = None  # before clipping; known once computed, if the guard needs it
    names: Mapping[Tensor, str] = {}  # of parameters, where the optimizers have none

    def __init__(self, op: str, optimizers: Sequence[Algorithm], guard: Guard, *, in_place: bool = False) -> None:
        self.op = op
        self.optimizers = optimizers
        self.owners = {p: (each, group) for each in optimizers for group in each.param_groups for p in group["params"]}
        self._guard = guard
        self._in_place = in_place

    def use(self, grads: dict[Tensor, Tensor]) -> None:
        self.grads = {parameter: Seen.now(grad) for parameter, grad in grads.items()}
        self._gpus = {parameter._device for parameter in grads if parameter._device.is_cuda}
        costs = [self._cost_of(parameter, grad._data) for parameter, grad in grads.items()]
        self.cost = sum(costs)
        # There is a break after each parameter, so the largest decides; unless all together would take many slices.
        self._place = Place.KERNEL_THREAD if self._gpus else place_for(max([self.cost / 8, *costs]))

    def _cost_of(self, parameter: Tensor, grad: Array) -> float:
        optimizer, group = self.owners[parameter]
        is_rows = type(grad) is RowSparse and optimizer._steps_on_rows(self.op, group)
        size: int = grad.values.size if is_rows else grad.size
        return optimizer._numpy_calls * (_COST_PER_ELEMENT * size + _COST_PER_CALL)

    def compute(self) -> Routine[None]:
        yield self._place
        with LOCK:  # copies, so that a schedule which moves meanwhile cannot give one group two rates in one step
            settings = {id(group): group.copy() for each in self.optimizers for group in each.param_groups}
        grads = {p: g.array.coalesced() if type(g.array) is RowSparse else g.array for p, g in self.grads.items()}
        scale = (yield from self._checking(grads)) if self._guard != Guard() else 1
        self._states: list[_NewState] = []
        self.values = NewValues(grads, in_place=self._in_place)
        for tensor, grad in grads.items():
            optimizer, group = self.owners[tensor]
            self._check_fit(tensor._data, grad)
            optimizer._check_gradient(self.op, grad)
            group, state = settings.get(id(group), group), _NewState(optimizer.state, tensor)
            if type(grad) is RowSparse and optimizer._steps_on_rows(self.op, group):
                yield from self._computing_rows(optimizer, tensor, grad if scale >= 1 else grad * scale, state, group)
            else:
                with current(tensor._device):
                    self._compute_whole(
                        optimizer, tensor, densified(grad if scale >= 1 else grad * scale), state, group
                    )
            self._states.append(state)
            yield self._place
        for device in self._gpus:  # so that a step which fails there has changed nothing
            finish(device)

    def place_with(self, device: Device) -> Place:
        """For further work of this step on a device."""
        return Place.KERNEL_THREAD if device.is_cuda else self._place

    def compute_here(self) -> None:
        quiet().run(run_here, self.compute(), self.op)

    def _checking(self, grads: dict[Tensor, Array]) -> Routine[float]:
        """The factor that clips the gradients."""
        total = 0.0
        for tensor, grad in grads.items():
            with current(tensor._device):
                total += sum_of_squares(stored(grad))
            if self._guard.error_if_nonfinite and not math.isfinite(total):
                raise NonFiniteError(
                    f"{self.op}: the gradient of {self._describe(tensor)} is NaN, infinite or too large to square, so "
                    "nothing was applied; skip this batch, or look for the cause with autograd.detect_anomaly()"
                )
            yield self._place
        self.grad_norm, most = math.sqrt(total), self._guard.max_norm
        return 1 if most is None else most / (self.grad_norm + 1e-6)

    def _describe(self, tensor: Tensor) -> str:
        optimizer, group = self.owners[tensor]
        position = [*map(id, group["params"])].index(id(tensor))
        name = group["param_names"][position] if "param_names" in group else self.names.get(tensor)
        number = [*map(id, optimizer.param_groups)].index(id(group))
        where = f"{position} of group {number} of {type(optimizer).__name__}" if name is None else repr(name)
        return f"parameter {where} (shape {tensor._data.shape})"

    def _check_fit(self, parameter: Array, grad: Array) -> None:
        if grad.shape != parameter.shape or grad.dtype.kind != "f" or parameter.dtype.kind != "f":
            raise RuntimeError(
                f"{self.op}: a {grad.dtype} gradient of shape {grad.shape} does not fit its parameter, "
                f"{parameter.dtype} of shape {parameter.shape}; give each parameter a float gradient of its own shape"
            )

    def _compute_whole(self, optimizer: Algorithm, tensor: Tensor, grad: Array, state: _NewState, group: Group) -> None:
        read = self.values.read
        old = {name: read(entry) for name, entry in state.entries.items() if isinstance(entry, Tensor)}
        array, entries = optimizer._rule(read(tensor), grad, old, group)
        self.values.set(tensor, array)
        for name in entries:
            state.set(name, entries[name])

    def _computing_rows(
        self, optimizer: Algorithm, tensor: Tensor, grad: RowSparse, state: _NewState, group: Group
    ) -> Routine[None]:
        """The same rule, on just the gradient's rows of the parameter and of its state."""
        values, rows, old = self.values, grad.rows, {}
        for name, entry in state.entries.items():
            if isinstance(entry, Tensor):
                old[name] = (yield from values.read_rows(entry, rows)) if entry.ndim else values.read(entry)
        array, entries = optimizer._rule((yield from values.read_rows(tensor, rows)), grad.values, old, group)
        values.set_rows(tensor, rows, array)
        for name, new in entries.items():
            if new.ndim and name in old:
                values.set_rows(state.entries[name], rows, new)
            elif new.ndim:
                yield Place.KERNEL_THREAD
                table = np.zeros(tensor._data.shape, new.dtype)  # whose pages the system provides as they are touched
                table[rows] = new
                state.set(name, table)
            else:
                state.set(name, new)

    def written_grad(self) -> Array | None:
        """A gradient that has been modified since it was given, if there is one."""
        return next((grad.array for grad in self.grads.values() if not grad.is_unwritten()), None)

    def actions(self) -> list[Action] | None:
        """What to publish with `values`; None if something that was read has moved. Do both under the lock."""
        actions: list[Action] = [(setattr, each, "_steps_landed", each._steps_landed + 1) for each in self.optimizers]
        for state in self._states:
            if (more := state.actions()) is None:
                return None
            actions += more
        return actions if self.values.confirm() else None

    def let_go(self) -> Iterator[None]:
        """Of the old arrays and the gradients, a few at a time."""
        yield from self.values.let_go()
        while self._states:
            self._states.pop()
            self.grads.popitem()
            yield
