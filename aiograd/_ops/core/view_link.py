"""Views: results that share memory with their input, and so must share the history of writes to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from aiograd._atomic import INFERENCE, Version
from aiograd._graph.base import TensorState, edge_of, new, requires_grad, set_history
from aiograd._graph.node import Edges, Node, name_of
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.core.op_node import OpNode
from aiograd._ops.core.window import Window, read_window, window_of, write_window
from aiograd._values.mode import Mode, current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

N = TypeVar("N", bound=OpNode)
T = TypeVar("T", bound="Tensor")

# Views whose history cannot be rebuilt after a write: how each was made, and what to do instead.
SEVERAL = ("is one of several views returned by one op", "use the out-of-place op, or slice the base directly")
NO_GRAD = ("was made in no_grad mode", "make the view and the write both inside no_grad or both outside it")
INFERENCE_MODE = (
    "was made in inference mode",
    "make the view and the write both in inference_mode or both outside it",
)
FUNCTION = ("was returned by a custom Function, whose backward the write would bypass", "write to its .clone()")
NO_DERIVATIVE = ("was returned by an op that has no derivative", "write to its .clone()")


class ViewLink:
    """Ties a view to the tensor whose history it shares. `seen_version` is the count that its own history is for."""

    __slots__ = ("base", "restriction", "seen_version", "tangent_base")
    base: Tensor
    seen_version: int
    restriction: tuple[str, str] | None
    tangent_base: Tensor | None  # whose tangent this view's is a part of; None if it has its own

    def is_current(self, view: Tensor) -> bool:
        """False once the base has been given other memory, as by `step_async`."""
        return self.base._writes is view._writes

    def refresh(self, view: Tensor) -> None:
        """Rebuild the view's history after a write to the memory, as a window on the base's new history."""
        if self.is_current(view) and requires_grad(self.base):
            self.refuse_if_restricted(view, "its base or another view of it has been modified inplace")
            set_history(view, window_on(edge_of(self.base), view, window_of(self.base._data, view._data)))
        self.seen_version = view._writes.begun

    def refuse_if_restricted(self, view: Tensor, event: str) -> None:
        if self.restriction is not None:
            origin, remedy = self.restriction
            subject = "a view" if view._edge is None else f"the view from {name_of(view._edge)}"
            raise RuntimeError(f"{subject} {origin}, and {event}. Its gradient would be wrong: {remedy}.")


class CopySlices(OpNode):
    """The node of a tensor that was written to through one of its views."""

    __slots__ = ("_includes_write",)
    __module__ = "aiograd.autograd.functions"
    _op = write_window
    _includes_write: bool

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """The old history of the tensor, then those of the write's other inputs."""
        before, written = super().next_functions
        return (before, *written[0].next_functions[1:]) if self._includes_write and written[0] else (before, written)


def written_through(window: Window, base: Tensor, before: Node | None, view: Tensor, write: Node | None) -> Node:
    """The history of `base` once `view`, which still has its old history, holds the result of `write`."""
    old = view._edge
    includes_write = write is not None and write._edges[:1] == (old,)
    if includes_write and write is not None and old is not None and old._extras is not None:
        # As in PyTorch, the write takes its old value from the base, past the hooks of the view.
        unhooked = window_on(before, view, window)
        unhooked._order, write._order = write._order, unhooked._order
        write._edges = (unhooked, *write._edges[1:])
    node = _window_node(CopySlices, (before, write), base, [None, None, window, None], window)
    node._includes_write = includes_write
    return node


def window_on(base_edge: Node | None, view: Tensor, window: Window) -> Node:
    return _window_node(read_window.node_class, (base_edge,), view, [None, window, None], window)


def _window_node(node_class: type[N], edges: Edges, output: Tensor, kept: list[Any], window: Window) -> N:
    """A node of one of the window ops, for an output whose values already exist."""
    node = new(node_class)
    node._link(edges, output._data.shape, output._data.dtype, output._device, window.span)
    node._kept = kept
    if current_mode().anomaly:
        node._note_call_site()
    return node


def link_view(view: Tensor, source: Tensor, writes: Version, restriction: tuple[str, str] | None) -> None:
    """Make a new tensor, whose array views what `source` had under that counter, known as a view."""
    view._writes = writes
    writes.aliased = True
    if writes is INFERENCE:
        return
    link, state = new(ViewLink), source._state
    link.base = link.tangent_base = source
    link.seen_version, link.restriction = writes.begun, restriction
    if state is not None and state.view is not None and state.view.is_current(source):
        link.tangent_base = source if state.view.tangent_base is None else state.view.tangent_base
        if not state.requires_grad:  # a view that was made a leaf is the base of its own views
            link.base = state.view.base
            link.restriction = restriction or state.view.restriction
    view._state = view._state or TensorState()
    view._state.view = link


def retyped(fresh: Tensor, cls: type[T]) -> T:
    """A tensor that nothing refers to yet, as an instance of `cls`."""
    if getattr(cls, "__torch_function__", None) is not None:
        raise NotImplementedError(
            f"{cls.__name__} defines __torch_function__, which aiograd would never call; override the methods that "
            "it is for, or write an autograd.Function"
        )
    try:
        fresh.__class__ = cls
    except TypeError:  # the class has slots of its own
        made = new(cls)
        for slot in ("_data", "_device", "_edge", "_state", "_writes"):
            setattr(made, slot, getattr(fresh, slot))
        return made
    return fresh  # type: ignore[return-value]


def restriction_of(mode: Mode, otherwise: tuple[str, str] | None) -> tuple[str, str] | None:
    return otherwise if mode.records else INFERENCE_MODE if mode.inference else NO_GRAD


class ViewOp(Op):
    """An op whose kernel returns a view of its first argument."""

    is_view = True

    def _link_views(self, source: Tensor, version: Version, outputs: Sequence[Tensor], mode: Mode) -> None:
        restriction = restriction_of(mode, SEVERAL if self.several else None)
        for output in outputs:
            link_view(output, source, version, restriction)


class DetachOp(Op):
    """An op whose result is on its argument's memory and counter, and shares no history with it."""

    is_view = True

    def _link_views(self, source: Tensor, version: Version, outputs: Sequence[Tensor], mode: Mode) -> None:
        outputs[0]._writes, version.aliased = version, True


class MultiViewOp(MultiOp, ViewOp):
    """An op whose kernel returns several views of its first argument."""
