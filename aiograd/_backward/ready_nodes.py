"""The nodes of a planned pass that are ready on one device, as the backlog of that device's lane."""

from __future__ import annotations

from heapq import heappop
from time import perf_counter

from aiograd._backward.backward_pass import Pass
from aiograd._backward.node_routine import node_routine, observed
from aiograd._backward.state import DeviceState, PassState
from aiograd._scheduler import Lane
from aiograd._values.routines import HEAVY, Place


class ReadyNodes:
    """It takes in what other devices have sent before it starts a node, and starts the newest first."""

    def __init__(self, backward: Pass, state: PassState, here: DeviceState) -> None:
        self._backward = backward
        self._state = state
        self._here = here
        self._in_full = backward.runs_nodes_in_full()

    def has_work(self) -> bool:
        return bool(self._here.ready or self._here.inbox)

    def run(self, lane: Lane, place: Place, deadline: float) -> Place | None:
        """A hot loop: built-in nodes without hooks run here, with no routine and no objects made."""
        backward, state, here, in_full = self._backward, self._state, self._here, self._in_full
        ready, inbox, skips_edges = here.ready, here.inbox, state.skips_edges
        captured, freed = backward.captured, backward.freed
        while not backward.halted:
            if inbox:
                if place is Place.LOOP and state.cost_of_receiving(here, *inbox[0][:2]) > HEAVY:
                    return Place.KERNEL_THREAD
                state.receive(here, *inbox.popleft())
            elif not ready:
                return None
            else:
                lane.subject = node = ready[0][1]
                if node._cost > HEAVY:
                    if place is Place.LOOP and node._extras is None:
                        return Place.KERNEL_THREAD
                    lane.needed_thread = True
                grad = heappop(ready)[2]
                if in_full or node._extras is not None or grad is None:
                    routine = node_routine(backward, state, here, node, grad)
                    lane.begin(observed(backward, node, routine) if backward.instruments else routine, node)
                    return None
                needs = state.needs(node) if skips_edges else node._edges
                if captured is not None and node in captured:
                    captured[node] = grad
                elif not needs and captured is None:
                    backward.ledger.accumulate(node, grad)  # type: ignore[arg-type]
                if needs and (not skips_edges or any(needs)):
                    grads = node._backward(grad, needs)
                    if node._guards is not None and freed is not None:
                        node._kept = freed
                    grad = None
                    if state.deliver(here, node, needs, grads):
                        backward.wake()
                    del grads
                here.done += 1
            if perf_counter() > deadline or lane.resumed:
                return Place.LOOP
        return None
