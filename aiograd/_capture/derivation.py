"""The backward program of a part: its nodes' own rules, called and added up in the order of an eager pass."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from aiograd._capture.graph import Part, Recorded
from aiograd._capture.program import Instruction, Program, Value
from aiograd._graph.gradients import add
from aiograd._kernels.tiles import WORTH_CUTTING, blockwise
from aiograd._values.interrupt import check_cancelled
from aiograd._values.quiet import quiet

_COST_PER_CALL = 1_000
_SAME, _EXACT, _LOOSE = range(3)  # a rule gives its gradient back; one of that dtype; any other


class Pattern(NamedTuple):
    """Which results of a part have a gradient, and which of its sources need one."""

    given: tuple[bool, ...]
    wanted: tuple[bool, ...]


class Derivation(NamedTuple):
    """The program takes the forward one's saved values and then the given gradients, and has an output a source."""

    program: Program
    guarded: set[int]  # those of the part's that it reads


def needed_nodes(part: Part, wanted: Sequence[bool]) -> list[tuple[bool, ...]]:
    """For each node, which of its edges lead to a wanted source."""
    needs: list[tuple[bool, ...]] = [()] * len(part.nodes)
    for place in reversed(range(len(needs))):
        edges = part.nodes[place].edges
        needs[place] = tuple([e is not None and (wanted[~e] if e < 0 else any(needs[e])) for e in edges])
        check_cancelled()
    return needs


def derived(part: Part, pattern: Pattern, saved: Sequence[Value], sources: Sequence[Value]) -> Derivation:
    """`sources` has the shape and dtype of each of the part's."""
    program, guarded = Program(), set()
    inputs = {value: program.value(value.shape, value.dtype) for value in saved}
    program.inputs = list(inputs.values())
    totals: dict[int, Any] = {}  # by edge; for a node with ports, a dict by output

    def target(edge: int) -> Value:
        like = sources[~edge] if edge < 0 else part.nodes[edge]
        return program.value(like.shape, like.dtype)

    def send(edge: int, grad: Value) -> None:
        if edge in totals:
            size = math.prod(grad.shape)
            function, args = add if size > WORTH_CUTTING else operator.add, (totals[edge], grad)
            grad = program.add(
                Instruction("add", function, args, (target(edge),), _COST_PER_CALL + size, is_total=True)
            )
            grad.is_sparse = all([arg.is_sparse for arg in args])
        totals[edge] = grad

    for root, is_given in zip(part.roots, pattern.given):
        if is_given:
            program.inputs.append(target(root))
            send(root, program.inputs[-1])
    for place, (node, needs) in enumerate(zip(part.nodes, needed_nodes(part, pattern.wanted))):
        if place not in totals or not any(needs):
            continue
        check_cancelled()
        grad: Any = totals.pop(place)
        if node.port is not None:
            totals.setdefault(node.edges[0], {})[node.port] = grad  # type: ignore[arg-type]
            continue
        if node.outputs:
            grad = list(map(grad.get, range(len(node.outputs))))
        guarded.update([number for _, number in node.guards if number is not None])
        kept = [inputs[each] if type(each) is Value else each for each in node.kept]
        results = [target(edge) if need else None for edge, need in zip(node.edges, needs)]  # type: ignore[arg-type]
        for edge, result in zip(node.edges, _call_rules(program, node, grad, needs, kept, results)):
            if result is not None:
                send(edge, result)  # type: ignore[arg-type]
    program.outputs = [totals.get(~number) for number in range(len(part.sources))]
    return Derivation(program, guarded)


def _call_rules(
    program: Program, node: Recorded, grad: Any, needs: Sequence[bool], kept: list[Any], results: list[Value | None]
) -> list[Value | None]:
    op = node.kind._op
    layout, name, cost = op.layout(node.argument_count), f"{op.name}.backward", _COST_PER_CALL + node.cost

    def call(rule: Callable[..., Any], args: Sequence[Any], results: Sequence[Value | None], several: bool) -> None:
        values = tuple([_as_one(program, arg) for arg in args])
        program.add(Instruction(name, rule, values, tuple(results), cost, several, fits=True))

    if joint := op.fused or op.backward:
        call(joint, (grad, [need or None for need in needs], *layout.getters[joint](kept)), results, True)
        return results
    cost = _COST_PER_CALL + node.cost / len(op.rules)  # a node's is for all of its rules
    for at, (rule, getter, gives_many) in enumerate(layout.rules):
        args, result = (grad, *getter(kept)), results[at] if at < len(results) else None
        if gives_many:
            call(rule, args, results[at:], True)
        elif result is not None and not op.operand_count:
            result.is_sparse = op.gives_rows
            call(rule, args, [result], False)
        elif result is not None:
            is_large = math.prod(grad.shape) > WORTH_CUTTING
            kinds: Any = tuple([arg.dtype if type(arg) is Value else (type(arg), arg) for arg in args])
            outcome = _probed(rule, kinds)
            fits = outcome == _LOOSE or (result.shape, result.dtype) != (grad.shape, grad.dtype)
            if outcome == _SAME and not fits:
                results[at] = grad
            else:
                function = partial(blockwise, rule) if is_large and outcome != _SAME else rule
                program.add(Instruction(name, function, args, (result,), cost, fits=fits, is_total=True))
    return results


@lru_cache(1024)
def _probed(rule: Callable[..., Any], kinds: tuple[Any, ...]) -> int:
    """What an elementwise rule gives for arrays of these dtypes, and these numbers."""
    args = [kind[1] if type(kind) is tuple else np.ones(2, kind) for kind in kinds]
    result = quiet().run(rule, *args)
    return _SAME if result is args[0] else _EXACT if result.dtype == kinds[0] else _LOOSE


def _listed(*items: Any) -> list[Any]:
    return list(items)


def _as_one(program: Program, arg: Any) -> Any:
    """A list that has values in it becomes a value."""
    if type(arg) is not list or Value not in map(type, arg):
        return arg
    return program.add(Instruction("list", _listed, tuple(arg), (program.value(),), 0, is_total=True))
