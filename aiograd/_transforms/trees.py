"""Arguments and results that are nested tuples, lists and dicts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """Of a container. That of a leaf is None."""

    kind: Any
    keys: tuple[Any, ...] | None
    parts: tuple[Structure | None, ...]
    factory: Any = None  # of a defaultdict


def flattened(tree: Any) -> tuple[list[Any], Structure | None]:
    leaves: list[Any] = []
    return leaves, _taken_apart(tree, leaves)


def _taken_apart(node: Any, leaves: list[Any]) -> Structure | None:
    if isinstance(node, dict):
        parts = tuple([_taken_apart(part, leaves) for part in node.values()])
        return Structure(type(node), tuple(node), parts, getattr(node, "default_factory", None))
    if type(node) in (tuple, list) or (isinstance(node, tuple) and hasattr(node, "_make")):
        return Structure(type(node), None, tuple([_taken_apart(part, leaves) for part in node]))
    leaves.append(node)
    return None


def unflattened(structure: Structure | None, leaves: Iterable[Any]) -> Any:
    return _built(structure, iter(leaves))


def _built(structure: Structure | None, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure.kind, structure.keys, [_built(part, leaves) for part in structure.parts]
    if issubclass(kind, defaultdict):
        return kind(structure.factory, zip(keys or (), parts))
    return kind(zip(keys, parts)) if keys is not None else getattr(kind, "_make", kind)(parts)


def _count(structure: Structure | None) -> int:
    return 1 if structure is None else sum(map(_count, structure.parts))


def spread_over(prefix: Any, structure: Structure | None, op: str, argument: str) -> list[Any]:
    """A value for each leaf, from a tree that may end sooner than the structure does."""
    if not isinstance(prefix, dict | tuple | list):
        return [prefix] * _count(structure)
    is_dict = isinstance(prefix, dict)
    if structure is None or len(prefix) != len(structure.parts) or is_dict == (structure.keys is None):
        raise ValueError(f"{op}: {argument} has {prefix!r} where there is {_described(structure)}; nest both alike")
    if is_dict and set(prefix) != set(structure.keys or ()):
        raise ValueError(f"{op}: {argument} has the keys {list(prefix)}, and not {list(structure.keys or ())}")
    values = [prefix[key] for key in structure.keys] if structure.keys is not None else prefix
    return [each for value, part in zip(values, structure.parts) for each in spread_over(value, part, op, argument)]


def _described(structure: Structure | None) -> str:
    return "a single value" if structure is None else f"a {structure.kind.__name__} of {len(structure.parts)}"


def leaves_like(tree: Any, structure: Structure | None, op: str, argument: str) -> list[Any]:
    """The leaves of a tree that must be nested as the structure is."""
    leaves = spread_over(tree, structure, op, argument)
    if len(leaves) != len(flattened(tree)[0]):
        raise RuntimeError(f"{op}: {argument} must be nested as {_described(structure)}, with a tensor for each")
    return leaves
