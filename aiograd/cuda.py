"""NVIDIA GPUs, through CuPy (the extra `cuda`, or `cuda13` for CUDA 13)."""

from __future__ import annotations

from aiograd._tensor.values import as_gpu
from aiograd._values import memory as _memory
from aiograd._values.devices import DeviceLike

__all__ = ["device_count", "is_available", "synchronize"]


def device_count() -> int:
    """How many GPUs can be used; 0 without CuPy, or without the CUDA toolkit that it needs."""
    try:
        count = _memory.gpu_count()
    except RuntimeError:
        return 0
    return count if any(map(_runs_kernels, range(count))) else 0


def _runs_kernels(index: int) -> bool:
    try:
        _memory.try_kernel(index)
    except (RuntimeError, MemoryError):
        return False
    return True


def is_available() -> bool:
    """Whether CuPy is installed and can run a kernel on a GPU. The first call compiles one, and starts CUDA."""
    return device_count() > 0


def synchronize(device: DeviceLike | int | None = "cuda") -> None:
    """Block until the GPU has done all that was launched on it. In a service, call it through `offload`."""
    chosen = as_gpu("synchronize", device)
    _memory.check_available(chosen)
    _memory.finish(chosen)
