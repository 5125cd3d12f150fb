"""Checks that the transforms share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from aiograd._tensor import Tensor
from aiograd._transforms.trees import Structure, flattened
from aiograd._values.routines import abandon

Argnums: TypeAlias = int | tuple[int, ...]


def like(function: Callable[..., Any], op: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that gives the transformed function the original's name."""
    if not callable(function):
        raise TypeError(f"{op} takes a function or a module, got a {type(function).__name__}; pass it uncalled")
    return functools.wraps(function, updated=())


def results_of(op: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = function(*args, **kwargs)
    if inspect.isawaitable(result):
        abandon(result)
        raise TypeError(f"{op}: the function is async; use the awaitable forms in aiograd.autograd.functional")
    return result


def tensors_in(op: str, what: str, tree: Any) -> tuple[list[Tensor], Structure | None]:
    leaves, structure = flattened(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise RuntimeError(f"{op}: {what} must be tensors, or tuples, lists and dicts of them; got {leaf!r}")
    return leaves, structure


def with_aux(op: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError(
            f"{op}: with has_aux=True the function must return (output, aux), got {type(result).__name__}"
        )
    return result


def on_some(
    op: str, function: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[[Any], Any], Any]:
    """The function of just the chosen arguments, as one; and those: one, or with several `argnums` a tuple."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(type(each) is int and -len(args) <= each < len(args) for each in numbers):
        raise RuntimeError(f"{op}: argnums={argnums!r} must be one or a tuple of positions among {len(args)} arguments")
    positions = [each % len(args) for each in numbers]
    if len(set(positions)) < len(positions):
        raise RuntimeError(f"{op}: argnums={argnums!r} names an argument twice")

    def of_chosen(chosen: Any) -> Any:
        given = dict(zip(positions, chosen if isinstance(argnums, tuple) else (chosen,)))
        return function(*[given.get(at, arg) for at, arg in enumerate(args)], **kwargs)

    return of_chosen, tuple([args[at] for at in positions]) if isinstance(argnums, tuple) else args[positions[0]]
