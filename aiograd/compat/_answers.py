"""True answers about the features that are never on, and decorators that have nothing to do."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

from aiograd import float32


def always(answer: Any, names: str) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), lambda *args, **kwargs: answer)


def unchanged(names: str) -> dict[str, Callable[..., Any]]:
    """Decorators, used bare or with options, that give the function back."""

    def decorator(function: Any = None, *args: Any, **options: Any) -> Any:
        return function if callable(function) else decorator

    return dict.fromkeys(names.split(), decorator)


class nothing(ContextDecorator):
    """A block that asks for a choice among kernels, or marks itself for a tool, and runs as it is."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


class autocast(nothing):
    """It can be turned off. On a device that is not available it is off anyway, as in PyTorch."""

    def __init__(self, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        if enabled and device_type == "cpu" and dtype != float32:
            raise NotImplementedError("aiograd, standing in for PyTorch, has no mixed precision; pass enabled=False")


class GradScaler:
    """One that is off: by request, or as in PyTorch because its device is not available."""

    def __init__(self, device: Any = "cuda", *args: Any, enabled: bool = True, **options: Any) -> None:
        if enabled and str(device) == "cpu":
            raise NotImplementedError("aiograd, standing in for PyTorch, does not scale losses; pass enabled=False")

    def scale(self, outputs: Any) -> Any:
        return outputs

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    def is_enabled(self) -> bool:
        return False

    def get_scale(self) -> float:
        return 1.0

    def state_dict(self) -> dict[str, Any]:
        return {}

    def update(self, *args: Any, **kwargs: Any) -> None:
        pass

    unscale_ = load_state_dict = update


def no_device() -> dict[str, Any]:
    """The module of a kind of accelerator, on a machine without one."""
    return {
        **always(False, "is_available is_initialized is_bf16_supported is_current_stream_capturing"),
        **always(0, "device_count"),
        **always(None, "empty_cache manual_seed manual_seed_all current_accelerator"),
    }


def check(condition: Any, message: Callable[[], str] | str | None = None, error: type = RuntimeError) -> None:
    if not condition:
        raise error(message() if callable(message) else message or "a condition that the model asserts is false")
