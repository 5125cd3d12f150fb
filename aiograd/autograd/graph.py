"""Working with the graph itself: its nodes and edges, and hooks on what it saves and computes."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

from aiograd._atomic import LOCK
from aiograd._backward import current_pass
from aiograd._graph.base import edge_of
from aiograd._graph.hooks import Hooks, RemovableHandle
from aiograd._graph.node import Node
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.inplace import count_write
from aiograd._ops.core.op_node import checked_hooks
from aiograd._tensor import Tensor
from aiograd._tensor.requests import GradientEdge
from aiograd._values.mode import current_mode
from aiograd._values.mode_switch import ModeSwitch, holding
from aiograd._values.routines import is_async

__all__ = [
    "GradientEdge",
    "Node",
    "RemovableHandle",
    "disable_saved_tensors_hooks",
    "get_gradient_edge",
    "increment_version",
    "register_multi_grad_hook",
    "save_on_cpu",
    "saved_tensors_hooks",
]

_hooks_refusal: ContextVar[str | None] = ContextVar("aiograd.hooks_refusal", default=None)


def _edge_of(tensor: Tensor, op: str) -> Node:
    data_of(tensor, op, "tensor")
    edge = edge_of(tensor)
    if edge is None:
        raise RuntimeError(f"{op}: this tensor does not require grad, so it is in no graph; call .requires_grad_()")
    return edge


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    """Where the gradient of `tensor` goes as it is now, whatever is later written to it."""
    edge = _edge_of(tensor, "get_gradient_edge")
    return GradientEdge(*edge._as_output(), edge)


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Say that a tensor was written to behind aiograd's back, as through `.numpy()`."""
    for each in tensor if isinstance(tensor, Iterable) and not isinstance(tensor, Tensor) else [tensor]:
        data_of(each, "increment_version", "tensor")
        count_write(each)


class saved_tensors_hooks(ModeSwitch):
    """Inside, a node keeps `pack_hook(tensor)` for each tensor that it saves, and later calls `unpack_hook` on that.

    `pack_hook` runs inside the op, so it is a plain def. `unpack_hook` may be async.
    """

    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Any]) -> None:
        super().__init__(saved_hooks=checked_hooks("saved_tensors_hooks", pack_hook, unpack_hook))
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        if (refusal := _hooks_refusal.get()) is not None:
            raise RuntimeError(refusal)
        super().__enter__()


class save_on_cpu(saved_tensors_hooks):
    """Inside, nodes keep their saved tensors in host memory, and move them back when they run."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda tensor: (tensor.detach().cpu(), tensor.device), lambda kept: kept[0].to(kept[1]))


@contextmanager
def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
    """Inside, `saved_tensors_hooks` raises a `RuntimeError` with this message; so does entering it under such hooks."""
    if current_mode().saved_hooks is not None:
        raise RuntimeError(error_message)
    with holding(_hooks_refusal, error_message):
        yield


def register_multi_grad_hook(
    tensors: Sequence[Tensor], fn: Callable[..., Any], *, mode: Literal["all", "any"] = "all"
) -> RemovableHandle:
    """Call `fn`, a def or async def, once in each pass that reaches any of `tensors`.

    With "all" it gets every gradient once the last has been computed, with None for tensors that the pass does not
    reach. With "any" it gets the first gradient.
    """
    op = "register_multi_grad_hook"
    if mode not in ("all", "any"):
        raise ValueError(f"{op}: mode must be 'all' or 'any', got {mode!r}")
    if not callable(fn):
        raise TypeError(f"{op}: fn must be a function (def or async def), got {fn!r}")
    tensors = list(tensors)
    edges = [_edge_of(tensor, op) for tensor in tensors]
    group = _Group(len(tensors), fn, mode == "any")
    hook = group.arrive_async if is_async(fn) else group.arrive
    handles = [tensor.register_hook(partial(hook, position)) for position, tensor in enumerate(tensors)]
    # The hook lists stand for the edges: holding nodes would make cycles, and a leaf's node may be made anew.
    group.members = [weakref.ref(edge._ensure_extras().tensor_hooks) for edge in edges]
    return RemovableHandle._joining(handles)


class _Group:
    """One multi-grad hook. What has arrived so far is kept by each pass, not here."""

    def __init__(self, size: int, fn: Callable[..., Any], on_first: bool) -> None:
        self.members: list[weakref.ref[Hooks]] = []
        self._size, self._fn, self._on_first = size, fn, on_first

    def arrive(self, position: int, grad: Tensor) -> Any:
        running = current_pass()
        assert running is not None
        with LOCK:  # the tensors may be on different devices
            if not running.calls_hooks(self.members[position]()):  # an unused output of a node that runs
                return None
            arrived = running.scratch.setdefault(self, {})
            arrived[position] = None if self._on_first else grad
            due = 1 if self._on_first else sum(running.calls_hooks(member()) for member in self.members)
            if len(arrived) != due:
                return None
        result = self._fn(grad if self._on_first else [arrived.get(each) for each in range(self._size)])
        return _discard_result(result) if inspect.isawaitable(result) else None

    async def arrive_async(self, position: int, grad: Tensor) -> None:
        if (pending := self.arrive(position, grad)) is not None:
            await pending


async def _discard_result(awaitable: Awaitable[object]) -> None:
    await awaitable
