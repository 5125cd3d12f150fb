"""The orders in which a loader takes indices."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from aiograd._ops.core.generator import Generator
from aiograd._ops.factories import as_tensor
from aiograd._ops.random import multinomial, randint, randperm
from aiograd._tensor import Tensor
from aiograd._values.dtypes import float64

T_co = TypeVar("T_co", covariant=True)
_LISTED_AT_ONCE = 4096  # making a list holds the GIL


def checked_count(owner: object, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{type(owner).__name__}: {name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def checked_flag(owner: object, name: str, value: Any, error: type[Exception] = ValueError) -> bool:
    if not isinstance(value, bool):
        raise error(f"{type(owner).__name__}: {name} must be True or False, got {value!r}")
    return value


def draw_seed(generator: Generator | None) -> int:
    return int(randint(2**62, (), generator=generator))


def _own_stream(generator: Generator | None) -> Generator:
    """An epoch takes one number at its start, so that its order owes nothing to how far a loader reads ahead."""
    return Generator().manual_seed(draw_seed(generator))


def _numbers(indices: Tensor) -> Iterator[int]:
    for start in range(0, len(indices), _LISTED_AT_ONCE):
        yield from indices[start : start + _LISTED_AT_ONCE].tolist()


def _shuffled(size: int, stream: Generator) -> Iterator[int]:
    yield from _numbers(randperm(size, generator=stream))


class Sampler(Generic[T_co]):
    """An order of indices. Define `__iter__`, and `__len__` if the loader is to have a length."""

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__ method; define one")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Random indices, by default as many as there are. Without `replacement`, all come before any recurs."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self._num_samples, self.generator = data_source, num_samples, generator
        self.replacement = checked_flag(self, "replacement", replacement, TypeError)
        checked_count(self, "the length of the dataset" if num_samples is None else "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        """How many indices an epoch has."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size = checked_count(self, "the length of the dataset", len(self.data_source))
        return itertools.islice(self._endless(size, _own_stream(self.generator)), self.num_samples)

    def _endless(self, size: int, stream: Generator) -> Iterator[int]:
        while True:
            if self.replacement:
                yield from _numbers(randint(size, (_LISTED_AT_ONCE,), generator=stream))
            else:
                yield from _shuffled(size, stream)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """These indices, in random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[position] for position in _shuffled(len(self.indices), _own_stream(self.generator)))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn in proportion to its weight."""

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.num_samples = checked_count(self, "num_samples", num_samples)
        self.replacement = checked_flag(self, "replacement", replacement)
        self.weights, self.generator = as_tensor(weights, dtype=float64), generator
        if self.weights.ndim != 1:
            raise ValueError(f"WeightedRandomSampler: weights must be a vector, got shape {tuple(self.weights.shape)}")

    def __iter__(self) -> Iterator[int]:
        return self._drawn(_own_stream(self.generator))

    def _drawn(self, stream: Generator) -> Iterator[int]:
        yield from _numbers(multinomial(self.weights, self.num_samples, self.replacement, generator=stream))

    def __len__(self) -> int:
        return self.num_samples


def batch_count(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's indices, in lists of `batch_size`. The last may be shorter, unless `drop_last`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = checked_count(self, "batch_size", batch_size)
        self.drop_last = checked_flag(self, "drop_last", drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        return self._batches(iter(self.sampler))

    def _batches(self, indices: Iterator[Any]) -> Iterator[list[Any]]:
        while len(batch := list(itertools.islice(indices, self.batch_size))) == self.batch_size:
            yield batch
        if batch and not self.drop_last:
            yield batch

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]
