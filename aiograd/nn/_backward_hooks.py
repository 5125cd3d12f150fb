"""A module's backward hooks. A call's tensors go through two identity nodes, one on each side, which carry them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from aiograd._graph.base import TensorBase, requires_grad
from aiograd._scheduler import current_work
from aiograd._tensor import Tensor
from aiograd._values.mode import current_mode
from aiograd._values.routines import is_async
from aiograd.autograd.function import Function

if TYPE_CHECKING:
    from aiograd.nn._module import Module

Grads: TypeAlias = tuple[Tensor | None, ...]


class ModuleBoundary(Function):
    """The identity."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        return grads

    jvp = backward


class _Side:
    """The arguments or the results of a call, of which those that require grad have been through a node."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.count = len(values)
        self.positions = [at for at, each in enumerate(values) if isinstance(each, TensorBase) and requires_grad(each)]

    def through_node(self, values: Sequence[Any]) -> tuple[list[Any], Any]:
        marked = dict(zip(self.positions, ModuleBoundary.apply(*[values[at] for at in self.positions])))
        return [marked.get(at, each) for at, each in enumerate(values)], marked[self.positions[0]].grad_fn

    def spread(self, grads: Iterable[Tensor | None]) -> Grads:
        return tuple(map(dict(zip(self.positions, grads)).get, range(self.count)))

    def chosen(self, hook: Callable[..., Any], result: Any) -> Grads | None:
        """What a hook has returned, as its node takes it."""
        if result is None:
            return None
        if not isinstance(result, tuple | list) or len(result) != self.count:
            raise RuntimeError(
                f"backward hook {hook!r} must return None or a tuple of {self.count} gradient(s), got {result!r}"
            )
        if any(grad is not None for at, grad in enumerate(result) if at not in self.positions):
            raise RuntimeError(f"backward hook {hook!r} gave a gradient to what does not require one; leave it None")
        return tuple(result[at] for at in self.positions) or None


def _node_hook(hook: Callable[..., Any], arguments: Callable[..., Any], side: _Side) -> Callable[..., Any]:
    def call(*grads: Grads) -> Grads | None:
        return side.chosen(hook, hook(*arguments(*grads)))

    async def call_awaited(*grads: Grads) -> Grads | None:
        return side.chosen(hook, await hook(*arguments(*grads)))

    return call_awaited if is_async(hook) else call


class HookedCall:
    """One call of a module that has backward hooks. Its nodes hold it, so it holds none of them once it has ended."""

    def __init__(self, module: Module, before: Iterable[Any], after: Iterable[Any]) -> None:
        self._module, self._before, self._after = module, [*before], [*after]
        self._grad_outputs: weakref.WeakKeyDictionary[Any, Grads] = weakref.WeakKeyDictionary()  # by pass

    def entered(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._inputs = inputs = _Side(args)
        if not (inputs.positions and self._after and current_mode().records):
            return args
        marked, node = inputs.through_node(args)
        for hook in self._after:
            node.register_hook(_node_hook(hook, self._after_the_module, inputs))
        return tuple(marked)

    def _after_the_module(self, grad_inputs: Grads, _: Grads) -> tuple[Any, ...]:
        # A second-order pass can come by the inputs alone.
        grad_outputs = self._grad_outputs.get(current_work(), (None,) * self._outputs.count)
        return self._module, self._inputs.spread(grad_inputs), grad_outputs

    def left(self, output: Any) -> Any:
        values = output if isinstance(output, tuple) else (output,)
        if not isinstance(output, TensorBase | tuple):
            raise TypeError(
                f"{type(self._module).__name__} has backward hooks, so it must return a Tensor or a tuple, got "
                f"{type(output).__name__}; hook a module inside it, or the tensors themselves with register_hook"
            )
        self._outputs = outputs = _Side(values)
        if not (outputs.positions and current_mode().records):
            return output
        marked, node = outputs.through_node(values)
        for hook in self._before:
            node.register_prehook(_node_hook(hook, lambda grads: (self._module, outputs.spread(grads)), outputs))
        if self._inputs.positions:
            node.register_prehook(self._remember)
        else:
            for hook in self._after:
                node.register_prehook(self._without_inputs(hook))
        if not isinstance(output, tuple):
            return marked[0]
        return output._make(marked) if hasattr(output, "_make") else type(output)(marked)

    def _remember(self, grads: Grads) -> None:
        if self._after:
            self._grad_outputs[current_work()] = self._outputs.spread(grads)

    def _without_inputs(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """No gradient will reach the inputs, so the hook runs at the outputs."""

        def arguments(grads: Grads) -> tuple[Any, ...]:
            return self._module, self._inputs.spread(()), self._outputs.spread(grads)

        return _node_hook(hook, arguments, self._inputs)
