"""Dtypes as objects of their own. Each also passes for its NumPy dtype, which is how aiograd goes on using it."""

from __future__ import annotations

import bisect
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import aiograd
from aiograd._kernels.narrow_floats import BYTES, widened
from aiograd._ops.inspecting import FloatInfo
from aiograd._values.dtypes import DType


class dtype:
    """A dtype that tensors can have."""

    is_complex = False

    def __init__(self, name: str, stored: DType) -> None:
        self._name, self._stored = name, stored
        self.kind, self.itemsize = stored.kind, stored.itemsize
        self.is_floating_point, self.is_signed = stored.kind == "f", stored.kind in "fic"

    @property
    def dtype(self) -> DType:
        """What NumPy asks for."""
        return self._stored

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stored, name)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, np.dtype) and BY_NUMPY.get(other) is self)

    def __hash__(self) -> int:
        return hash(self._stored)

    def __repr__(self) -> str:
        return f"torch.{self._name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self._name,)


class NarrowFloat(dtype):
    """bfloat16 or a float8. No tensor has it: float32 holds each of its values, and stands in."""

    def __init__(self, name: str) -> None:
        super().__init__(name, aiograd.float32)
        self.itemsize = BYTES[name]

    @property
    def dtype(self) -> DType:
        warnings.warn(f"aiograd has no {self._name}, and uses float32 in its place", stacklevel=1)
        return self._stored

    def limits(self) -> FloatInfo:
        every = widened(np.arange(256**self.itemsize).astype(f"u{self.itemsize}"), self._name)
        values = sorted(every[np.isfinite(every)].tolist())
        eps, least = values[bisect.bisect(values, 1)] - 1, values[bisect.bisect(values, 0)]
        tiny = least / eps
        return FloatInfo(
            8 * self.itemsize, eps, values[0], values[-1], tiny, tiny, 10.0 ** int(np.log10(eps)), self._name
        )

    def read(self, bits: aiograd.Tensor) -> aiograd.Tensor:
        return aiograd.from_numpy(widened(bits.detach().contiguous().numpy(), self._name))


class _Missing(dtype):
    """A name that tables of dtypes mention."""

    def __init__(self, name: str, like: str) -> None:
        super().__init__(name, np.dtype(like))
        self.is_complex = self.kind == "c"

    @property
    def dtype(self) -> DType:
        raise NotImplementedError(f"aiograd, standing in for PyTorch, has no {self!r} tensors; use a real dtype")


_REAL = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
_MISSING = {"complex32": "F", "complex64": "F", "complex128": "D", "qint8": "b", "quint8": "B", "qint32": "i"}
_OTHER_NAMES = {"half": "float16", "float": "float32", "double": "float64", "short": "int16", "int": "int32"}
_OTHER_NAMES |= {"long": "int64", "chalf": "complex32", "cfloat": "complex64", "cdouble": "complex128"}

BY_NUMPY = {np.dtype(name): dtype(name, np.dtype(name)) for name in _REAL.split()}
BY_NAME = {each._name: each for each in (*BY_NUMPY.values(), *map(NarrowFloat, BYTES))}
BY_NAME |= {name: _Missing(name, like) for name, like in _MISSING.items()}
BY_NAME |= {other: BY_NAME[name] for other, name in _OTHER_NAMES.items()}


def _named(name: str) -> dtype:
    return BY_NAME[name]


def giving_dtype(function: Callable[..., DType]) -> Callable[..., dtype]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> dtype:
        return BY_NUMPY[function(*args, **kwargs)]

    return call
