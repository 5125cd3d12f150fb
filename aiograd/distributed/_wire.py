"""What travels between a caller and a host. Dask carries it, large arrays without a copy."""

from __future__ import annotations

import contextlib
import io
import pickle
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from aiograd import Tensor, from_numpy
from aiograd.distributed._errors import RemoteTraceback

# A tensor's dtype, shape and memory. Plain values pickle several times faster than an array.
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
    method: str
    args: tuple[Any, ...]
    call_id: str | None = None  # by which it can be cancelled


class Reply(NamedTuple):
    value: Any = None
    failure: Failure | None = None


# A dataclass, because Dask would take a tuple apart and serialise each item by itself.
@dataclass(slots=True)
class Parcel:
    # Dask reads a message's first buffer to an odd address, where it would have to be copied.
    spacer: pickle.PickleBuffer
    content: tuple[Any, ...]


class _SmallFile(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _SMALL_BYTES:
            raise OverflowError
        return super().write(data)


def wrap(content: Request | Reply) -> bytes | Parcel:
    """Bytes if they are few, since Dask passes those on in a quarter of the time that it takes for an object."""
    file = _SmallFile()
    try:
        pickle.dump(tuple(content), file, pickle.HIGHEST_PROTOCOL)
    except OverflowError:
        return Parcel(pickle.PickleBuffer(bytearray(1)), tuple(content))
    return file.getvalue()


def unwrap(message: bytes | Parcel) -> Any:
    """The fields of what was wrapped."""
    return message.content if isinstance(message, Parcel) else pickle.loads(message)


class Pinned:
    """Something that has to be kept here for as long as a pickled copy of it may be used elsewhere."""


class Pickled(NamedTuple):
    data: bytes
    tensors: list[Tensor]  # those that `data` leaves out
    pinned: list[Pinned]


def _tensor_number(index: int) -> Tensor:
    raise pickle.UnpicklingError(f"this pickle leaves out tensor {index}; read it with `loads`, giving the tensors")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, without_tensors: bool) -> None:
        super().__init__(file)
        self.without_tensors = without_tensors
        self.tensors: list[Tensor] = []
        self.pinned: list[Pinned] = []

    def reducer_override(self, value: object) -> Any:
        if self.without_tensors and isinstance(value, Tensor):
            self.tensors.append(value)
            return _tensor_number, (len(self.tensors) - 1,)
        if value is _tensor_number:  # cloudpickle would take long to find out that it can go by name
            return NotImplemented
        if isinstance(value, Pinned):
            self.pinned.append(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    tensors: Sequence[Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if name == _tensor_number.__name__ and module == __name__:
            return self.tensors.__getitem__
        return super().find_class(module, name)


def dumps(value: object, what: str, *, without_tensors: bool = False) -> Pickled:
    """Pickle `value`. Pickling is also how its tensors are found, so that no container can hide one from the graph."""
    file = io.BytesIO()
    pickler = _Pickler(file, without_tensors)
    try:
        pickler.dump(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be sent ({error}); use only tensors and values that can be pickled") from error
    return Pickled(file.getvalue(), pickler.tensors, pickler.pinned)


def loads(data: bytes, tensors: Sequence[Tensor] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.tensors = tensors
    return unpickler.load()


def pack(tensor: Tensor) -> Packed:
    array = tensor.numpy(force=True)
    return array.dtype.str, array.shape, pickle.PickleBuffer(array.ravel().data)


def unpack(packed: Packed) -> Tensor:
    dtype, shape, buffer = packed
    array = np.ndarray(shape, dtype, buffer)
    # Where Dask puts a buffer is up to Dask, and one that was read-only arrives read-only.
    return from_numpy(array if array.flags.behaved else array.copy())


@dataclass(slots=True)
class Failure:
    """An exception on its way to the caller."""

    pickles: list[bytes]  # to try in turn
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        kind, pickles = type(error), []
        # The plain pickle calls `__init__` with `args`, which fails or garbles the message if it takes others.
        ways = [error, _Rebuilt(kind, error.args, vars(error)), _Rebuilt(kind, (str(error),), {})]
        # Anything else, such as a cancel or SystemExit, would pass for the caller's own.
        for way in ways if isinstance(error, Exception) else ():
            with contextlib.suppress(Exception):
                data = cloudpickle.dumps(way)
                if str(pickle.loads(data)) == str(error) or way is ways[-1]:
                    pickles.append(data)
        return cls(pickles, repr(error), "".join(traceback.format_exception(error)))

    def exception(self, origin: Locator) -> Exception:
        error: Exception = RuntimeError(f"remote code raised {self.summary}")
        for data in self.pickles:
            with contextlib.suppress(Exception):
                error = pickle.loads(data)
                break
        error.__cause__ = RemoteTraceback(f"in {origin}:\n{self.traceback.rstrip()}")
        error.add_note(f"raised in {origin}")
        return error


@dataclass
class _Rebuilt:
    """Unpickles as an exception made without its `__init__`."""

    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_exception, (self.kind, self.args), self.attributes


def _bare_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error
