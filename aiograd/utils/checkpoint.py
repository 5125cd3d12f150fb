"""Trade time for memory: keep a function's inputs, and compute what is in between again in backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, TypeVar

from aiograd._values.mode_switch import holding
from aiograd._values.routines import is_async
from aiograd.autograd._checkpoint_frame import CheckpointError, Options, recording_checkpoint
from aiograd.autograd._checkpoint_reentrant import reentrant_checkpoint

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential", "set_checkpoint_early_stop"]

T = TypeVar("T")
_early_stop: ContextVar[bool | None] = ContextVar("aiograd.early_stop", default=None)


def set_checkpoint_early_stop(enable: bool) -> AbstractContextManager[None]:
    """Overrides `early_stop` for the checkpoints that are called inside."""
    return holding(_early_stop, enable)


def checkpoint(
    function: Callable[..., T],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> T:
    """`function(*args, **kwargs)`, run again in backward with the same random draws and the same weights.

    With `use_reentrant=True` the first run records nothing and backward runs a nested pass, which works only under a
    plain `backward`. Otherwise the graph is recorded without its saved tensors, and everything works.

    Args:
        context_fn: gives two context managers, one for the first run and one for running again.
        determinism_check: "none" skips comparing the shapes, dtypes and devices of what the two runs save.
        debug: changes nothing.
        early_stop: run again only as far as the last tensor that was saved.
    """
    if is_async(function) or not callable(function):
        raise TypeError(f"checkpoint runs its function inside backward steps, so it must be a def; got {function!r}")
    if use_reentrant:
        keywords = list(kwargs) if context_fn is None else [*kwargs, "context_fn"]
        if keywords:
            raise ValueError(f"checkpoint: the keywords {keywords} need use_reentrant=False; or pass them by position")
        return reentrant_checkpoint(function, args, preserve_rng_state)  # type: ignore[no-any-return]
    if determinism_check not in ("default", "none"):
        raise ValueError(f"checkpoint: determinism_check must be 'default' or 'none', got {determinism_check!r}")
    first, again = (nullcontext(), nullcontext()) if context_fn is None else context_fn()
    stops = early_stop if (override := _early_stop.get()) is None else override
    options = Options(preserve_rng_state, stops, determinism_check == "default", first, again)
    return recording_checkpoint(partial(function, **kwargs), args, options)  # type: ignore[no-any-return]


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
