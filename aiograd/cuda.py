"""NVIDIA GPUs, through CuPy (the extra `cuda`)."""

from __future__ import annotations

from aiograd._tensor.values import as_gpu
from aiograd._values import memory as _memory
from aiograd._values.devices import DeviceLike

__all__ = ["device_count", "is_available", "synchronize"]


def device_count() -> int:
    """How many GPUs can be used; 0 without CuPy."""
    try:
        return _memory.gpu_count()
    except RuntimeError:
        return 0


def is_available() -> bool:
    """Whether CuPy is installed and finds a GPU."""
    return device_count() > 0


def synchronize(device: DeviceLike | int | None = "cuda") -> None:
    """Block until the GPU has done all that was launched on it. In a service, call it through `offload`."""
    chosen = as_gpu("synchronize", device)
    _memory.check_available(chosen)
    _memory.finish(chosen)
