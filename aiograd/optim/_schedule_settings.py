"""Checking and reading the settings that several schedules have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral

from aiograd.optim._optimizer import Optimizer


def check_optimizer(op: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{op}: expected an aiograd.optim.Optimizer, got {type(optimizer).__name__}")


def check_positive(op: str, name: str, value: int) -> int:
    if not value > 0:
        raise ValueError(f"{op}: {name} must be above 0, got {value}")
    return value


def for_each_group(op: str, name: str, value: float | Sequence[float], optimizer: Optimizer) -> list[float]:
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{op}: {name} has {len(values)} values for {groups} groups; give one number, or one for each")
    return values


def check_strategy(op: str, strategy: str) -> str:
    if strategy not in ("cos", "linear"):
        raise ValueError(f"{op}: anneal_strategy must be 'cos' or 'linear', got {strategy!r}")
    return strategy


def eased(strategy: str, done: float) -> float:
    """The share of the way that lies behind, once that share of the time is `done`."""
    return done if strategy == "linear" else (1 - math.cos(math.pi * done)) / 2


def check_count(op: str, name: str, value: int | None, least: int = 1) -> int:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{op}: {name} must be an integer of {least} or more, got {value!r}")
    return int(value)
