"""What travels between a caller and a host. Dask carries it, large arrays without a copy."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiograd import Tensor, from_numpy
from aiograd._graph import base
from aiograd._kernels.row_sparse import RowSparse
from aiograd._values.devices import CPU
from aiograd.distributed._failure import Failure

# A tensor's dtype, shape and memory; of a sparse one, its rows and values in place of the memory.
# Plain values pickle several times faster than an array.
Packed: TypeAlias = tuple[str, tuple[int, ...], Any]

_SMALL_BYTES = 32_768


class Locator(NamedTuple):
    """Where a host is."""

    worker: str
    key: str  # of its Dask actor
    name: str  # of its module's class
    expiry: float

    def __str__(self) -> str:
        return f"{self.name} on {self.worker}"


class Request(NamedTuple):
    """A call of one of a host's methods."""

    method: str
    args: tuple[Any, ...]
    call_id: str | None = None  # by which it can be cancelled


class Reply(NamedTuple):
    """Its result or its failure, as a value."""

    value: Any = None
    failure: Failure | None = None


# A dataclass, because Dask would take a tuple apart and serialise each item by itself.
@dataclass(slots=True)
class Parcel:
    """A large message, whose arrays Dask sends without copying them."""

    # Dask reads a message's first buffer to an odd address, where it would have to be copied.
    spacer: pickle.PickleBuffer
    content: tuple[Any, ...]


class _SmallFile(io.BytesIO):
    """Ends a pickling as soon as it proves to be large."""

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _SMALL_BYTES:
            raise OverflowError
        return super().write(data)


def to_message(content: Request | Reply) -> bytes | Parcel:
    """Bytes if they are few, since Dask passes those on in a quarter of the time that it takes for an object."""
    file = _SmallFile()
    try:
        pickle.dump(tuple(content), file, pickle.HIGHEST_PROTOCOL)
    except OverflowError:
        return Parcel(pickle.PickleBuffer(bytearray(1)), tuple(content))
    return file.getvalue()


def from_message(message: bytes | Parcel) -> Any:
    """The fields of the request or reply."""
    return message.content if isinstance(message, Parcel) else pickle.loads(message)


def pack(tensor: Tensor) -> Packed:
    if tensor.is_sparse:
        rows = tensor.coalesce()
        return rows.dtype.str, tuple(rows.shape), (pack(rows.indices()[0]), pack(rows.values()))
    array = tensor.numpy(force=True)
    return array.dtype.str, array.shape, pickle.PickleBuffer(array.ravel().data)


def unpack(packed: Packed) -> Tensor:
    dtype, shape, buffer = packed
    if type(buffer) is tuple:
        rows, values = (unpack(part)._data for part in buffer)
        return base.wrap(RowSparse(shape, rows, values, True), CPU)
    array = np.ndarray(shape, dtype, buffer)
    # Where Dask puts a buffer is up to Dask, and one that was read-only arrives read-only.
    return from_numpy(array if array.flags.behaved else array.copy())
