"""A backward graph as text for Graphviz or Mermaid. Arrows point the way that the forward pass went."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.node import Node, name_of
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU
from aiograd.autograd.graph import get_gradient_edge
from aiograd.diagnostics._arguments import check_limit

Roots: TypeAlias = Tensor | Node | Iterable[Tensor | Node]
Names: TypeAlias = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
# Mermaid reads a label as Markdown and HTML, so all is escaped but letters, digits, and ` ._` between two of them.
_MERMAID_SPECIAL = re.compile(r"[^A-Za-z0-9 ._]|(?<![A-Za-z0-9])[ ._]|[ ._](?![A-Za-z0-9])")
# Mermaid refuses more than 500 edges or 50,000 characters, unless the page that runs it allows more.
_MERMAID_NODES, _EDGES_PER_NODE, _CHARACTERS_PER_NODE = 250, 2, 200


class _Box(NamedTuple):
    """A node as it is drawn."""

    names: list[str]  # the user's text
    details: list[str]
    is_leaf: bool


def to_dot(roots: Roots, names: Names = (), *, max_nodes: int = 2_000) -> str:
    """The graph behind tensors or nodes, in Graphviz's DOT language.

    Args:
        roots: a tensor that requires grad, a `grad_fn`, or several of them.
        names: labels for tensors, as a dict by name or as pairs such as `model.named_parameters()`.
        max_nodes: a larger graph is refused with a ValueError, without being walked to its end.
    """
    boxes, arrows = _outline("to_dot", roots, names, max_nodes)
    lines = ["digraph {", "  node [shape=box];"]
    for number, box in enumerate(boxes):
        label = "\\n".join([*(name.translate(_DOT_ESCAPES) for name in box.names), *box.details])
        lines.append(f'  n{number} [label="{label}"{", shape=ellipse" if box.is_leaf else ""}];')
    lines += [f"  n{source} -> n{target};" for source, target in arrows]
    return "\n".join([*lines, "}", ""])


def to_mermaid(roots: Roots, names: Names = (), *, max_nodes: int = 250) -> str:
    """The same as `to_dot`, as a Mermaid flowchart. The limit is lower because Mermaid draws only small graphs.

    More than Mermaid's 500 edges or 50,000 characters are refused too. Both limits grow with `max_nodes` above 250.
    """
    boxes, arrows = _outline("to_mermaid", roots, names, max_nodes)
    lines = ["flowchart TD"]
    for number, box in enumerate(boxes):
        escaped = (_MERMAID_SPECIAL.sub(lambda found: f"#{ord(found[0])};", name) for name in box.names)
        label = "<br>".join([*escaped, *box.details])
        lines.append(f'  n{number}(["{label}"])' if box.is_leaf else f'  n{number}["{label}"]')
    lines += [f"  n{source} --> n{target}" for source, target in arrows]
    text, nodes = "\n".join([*lines, ""]), max(max_nodes, _MERMAID_NODES)
    for what, count, each in (("edges", len(arrows), _EDGES_PER_NODE), ("characters", len(text), _CHARACTERS_PER_NODE)):
        if count > each * nodes:
            raise ValueError(
                f"to_mermaid: the chart has {count} {what}, over the limit of {each * nodes}; use to_dot, draw a "
                "smaller part of the graph, or raise both max_nodes and Mermaid's own maxEdges and maxTextSize"
            )
    return text


def _outline(op: str, roots: Roots, names: Names, max_nodes: int) -> tuple[list[_Box], list[tuple[int, int]]]:
    check_limit(op, "max_nodes", max_nodes)
    labels = _labels(op, names)
    nodes: list[Node] = []
    numbers: dict[Node, int] = {}

    def number_of(node: Node) -> int:
        if node not in numbers:
            if len(nodes) == max_nodes:
                raise ValueError(
                    f"{op}: the graph has more than {max_nodes} nodes; raise max_nodes, or draw a smaller part of it"
                )
            numbers[node] = len(nodes)
            nodes.append(node)
        return numbers[node]

    for root in roots if isinstance(roots, Iterable) and not isinstance(roots, Tensor | str) else [roots]:
        number_of(_node_of(op, root))
    arrows = []
    for target, node in enumerate(nodes):  # grows as it is walked
        sources = (number_of(source) for source, _ in node.next_functions if source is not None)
        arrows += [(source, target) for source in dict.fromkeys(sources)]
    return [_box(node, labels.get(node, [])) for node in nodes], arrows


def _node_of(op: str, root: object) -> Node:
    if isinstance(root, Node):
        return root
    if not isinstance(root, Tensor):
        raise TypeError(f"{op}: expected a Tensor, a grad_fn or a list of them, got {root!r}")
    if not root.requires_grad:
        raise RuntimeError(
            f"{op}: the tensor of shape {tuple(root.shape)} does not require grad, so it has no graph; "
            "compute it from tensors that do, outside no_grad"
        )
    return get_gradient_edge(root).node


def _labels(op: str, names: Names) -> dict[Node, list[str]]:
    labels: dict[Node, list[str]] = {}
    for entry in names.items() if isinstance(names, Mapping) else names:
        match entry:
            case (str(name), Tensor() as tensor):
                if tensor.requires_grad:
                    labels.setdefault(_node_of(op, tensor), []).append(name)
            case _:
                raise TypeError(f"{op}: names must pair a str with a Tensor, as named_parameters() does; got {entry!r}")
    return labels


def _box(node: Node, labels: list[str]) -> _Box:
    is_leaf = isinstance(node, AccumulateGrad)
    names = labels if is_leaf and labels else [*labels, name_of(node)]
    details = [] if node._out_shape is None else [f"{node._out_dtype} {tuple(node._out_shape)}"]
    if node._out_device != CPU:
        details.append(f"on {node._out_device}")
    return _Box([name if name.isprintable() else repr(name) for name in names], details, is_leaf)
