"""Device names. A device is where a tensor's memory is and which executor runs its nodes."""

from __future__ import annotations

import re
from typing import Any, TypeAlias

MAX_INDEX = 127
_NAME = re.compile(r"(cpu|cuda)(?::(0|[1-9][0-9]{0,8}))?")


class device:
    """`device("cpu")`, `device("cpu:1")` or `device("cuda", 0)`. Equal devices are the same object."""

    __slots__ = ("_index", "_type", "is_cuda")
    _type: str
    _index: int | None
    is_cuda: bool

    def __new__(cls, type: DeviceLike, index: int | None = None) -> device:
        if isinstance(type, device) and index is None:
            return type
        name = type if index is None else f"{type}:{index}"
        if not isinstance(name, str):
            raise TypeError(f"device: expected a name such as 'cpu' or 'cpu:1', got {name!r}")
        if name in _known:
            return _known[name]
        match = _NAME.fullmatch(name)
        if match is None or int(match[2] or 0) > MAX_INDEX:
            raise RuntimeError(f"unknown device {name!r}; use 'cpu', 'cpu:N' or 'cuda:N', with N up to {MAX_INDEX}")
        made = object.__new__(cls)
        made._type, made.is_cuda, number = match[1], match[1] == "cuda", int(match[2] or 0)
        made._index = number if number or made.is_cuda else None  # "cpu:0" is "cpu", and "cuda" is "cuda:0"
        return _known.setdefault(str(made), made)

    @property
    def type(self) -> str:
        return self._type

    @property
    def index(self) -> int | None:
        return self._index

    def __str__(self) -> str:
        return self._type if self._index is None else f"{self._type}:{self._index}"

    def __repr__(self) -> str:
        index = "" if self._index is None else f", index={self._index}"
        return f"device(type={self._type!r}{index})"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)


Device: TypeAlias = device
DeviceLike: TypeAlias = device | str
_known: dict[str, Device] = {}
CPU = device("cpu")


def as_device(name: DeviceLike | None) -> Device:
    return CPU if name is None else device(name)
