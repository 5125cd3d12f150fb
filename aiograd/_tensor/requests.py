"""Turns the arguments of `backward` and `grad` into a checked request. A bad call fails here, changing nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from aiograd._atomic import Version
from aiograd._backward import Request
from aiograd._graph.base import TensorBase, edge_of, wrap
from aiograd._graph.node import Node, name_of
from aiograd._ops.core.promotion import cast
from aiograd._ops.core.transfer import move
from aiograd._values.blanks import refuse_values
from aiograd._values.devices import CPU, META
from aiograd._values.memory import place
from aiograd._values.mode import STARTS_BACKWARD, announce, current_mode
from aiograd._values.naming import type_name

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class GradientEdge(NamedTuple):
    """One output of a node: where a tensor's gradient goes. Usable as a root or an input without the tensor."""

    node: Node
    output_nr: int
    # Keeps the edge's hooks alive.
    ownership_token: Any = None


Endpoints: TypeAlias = "Tensor | GradientEdge | Iterable[Tensor | GradientEdge]"
GivenGradients: TypeAlias = "Tensor | Sequence[Tensor | None] | None"


def listed(op: str, argument: str, endpoints: Any) -> list[Any]:
    if isinstance(endpoints, TensorBase | GradientEdge):
        return [endpoints]
    if not isinstance(endpoints, Iterable):
        raise TypeError(f"{op}: {argument} must be a Tensor or a sequence of Tensors, got {type_name(endpoints)}")
    given = list(endpoints.values() if isinstance(endpoints, Mapping) else endpoints)
    if not given and argument == "inputs":
        raise RuntimeError(f"{op}: {argument} cannot be empty; pass at least one tensor")
    return given


def _edge(op: str, argument: str, position: int, endpoint: Any) -> Node:
    if isinstance(endpoint, TensorBase):
        edge = edge_of(endpoint)
    elif isinstance(endpoint, GradientEdge) and isinstance(endpoint.node, Node):
        node, index = endpoint.node, endpoint.output_nr
        if not 0 <= index < node._output_count():
            raise RuntimeError(f"{op}: {name_of(node)} has {node._output_count()} output(s), so none is number {index}")
        edge = node._edge_of_output(index)
    else:
        raise RuntimeError(f"{op}: {argument} must hold Tensors or GradientEdges, got {type_name(endpoint)}")
    if edge is None and any(each.hides(endpoint) for each in current_mode().interpreters):
        raise RuntimeError(
            f"{op}: element {position} of {argument} is a tensor that vmap or another transform of aiograd.func is "
            "working on, and has no graph of its own; use aiograd.func.grad or vjp there"
        )
    if edge is None:
        raise RuntimeError(
            f"{op}: element {position} of {argument} does not require grad and has no grad_fn; set "
            "requires_grad=True on the leaves before the forward pass, and run that outside no_grad()"
        )
    return edge


def _root_gradient(op: str, position: int, root: Node, given: Any) -> Tensor | None:
    shape, dtype, device = root._out_shape, root._out_dtype, root._out_device
    assert shape is not None
    if device is META:
        refuse_values(op, shape, NotImplementedError)
    if given is None:
        if not root._needs_gradient:
            return None
        if shape and any(size != 1 for size in shape):
            raise RuntimeError(
                f"{op}: a gradient can be left out only for a scalar output, but output {position} has shape "
                f"{shape}; reduce it with .sum() or .mean(), or pass a gradient of that shape"
            )
        return wrap(np.array(1, dtype, ndmin=len(shape)), CPU if device.is_cuda else device, writes=Version())
    if not isinstance(given, TensorBase):
        raise TypeError(f"{op}: gradient {position} must be a Tensor or None, got {type_name(given)}")
    if given._data.shape != shape:
        raise RuntimeError(
            f"{op}: gradient {position} has shape {given._data.shape}, but its output has shape {shape}; "
            "pass a gradient of the output's shape"
        )
    if given._device is not device and shape:
        raise RuntimeError(
            f"{op}: gradient {position} is on device {given._device}, but its output is on {device}; use .to(device)"
        )
    dense = given.to_dense()  # type: ignore[attr-defined]
    return move(cast(dense, dense.dtype if dtype is None else dtype), device)


def _roots(op: str, outputs: Any, gradients: Any) -> tuple[list[Node], list[Tensor | None]]:
    if isinstance(outputs, TensorBase) and (gradients is None or (type(gradients) is list and len(gradients) == 1)):
        root = _edge(op, "the outputs", 0, outputs)
        return [root], [_root_gradient(op, 0, root, None if gradients is None else gradients[0])]
    roots = [_edge(op, "the outputs", position, each) for position, each in enumerate(listed(op, "outputs", outputs))]
    if gradients is None:
        gradients = [None] * len(roots)
    gradients = list(gradients) if isinstance(gradients, list | tuple | Iterator) else [gradients]
    if len(gradients) != len(roots):
        raise RuntimeError(f"{op}: got {len(roots)} outputs and {len(gradients)} gradients; pass one for each")
    return roots, [_root_gradient(op, position, *pair) for position, pair in enumerate(zip(roots, gradients))]


def backward_request(
    op: str,
    outputs: Endpoints,
    gradients: GivenGradients,
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Endpoints | None,
    priority: float = 0,
) -> Request:
    announce(STARTS_BACKWARD)
    roots, grads = _roots(op, outputs, gradients)
    edges = None
    if inputs is not None:
        given = listed(op, "inputs", inputs)
        edges = [_edge(op, "inputs", position, each) for position, each in enumerate(given)]
        for each in given:
            if isinstance(each, TensorBase):
                each.retain_grad()  # type: ignore[attr-defined]
    retain = create_graph if retain_graph is None else retain_graph
    return Request(op, roots, grads, edges, bool(retain), bool(create_graph), priority)


def grad_request(
    op: str,
    outputs: Endpoints,
    inputs: Endpoints,
    gradients: GivenGradients,
    retain_graph: bool | None,
    create_graph: bool,
    allow_unused: bool | None,
    materialize_grads: bool,
    priority: float = 0,
) -> Request:
    if materialize_grads and allow_unused is False:
        raise ValueError(f"{op}: materialize_grads=True contradicts allow_unused=False; leave allow_unused out")
    roots, grads = _roots(op, outputs, gradients)
    given = listed(op, "inputs", inputs)
    edges = [_edge(op, "inputs", position, each) for position, each in enumerate(given)]
    dtypes = [each._data.dtype if isinstance(each, TensorBase) else edge._out_dtype for each, edge in zip(given, edges)]
    names = list(inputs) if isinstance(inputs, Mapping) else None

    def fill_in(position: int) -> Tensor | None:
        if materialize_grads:
            edge = edges[position]
            zeros = wrap(place(np.zeros(edge._out_shape or (), dtypes[position]), edge._out_device), edge._out_device)
            return zeros.requires_grad_(bool(create_graph))
        if not allow_unused:
            raise RuntimeError(
                f"{op}: input {position} was not used in the graph of the outputs, so it has no gradient; "
                "pass allow_unused=True to get None for it, or materialize_grads=True to get zeros"
            )
        return None

    def make_result(found: list[Tensor | None]) -> Any:
        filled = tuple(fill_in(position) if grad is None else grad for position, grad in enumerate(found))
        return filled if names is None else dict(zip(names, filled))

    retain = create_graph if retain_graph is None else retain_graph
    return Request(op, roots, grads, edges, bool(retain), bool(create_graph), priority, make_result)
