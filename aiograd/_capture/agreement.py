"""Whether two recordings, or any parts of them, say the same."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from aiograd._capture.program import Value
from aiograd._capture.signature import Opaque
from aiograd._graph.base import TensorBase
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import on_host

_DEEPEST = 32  # a closure may hold itself
_fields_of = attrgetter("number", "shape", "dtype", "strides")


def agree(one: Any, other: Any, depth: int = 0) -> bool:
    """Tensors and unknown objects must be the same ones. Arrays and closures need only hold the same."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other) or depth > _DEEPEST:
        return False
    if kind is Value:
        return bool(_fields_of(one) == _fields_of(other))
    if isinstance(one, tuple | list):
        if depth < 4:
            check_cancelled()
        return len(one) == len(other) and all(agree(*pair, depth + 1) for pair in zip(one, other))
    if isinstance(one, float | np.floating):
        return repr(one) == repr(other)
    if isinstance(one, TensorBase):
        return False
    if hasattr(one, "strides"):
        is_alike = one.shape == other.shape and one.dtype == other.dtype
        return is_alike and bool(on_host(one).tobytes() == on_host(other).tobytes())
    if (parts := _parts_of(one)) is not None:
        return agree(parts, _parts_of(other), depth + 1)
    return (one == other) is True


def _parts_of(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, MethodType | BuiltinMethodType):
        return value.__name__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return [value.value] if isinstance(value, Opaque) else None
