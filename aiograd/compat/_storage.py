"""Storages and raw bytes, as far as `safetensors.torch` uses them."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

import aiograd
from aiograd import Tensor
from aiograd._values.dtypes import Array
from aiograd._values.memory import owner_of
from aiograd.compat._dtypes import NarrowFloat


class UntypedStorage:
    """A run of bytes: all the memory that a tensor and its views lie in, or a file's."""

    def __init__(self, memory: Array, device: Any = "cpu") -> None:
        self._memory, self.device = memory, aiograd.device(device)

    @classmethod
    def from_file(cls, filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0) -> UntypedStorage:
        """The start of a file, mapped. Unless `shared`, writes stay in this process."""
        return cls(np.memmap(filename, np.uint8, "r+" if shared else "c", shape=(nbytes,)).view(np.ndarray))

    @classmethod
    def of(cls, tensor: Tensor) -> UntypedStorage:
        """What `tensor.untyped_storage()` gives."""
        owner = owner_of(tensor._data)
        # A result may lie in a larger block that aiograd reuses, or a mapped file, of which it has only its own part.
        base = tensor._base if tensor._base is not None else tensor
        whole = owner if owner.dtype == base._data.dtype and owner.flags.owndata else base._data
        return cls(whole, tensor.device)

    def untyped(self) -> UntypedStorage:
        return self

    def data_ptr(self) -> int:
        return 0 if self.device.type == "meta" else int(self._memory.ctypes.data)

    def nbytes(self) -> int:
        return int(self._memory.nbytes)

    size = __len__ = nbytes

    def __getitem__(self, key: slice) -> UntypedStorage:
        return UntypedStorage(self._bytes()[key])

    def _bytes(self) -> Array:
        return self._memory.ravel("K").view(np.uint8)


def storage_offset(tensor: Tensor) -> int:
    return (tensor.data_ptr() - UntypedStorage.of(tensor).data_ptr()) // tensor.element_size()


def asarray(obj: Any, *, requires_grad: bool | None = None, **options: Any) -> Tensor:
    if isinstance(obj, UntypedStorage):
        # A copy, since a file's bytes need not be aligned, and the file may be saved over.
        obj = frombuffer(obj._bytes().copy(), dtype=options.get("dtype") or aiograd.uint8)
    result = aiograd.asarray(obj, **options)
    return result.requires_grad_() if requires_grad else result


def frombuffer(buffer: Any, *, dtype: Any, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    raw = aiograd.from_numpy(np.frombuffer(buffer, np.uint8, count * dtype.itemsize if count >= 0 else -1, offset))
    return view(raw, dtype).requires_grad_(requires_grad)


_own_view = Tensor.view


def view(tensor: Tensor, *shape: Any, **keywords: Any) -> Tensor:
    shape = (keywords.pop("dtype"),) if "dtype" in keywords else shape
    if shape and type(shape[0]) is NarrowFloat:
        return shape[0].read(tensor)
    return _own_view(tensor, *shape, **keywords)
