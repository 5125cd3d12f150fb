"""Weights on disk: nested dicts of tensors and plain values in one safetensors file. Nothing is ever unpickled."""

from __future__ import annotations

from typing import Any

from aiograd._device import DeviceLike, as_device
from aiograd._engine.offload import offload
from aiograd._engine.waiting import running_loop
from aiograd.serialization._library import PathLike, as_path
from aiograd.serialization._reading import read_file
from aiograd.serialization._structure import Snapshot, rebuild
from aiograd.serialization._writing import Replacement

__all__ = ["load", "load_async", "save", "save_async"]


def save(obj: Any, f: PathLike) -> None:
    """Write a state dict, or dicts, lists and tuples of tensors and plain values, to the path `f`.

    The file is replaced in one step, so a crash leaves the old one whole.
    """
    snapshot = Snapshot("save", obj)
    with Replacement("save", as_path("save", f)) as replacement:
        replacement.write(snapshot)
        replacement.take_effect()


async def save_async(obj: Any, f: PathLike, *, priority: float = 0) -> None:
    """`save`, off the loop. It writes the values as they are when it starts, whatever `step_async` does meanwhile.

    If it fails or is cancelled, the old file is still there.
    """
    running_loop("save_async")
    snapshot = Snapshot("save_async", obj)
    with Replacement("save_async", as_path("save_async", f), cleans_up_aside=True) as replacement:
        await offload(replacement.write, snapshot, priority=priority)
        replacement.take_effect()  # here and not on the thread, so that no cancel can come after it


def load(f: PathLike, map_location: DeviceLike | None = None, *, weights_only: bool = True) -> Any:
    """What `save` wrote, or the tensors by name of any other safetensors file. bfloat16 becomes float32.

    Tensors go to the device `map_location`. `weights_only` is accepted and changes nothing: no file can run code.
    """
    path = as_path("load", f)
    device = as_device(map_location)
    return rebuild(f"load: {str(path)!r}", *read_file(path), device)


async def load_async(f: PathLike, map_location: DeviceLike | None = None, *, priority: float = 0) -> Any:
    """`load`, off the loop."""
    return await offload(load, f, map_location, priority=priority)
