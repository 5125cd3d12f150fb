"""What the constructors of layers share: making weights and checking settings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypedDict

from aiograd._ops.factories import empty
from aiograd._tensor import Tensor
from aiograd._values.devices import DeviceLike
from aiograd._values.dtypes import DTypeLike
from aiograd.nn import init
from aiograd.nn._module import Module
from aiograd.nn.parameter import Parameter


class Placement(TypedDict, total=False):
    """The keywords of every layer that has weights."""

    device: DeviceLike | None
    dtype: DTypeLike | None


def add_weight(layer: Module, name: str, shape: Iterable[int], placement: Placement, wanted: bool = True) -> None:
    """Register a parameter whose values are still to be set, or None in its place."""
    check_placement(layer, placement)
    layer.register_parameter(name, Parameter(empty(tuple(shape), **placement)) if wanted else None)


def fill_uniform(fan: int, *tensors: Tensor | None) -> None:
    """The default for weights and biases: uniform within one over the root of `fan`."""
    bound = 1 / math.sqrt(fan) if fan else 0
    for tensor in tensors:
        if tensor is not None:
            init.uniform_(tensor, -bound, bound)


def fill_constant(value: float, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            init.constant_(tensor, value)


def check_placement(layer: Module, placement: Placement) -> None:
    """A misspelt keyword of the layer ends up in `placement`."""
    if unknown := placement.keys() - Placement.__optional_keys__:
        raise TypeError(f"{type(layer).__name__}: unexpected keyword {min(unknown)!r}; see its signature for the names")


def check_choice(layer: Module, name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{type(layer).__name__}: {name} must be one of {list(choices)}, got {value!r}")


def check_probability(layer: Module, name: str, value: float) -> float:
    if isinstance(value, bool) or not 0 <= value <= 1:
        raise ValueError(f"{type(layer).__name__}: {name} is a probability, from 0 to 1, got {value}")
    return value
