"""Nodes of the backward graph.

Every node takes exactly one gradient, so an edge is simply the node that it points to. An op with several
outputs gets a `Port` in front of each; the ports hand their gradients on as `Pieces` of that one gradient.

The attributes start with an underscore because a Function's `ctx` is its node, and users set `ctx.shape`.
"""

from __future__ import annotations

import itertools
import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from aiograd._atomic import LOCK
from aiograd._graph.hooks import Hooks, RemovableHandle
from aiograd._graph.saved import Freed
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array, DType, Shape
from aiograd._values.naming import type_name
from aiograd._values.routines import Place, Routine, run_here

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

Edges: TypeAlias = tuple["Node | None", ...]
Gradients: TypeAlias = Sequence[Array | None]

# Counts down, so that a min-heap gives the newest node first. Edges always lead to a higher number.
next_order = itertools.count(0, -1).__next__
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class OutputSpec(NamedTuple):
    """What the gradient of one output must look like."""

    shape: Shape
    dtype: DType
    device: Device


class Extras:
    """What few nodes have. A node that has any is run as a routine, off the engine's fast path."""

    def __init__(self) -> None:
        self.tensor_hooks = Hooks()
        self.pre_hooks = Hooks()
        self.post_hooks = Hooks()
        self.retained: weakref.ref[Tensor] | None = None
        self.metadata: dict[Any, Any] = {}
        self.call_site: str | None = None
        # The extras of its ports, in the order of first use. The node keeps them, as it outlives an unused port.
        self.of_outputs: dict[int, Extras] = {}


class Node:
    """One op's part of a backward pass; what `tensor.grad_fn` is."""

    __slots__ = (
        "__weakref__",
        "_cost",
        "_edges",
        "_extras",
        "_guards",
        "_kept",
        "_order",
        "_out_device",
        "_out_dtype",
        "_out_shape",
    )
    _edges: Edges
    _order: int
    _out_shape: Shape | None  # None where any gradient is taken as it comes
    _out_dtype: DType | None
    _out_device: Device
    _cost: float
    _extras: Extras | None
    _kept: Any  # the saved values, or a `Freed`
    _guards: Any  # the versions of the saved values; None if there is nothing to free

    # Of a node with ports, whose class makes room for them: its outputs, None where one takes no gradient.
    _outputs: Sequence[OutputSpec | None] = ()
    _ports: list[weakref.ref[Port] | None]  # weak, or node and port would form a cycle

    _needs_gradient = True
    _is_built_in = False  # its routine only calls ops, so it can run under any transform
    _takes_rows = False  # its gradient may be a `RowSparse`
    _gives_gradient_to_user = False
    requires_grad = True

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"cannot construct {type(self).__name__}: nodes are made by ops; use tensor.grad_fn")

    def _link(self, edges: Edges, shape: Shape | None, dtype: DType | None, device: Device, cost: float = 0) -> None:
        self._edges = edges
        self._order = next_order()
        self._out_shape = shape
        self._out_dtype = dtype
        self._out_device = device
        self._cost = cost
        self._extras = self._kept = self._guards = None

    def name(self) -> str:
        """The node's name, such as `MulBackward0`."""
        return type(self).__name__

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """For each input, the node that made it and which of that node's outputs it is."""
        return tuple((None, 0) if edge is None else edge._as_output() for edge in self._edges)

    @property
    def metadata(self) -> dict[Any, Any]:
        """A dict for the user's own notes on this node."""
        return self._ensure_extras().metadata

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(grad_outputs)` before the node runs. It may return a tuple to use instead."""
        return self._ensure_extras().pre_hooks.add(hook, "register_prehook")

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(grad_inputs, grad_outputs)` after the node has run. It may return new `grad_inputs`."""
        return self._ensure_extras().post_hooks.add(hook, "register_hook")

    def __call__(self, *grad_outputs: Tensor | None) -> Any:
        """Compute this node's gradients by hand, without hooks and without freeing anything."""
        self._check_call(grad_outputs)
        grads = run_here(self._routine(self._join(grad_outputs), self._edges, True), f"calling {type(self).__name__}")
        return grads[0] if len(grads) == 1 else tuple(grads)

    def _check_call(self, grad_outputs: Sequence[object]) -> None:
        name = type(self).__name__
        if len(grad_outputs) != self._output_count():
            raise TypeError(f"{name} takes {self._output_count()} gradient(s), one per output; got {len(grad_outputs)}")
        for grad in grad_outputs:
            if grad is not None and not hasattr(grad, "_edge"):
                raise TypeError(f"{name} takes Tensors or None, got {type_name(grad)}")

    def _sequence_nr(self) -> int:
        """Grows with each node made. Of the nodes that are ready, the highest runs first."""
        return -self._order

    def _backward(self, grad: Array, needs: Edges) -> Gradients:
        """A gradient per edge. Those whose entry in `needs` is None may be left out."""
        raise NotImplementedError

    def _release(self, freed: Freed) -> None:
        """Let go of what was saved. The hot loops, which run only built-in nodes, do this themselves."""
        if self._guards is not None:
            self._kept = freed

    def _routine(self, grad: Array | None, needs: Edges, as_tensors: bool) -> Routine[Gradients]:
        """`_backward` for the general case: `grad` may be None or a Tensor, and user code may be involved."""
        yield Place.LOOP
        return [None] * len(needs) if grad is None else self._backward(grad, needs)

    def _user_code(self) -> Iterator[object]:
        """The user's functions that running this node is known to call."""
        if self._extras is not None:
            yield from itertools.chain(self._extras.tensor_hooks, self._extras.pre_hooks, self._extras.post_hooks)
            for extras in list(self._extras.of_outputs.values()):
                yield from extras.tensor_hooks

    def _ensure_extras(self) -> Extras:
        if self._extras is None:
            made = Extras()
            with LOCK:
                self._extras = self._extras or made
        return self._extras

    def _note_call_site(self) -> None:
        frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_PACKAGE + os.sep)]
        extras = self._ensure_extras()
        extras.metadata["traceback_"] = traceback.format_list(frames)
        extras.call_site = "".join(extras.metadata["traceback_"])

    def _as_output(self) -> tuple[Node, int]:
        return self, 0

    def _declare_outputs(self, outputs: Sequence[OutputSpec | None]) -> list[Port | None]:
        """Give a new node its ports, and return them."""
        self._out_shape = self._out_dtype = None
        self._outputs, self._ports = outputs, [None] * len(outputs)  # type: ignore[misc]
        return [spec and self._open_port(index, spec) for index, spec in enumerate(outputs)]

    def _open_port(self, index: int, spec: OutputSpec) -> Port:
        port = object.__new__(Port)
        port._edges, port._order, port._index, port._cost = (self,), next_order(), index, 0
        port._out_shape, port._out_dtype, port._out_device = spec
        port._kept = port._guards = None
        port._extras = None if self._extras is None else self._extras.of_outputs.get(index)
        self._ports[index] = weakref.ref(port)
        return port

    def _output_count(self) -> int:
        return len(self._outputs) or 1

    def _edge_of_output(self, index: int) -> Node | None:
        if not self._outputs:
            return self
        spec = self._outputs[index]
        if spec is None:
            return None
        with LOCK:
            reference = self._ports[index]
            return (reference and reference()) or self._open_port(index, spec)

    def _split(self, grad: Array | None) -> list[Array | None]:
        """This node's one gradient, as a gradient per output."""
        if not self._outputs:
            return [grad]
        count = len(self._outputs)
        return [None] * count if grad is None else list(map(grad.get, range(count)))

    def _join(self, grads: Gradients) -> Array | None:
        if not self._outputs:
            return grads[0]
        return Pieces({index: grad for index, grad in enumerate(grads) if grad is not None}) or None


class Pieces(dict[int, Array]):
    """The gradient of a node with ports, by output index."""

    __slots__ = ()
    shape = dtype = None
    size = 0

    def __add__(self, other: Pieces) -> Pieces:
        # Each port sends once, and only the pass holds these, so merging in place is safe.
        self.update(other)
        return self


class Port(Node):
    """Receives the gradient of one output of a node that has several. Users never see it."""

    __slots__ = ("_index",)
    _index: int

    def _backward(self, grad: Array, needs: Edges) -> Gradients:
        return (Pieces({self._index: grad}),)

    def _ensure_extras(self) -> Extras:
        extras = super()._ensure_extras()
        self._as_output()[0]._ensure_extras().of_outputs.setdefault(self._index, extras)
        return extras

    def _as_output(self) -> tuple[Node, int]:
        owner = self._edges[0]
        assert owner is not None
        return owner, self._index


def name_of(node: Node) -> str:
    """The name that users know the node by, whatever they have set on their `ctx`."""
    return type(node._as_output()[0]).__name__
