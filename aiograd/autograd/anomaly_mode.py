"""Anomaly mode: remember where each node was made, and fail on the first NaN gradient."""

from __future__ import annotations

from aiograd._values.mode import current_mode
from aiograd._values.mode_switch import ImmediateSwitch, ModeSwitch
from aiograd.autograd._arguments import checked_flag

__all__ = ["detect_anomaly", "is_anomaly_check_nan_enabled", "is_anomaly_enabled", "set_detect_anomaly"]


def is_anomaly_enabled() -> bool:
    """Whether this task is in anomaly mode."""
    return current_mode().anomaly


def is_anomaly_check_nan_enabled() -> bool:
    """Whether anomaly mode, when on, looks for NaN."""
    return current_mode().check_nan


class detect_anomaly(ModeSwitch):
    """Inside, a failing node's error shows the forward call that made it, and a NaN gradient is an error."""

    def __init__(self, check_nan: bool = True) -> None:
        super().__init__(anomaly=True, check_nan=check_nan)


class set_detect_anomaly(ImmediateSwitch):
    """Turn anomaly mode on or off: at once when called, or for a block or a function."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        super().__init__(anomaly=checked_flag(mode, "set_detect_anomaly", "mode"), check_nan=check_nan)
