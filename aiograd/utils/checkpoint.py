"""Trade time for memory: keep a function's inputs, and compute what is in between again in backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, TypeVar

from aiograd._graph.steps import is_async
from aiograd.autograd._checkpoint import CheckpointError, recording_checkpoint, reentrant_checkpoint

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]

T = TypeVar("T")


def checkpoint(
    function: Callable[..., T],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> T:
    """`function(*args, **kwargs)`, run again in backward with the same random draws and the same weights.

    With `use_reentrant=True` the first run records nothing and backward runs a nested pass, which works only under a
    plain `backward`. Otherwise the graph is recorded without its saved tensors, and everything works.
    """
    if is_async(function) or not callable(function):
        raise TypeError(f"checkpoint runs its function inside backward steps, so it must be a def; got {function!r}")
    if not use_reentrant:
        return recording_checkpoint(partial(function, **kwargs), args, preserve_rng_state)  # type: ignore[no-any-return]
    if kwargs:
        raise ValueError(f"checkpoint: keywords {sorted(kwargs)} need use_reentrant=False; or pass them by position")
    return reentrant_checkpoint(function, args, preserve_rng_state)  # type: ignore[no-any-return]


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Apply `functions` in turn, in `segments` runs of equal length, each but the last a checkpoint."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"checkpoint_sequential: segments must be from 1 to {len(layers)}, got {segments}")

    def run(start: int, stop: int | None, value: Any) -> Any:
        return reduce(lambda result, layer: layer(result), layers[start:stop], value)

    length = len(layers) // segments
    for start in range(0, length * (segments - 1), length):
        segment = partial(run, start, start + length)
        input = checkpoint(segment, input, use_reentrant=use_reentrant, preserve_rng_state=preserve_rng_state)
    return run(length * (segments - 1), None, input)
