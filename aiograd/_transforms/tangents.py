"""The tangent of an op's result follows from the op's kind, or from transposing its backward rule."""

from __future__ import annotations

from collections.abc import Sequence

from aiograd._graph.base import TensorBase
from aiograd._ops.core.declare import OpCall
from aiograd._ops.factories import zeros_like
from aiograd._tensor import Tensor
from aiograd._transforms.reverse import Reverse, rule_values
from aiograd._values.memory import current
from aiograd._values.quiet import errors_ignored


def pushed_forward(call: OpCall, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A tangent for each float output of a call that has been carried out, from those of its differentiable inputs."""
    op, outputs = call.op, call.outputs
    with errors_ignored(), current(outputs[0]._device):
        compute = (
            _through_linear if op.linear or op.is_view else _through_pointwise if op.operand_count else _transposed
        )
        return [
            None if not output.is_floating_point() else zeros_like(output) if each is None else each.to(output.dtype)
            for output, each in zip(outputs, compute(call, tangents))
        ]


def _through_linear(call: OpCall, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    args = list(call.args)
    for position, tangent in zip(call.op.layout(len(args)).inputs, tangents):
        if tangent is not None:
            args[position] = tangent
        elif args[position] is not None:
            args[position] = zeros_like(args[position]) if isinstance(args[position], TensorBase) else 0
    return call.op.carry_out(OpCall(call.op, args, call.outputs[0]._device)).outputs


def _through_pointwise(call: OpCall, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    layout = call.op.layout(len(call.args))
    values, total = rule_values(call, layout), zeros_like(call.outputs[0])  # which also broadcasts
    for rule, tangent in zip(call.op.rules.values(), tangents):
        if tangent is not None:
            total = total + rule(tangent, *layout.getters[rule](values))
    return [total]


def _transposed(call: OpCall, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """A backward rule is linear in the output's gradient, so its own backward is the forward derivative."""
    op, layout, level = call.op, call.op.layout(len(call.args)), Reverse(f"the tangent of {call.op.name}")
    values, needs = rule_values(call, layout), [None if tangent is None else True for tangent in tangents]
    zeros = [zeros_like(each) if each.is_floating_point() else None for each in call.outputs]
    with level.opened(grad=True, inference=False):
        probes = [(None, None) if each is None else level.input(each) for each in zeros]
        given = [probe for probe, _ in probes]
        grads = op.differentiate(given if op.several else given[0], needs, values, layout, False)  # type: ignore[arg-type]
        places = [None if grad is None else level.unwrapped(grad)[1] for grad in grads]
    roots = [(place, t.expand(place.shape)) for place, t in zip(places, tangents) if place and t is not None]
    found = iter(level.pulled_back(roots, [place for _, place in probes if place is not None], frees=True))
    return [None if place is None else next(found) for _, place in probes]
