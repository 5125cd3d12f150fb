"""Datasets, and those that are made of others."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

from aiograd._ops.core.generator import Generator, default_generator
from aiograd._ops.random import randperm
from aiograd._scheduler import offload
from aiograd._tensor import Tensor
from aiograd.utils.data._samples import END, collected, combined, one_by_one, opened, samples_at

T_co = TypeVar("T_co", covariant=True)


class Dataset(Generic[T_co]):
    """Samples by index. Define `__getitem__` and `__len__`, and perhaps `__getitems__(indices)` for a whole batch.

    `__getitem__` and `__getitems__` may be `async def`; then load it with `async for`.
    """

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no __getitem__ method; define one")

    def __add__(self, other: Any) -> Dataset[Any]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T_co]):
    """A stream of samples. Define `__iter__`, or `__aiter__` to load it with `async for`.

    Each worker of a loader goes through a shallow copy of it, and picks its share by `get_worker_info()`.
    """

    def __iter__(self) -> Iterator[T_co]:
        if hasattr(self, "__aiter__"):
            raise needs_async_for(self)
        raise NotImplementedError(f"{type(self).__name__} has neither __iter__ nor __aiter__; define one")

    def __add__(self, other: Any) -> Dataset[Any]:
        return ChainDataset([self, other])


def needs_async_for(dataset: object) -> TypeError:
    return TypeError(f"the samples of this {type(dataset).__name__} must be awaited; use `async for`, not `for`")


def is_stream(dataset: object) -> bool:
    iterates = hasattr(dataset, "__iter__") or hasattr(dataset, "__aiter__")
    return isinstance(dataset, IterableDataset) or (iterates and not hasattr(dataset, "__getitem__"))


def is_async_stream(dataset: object) -> bool:
    if isinstance(dataset, ChainDataset) and type(dataset).__aiter__ is ChainDataset.__aiter__:
        return any(map(is_async_stream, dataset.datasets))
    return is_stream(dataset) and hasattr(dataset, "__aiter__")


def _check_one_length(owner: object, parts: Iterable[Any], error: type[Exception]) -> int:
    lengths = [len(part) for part in parts]
    if len(set(lengths)) != 1:
        raise error(f"{type(owner).__name__}: expected one or more parts of the same length, got lengths {lengths}")
    return lengths[0]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Each sample is a tuple of one row from each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        _check_one_length(self, tensors, AssertionError)
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[T_co]):
    """Each sample is a tuple of one from each dataset, or a dict if they are given by keyword."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args and kwargs:
            raise ValueError(f"StackDataset: got datasets both by position and as {list(kwargs)}; use only one way")
        self.datasets: tuple[Any, ...] | dict[str, Any] = args or kwargs
        self._length = _check_one_length(self, self._parts(), ValueError)

    def _parts(self) -> Iterable[Any]:
        return self.datasets.values() if isinstance(self.datasets, dict) else self.datasets

    def _sample(self, fields: list[Any]) -> Any:
        return dict(zip(self.datasets, fields)) if isinstance(self.datasets, dict) else tuple(fields)

    def __getitem__(self, index: Any) -> Any:
        return combined(self._sample, collected(part[index] for part in self._parts()))

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if type(self).__getitem__ is not StackDataset.__getitem__:
            return one_by_one(self, indices)

        def samples(columns: list[Any]) -> list[Any]:
            if (counts := [len(column) for column in columns]) != [len(indices)] * len(columns):
                raise ValueError(f"StackDataset: for {len(indices)} indices, the parts gave {counts} samples")
            return [combined(self._sample, list(fields)) for fields in zip(*columns)]

        return combined(samples, collected(samples_at(part, indices) for part in self._parts()))

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[T_co]):
    """Datasets with indices, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise AssertionError("ConcatDataset: the list of datasets is empty; pass at least one")
        for dataset in filter(is_stream, self.datasets):
            raise AssertionError(f"ConcatDataset: {type(dataset).__name__} has no indices; use ChainDataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            error = ValueError if index < 0 else IndexError
            raise error(f"ConcatDataset: index {index} is out of range for {len(self)} samples")
        index = index % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - self.cumulative_sizes[part - 1] if part else index]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """Streams, one after another. Sync and async ones may be mixed."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        for dataset in itertools.filterfalse(is_stream, self.datasets):
            raise AssertionError(f"ChainDataset: {type(dataset).__name__} is no IterableDataset; use ConcatDataset")

    def __iter__(self) -> Iterator[Any]:
        for dataset in self.datasets:
            yield from dataset

    async def __aiter__(self) -> AsyncIterator[Any]:
        for dataset in self.datasets:
            if hasattr(dataset, "__aiter__"):
                async with opened(dataset) as samples:
                    async for sample in samples:
                        yield sample
            else:
                iterator = await offload(iter, dataset)
                while (sample := await offload(next, iterator, END)) is not END:
                    yield sample

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def __copy__(self) -> Self:
        """A worker's copy needs streams of its own."""
        made = object.__new__(type(self))
        vars(made).update(vars(self), datasets=[copy.copy(dataset) for dataset in self.datasets])
        return made


class Subset(Dataset[T_co]):
    """The samples of a dataset at some indices."""

    def __init__(self, dataset: Any, indices: Sequence[Any]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[[self.indices[each] for each in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return one_by_one(self, indices)
        return samples_at(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = default_generator
) -> list[Subset[Any]]:
    """Deal a dataset at random into subsets of these lengths, or of these fractions if they add up to 1.

    What rounding the fractions down leaves over goes to the first subsets, one sample each.
    """
    total = len(dataset)
    if math.isclose(sum(lengths), 1) and all(0 <= length <= 1 for length in lengths):
        counts = [math.floor(total * fraction) for fraction in lengths]
        for extra in range(total - sum(counts)):
            counts[extra % len(counts)] += 1
    elif sum(lengths) == total and all(length >= 0 and length == int(length) for length in lengths):
        counts = [int(length) for length in lengths]
    else:
        raise ValueError(
            f"random_split: lengths must be counts that add up to {total}, or fractions that add up to 1; got {lengths}"
        )
    order = randperm(total, generator=generator).tolist()
    return [Subset(dataset, order[end - count : end]) for count, end in zip(counts, itertools.accumulate(counts))]
