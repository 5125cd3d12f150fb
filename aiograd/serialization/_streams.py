"""Saving to and loading from a file object.

The bytes pass through a private temporary file. So the format and its checks are those of a path, and the library's
functions on bytes, which keep the GIL for a whole copy, are not needed.
"""

from __future__ import annotations

import contextlib
import errno
import inspect
import io
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from aiograd._values.dtypes import Array
from aiograd._values.interrupt import check_cancelled
from aiograd.serialization._frozen import FrozenState
from aiograd.serialization._library import CHUNK_BYTES, LENGTH_BYTES, LONGEST_HEADER
from aiograd.serialization._reading import START_BYTES, read_file
from aiograd.serialization._writing import write_file


def as_stream(op: str, file: Any, method: str) -> IO[bytes]:
    """`file`, if it is a blocking binary file that has `method`, which is "read" or "write"."""
    kind, (mode, able) = type(file).__name__, ("rb", "readable") if method == "read" else ("wb", "writable")
    if not callable(getattr(file, method, None)):
        is_contents = method == "read" and isinstance(file, bytes | bytearray | memoryview)
        remedy = "wrap it in io.BytesIO" if is_contents else f"pass a path, or an object with {method}()"
        raise TypeError(f"{op}: f must be a path or a binary file, got a {kind}; {remedy}")
    if any(inspect.iscoroutinefunction(getattr(file, name, None)) for name in (method, "drain")):
        raise TypeError(f"{op}: f is a {kind}, which is async; {method} its bytes yourself, and pass an io.BytesIO")
    if isinstance(getattr(file, "file", file), io.TextIOBase):  # `tempfile` wraps its files
        raise TypeError(f"{op}: f is a {kind}, which holds text; open it with {mode!r}, or use io.BytesIO")
    if getattr(file, "closed", False):
        raise ValueError(f"{op}: the {kind} is closed; keep it open until {op} has ended")
    if isinstance(file, io.BufferedReader | io.BufferedWriter | io.FileIO) and not getattr(file, able)():
        raise io.UnsupportedOperation(f"{op}: the {kind} is not {able}; open it with {mode!r}")
    return file  # type: ignore[no-any-return]


@contextlib.contextmanager
def _scratch_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="aiograd-") as folder:
        yield Path(folder, "state")


def _would_block(op: str, file: IO[bytes]) -> OSError:
    return BlockingIOError(errno.EAGAIN, f"{op}: the {type(file).__name__} is not ready; pass a file that blocks")


class Addition:
    """What a save writes to a file object. Leaving the block by an exception cuts it off again, where that can be."""

    def __init__(self, op: str, file: IO[bytes]) -> None:
        self._op = op
        self._file = file
        self._before: tuple[int, int] | None = None  # the position and the length

    def __enter__(self) -> Self:
        return self

    def write(self, frozen: FrozenState) -> None:
        with self, _scratch_path() as path:  # `self` again, so that a large cut is made on this thread
            write_file(frozen, path, path).check_unwritten()
            self._note_end()
            with path.open("rb") as source:
                while chunk := source.read(CHUNK_BYTES):
                    self._write_all(chunk)
            if hasattr(self._file, "flush"):
                self._file.flush()

    def _note_end(self) -> None:
        try:
            position, end = self._file.tell(), self._file.seek(0, os.SEEK_END)
        except (AttributeError, OSError, ValueError):
            return
        self._file.seek(position)
        self._before = position, end

    def _write_all(self, chunk: bytes) -> None:
        while chunk:
            check_cancelled()
            count: int | None = self._file.write(chunk)
            if count == 0 or (count is None and isinstance(self._file, io.RawIOBase)):
                raise _would_block(self._op, self._file)
            chunk = b"" if count is None else chunk[count:]

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and self._before is not None:
            (position, end), self._before = self._before, None
            with contextlib.suppress(AttributeError, OSError, ValueError):  # the save's own error is the one to see
                self._file.truncate(end)
                self._file.seek(position)


def read_stream(subject: str, file: IO[bytes]) -> tuple[dict[str, Array], dict[str, str]]:
    """As `read_file`. It reads no further than the header says, and leaves every judgement to `read_file`."""
    with _scratch_path() as path:
        with path.open("w+b") as copy:
            _copy(file, copy, LENGTH_BYTES)
            if not copy.tell():
                raise RuntimeError(f"{subject} is empty or at its end; after a save, call seek(0) on it first")
            copy.seek(0)
            length = int.from_bytes(copy.read(), "little")
            _copy(file, copy, length if length <= LONGEST_HEADER else START_BYTES)
            copy.seek(LENGTH_BYTES)
            _copy(file, copy, _data_bytes(copy.read()))
        return read_file(subject, path)


def _data_bytes(header: bytes) -> int:
    try:
        entries = json.loads(header).items()
        return max(int(entry["data_offsets"][1]) for name, entry in entries if name != "__metadata__")
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return 0  # no tensors, or a damaged header


def _copy(source: IO[bytes], target: IO[bytes], most: int) -> None:
    while most > 0:
        check_cancelled()
        chunk: bytes | None = source.read(min(most, CHUNK_BYTES))
        if chunk is None:
            raise _would_block("load", source)
        if not chunk:
            return
        most -= target.write(chunk)
