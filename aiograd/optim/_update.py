"""What one step makes of many parameters and their state: computed aside, then published whole or not at all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from aiograd._atomic import LOCK, Action, AllSeen
from aiograd._kernels.copying import converted
from aiograd._kernels.row_sparse import RowSparse, densified, stored
from aiograd._kernels.sums import sum_of_squares
from aiograd._ops.core.precision import widened
from aiograd._scheduler import current_engine
from aiograd._tensor import Tensor
from aiograd._tensor.new_values import NewValues
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array
from aiograd._values.errors import NonFiniteError
from aiograd._values.memory import as_array, current, finish, run_on
from aiograd._values.quiet import quiet
from aiograd._values.routines import Place, Routine, place_for, run_here
from aiograd.optim._fused import Columns, Factors, State, fused_results
from aiograd.optim._state import NewState, working_dtype

Group: TypeAlias = dict[str, Any]


# One NumPy call on a tiny array, in elements.
_COST_PER_CALL = 1_000
# Of an op's cost, for each element: a rule's calls find their operands in the cache.
_COST_PER_ELEMENT = 0.5
_MOST_AT_ONCE = 32  # parameters that are read without a break
_size_of, _fit_of = attrgetter("size"), attrgetter("shape", "dtype")


class Algorithm(Protocol):
    """An optimizer, as far as an update knows it."""

    state: dict[Tensor, dict[str, Any]]
    param_groups: list[Group]
    _steps_landed: int

    @property
    def _numpy_calls(self) -> int: ...

    @property
    def _state_names(self) -> frozenset[str]: ...

    @property
    def _product_name(self) -> str | None: ...

    def _next_product(self, product: float, step: float, group: Group) -> float: ...

    def _factors(self, step: float, group: Group) -> Factors: ...

    def _rule(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        """A new parameter array and the state entries that change. Elementwise, and it writes to nothing."""

    def _check_gradient(self, op: str, grad: Array) -> None: ...

    def _steps_on_rows(self, op: str, group: Group) -> bool:
        """Given a sparse gradient, whether only its rows change. Raises if the algorithm cannot use one."""


class Guard(NamedTuple):
    """What is done with the joint norm of a step's gradients."""

    max_norm: float | None = None
    error_if_nonfinite: bool = False


_NO_GUARD = Guard()


def _place_for_all(calls: int, sizes: Sequence[int]) -> tuple[float, Place]:
    """The cost of a rule on arrays of these sizes, and where it runs.

    There is a break after each parameter, so the largest decides; unless all together would take many slices.
    """
    cost = calls * (_COST_PER_ELEMENT * sum(sizes) + _COST_PER_CALL * len(sizes))
    return cost, place_for(max(cost / 8, calls * _COST_PER_ELEMENT * max(sizes, default=0)))


def _summed_rows(grad: RowSparse) -> RowSparse:
    return grad.astype(working_dtype(grad.dtype), copy=False).coalesced()


class Update:
    """One step of one or more optimizers. It notes all that it reads, and publishes only if none of that has moved.

    Args:
        op: the public name, for errors.
        in_place: write to the parameters' own memory.
        fuses: as if every group had `fused=True`.
    """

    grad_norm: float | None = None  # before clipping; known once computed, if the guard needs it
    names: Mapping[Tensor, str] = {}  # of parameters, where the optimizers have none

    def __init__(
        self, op: str, optimizers: Sequence[Algorithm], guard: Guard, *, in_place: bool = False, fuses: bool = False
    ) -> None:
        self.op = op
        self.optimizers = optimizers
        self.owners: dict[Tensor, tuple[Algorithm, Group]] = {}
        self._calls = 1  # that a rule takes as long as
        for each in optimizers:
            for group in each.param_groups:
                self.owners.update(dict.fromkeys(group["params"], (each, group)))
                if not (fuses or group.get("fused")) and each._numpy_calls > self._calls:
                    self._calls = each._numpy_calls
        self._engine = current_engine()
        self._guard = guard
        self._in_place = in_place
        self._overrides = {"fused": True} if fuses else {}

    def use(self, grads: dict[Tensor, Tensor]) -> None:
        self._parameters, self._grads = [*grads], AllSeen()
        arrays = self._grads.add(grads.values())
        sizes = [*map(_size_of, arrays)]
        self._gpus: set[Device] = set()
        self._has_rows = False
        for at, (parameter, grad) in enumerate(zip(grads, arrays)):
            if parameter._device.is_cuda:
                self._gpus.add(parameter._device)
            if type(grad) is RowSparse:
                optimizer, group = self.owners[parameter]
                sizes[at] = grad.values.size if optimizer._steps_on_rows(self.op, group) else grad.size
                self._has_rows = True
        self.cost, place = _place_for_all(self._calls, sizes)
        self._place = Place.KERNEL_THREAD if self._gpus else place

    def compute(self) -> Routine[None]:
        yield self._place
        with LOCK:  # copies, so that a schedule which moves meanwhile cannot give one group two rates in one step
            self._settings = {
                id(group): group | self._overrides for each in self.optimizers for group in each.param_groups
            }
        grads = dict(zip(self._parameters, self._grads.arrays))
        if self._has_rows:
            grads = {p: _summed_rows(grad) if type(grad) is RowSparse else grad for p, grad in grads.items()}
        scale = (yield from self._checking(grads)) if self._guard != _NO_GUARD else 1
        self._states: list[NewState] = []
        self.values = NewValues(grads, in_place=self._in_place)
        for start in range(0, len(grads), _MOST_AT_ONCE):
            for state, factors in self._alike(self._parameters[start : start + _MOST_AT_ONCE], grads):
                self._states.append(state)
                yield from self._computing(state, [*map(grads.__getitem__, state.parameters)], scale, factors)
        for device in self._gpus:  # so that a step which fails there has changed nothing
            finish(device)

    def _alike(self, parameters: list[Tensor], grads: dict[Tensor, Array]) -> list[tuple[NewState, Factors]]:
        """The parameters in sets that one rule serves with the same factors. The step is counted here."""
        sets: dict[tuple[Any, ...], list[Tensor]] = {}
        found = []
        with LOCK:
            for parameter in parameters:
                optimizer, group = self.owners[parameter]
                entries: dict[Any, Any] = optimizer.state.get(parameter) or {}
                count = float(step._data) if isinstance(step := entries.get("step"), Tensor) else 0.0
                alone = (type(grads[parameter]) is RowSparse or parameter in self.values.tied) and id(parameter)
                product = float(entries[name]._data) if (name := optimizer._product_name) in entries else 1.0
                kind = count, product, id(group), parameter._device, alone, *entries, *map(type, entries.values())
                sets.setdefault(kind, []).append(parameter)
            for (count, product, *_), members in sets.items():
                optimizer, group = self.owners[members[0]]
                state = NewState(optimizer.state, members, optimizer._state_names)
                self.values.read_all(state.old.pop("step", ()))
                settings = self._settings.get(id(group), group)
                if (name := optimizer._product_name) is not None:
                    self.values.read_all(state.old.pop(name, ()))
                    settings = settings | {name: optimizer._next_product(product, count + 1, settings)}
                    state.set_scalar(name, settings[name])
                found.append((state, optimizer, settings, count + 1))
        for state, optimizer, _, step in found:
            if "step" in optimizer._state_names:
                state.set_scalar("step", step)
        return [(state, optimizer._factors(step, settings)) for state, optimizer, settings, step in found]

    def _computing(self, state: NewState, grads: list[Array], scale: float, factors: Factors) -> Routine[None]:
        parameters, values = state.parameters, self.values
        (optimizer, group), device = self.owners[parameters[0]], parameters[0]._device
        optimizer._check_gradient(self.op, grads[0])
        if type(grads[0]) is RowSparse and optimizer._steps_on_rows(self.op, group):
            self._check_fit(parameters[0]._data, grads[0])
            return (yield from self._computing_rows(state, grads[0] if scale >= 1 else grads[0] * scale, factors))
        arrays = values.read_all(parameters)
        if [*map(_fit_of, arrays)] != [*map(_fit_of, grads)] or arrays[0].dtype.kind != "f":
            for pair in zip(arrays, grads):
                self._check_fit(*pair)
        if scale < 1 or self._has_rows:
            for at in range(len(grads)):
                with current(device):
                    grads[at] = densified(grads[at] if scale >= 1 else widened(grads[at]) * scale)
                yield self._place
        old = dict(zip(state.old, map(values.read_all, state.old.values())))
        new, entries = yield from self._applying(optimizer, group, device, Columns(arrays, grads, old, factors))
        values.set_all(parameters, new)
        for name in entries:
            state.set(name, entries[name])

    def _applying(
        self, optimizer: Algorithm, group: Group, device: Device, columns: Columns
    ) -> Routine[tuple[list[Array], dict[str, list[Array]]]]:
        """The rule's results, in columns too."""
        place, is_fused = self._place, (self._overrides or group).get("fused") and not device.is_cuda
        if is_fused and (results := (yield from fused_results(optimizer, columns, self._engine))) is not None:
            return results
        if is_fused:
            place = _place_for_all(optimizer._numpy_calls, [*map(_size_of, columns.grads)])[1]
        arrays, entries = list[Array](), dict[str, list[Array]]()
        for parameter, grad, *old in zip(columns.parameters, columns.grads, *columns.state.values()):
            yield place
            operands = parameter, grad, dict(zip(columns.state, old)), columns.factors
            array, new = run_on(device, optimizer._rule, *operands) if device.is_cuda else optimizer._rule(*operands)
            arrays.append(as_array(array))
            for name, entry in new.items():
                entries.setdefault(name, []).append(entry if parameter.ndim else as_array(entry))
        yield place
        return arrays, entries

    def place_with(self, device: Device) -> Place:
        """For further work of this step on a device."""
        return Place.KERNEL_THREAD if device.is_cuda else self._place

    def compute_here(self) -> None:
        quiet().run(run_here, self.compute(), self.op)

    def _checking(self, grads: dict[Tensor, Array]) -> Routine[float]:
        """The factor that clips the gradients."""
        total = 0.0
        for tensor, grad in grads.items():
            device = tensor._device
            total += run_on(device, sum_of_squares, grad) if device.is_cuda else sum_of_squares(stored(grad))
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

    def _computing_rows(self, state: NewState, grad: RowSparse, factors: Factors) -> Routine[None]:
        """The same rule, on just the gradient's rows of the parameter and of its state."""
        (tensor,), values, rows, old = state.parameters, self.values, grad.rows, {}
        dtype, tables = working_dtype(tensor._data.dtype), {}
        for name, (entry,) in state.old.items():
            if entry._data.dtype == dtype:
                old[name] = [(yield from values.read_rows(entry, rows))]
            else:  # the new rows may not fit in it, so it is replaced
                yield Place.KERNEL_THREAD
                tables[name] = converted(values.read(entry), dtype)
                old[name] = [tables[name].take(rows, 0)]
        columns = Columns([(yield from values.read_rows(tensor, rows))], [grad.values], old, factors)
        (array,), entries = yield from self._applying(*self.owners[tensor], tensor._device, columns)
        values.set_rows(tensor, rows, array)
        for name, (new,) in entries.items():
            if name not in old:
                yield Place.KERNEL_THREAD
                tables[name] = np.zeros(tensor._data.shape, dtype)  # whose pages come as they are touched
            if name in tables:
                tables[name][rows] = new
                state.set(name, [tables[name]])
            else:
                values.set_rows(state.old[name][0], rows, new)

    def written_grad(self) -> Array | None:
        """A gradient that has been modified since it was given, if there is one."""
        if (grads := self._grads).are_unwritten():
            return None
        seen = zip(grads.arrays, grads.versions, grads.counts)
        return next(array for array, version, count in seen if version.begun != count)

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
        self._states.clear()
        yield from self.values.let_go()
        while self._grads.arrays:
            self._grads.arrays.pop()
            self._grads.tensors.pop()
            yield
