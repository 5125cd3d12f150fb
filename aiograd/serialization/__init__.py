"""Weights on disk: nested dicts of tensors and plain values in one safetensors file. Nothing is ever unpickled."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO, Any

from aiograd._scheduler import offload, running_loop
from aiograd._values.devices import DeviceLike, as_device
from aiograd.serialization._frozen import FrozenState
from aiograd.serialization._library import PathLike
from aiograd.serialization._shards import read_path
from aiograd.serialization._streams import Addition, as_stream, read_stream
from aiograd.serialization._structure import rebuild
from aiograd.serialization._writing import Replacement

__all__ = ["load", "load_async", "save", "save_async"]


def save(obj: Any, f: PathLike | IO[bytes]) -> None:
    """Write a state dict, or dicts, lists and tuples of tensors and plain values, to a path or a binary file object.

    A path's file is replaced in one step, so a crash leaves the old one whole; of several saves to one path, the one
    started last remains. A file object is written from its position, once all the bytes are ready, and stays open.
    """
    if not isinstance(f, str | os.PathLike):
        Addition("save", as_stream("save", f, "write")).write(FrozenState("save", obj))
        return
    with Replacement("save", Path(f)) as replacement:
        replacement.write(FrozenState("save", obj))
        replacement.take_effect()
        replacement.sync_folder()


async def save_async(obj: Any, f: PathLike | IO[bytes], *, priority: float = 0) -> None:
    """`save`, off the loop. It writes the values as they are when it starts, whatever `step_async` does meanwhile.

    If it fails or is cancelled, a path's old file is still there, and a file object that can seek has its old length.
    """
    running_loop("save_async")
    frozen = FrozenState("save_async", obj)
    if not isinstance(f, str | os.PathLike):
        with Addition("save_async", as_stream("save_async", f, "write")) as addition:
            await offload(addition.write, frozen, priority=priority)
        return
    with Replacement("save_async", Path(f), cleans_up_aside=True) as replacement:
        await offload(replacement.write, frozen, priority=priority)
        replacement.take_effect()  # here and not on the thread, so that no cancel can come after it
        await replacement.sync_folder_async()


def load(f: PathLike | IO[bytes], map_location: DeviceLike | None = None, *, weights_only: bool = True) -> Any:
    """What `save` wrote, or the tensors by name of another safetensors file. bfloat16 and float8 become float32.

    A path may also be a sharded checkpoint's index, or a folder that holds one checkpoint.
    A binary file object is read from its position to the end of what one save wrote, and stays open.
    Tensors go to the device `map_location`. `weights_only` is accepted and changes nothing: no file can run code.
    """
    device = as_device(map_location)
    if isinstance(f, str | os.PathLike):
        subject = f"load: {os.fspath(f)!r}"
        return rebuild(subject, *read_path(subject, Path(os.path.expanduser(f))), device)
    subject = f"load: the {type(f).__name__}"
    return rebuild(subject, *read_stream(subject, as_stream("load", f, "read")), device)


async def load_async(f: PathLike | IO[bytes], map_location: DeviceLike | None = None, *, priority: float = 0) -> Any:
    """`load`, off the loop."""
    return await offload(load, f, map_location, priority=priority)
