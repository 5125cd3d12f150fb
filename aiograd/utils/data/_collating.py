"""From samples to a batch of tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from aiograd._ops.copies import stack
from aiograd._ops.core.conversion import is_column
from aiograd._ops.factories import as_tensor, tensor
from aiograd._tensor import Tensor
from aiograd._values.dtypes import float64


def _mapping_like(model: Mapping[Any, Any], values: dict[Any, Any]) -> Any:
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(values)  # type: ignore[call-arg]
        made = copy.copy(model)  # which keeps what else it has, such as a default
        made.update(values)
        return made
    except TypeError:
        return values


def _sequence_like(model: Sequence[Any], values: list[Any]) -> Any:
    """As in PyTorch, a plain tuple becomes a list."""
    if isinstance(model, tuple):
        return type(model)(*values) if hasattr(model, "_fields") else values
    try:
        if not isinstance(model, MutableSequence):
            return type(model)(values)  # type: ignore[call-arg]
        made = copy.copy(model)
        for position, value in enumerate(values):
            made[position] = value
        return made
    except TypeError:
        return values


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def default_convert(data: Any) -> Any:
    """One sample, with its NumPy arrays and NumPy numbers as tensors."""
    if _is_numeric_array(data):
        return as_tensor(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(value) for value in data])
    return data


def _check_alike(what: str, found: list[Any]) -> None:
    for position, each in enumerate(found):
        if each != found[0]:
            raise RuntimeError(
                f"default_collate: sample 0 has {what} {found[0]}, but sample {position} has {each}; "
                "make them alike, or pass a collate_fn that does"
            )


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first dimension, field by field through dicts, tuples and lists.

    Tensors, arrays, columns and numbers become tensors, Python's floats as float64. Strings stay a sequence.
    """
    if not len(batch):
        raise IndexError("default_collate: the batch is empty; pass at least one sample")
    first = batch[0]
    if isinstance(first, Tensor) or is_column(first) or (isinstance(first, np.ndarray) and _is_numeric_array(first)):
        tensors = [each if isinstance(each, Tensor) else as_tensor(each) for each in batch]
        _check_alike("shape", [each._data.shape for each in tensors])
        return stack(tensors)
    if isinstance(first, int | float) or _is_numeric_array(first):
        return tensor(list(batch), dtype=float64 if isinstance(first, float) else None)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return _mapping_like(first, {key: default_collate([each[key] for each in batch]) for key in first})
    if isinstance(first, Sequence):
        _check_alike("length", [len(each) for each in batch])
        return _sequence_like(first, [default_collate(field) for field in zip(*batch)])
    found = f"an array of {first.dtype}" if isinstance(first, np.ndarray) else type(first).__name__
    raise TypeError(
        f"default_collate: a sample holds tensors, arrays, numbers or strings, in dicts, tuples or lists; got {found}. "
        "Convert it in the dataset, or pass a collate_fn"
    )
