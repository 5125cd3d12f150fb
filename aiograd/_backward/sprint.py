"""The start of a pass, for as long as it needs no plan. Like `state`, it has no I/O and no clock.

An edge always leads to an older node. So while nodes run strictly one after another, newest first, a node has all
its gradients by the time it is the newest left, and no dependencies need counting. That saves a walk over the graph,
a fifth of a small pass. The sprint ends as soon as it sees something that could run out of that order (user code,
another device), and what it has reached by then becomes the roots of a `PassState`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any

from aiograd._atomic import other_holders
from aiograd._graph.gradients import add_to, conform
from aiograd._graph.node import Node
from aiograd._graph.saved import Freed
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array
from aiograd._values.routines import HEAVY, Place, Routine

_COST_PER_NODE = 3_000
_COST_PER_BREAK = 80_000
_MOST_NODES_TO_CHECK = 256
_MOST_ROOTS = 64  # they are taken in without a break


def can_sprint(roots: Sequence[Node], leaves: Sequence[Node] | None) -> bool:
    """For just some `leaves`, only if the graph is small and a pass for them would leave none of it out."""
    if len(roots) > _MOST_ROOTS:
        return False
    if leaves is None:
        return True
    if len(leaves) > _MOST_NODES_TO_CHECK or any([leaf._edges for leaf in leaves]):
        return False
    seen: set[Node | None] = {None, *leaves}
    unvisited: list[Node | None] = [*roots]
    for node in unvisited:
        if node not in seen:
            edges = node._edges  # type: ignore[union-attr]
            if len(unvisited) + len(edges) > _MOST_NODES_TO_CHECK or not any(edges):
                return False
            seen.add(node)
            unvisited += edges
    return True


class Sprint:
    """Each node that has been reached and has not run is once in `_heap`, and has its gradient so far in `_buffers`."""

    node: Node | None = None  # the one that failed

    def __init__(self, home: Device, roots: Sequence[Node], grads: Sequence[Array | None]) -> None:
        self._home = home
        self._heap: list[tuple[int, Node]] = []
        self._buffers: dict[Node, Array | None] = {}
        self._can_begin = all(list(map(self._arrive, roots, grads)))

    def _arrive(self, node: Node, grad: Array | None) -> bool:
        """Take in any gradient. False if the sprint cannot go on."""
        buffers = self._buffers
        if node not in buffers:
            heappush(self._heap, (node._order, node))
        if buffers.get(node) is None:
            buffers[node] = grad
        elif grad is not None:
            buffers[node] = add_to(buffers, node, grad)
        return grad is not None and node._extras is None and node._out_device is self._home

    def run(self, freed: Freed | None, at_leaf: Callable[[Any, Array], None]) -> Routine[None]:
        """The hottest loop, which is why the common case of `_arrive` is written out in it."""
        heap, buffers, home = self._heap, self._buffers, self._home
        going, spent, node = self._can_begin, 0.0, None
        try:
            while heap and going:
                if spent > _COST_PER_BREAK:
                    spent = 0
                    yield Place.LOOP
                node = heappop(heap)[1]
                cost = node._cost
                spent += _COST_PER_NODE + cost
                if cost > HEAVY:
                    yield Place.KERNEL_THREAD
                edges = node._edges
                if not edges:
                    at_leaf(node, buffers.pop(node))
                    continue
                grads = node._backward(buffers.pop(node), edges)
                if freed is not None and node._guards is not None:
                    node._kept = freed
                index = -1
                for edge in edges:
                    index += 1
                    if edge is None:
                        continue
                    grad = grads[index]
                    if grad is not None and (grad.shape != edge._out_shape or grad.dtype is not edge._out_dtype):
                        grad = conform(grad, edge, node, index)
                    if grad is None or not going:
                        going &= self._arrive(edge, grad)
                    elif edge in buffers:
                        buffers[edge] = add_to(buffers, edge, grad)
                    else:
                        buffers[edge] = grad
                        heappush(heap, (edge._order, edge))
                        going = edge._extras is None and edge._out_device is home
                grads = grad = edges = edge = None  # type: ignore[assignment]
        except Exception:
            self.node = node
            raise

    def take_frontier(self) -> tuple[list[Node], list[Array | None]]:
        buffers, self._buffers, self._heap = self._buffers, {}, []
        return list(buffers), list(buffers.values())

    def discard(self) -> Iterator[None]:
        """Let go of everything. A graph that nobody else holds is taken apart, so that it is freed in pieces."""
        self.node = None
        self._heap.clear()
        unheld: list[Node | None] = []
        while self._buffers:
            unheld.append(self._buffers.popitem()[0])
            yield
        while unheld:
            if unheld[-1] is not None and not other_holders(unheld, -1):
                unheld += unheld.pop()._edges  # type: ignore[union-attr]
            else:
                unheld.pop()
            yield
