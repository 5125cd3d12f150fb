"""The state of one backward pass, with no I/O, no clock and no knowledge of ops.

Invariants:

- A node is in `_waiting` from planning until its last gradient arrives; the value counts those still to come.
- It then moves to its device's `ready` heap, exactly once, with the sum of what arrived.
- A `DeviceState` is used by one thread at a time. Other devices only append to its `inbox`, and a node's entry in
  `_waiting` is changed only through its own device. So devices run side by side without a lock.
- Every method does a bounded amount of work, or is a generator that yields between bounded amounts.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from heapq import heappush
from operator import attrgetter, itemgetter

from aiograd._graph.gradients import add, add_to, conform, size_of
from aiograd._graph.node import Edges, Gradients, Node
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array

# The table is split by node age: one dict of a million entries would stall the loop each time it grew.
_SHARD_BITS = 9
_NODES_PER_BREAK = 128
_LEAVES_FIRST = 1 << 60

# The sender's age and which of its edges this is: what a deterministic pass sorts contributions by.
_Origin = tuple[int, int]


class DeviceState:
    """The gradients on their way to the nodes of one device."""

    __slots__ = ("buffers", "device", "done", "inbox", "ready")

    def __init__(self, device: Device) -> None:
        self.device = device
        self.done = 0  # nodes
        self.ready: list[tuple[int, Node, Array | None]] = []  # a heap, newest node first
        self.buffers: dict[Node, Array] = {}
        self.inbox: deque[tuple[Node, Array | None, _Origin]] = deque()


class PassState:
    """Which nodes must run, and how many gradients each still waits for. The invariants are this module's."""

    is_planned = False

    def __init__(
        self,
        home: Device,
        wanted: Collection[Node] | None = None,
        *,
        split_by_device: bool = True,
        deterministic: bool = False,
    ) -> None:
        self.wanted = wanted
        self.home = DeviceState(home)
        self.devices = {home: self.home}
        self.total = 0
        self.with_extras: set[Node] = set()  # the planned nodes that have hooks or user code
        self.skips_edges = wanted is not None  # whether `needs` can differ from a node's edges
        self._split_by_device = split_by_device
        self._deterministic = deterministic
        self._simple = not deterministic
        self._waiting: defaultdict[int, dict[Node, int]] = defaultdict(dict)

    def plan(self, roots: Sequence[Node], grads: Gradients) -> Iterator[None]:
        """Find the nodes that must run, and start the roots."""
        yield from self._count_dependencies(roots)
        if self.wanted is not None:
            yield from self._drop_unneeded(self.wanted)
        for node in self.with_extras:
            if not (node._needs_gradient or self._is_observed(node)):
                del self._waiting[node._order >> _SHARD_BITS][node]
                heappush(self._state_for(node).ready, (node._order - _LEAVES_FIRST, node, None))
                self.skips_edges = True
        for position, (root, grad) in enumerate(zip(roots, grads)):
            if self.awaits(root):
                self._state_for(root).inbox.append((root, grad, (-_LEAVES_FIRST, position)))
            if not (position + 1) % _NODES_PER_BREAK:
                yield
        self.is_planned = True

    def _count_dependencies(self, roots: Sequence[Node]) -> Iterator[None]:
        waiting, home = self._waiting, self.home.device
        # Nothing older than the oldest wanted node can lead to one.
        oldest = 1 if self.wanted is None else max((node._order for node in self.wanted), default=-_LEAVES_FIRST)
        unvisited: list[Sequence[Node | None]] = [
            roots[start : start + _NODES_PER_BREAK] for start in range(0, len(roots), _NODES_PER_BREAK)
        ]
        while unvisited:
            found = 0
            while unvisited and found < _NODES_PER_BREAK:
                for node in unvisited.pop():
                    if node is None or (order := node._order) > oldest:
                        continue
                    shard = waiting[order >> _SHARD_BITS]
                    if node in shard:
                        shard[node] += 1
                        continue
                    shard[node] = 1
                    found += 1
                    unvisited.append(node._edges)
                    if node._extras is not None:
                        self.with_extras.add(node)
                    if node._out_device is not home:
                        self._add_device(node._out_device)
            self.total += found
            if unvisited:
                yield

    def _add_device(self, device: Device) -> None:
        # Without splitting, devices in host memory share a state, so that their nodes run in one order.
        if (self._split_by_device or device.is_cuda or self.home.device.is_cuda) and device not in self.devices:
            self.devices[device] = DeviceState(device)
            self._simple = False

    def _drop_unneeded(self, wanted: Collection[Node]) -> Iterator[None]:
        """Oldest first, so that a node's edges are settled before the node is."""
        seen = 0
        for key in sorted(self._waiting, reverse=True):
            shard = self._waiting[key]
            for node in sorted(shard, key=attrgetter("_order"), reverse=True):
                if node not in wanted and not any(self.needs(node)):
                    del shard[node]
                    self.with_extras.discard(node)
                    self.total -= 1
                seen += 1
                if not seen % _NODES_PER_BREAK:
                    yield

    def _is_observed(self, node: Node) -> bool:
        extras = node._ensure_extras()
        return bool(extras.tensor_hooks or extras.pre_hooks or extras.retained or node in (self.wanted or ()))

    def _state_for(self, node: Node) -> DeviceState:
        return self.devices.get(node._out_device, self.home)

    def awaits(self, node: Node) -> bool:
        return node in self._waiting.get(node._order >> _SHARD_BITS, ())

    def needs(self, node: Node) -> Edges:
        """The node's edges, with None for those whose gradient this pass has no use for."""
        if not self.skips_edges:
            return node._edges
        return tuple([edge if edge is not None and self.awaits(edge) else None for edge in node._edges])

    def deliver(self, here: DeviceState, node: Node, needs: Edges, grads: Gradients) -> bool:
        """Send a finished node's gradients along its edges. True if another device was sent any."""
        posted, index = False, -1
        for edge in needs:
            index += 1
            if edge is None:
                continue
            grad = grads[index]
            if grad is not None and (grad.shape != edge._out_shape or grad.dtype is not edge._out_dtype):
                grad = conform(grad, edge, node, index)
            if self._simple:
                self._arrive(here, edge, grad)
            elif (there := self._state_for(edge)) is here and not self._deterministic:
                self.receive(here, edge, grad, (node._order, index))
            else:
                there.inbox.append((edge, grad, (node._order, index)))
                posted |= there is not here
        return posted

    def cost_of_receiving(self, here: DeviceState, node: Node, grad: Array | None) -> int:
        if node not in here.buffers:
            return 0
        if not self._deterministic:
            return size_of(grad)
        parts = here.buffers[node]
        is_last = self._waiting[node._order >> _SHARD_BITS][node] == 1
        return len(parts) * (1_000 + size_of(parts[0][1])) if parts and is_last else 0

    def receive(self, here: DeviceState, node: Node, grad: Array | None, origin: _Origin) -> None:
        """Take in one gradient for a node of this device."""
        if self._deterministic:
            # Held back until all are in, then added in an order that timing cannot change.
            parts = here.buffers.pop(node, [])
            if grad is not None:
                parts.append((origin, grad))
            if self._waiting[node._order >> _SHARD_BITS][node] > 1:
                self._arrive(here, node, None)
                here.buffers[node] = parts
                return
            grad = None
            for _, part in sorted(parts, key=itemgetter(0)):
                grad = part if grad is None else add(grad, part)
        self._arrive(here, node, grad)

    def _arrive(self, here: DeviceState, node: Node, grad: Array | None) -> None:
        buffers, order = here.buffers, node._order
        if node in buffers:
            grad = buffers.pop(node) if grad is None else add_to(buffers, node, grad)
        shard = self._waiting[order >> _SHARD_BITS]
        to_come = shard[node] - 1
        if to_come:
            shard[node] = to_come
            if grad is not None:
                buffers[node] = grad
        else:
            del shard[node]
            heappush(here.ready, (order if node._edges else order - _LEAVES_FIRST, node, grad))

    def discard(self) -> Iterator[None]:
        """Let go of everything. Newest nodes first, so that a graph which nobody else holds is freed in pieces."""
        self.with_extras.clear()
        for state in self.devices.values():
            for held in (state.ready, state.inbox):
                while held:
                    held.pop()
                    yield
            while state.buffers:
                state.buffers.popitem()
                yield
        for key in sorted(self._waiting):
            del self._waiting[key]
            yield
