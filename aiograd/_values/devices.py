"""Device names. A device is where a tensor's memory is and which executor runs its nodes."""

from __future__ import annotations

import re
from typing import Any, TypeAlias

from aiograd._values.mode import change_mode, current_mode
from aiograd._values.mode_switch import ModeSwitch

MAX_INDEX = 127
_NAME = re.compile(r"(cpu|cuda)(?::(0|[1-9][0-9]{0,8}))?|meta")


class device:
    """`device("cpu")`, `device("cpu:1")`, `device("cuda", 0)` or `device("meta")`. Equal devices are the same object.

    Inside `with device:`, factories and layers make their tensors there. That holds for this task only.
    """

    __slots__ = ("_as_default", "_index", "_off_host", "_type", "is_cuda")
    _type: str
    _index: int | None
    _as_default: ModeSwitch
    _off_host: bool  # its kernels are not plain calls of NumPy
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
            raise RuntimeError(
                f"unknown device {name!r}; use 'meta', 'cpu', 'cpu:N' or 'cuda:N', with N up to {MAX_INDEX}"
            )
        return cls._named(match[1] or name, int(match[2] or 0))

    @classmethod
    def _named(cls, type: str, number: int = 0) -> device:
        made = object.__new__(cls)
        made._type, made.is_cuda = type, type == "cuda"
        made._off_host, made._as_default = made._type != "cpu", ModeSwitch(default_device=made)
        made._index = number if number or made.is_cuda else None  # "cpu:0" is "cpu", and "cuda" is "cuda:0"
        return _known.setdefault(str(made), made)

    @property
    def type(self) -> str:
        return self._type

    @property
    def index(self) -> int | None:
        return self._index

    def __enter__(self) -> device:
        self._as_default.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._as_default.__exit__()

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
CPU, META = device("cpu"), device("meta")


def as_device(name: DeviceLike | None) -> Device:
    return CPU if name is None else device(name)


def get_default_device() -> Device:
    """Where this task's factories make tensors, unless they are told otherwise."""
    return current_mode().default_device or CPU


def set_default_device(device: DeviceLike | None) -> None:
    """Set that, for this task and those that it starts from now on."""
    change_mode(default_device=None if device is None else Device(device))
