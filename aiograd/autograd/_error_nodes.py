"""Nodes that fail, or drop their gradient, when a pass reaches them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiograd._graph.base import alias, edge_of, new
from aiograd._graph.node import Edges, Gradients, Node, OutputSpec
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Array
from aiograd._values.mode import current_mode
from aiograd._values.routines import Place, Routine


class Error(Node):
    """Raises a `RuntimeError` when a pass reaches it."""

    _message: str
    _error_type: type[Exception] = RuntimeError

    def _backward(self, grad: Array, needs: Edges) -> Gradients:
        raise self._error_type(self._message)

    def _routine(self, grad: Array | None, needs: Edges, as_tensors: bool) -> Routine[Gradients]:
        yield Place.LOOP
        return self._backward(grad, needs)


class NotImplemented(Error):
    """The node of an op that has no derivative. Raises when a pass reaches it."""

    _error_type = NotImplementedError


class UndefinedGradBackward(Node):
    """Passes on None, whatever gradient it gets."""

    def _backward(self, grad: Array, needs: Edges) -> Gradients:
        return [None] * len(needs)


def attach_outputs(node: Node, edges: Edges, values: Sequence[Any]) -> list[Node | None]:
    """Link a new node whose outputs are the float tensors among `values`. Returns the edge for each value."""
    specs = [
        OutputSpec(value._data.shape, value.dtype, value.device)
        if isinstance(value, Tensor) and value.is_floating_point()
        else None
        for value in values
    ]
    first = next((spec for spec in specs if spec is not None), None)
    if first is None or not any(edges) or not current_mode().records:
        return [None] * len(values)
    node._link(edges, *first)
    if current_mode().anomaly:
        node._note_call_site()
    if len(values) > 1:
        return [*node._declare_outputs(specs)]
    return [node]


def behind_node(node: Node, edges: Edges, values: Sequence[Any]) -> tuple[Any, ...]:
    """Aliases of the tensors among `values`, as the outputs of a new node."""
    attached = zip(values, attach_outputs(node, edges, values))
    return tuple(alias(value, edge) if isinstance(value, Tensor) else value for value, edge in attached)


def edges_of(values: Sequence[Any]) -> Edges:
    return tuple(edge_of(value) if isinstance(value, Tensor) else None for value in values)


def delay_error(message: str, values: Sequence[Any], edges: Edges) -> tuple[Any, ...]:
    node = new(Error)
    node._message = message
    return behind_node(node, edges, values)


class _Applicable:
    """A node that is called in the forward pass. It is in no graph itself."""

    next_functions = ()

    def name(self) -> str:
        """The class's name."""
        return type(self).__name__


class DelayedError(_Applicable):
    """`DelayedError(msg, n)(x1, ..., xn)` returns its inputs behind an `Error` node with that message."""

    def __init__(self, msg: str | None = None, num_inputs: int | None = None, *surplus: object) -> None:
        if surplus or not isinstance(msg, str) or type(num_inputs) is not int or num_inputs < 0:
            raise RuntimeError(
                "DelayedError takes two arguments, a message string and a number of inputs (an int from 0); "
                f"got {(msg, num_inputs, *surplus)!r}"
            )
        self._message, self._count = msg, num_inputs

    def __call__(self, *inputs: Tensor | None) -> Any:
        _check_inputs("DelayedError", inputs, self._count)
        outputs = delay_error(self._message, inputs, edges_of(inputs))
        return outputs[0] if len(outputs) == 1 else outputs


class UndefinedGrad(_Applicable):
    """`UndefinedGrad()(x)` returns a copy of `x` whose gradient reaches `x` as None. For testing backward code."""

    def __init__(self, *surplus: object) -> None:
        if surplus:
            raise RuntimeError(f"UndefinedGrad takes no arguments, got {len(surplus)}; write UndefinedGrad()(x)")

    def __call__(self, *inputs: Tensor | None) -> Any:
        _check_inputs("UndefinedGrad", inputs, 1)
        copies = [None if each is None else each.detach().clone() for each in inputs]
        return behind_node(new(UndefinedGradBackward), edges_of(inputs), copies)[0]


def _check_inputs(name: str, inputs: Sequence[object], count: int) -> None:
    if len(inputs) != count or not all(each is None or isinstance(each, Tensor) for each in inputs):
        found = ", ".join(type(each).__name__ for each in inputs)
        raise TypeError(f"{name} takes {count} argument(s), each a Tensor or None; got ({found})")
