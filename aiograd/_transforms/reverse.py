"""Reverse mode as a transform. It keeps a tape of its own, so that its gradients are ordinary results of ops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from aiograd._atomic import INFERENCE, Version
from aiograd._graph.base import TensorBase, wrap
from aiograd._graph.gradients import fitted
from aiograd._graph.saved import modified_error
from aiograd._ops.core.declare import Op, OpCall
from aiograd._ops.core.layout import Layout
from aiograd._ops.factories import zeros_like
from aiograd._tensor import Tensor
from aiograd._tensor.values import same_values
from aiograd._transforms.level import Carried, FunctionContext, Level
from aiograd._values.devices import Device
from aiograd._values.dtypes import DType, Shape
from aiograd._values.memory import current
from aiograd._values.mode import Mode, current_mode
from aiograd._values.quiet import errors_ignored

if TYPE_CHECKING:
    from aiograd.autograd.function import Function


class Place(NamedTuple):
    """Where a gradient goes."""

    number: int
    shape: Shape
    dtype: DType
    device: Device


class _Entry(NamedTuple):
    """`pull(grads, needs)` takes a gradient or None for each of `outputs`, and gives one for each of `inputs`."""

    name: str
    pull: Callable[[list[Any], list[Any]], Sequence[Any]]
    inputs: list[Place | None]
    outputs: list[Place | None]
    guards: list[tuple[Version, int]]


def pinned(tensor: Any) -> Any:
    """A tensor that a step may give other memory, as a view that keeps to the present one."""
    is_weight = isinstance(tensor, TensorBase) and tensor._edge is None and tensor._state is not None
    return same_values(tensor) if is_weight and (tensor._is_parameter or tensor._state.requires_grad) else tensor


def _guardable(value: Any) -> Any:
    """A write to an inference tensor would go unnoticed, so the tape gets a copy."""
    return value.clone() if isinstance(value, Tensor) and value._writes is INFERENCE else pinned(value)


def rule_values(call: OpCall, layout: Layout) -> list[Any]:
    """All that a rule may ask for, laid out as a node keeps it, but with Tensors."""
    shapes = [getattr(getattr(arg, "_data", arg), "shape", None) for arg in call.args] if layout.has_shapes else []
    device = call.outputs[0]._device
    keeps = [wrap(keep, device) if hasattr(keep, "strides") else keep for keep in call.keeps]
    return [*call.args, *shapes, *keeps, *call.outputs]


def _by_rules(op: Op, values: list[Any], layout: Layout, grads: list[Any], needs: Any) -> Sequence[Any]:
    return op.differentiate(grads if op.several else grads[0], needs, values, layout, False)


class Reverse(Level):
    """The `extra` of a stand-in is its `Place`. A mode around the transform binds only the levels beneath."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._records_beneath = current_mode().records
        self._tape: list[_Entry] = []
        self._numbers = itertools.count()

    def _mode_beneath(self, mode: Mode) -> Mode:
        return super()._mode_beneath(mode).replace(grad=mode.grad and self._records_beneath)

    def _pass_on(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        proceed(call) if self._records_beneath else self.beneath(proceed, call)

    def _saved(self, value: Any) -> Any:
        """A later write may make a tensor of the function's a stand-in for other values, so save a view of that."""
        return same_values(value) if isinstance(value, Tensor) and self._is_own(value) else _guardable(value)

    def _place_of(self, tensor: Any) -> Place | None:
        if not isinstance(tensor, TensorBase) or tensor._data.dtype.kind != "f":
            return None
        return Place(next(self._numbers), tensor._data.shape, tensor._data.dtype, tensor._device)

    def input(self, tensor: Tensor) -> tuple[Tensor, Place]:
        """Call it inside `opened`."""
        if (place := self._place_of(tensor)) is None:
            found = tensor.dtype if isinstance(tensor, TensorBase) else type(tensor).__name__
            raise RuntimeError(f"{self.name}: only floating point tensors have a gradient, got {found}; use .float()")
        return self.stand_in(self.beneath(_guardable, tensor), place, is_input=True), place

    def unwrapped(self, tensor: Tensor) -> tuple[Tensor, Place | None]:
        carried = self.find(tensor)
        return (tensor, None) if carried is None else (carried.inner, carried.extra)

    def op(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        self._is_taping = current_mode().records
        super().op(proceed, call)

    def _apply(self, call: OpCall, carried: list[Carried | None]) -> tuple[list[tuple[Tensor, bool, Any]], Any]:
        op, layout = call.op, call.op.layout(len(call.args))
        inputs = [None if (each := carried[position]) is None else each.extra for position in layout.inputs]
        if not (self._is_taping and any(inputs)):
            op.carry_out(call)
            return [(output, op.is_view and bool(op.inputs), None) for output in call.outputs], call.keeps
        saving = layout.saving(sum([1 << at for at, place in enumerate(inputs) if place]))
        call.args = [
            (pinned if carried[at] else self._saved)(arg) if at in saving.arguments else arg
            for at, arg in enumerate(call.args)
        ]
        op.carry_out(call)
        outputs, values = [*map(self._place_of, call.outputs)], rule_values(call, layout)
        guards = []
        for at, value in enumerate(values):
            if isinstance(value, TensorBase) and not len(call.args) <= at < layout.first_output:
                if saving.output if at >= layout.first_output else at in saving.arguments:
                    guards.append((value._writes, value._writes.ended))
                else:
                    values[at] = None
        self._tape.append(_Entry(op.name, partial(_by_rules, op, values, layout), inputs, outputs, guards))
        return [(output, place is not None, place) for output, place in zip(call.outputs, outputs)], call.keeps

    def differentiates(self, tensor: Tensor, *, in_reverse: bool) -> bool:
        return self.unwrapped(tensor)[1] is not None

    def _check_written(self, op: str, old: Carried) -> None:
        if old.is_input:
            raise RuntimeError(f"{self.name}: {op} would write to a tensor that it differentiates by; use its .clone()")

    def function_on_stand_ins(self, function: type[Function], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inner, places = zip(*map(self.unwrapped, args))
        result = self.beneath(lambda: function.apply(*inner, **kwargs))
        if not (current_mode().records and any(places)):
            return result
        ctx = context_for(self, function, inner, result, [place is not None for place in places])
        results = result if isinstance(result, tuple) else (result,)
        outputs = [None if any(x is each for each in ctx.non_differentiable) else self._place_of(x) for x in results]
        ctx.saved_tensors = ctx.for_backward = tuple(self.beneath(lambda: [*map(self._saved, ctx.for_backward)]))
        guards = [(each._writes, each._writes.ended) for each in ctx.saved_tensors if each is not None]

        def pull(grads: list[Any], needs: object) -> Sequence[Any]:
            if ctx.materialize:
                grads = [zeros_like(x) if g is None and isinstance(x, Tensor) else g for g, x in zip(grads, results)]
            found = function._backward_function()(ctx, *grads)
            found = found if isinstance(found, tuple) else (found,)
            if len(found) < len(places) or not all(each is None or isinstance(each, Tensor) for each in found):
                raise RuntimeError(
                    f"{self.name}: {function.__name__}.backward must be a def that returns a Tensor or None for each "
                    f"of {len(places)} arguments, got {found!r}; for an async def, use autograd.functional's forms"
                )
            return found

        self._tape.append(_Entry(function.__name__, pull, [*places], outputs, guards))
        wrapped = tuple(
            [each if place is None else self.stand_in(each, place) for each, place in zip(results, outputs)]
        )
        return wrapped if isinstance(result, tuple) else wrapped[0]

    def pulled_back(
        self, roots: Sequence[tuple[Place | None, Tensor]], wanted: Sequence[Place], *, frees: bool = False
    ) -> list[Tensor | None]:
        """The gradients of the `wanted` places. Call it outside `opened`; with `frees`, only once."""
        totals: dict[int, Tensor] = {}

        def send(place: Place, grad: Any, source: str) -> None:
            if grad._data.shape != place.shape or grad._data.dtype is not place.dtype:
                given, grad = grad, fitted(grad, place.shape, place.dtype)
                if grad is None:
                    raise RuntimeError(f"{source} gave a gradient of shape {tuple(given.shape)} for {place.shape}")
            grad = grad if grad._device is place.device else grad.to(place.device)
            totals[place.number] = totals[place.number] + grad if place.number in totals else grad

        for place, grad in roots:
            if place is not None:
                send(place, grad, self.name)
        tape = self._tape if frees else self._tape.copy()
        with errors_ignored():
            while tape:
                name, pull, inputs, outputs, guards = tape.pop()
                grads = [place and totals.pop(place.number, None) for place in outputs]
                if not [grad for grad in grads if grad is not None]:
                    continue
                with current(next(filter(None, outputs)).device):
                    found = pull(grads, inputs)
                for version, expected in guards:
                    if version.begun != expected:
                        raise modified_error(f"{self.name}: the gradient of {name}", "a tensor", version, expected)
                for place, grad in zip(inputs, found):
                    if place is not None and grad is not None:
                        send(place, grad, name)
        return [totals.get(place.number) for place in wanted]


def context_for(
    level: Level, function: type[Function], args: Sequence[Any], result: Any, needs: Sequence[bool]
) -> FunctionContext:
    if not function._has_setup_context():
        raise RuntimeError(
            f"{level.name}: {function.__name__}.forward takes a ctx, which cannot serve each level of a transform; "
            "move what it does with ctx to a static method setup_context(ctx, inputs, output)"
        )
    level.beneath(function.setup_context, ctx := FunctionContext(needs), tuple(args), result)
    return ctx
