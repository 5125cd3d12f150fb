"""From single examples to a batch, and from a batch's output back to rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from aiograd._ops.factories import tensor
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU, Device
from aiograd.autograd._nested import leaves_of, replace_leaves
from aiograd.nn import Module
from aiograd.nn.utils.rnn import PackedSequence

Collate: TypeAlias = Callable[[list[Any]], Any]
Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def stacked(values: Sequence[Any], device: Device, what: str) -> Any:
    """One tensor with a row for each value; for tuples and dicts, one for each of their entries."""
    first = values[0]
    if first is None and all(value is None for value in values):
        return None
    if isinstance(first, tuple) and all(isinstance(value, tuple) and len(value) == len(first) for value in values):
        return tuple(stacked(column, device, what) for column in zip(*values))
    if isinstance(first, Mapping) and all(
        isinstance(value, Mapping) and value.keys() == first.keys() for value in values
    ):
        return {key: stacked([value[key] for value in values], device, what) for key in first}
    kinds = set(map(type, values))
    if any(issubclass(kind, tuple | Mapping) for kind in kinds):
        raise TypeError(
            f"Learner: the {what} of one batch are not all tuples of one length, or dicts with the same keys"
        )
    if kinds == {np.ndarray} and len({(value.dtype, value.shape) for value in values}) == 1:
        return tensor(np.array(values), device=device)  # much quicker than looking at each
    return tensor(list(values), device=device)


def device_of(model: Module) -> Device:
    return next((parameter.device for parameter in model.parameters()), CPU)


def arguments_for(inputs: list[Any], collate: Collate | None, device: Device) -> Arguments:
    batch = stacked(inputs, device, "inputs") if collate is None else collate(inputs)
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return batch if isinstance(batch, tuple) and not isinstance(batch, PackedSequence) else (batch,), {}


def rows_of(output: Any, count: int) -> list[Any]:
    """Each row on memory of its own, in the structure of the output."""
    shapes = [tuple(each.shape) for each in leaves_of(output)]
    if not shapes or any(shape[:1] != (count,) for shape in shapes):
        raise RuntimeError(
            f"Learner.predict: for {count} inputs the model gave {shapes or type(output).__name__}; "
            "it must give tensors with a row for each"
        )

    def row(at: int) -> Any:
        def take(whole: Tensor) -> Tensor:
            return whole[at].clone()

        return replace_leaves(output, take)

    return list(map(row, range(count)))
