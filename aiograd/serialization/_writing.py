"""Replacing a file in one step: write beside it, flush to the disk, rename."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import glob
import hashlib
import itertools
import os
import stat
import threading
from pathlib import Path
from typing import Self

from aiograd._atomic import LOCK
from aiograd._values.interrupt import check_cancelled
from aiograd.serialization._frozen import FrozenState
from aiograd.serialization._library import safetensors
from aiograd.serialization._structure import Contents

_NAME_IN_DRAFT = 40  # characters, so that a draft's name fits wherever its file's does
_RANDOM_BYTES = 6
_serial_numbers = itertools.count()
_in_flight: set[Replacement] = set()


def write_file(frozen: FrozenState, path: Path, named: Path) -> Contents:
    """Write to `path`, which an error calls `named`. The caller then checks that the contents are still unwritten."""
    library, contents = safetensors(frozen.op), Contents(frozen)
    try:
        library.numpy.save_file(contents.arrays(), path, contents.metadata)
    except library.SafetensorError as error:
        raise OSError(f"{frozen.op}: could not write {str(named)!r}: {error}") from None
    return contents


def _draft_stem(path: Path) -> str:
    """A long name is cut, and a digest keeps apart those that start alike."""
    if len(path.name) <= _NAME_IN_DRAFT:
        return path.name
    return f"{path.name[:_NAME_IN_DRAFT]}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}"


def remove_drafts(path: Path) -> None:
    """Delete what saves to `path` left when a crash cut them short. No save to it may be under way."""
    for draft in path.parent.glob(f".{glob.escape(_draft_stem(path))}.{'[0-9a-f]' * 2 * _RANDOM_BYTES}.tmp"):
        draft.unlink(missing_ok=True)


class Replacement:
    """A new file that is to take the place of `path`. Leaving the block removes it, unless it has.

    It never takes the place of a file from a block that was entered later, so a slow save cannot undo a newer one.

    The system frees a large file when its last name or descriptor goes, which takes a tenth of a second. So both
    files are held open, and with `cleans_up_aside` closed on a thread.
    """

    def __init__(self, op: str, path: Path, cleans_up_aside: bool = False) -> None:
        self._op = op
        self._path = path
        self._cleans_up_aside = cleans_up_aside
        self._draft: Path | None = None
        self._held: list[int] = []
        self._overtaken_at: set[Path] = set()  # not only its own path, which is resolved later, off the loop

    def __enter__(self) -> Self:
        with LOCK:
            self._serial_number = next(_serial_numbers)
            _in_flight.add(self)
        return self

    def write(self, frozen: FrozenState) -> None:
        self._path = Path(os.path.realpath(os.path.expanduser(self._path)))  # a symbolic link stays one
        self._check_target()
        draft = self._draft = self._path.with_name(f".{_draft_stem(self._path)}.{os.urandom(_RANDOM_BYTES).hex()}.tmp")
        draft.touch(exist_ok=False)
        permissions = stat.S_IMODE((self._path if self._path.exists() else draft).stat().st_mode)
        contents = write_file(frozen, draft, self._path)
        self._hold(draft)
        contents.check_unwritten()
        check_cancelled()
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(permissions)  # the library makes its files private
        self._hold(self._path)

    def _check_target(self) -> None:
        path = self._path
        if not path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, f"{self._op}: make this folder first", str(path.parent))
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, f"{self._op}: give the path of a file, not of a folder", str(path))
        if path.exists() and not path.is_file():
            raise OSError(errno.EINVAL, f"{self._op}: only a regular file can be replaced", str(path))

    def _hold(self, path: Path) -> None:
        if os.name == "posix":  # elsewhere an open file cannot be renamed
            with contextlib.suppress(OSError):
                self._held.append(os.open(path, os.O_RDONLY))

    def take_effect(self) -> None:
        assert self._draft is not None
        with LOCK:
            if self._path in self._overtaken_at:
                return
            os.replace(self._draft, self._path)
            self._draft = None
            for other in _in_flight.copy():
                if other._serial_number < self._serial_number:
                    other._overtaken_at.add(self._path)

    def sync_folder(self) -> None:
        """Make the rename last through a power cut. The save has happened, so a system that cannot is no error."""
        with contextlib.suppress(OSError):
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    async def sync_folder_async(self) -> None:
        """It is too late to cancel the save, so a cancel ends only this wait, and comes again at the next `await`."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        earlier = task.cancelling()

        def cancel_again(*message: object) -> None:
            if task.cancelling() > earlier and not task.done():  # unless a timeout has taken its request back
                task.cancel(*message)
                task.uncancel()

        try:
            synced = loop.run_in_executor(None, self.sync_folder)
        except RuntimeError:  # no thread is to be had
            self.sync_folder()
            return
        try:
            await asyncio.shield(synced)
        except asyncio.CancelledError as cancel:
            loop.call_soon(cancel_again, *cancel.args[:1])

    def __exit__(self, *exception: object) -> None:
        try:
            _in_flight.discard(self)
            if self._draft is not None:
                self._draft.unlink(missing_ok=True)
        finally:
            if not (self._cleans_up_aside and self._held and self._close_on_a_thread()):
                self._close()

    def _close_on_a_thread(self) -> bool:
        try:
            threading.Thread(target=self._close, name="aiograd save", daemon=True).start()
        except RuntimeError:
            return False
        return True

    def _close(self) -> None:
        while self._held:
            os.close(self._held.pop())
