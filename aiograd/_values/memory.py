"""Host and GPU memory: the only module that knows CuPy. Everything else reaches it through NumPy's dispatch."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from aiograd._values.blanks import blank
from aiograd._values.devices import META, Device
from aiograd._values.dtypes import Array

_HOW_TO_INSTALL = "from aiograd's folder, run: pip install '.[cuda]', or '.[cuda13]' for CUDA 13"
_ANYWHERE = nullcontext()
_has_run_a_kernel = False


class HostArray:
    """The base of what stands for an array in host memory without being one of NumPy's."""


class Symbolic:
    """The base of an array without values, on which a kernel is traced. It mostly takes a GPU array's paths."""

    __slots__ = ()


_HOST_TYPES = (np.ndarray, np.generic, HostArray)


def _cupy() -> Any:
    return importlib.import_module("cupy")


def gpu_count() -> int:
    """Raises, saying which is missing, if there is no CuPy or no GPU."""
    try:
        cupy = _cupy()
    except ImportError as error:
        raise RuntimeError(f"CUDA needs CuPy, which is missing ({error}); {_HOW_TO_INSTALL}") from error
    try:
        count: int = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(f"CuPy is installed, but no GPU is usable ({error}); check the NVIDIA driver") from error
    if not count:
        raise RuntimeError("CuPy is installed, but it finds no GPU; check CUDA_VISIBLE_DEVICES, or use 'cpu'")
    return count


def try_kernel(index: int) -> None:
    """CuPy finds GPUs and copies to them with the driver alone, but compiles its kernels with the CUDA toolkit."""
    global _has_run_a_kernel
    cupy, _has_run_a_kernel = _cupy(), False
    try:
        with cupy.cuda.Device(index):
            cupy.negative(cupy.array(np.ones(1, np.float32)))
    except MemoryError:
        raise
    except Exception as error:
        raise RuntimeError(
            f"CuPy finds cuda:{index}, but cannot run a kernel on it ({error}); if the CUDA toolkit is missing, "
            f"{_HOW_TO_INSTALL}"
        ) from error
    _has_run_a_kernel = True


def check_available(device: Device) -> None:
    if device.is_cuda and (device.index or 0) >= (count := gpu_count()):
        raise RuntimeError(f"there is no GPU for device {device}; this machine has {count}, from cuda:0")


def gpu(device: Device) -> Any:
    """CuPy's handle of a device. As a context manager it makes the device current for this thread."""
    return _cupy().cuda.Device(device.index)


def run_on(device: Device, function: Callable[..., Any], *args: Any) -> Any:
    with gpu(device):
        return function(*args)


def current(device: Device) -> AbstractContextManager[Any]:
    """Kernels launched inside run on `device`, if it is a GPU."""
    return gpu(device) if device.is_cuda else _ANYWHERE


def calls_on(device: Device, call: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """`current` for a call given as a function and its arguments, with no Python code between the parts."""
    if not device.is_cuda:
        return [call]
    handle = gpu(device)
    return [(handle.__enter__,), call, (handle.__exit__, None, None, None)]


def finish(device: Device) -> None:
    """Wait for all that has been launched on a GPU. Never call it on a loop's thread."""
    gpu(device).synchronize()


def is_host(array: Array) -> bool:
    return isinstance(array, _HOST_TYPES)


def is_symbolic(array: Array) -> bool:
    return isinstance(array, Symbolic)


def is_gpu(array: Array) -> bool:
    return not isinstance(array, (*_HOST_TYPES, Symbolic))


def as_array(result: Array) -> Array:
    """NumPy turns 0-d results into scalars, which cannot be written to."""
    return np.asarray(result) if isinstance(result, np.generic) else result


def on_host(array: Array) -> Array:
    """The array itself, or a host copy of a GPU array."""
    return array if is_host(array) else array.get()


def copy_to(array: Array, device: Device) -> Array:
    """A copy of any array in the memory of `device`."""
    if device is META:
        return blank(array.shape, array.dtype)
    if not device.is_cuda:
        if device._off_host:
            raise RuntimeError(f"aiograd knows device {device} by name only; use 'cpu' or 'cuda'")
        if isinstance(array, HostArray):
            return array.copy()  # type: ignore[attr-defined]
        return np.array(array, order="K") if is_host(array) else array.get()
    check_available(device)
    if not _has_run_a_kernel:
        try_kernel(device.index or 0)
    if is_host(array) or array.device.id == device.index:
        return run_on(device, _cupy().array, array)
    # Two GPUs' streams are not ordered: the values must be there before the copy, and stay until it is over.
    array.device.synchronize()
    copy = run_on(device, _cupy().array, array)
    finish(device)
    return copy


def place(array: Array, device: Device) -> Array:
    """The array itself if `device` can use it as it is, else a copy that it can."""
    if is_host(array):
        return copy_to(array, device) if device._off_host else array
    return array if device.is_cuda and array.device.id == device.index else copy_to(array, device)


def current_for(array: Array) -> AbstractContextManager[Any]:
    """Kernels launched inside run where `array` is. CuPy launches on the current GPU, whatever it is given."""
    return _ANYWHERE if is_host(array) else array.device


def compute(function: Callable[..., Any], array: Array, *args: Any, **kwargs: Any) -> Any:
    """`function(array, ...)`, for code that launches a kernel outside an op."""
    if is_host(array):
        return function(array, *args, **kwargs)
    with array.device:
        return function(array, *args, **kwargs)


def extremes(array: Array) -> tuple[Any, Any]:
    """The least and the greatest element, as NumPy numbers. NaN if there is one."""
    if is_host(array):
        return array.min(), array.max()
    if is_symbolic(array):
        return array.extremes()  # type: ignore[no-any-return]
    with array.device:
        least, greatest = on_host(np.stack([array.min(), array.max()]))
    return least, greatest


def write_array(target: Array, values: Array) -> None:
    """`target[...] = values`, wherever the two are."""
    if is_host(target):
        target[...] = on_host(values)
        return
    with target.device:
        values = place(values, Device("cuda", target.device.id))
        # Between like layouts CuPy calls `cudaMemcpyAsync`, whose result is undefined if they overlap.
        target[...] = values.copy() if np.may_share_memory(target, values) else values


def gpu_ufunc(ufunc: np.ufunc) -> Any:
    """CuPy's own form of a ufunc. Through NumPy's dispatch, its `at` takes no tuple of indices."""
    return getattr(_cupy(), ufunc.__name__)


def raising_linalg_errors(array: Array) -> AbstractContextManager[Any]:
    """Unasked, CuPy returns garbage for a singular matrix, because looking at the status waits for the GPU."""
    return _ANYWHERE if is_host(array) else importlib.import_module("cupyx").errstate(linalg="raise")


def owner_of(array: Array) -> Array:
    """The array at the end of a chain of NumPy views."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def address(array: Array) -> int:
    return array.__array_interface__["data"][0] if is_host(array) else array.data.ptr  # type: ignore[no-any-return]


def strided(array: Array, shape: tuple[int, ...], byte_strides: Sequence[int]) -> Array:
    """`as_strided`, which NumPy does not dispatch."""
    if is_symbolic(array):
        return array.strided(shape, byte_strides)
    if is_host(array):
        return np.lib.stride_tricks.as_strided(array, shape, tuple(byte_strides))
    # Who shares memory is told from `base` and from reference counts. CuPy's result has no `base`, and does not refer
    # to `array`, so each of the two would pass for the only one on its memory.
    laid = _cupy().lib.stride_tricks.as_strided(array, shape, tuple(byte_strides))
    weakref.finalize(laid, id, array).atexit = False
    return laid.view()
