"""Pickling the user's values, with their tensors set aside so that those can travel as inputs of a node."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]

from aiograd import Tensor


class Pinned:
    """Something that has to be kept here for as long as a pickled copy of it may be used elsewhere."""


class Pickled(NamedTuple):
    """A value in bytes, and what has to stay or travel beside them."""

    data: bytes
    tensors: list[Tensor]  # those that `data` leaves out
    pinned: list[Pinned]


def _tensor_number(index: int) -> Tensor:
    raise pickle.UnpicklingError(f"this pickle leaves out tensor {index}; read it with `loads`, giving the tensors")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the tensors and the pinned objects that it meets."""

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
    """Puts `tensors` where the pickle left them out."""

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
