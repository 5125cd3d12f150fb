"""Forward mode as a transform. Unlike a dual level, it nests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiograd._ops.core.declare import OpCall
from aiograd._ops.factories import zeros_like
from aiograd._tensor import Tensor
from aiograd._transforms.level import Carried, Level
from aiograd._transforms.reverse import context_for, pinned
from aiograd._transforms.tangents import pushed_forward

if TYPE_CHECKING:
    from aiograd.autograd.function import Function


class Forward(Level):
    """The `extra` of a stand-in is its tangent."""

    def unwrapped(self, value: Any) -> tuple[Any, Tensor | None]:
        carried = self.find(value)
        return (value, None) if carried is None else (carried.inner, carried.extra)

    def differentiates(self, tensor: Tensor, *, in_reverse: bool) -> bool:
        return not in_reverse and self.unwrapped(tensor)[1] is not None

    def _has_history(self, base: Tensor, old: Carried) -> bool:
        return False  # `no_grad` does not stop tangents, so the new values keep theirs

    def _apply(self, call: OpCall, carried: list[Carried | None]) -> tuple[list[tuple[Tensor, bool, Any]], Any]:
        inputs = call.op.layout(len(call.args)).inputs
        given = [None if (each := carried[position]) is None else each.extra for position in inputs]
        call.args = [*map(pinned, call.args)]
        call.op.carry_out(call)
        if all([tangent is None for tangent in given]):
            return [(output, False, None) for output in call.outputs], call.keeps
        tangents = pushed_forward(call, given)
        return [(output, each is not None, each) for output, each in zip(call.outputs, tangents)], call.keeps

    def function_on_stand_ins(self, function: type[Function], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inner, given = zip(*map(self.unwrapped, args))
        result = self.beneath(lambda: function.apply(*inner, **kwargs))
        ctx = context_for(self, function, inner, result, [tangent is not None for tangent in given])
        ctx.saved_tensors = ctx.for_forward

        def push() -> Any:
            fills = [ctx.materialize and isinstance(x, Tensor) and x.is_floating_point() for x in inner]
            return function.jvp(ctx, *[zeros_like(x) if t is None and f else t for x, t, f in zip(inner, given, fills)])

        results, tangents = (each if isinstance(result, tuple) else (each,) for each in (result, self.beneath(push)))
        wrapped = tuple([x if t is None else self.stand_in(x, t) for x, t in zip(results, tangents, strict=True)])
        return wrapped if isinstance(result, tuple) else wrapped[0]
