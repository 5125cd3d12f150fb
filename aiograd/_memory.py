"""Host and GPU memory: the only module that knows CuPy. Everything else reaches it through NumPy's dispatch."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from aiograd._device import Device
from aiograd._dtypes import Array


def _cupy() -> Any:
    return importlib.import_module("cupy")


def gpu_count() -> int:
    """Raises, saying which is missing, if there is no CuPy or no GPU."""
    try:
        cupy = _cupy()
    except ImportError as error:
        raise RuntimeError(
            f"CUDA needs CuPy, which is missing ({error}); from aiograd's folder, run: pip install '.[cuda]'"
        ) from error
    try:
        count: int = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(f"CuPy is installed, but no GPU is usable ({error}); check the NVIDIA driver") from error
    if not count:
        raise RuntimeError("CuPy is installed, but it finds no GPU; check CUDA_VISIBLE_DEVICES, or use 'cpu'")
    return count


def check_available(device: Device) -> None:
    if device.is_cuda and (device.index or 0) >= (count := gpu_count()):
        raise RuntimeError(f"there is no GPU for device {device}; this machine has {count}, from cuda:0")


def gpu(device: Device) -> Any:
    """CuPy's handle of a device. As a context manager it makes the device current for this thread."""
    return _cupy().cuda.Device(device.index)


def run_on(device: Device, function: Callable[..., Any], *args: Any) -> Any:
    with gpu(device):
        return function(*args)


@contextmanager
def current(device: Device) -> Iterator[None]:
    """Kernels launched inside run on `device`, if it is a GPU."""
    if not device.is_cuda:
        yield
        return
    with gpu(device):
        yield


def finish(device: Device) -> None:
    """Wait for all that has been launched on a GPU. Never call it on a loop's thread."""
    gpu(device).synchronize()


def is_host(array: Array) -> bool:
    return isinstance(array, np.ndarray | np.generic)


def on_host(array: Array) -> Array:
    """The array itself, or a host copy of a GPU array."""
    return array if is_host(array) else array.get()


def copy_to(array: Array, device: Device) -> Array:
    """A copy of any array in the memory of `device`."""
    if not device.is_cuda:
        return np.array(array, order="K") if is_host(array) else array.get()
    check_available(device)
    with gpu(device):
        return _cupy().array(array)


def place(array: Array, device: Device) -> Array:
    """The array itself if `device` can use it as it is, else a copy that it can."""
    if is_host(array):
        return copy_to(array, device) if device.is_cuda else array
    return array if device.is_cuda and array.device.id == device.index else copy_to(array, device)


def address(array: Array) -> int:
    return array.__array_interface__["data"][0] if is_host(array) else array.data.ptr  # type: ignore[no-any-return]


def strided(array: Array, shape: tuple[int, ...], byte_strides: list[int]) -> Array:
    """`as_strided`, which NumPy does not dispatch."""
    tricks = np.lib.stride_tricks if is_host(array) else _cupy().lib.stride_tricks
    return tricks.as_strided(array, shape, tuple(byte_strides))
