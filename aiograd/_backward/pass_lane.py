"""The lane of a planned pass: it runs the nodes that are ready on its device."""

from __future__ import annotations

from heapq import heappop
from time import perf_counter
from typing import TYPE_CHECKING

from aiograd._backward.node_steps import node_steps, observed
from aiograd._backward.state import DeviceState
from aiograd._graph.base import TensorBase
from aiograd._graph.node import Edges, Gradients, Node
from aiograd._scheduler.lane import Lane
from aiograd._values.steps import HEAVY, Place

if TYPE_CHECKING:
    from aiograd._backward.backward_pass import Pass


class PassLane(Lane):
    work: Pass

    def __init__(self, work: Pass, state: DeviceState) -> None:
        super().__init__(work, state.device)
        self.state = state
        self.done = 0

    def has_work(self) -> bool:
        return bool(self.current or self.resumed or self.state.ready or self.state.inbox)

    def deliver(self, node: Node, needs: Edges, grads: Gradients) -> None:
        if self.work.as_tensors:  # a bare array belongs to whichever device holds it; a Tensor has to be moved
            grads = [
                grad.to(edge._out_device) if edge is not None and isinstance(grad, TensorBase) else grad  # type: ignore[attr-defined]
                for edge, grad in zip(needs, grads)
            ]
        if self.work.state.deliver(self.state, node, needs, grads):
            self.work.wake()

    def _run_nodes(self, place: Place, deadline: float) -> Place | None:
        """The engine's hot loop. Built-in nodes without hooks run here, with no steps and no objects made."""
        run, here = self.work, self.state
        if not run.planned:
            return None
        state, ready, inbox, freed = run.state, here.ready, here.inbox, run.freed
        step_by_step, captured, skips_edges = run.step_by_step, run.captured, state.skips_edges
        while not run.halted:
            if inbox:
                if place is Place.LOOP and state.cost_of_receiving(here, *inbox[0][:2]) > HEAVY:
                    return Place.KERNEL_THREAD
                state.receive(here, *inbox.popleft())
            elif not ready:
                return None
            else:
                self.node = node = ready[0][1]
                if node._cost > HEAVY:
                    if place is Place.LOOP and node._extras is None:
                        return Place.KERNEL_THREAD
                    self.needed_thread = True
                grad = heappop(ready)[2]
                if step_by_step or node._extras is not None or grad is None:
                    steps = node_steps(run, self, node, grad)
                    self.begin(observed(run, node, steps) if run.instruments else steps, node)
                    return None
                needs = state.needs(node) if skips_edges else node._edges
                if captured is not None and node in captured:
                    captured[node] = grad
                elif not needs and captured is None:
                    run.ledger.accumulate(node, grad)  # type: ignore[arg-type]
                if needs and (not skips_edges or any(needs)):
                    grads = node._backward(grad, needs)
                    if node._guards is not None and freed is not None:
                        node._kept = freed
                    grad = None
                    if state.deliver(here, node, needs, grads):
                        run.wake()
                    del grads
                self.done += 1
            if perf_counter() > deadline or self.resumed:
                return Place.LOOP
        return None
