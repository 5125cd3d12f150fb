"""The node that a replay leaves in the graph, for one part of its recording."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from aiograd._atomic import Version
from aiograd._capture.compiler import Compiled
from aiograd._capture.derivation import Pattern, derived, needed_nodes
from aiograd._capture.graph import Part
from aiograd._capture.program import Detour, Executable, Value
from aiograd._graph.base import new
from aiograd._graph.gradients import fitted
from aiograd._graph.node import Edges, Gradients, Node, OutputSpec
from aiograd._graph.saved import Freed, modified_error
from aiograd._scheduler import Engine
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import check_cancelled
from aiograd._values.routines import HEAVY, Routine, place_for

_MOST_PATTERNS = 16
_COST_TO_DERIVE = 30_000  # for each node


class Backward(Compiled):
    """The backward program of a part, for one pattern."""

    def __init__(self, derivatives: Derivatives, pattern: Pattern) -> None:
        forward = derivatives.forward
        program, self.guarded = derived(derivatives.part, pattern, forward.program.saved, derivatives.sources)
        super().__init__(program, forward.device, forward)


class Derivatives:
    """A part, with the backward programs that passes have needed of it. `usual` has every gradient."""

    def __init__(self, part: Part, forward: Compiled, values: Sequence[Value]) -> None:
        self.part, self.forward = part, forward
        self.sources = [values[number] for number in part.sources]
        self.guarded = [values[number] for number in part.guarded]
        self.specs = [OutputSpec(values[n].shape, values[n].dtype, forward.device) for n in part.results]
        self.frees = any(node.frees for node in part.nodes)
        everything = Pattern((True,) * len(part.results), (True,) * len(part.sources))
        self.usual = Backward(self, everything)
        self.by_pattern = {everything: self.usual}

    def backward_for(self, pattern: Pattern) -> Backward:
        if (backward := self.by_pattern.get(pattern)) is None:
            backward = Backward(self, pattern)
            if len(self.by_pattern) < _MOST_PATTERNS:
                self.by_pattern[pattern] = backward
        elif self.forward.native is not None:
            backward.compile_later()
        return backward


class CapturedBackward(Node):
    """`_kept` is what the executable `_forward` kept. `_guards` has a version and its count for each guarded tensor."""

    __slots__ = ("_derivatives", "_engine", "_forward", "_outputs", "_ports")
    __module__ = "aiograd.autograd.functions"
    _is_built_in = True
    _derivatives: Derivatives
    _engine: Engine
    _forward: Executable

    def _backward(self, grad: Array, needs: Edges) -> Gradients:
        grads: list[Array | None] = []
        for _ in self._running(grad, needs, grads):
            check_cancelled()
        return grads

    def _routine(self, grad: Array | None, needs: Edges, as_tensors: bool) -> Routine[Gradients]:
        self._unfreed()
        if grad is None:
            return [None] * len(needs)
        if as_tensors:
            return (yield from self._recording(grad, needs))
        grads: list[Array | None] = []
        is_new = self._pattern(self._split(grad), needs) not in self._derivatives.by_pattern
        yield place_for(self._cost + is_new * _COST_TO_DERIVE * len(self._derivatives.part.nodes))
        for _ in self._running(grad, needs, grads):
            yield place_for(self._cost)
        return grads

    def _unfreed(self) -> list[Any]:
        if type(self._kept) is Freed:
            raise self._kept.error(type(self).__name__)
        return self._kept  # type: ignore[no-any-return]

    def _pattern(self, grads: Gradients, needs: Edges) -> Pattern:
        return Pattern(tuple([grad is not None for grad in grads]), tuple([need is not None for need in needs]))

    def _running(self, grad: Array, needs: Edges, results: list[Array | None]) -> Iterator[None]:
        """Yields between runs, and fills in `results`."""
        kept, derivatives, given = self._unfreed(), self._derivatives, [grad]
        backward = derivatives.usual
        if self._outputs or needs is not self._edges:
            backward = derivatives.backward_for(self._pattern(given := self._split(grad), needs))
            given = [each for each in given if each is not None]
        executable: Any = backward.native if self._forward is derivatives.forward.native else None
        while True:
            if executable is None:
                executable, kept = backward.numpy, self._forward.saved(kept)
            try:
                slots = executable.start(kept + given, self._engine)
                for number, run in enumerate(executable.runs):
                    if number:
                        yield
                    run(slots)
                break
            except Detour:
                executable = None
            except Exception:  # which a write to a saved tensor may have caused
                self._check_unmodified(backward.guarded)
                raise
        self._check_unmodified(backward.guarded)
        results += executable.outputs(slots)

    def _check_unmodified(self, used: set[int]) -> None:
        for number in used:
            version, expected = self._guards[number]
            if version.begun != expected:
                value, derivatives = self._derivatives.guarded[number], self._derivatives
                is_input = derivatives.part.guarded[number] < len(derivatives.forward.program.inputs)
                what = f"{'an input' if is_input else 'its output'} (a {value.dtype} tensor of shape {value.shape})"
                raise modified_error(type(self).__name__, what, version, expected)

    def _recording(self, grad: Array, needs: Edges) -> Routine[Gradients]:
        """For a pass that is itself recorded: through the nodes that the eager call would have left."""
        part = self._derivatives.part
        yield place_for(_COST_TO_DERIVE * len(part.nodes) / 8)
        nodes = self._eager_nodes()
        totals: dict[int, Any] = {root: each for root, each in zip(part.roots, self._split(grad)) if each is not None}
        for place, wanted in enumerate(needed_nodes(part, [need is not None for need in needs])):
            if place not in totals or not any(wanted):
                continue
            node = nodes[place]
            edges = tuple([edge if want else None for edge, want in zip(node._edges, wanted)])
            grads = yield from node._routine(totals.pop(place), edges, True)
            for number, edge, each in zip(part.nodes[place].edges, edges, grads):
                if number is not None and edge is not None and each is not None:
                    each = fitted(each, edge._out_shape, edge._out_dtype)
                    totals[number] = totals[number] + each if number in totals else each
        return [totals.get(~number) for number in range(len(needs))]

    def _eager_nodes(self) -> list[Node]:
        part, device = self._derivatives.part, self._out_device
        saved = dict(zip(self._derivatives.forward.program.saved, self._forward.saved(self._unfreed())))
        nodes: list[Any] = [None] * len(part.nodes)
        for place in reversed(range(len(nodes))):
            check_cancelled()
            recorded = part.nodes[place]
            edges: Any = tuple([e if e is None else self._edges[~e] if e < 0 else nodes[e] for e in recorded.edges])
            if recorded.port is not None:
                nodes[place] = edges[0]._edge_of_output(recorded.port)
                continue
            node = nodes[place] = new(recorded.kind)
            node._link(edges, recorded.shape, recorded.dtype, device, recorded.cost)
            node._kept = [saved[each] if type(each) is Value else each for each in recorded.kept]
            node._guards = () if recorded.frees else None
            for position, number in recorded.guards:
                version, expected = (Version(), 0) if number is None else self._guards[number]
                node._guards = (version, expected, position, node._guards)
            node._argument_count = recorded.argument_count
            if recorded.outputs:
                node._declare_outputs(recorded.outputs)
        return nodes


def attach(
    derivatives: Derivatives,
    forward: Executable,
    engine: Engine,
    kept: list[Any],
    tensors: list[Any],
    edges: list[Any],
    guards: dict[int, tuple[Version, int]],
) -> None:
    """Give the results of a part their node. The last three are by the tensors' numbers, and `edges` is filled in."""
    node, part, backward, specs = new(CapturedBackward), derivatives.part, derivatives.usual, derivatives.specs
    executable = (forward is derivatives.forward.native and backward.native) or backward.numpy
    shape, dtype, device = specs[0]
    node._link(tuple(map(edges.__getitem__, part.sources)), shape, dtype, device, executable.cost)
    node._derivatives, node._forward, node._engine, node._kept, node._outputs = derivatives, forward, engine, kept, ()
    node._guards = [*map(guards.__getitem__, part.guarded)] if derivatives.frees else None
    if executable.cost > HEAVY and len(executable.runs) > 1:
        node._ensure_extras()  # so that it runs as a routine, which can pause and give way to other passes
    for number, edge in zip(part.results, node._declare_outputs(specs) if len(specs) > 1 else (node,)):
        tensors[number]._edge = edges[number] = edge
