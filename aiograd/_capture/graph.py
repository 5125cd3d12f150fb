"""The nodes that a recorded call has made, as plain data, in parts that each become one node of a replay.

Most calls have one part. A result that others are computed from starts a part of its own, so that its hooks and
`retain_grad` see all of its gradient; so do results that share no node, which can then be differentiated in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from aiograd._atomic import Version
from aiograd._capture.program import Value
from aiograd._capture.recorder import Recorder, Refusal
from aiograd._graph.node import Node, OutputSpec, Port, name_of
from aiograd._ops.core.op_node import OpNode, each_guard
from aiograd._ops.core.view_link import CopySlices
from aiograd._ops.core.window import read_window
from aiograd._values.dtypes import DType, Shape
from aiograd._values.interrupt import check_cancelled

_MOST_REPEATED = 2  # times as many nodes as the graph has, in all parts together


class Recorded(NamedTuple):
    """One node. An edge is the number of a later node of the part, or `~n` for its nth source."""

    kind: Any
    edges: tuple[int | None, ...]
    shape: Shape | None
    dtype: DType | None
    cost: float
    kept: Sequence[Any] = ()
    guards: Sequence[tuple[int, int | None]] = ()  # each saved tensor's place in `kept`, and in the part's `guarded`
    frees: bool = False
    argument_count: int = 0
    outputs: Sequence[OutputSpec | None] = ()
    port: int | None = None


class Part(NamedTuple):
    """`results`, `sources` and `guarded` hold the numbers of a replay's tensors."""

    results: list[int]
    roots: list[int]  # the node of each result
    sources: list[int]  # where its gradients go
    guarded: list[int]  # what it has saved, of all that the caller can write to
    nodes: list[Recorded]  # the newest first


def parts_of(recorder: Recorder, edges: Sequence[Node | None], versions: Sequence[Version]) -> list[Part]:
    """From the edges and versions of the results. Each part comes after those of its sources. Fills in `saved`."""
    first = len(recorder.inputs)
    ends = [*(each.edge for each in recorder.inputs), *edges]
    numbers = {edge: number for number, edge in enumerate(ends) if edge is not None}
    if len(numbers) != len(ends) - ends.count(None):
        raise Refusal("uses two tensors that have one history")
    levels: dict[int, int] = {}
    groups: list[tuple[int, list[int], set[Node]]] = []
    everything: set[Node] = set()
    repeated = 0
    for root in sorted(filter(None, edges), key=lambda node: -node._order):
        inside, met = _reach(root, numbers)
        level = levels[numbers[root]] = 1 + max([levels.get(number, 0) for number in met], default=0)
        joined = [group for group in groups if group[0] == level and not inside.isdisjoint(group[2])]
        groups = [group for group in groups if not any(group is each for each in joined)]
        members = [number for _, results, _ in joined for number in results]
        repeated += len(inside.difference(*(nodes for _, _, nodes in joined)))
        everything |= inside
        groups.append((level, [*members, numbers[root]], inside.union(*(nodes for _, _, nodes in joined))))
        if repeated > _MOST_REPEATED * len(everything) + 100:
            raise Refusal("returns many results that are computed from each other; stack them")
    by_version = {version: first + index for index, version in enumerate(versions)}
    groups.sort(key=lambda group: group[0])
    parts = [_part(recorder, results, nodes, ends, numbers, by_version) for _, results, nodes in groups]
    saved = (each for part in parts for node in part.nodes for each in node.kept if type(each) is Value)
    recorder.program.saved = list(dict.fromkeys(saved))
    return parts


def _reach(root: Node, ends: dict[Node, int]) -> tuple[set[Node], set[int]]:
    """The nodes from `root` down to any of the ends, and which ends those are."""
    inside, met, unvisited = {root}, set(), [root]
    while unvisited:
        check_cancelled()
        for edge in unvisited.pop()._edges:
            if edge in ends:
                met.add(ends[edge])
            elif edge is not None and edge not in inside:
                inside.add(edge)
                unvisited.append(edge)
    return inside, met


def _part(
    recorder: Recorder,
    results: list[int],
    inside: set[Node],
    ends: Sequence[Any],
    numbers: dict[Node, int],
    by_version: dict[Version, int],
) -> Part:
    nodes = sorted(inside, key=lambda node: node._order)
    places = {node: place for place, node in enumerate(nodes)}
    sources: dict[int, int] = {}
    guarded: dict[int, int] = {}

    def edge_to(node: Node | None) -> int | None:
        if node is None or node in places:
            return places.get(node)  # type: ignore[arg-type]
        return ~sources.setdefault(numbers[node], len(sources))

    def guard(version: Version, expected: int, value: Value) -> int | None:
        if version.begun != expected:
            raise Refusal("modifies a tensor that it needs for its gradient")
        number = recorder.input_of.get(value)
        if any(each.storage.writes and each.storage.version is version for each in written):
            raise Refusal("writes to a tensor from outside that it needs for its gradient")
        if number is None or recorder.inputs[number].storage.version is not version:
            number = by_version.get(version)
        return None if number is None else guarded.setdefault(number, len(guarded))

    written, recorded = [each for each in recorder.inputs if each.storage.writes], []
    for node in nodes:
        check_cancelled()
        if node._extras is not None and (node in recorder.kept or type(node) is Port):
            raise Refusal("puts a hook on a node, or on what that saves")
        facts = type(node), tuple(map(edge_to, node._edges)), node._out_shape, node._out_dtype, node._cost
        if type(node) is Port:
            recorded.append(Recorded(*facts, port=node._index))
            continue
        if node not in recorder.kept and type(node) not in (CopySlices, read_window.node_class):
            raise Refusal(f"makes a node that is no op's, {name_of(node)}")
        assert isinstance(node, OpNode)
        kept = recorder.kept.get(node, node._kept)
        guards = [(at, guard(version, expected, kept[at])) for version, expected, at in each_guard(node._guards)]
        count = node._argument_count if node._op.variadic else len(node._op.parameters)
        recorded.append(Recorded(*facts, kept, guards, node._guards is not None, count, node._outputs))
    return Part(results, [places[ends[number]] for number in results], list(sources), list(guarded), recorded)
