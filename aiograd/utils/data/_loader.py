"""`DataLoader`: its settings, and which kind of iterator serves them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from aiograd._ops.core.generator import Generator
from aiograd._values.routines import is_async
from aiograd.utils.data._collating import default_collate, default_convert
from aiograd.utils.data._datasets import is_stream
from aiograd.utils.data._epochs import AsyncEpoch, InlineEpoch, ThreadedEpoch
from aiograd.utils.data._samplers import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    batch_count,
    checked_count,
    checked_flag,
)

T_co = TypeVar("T_co", covariant=True)
_FIXED = ("dataset", "batch_size", "drop_last", "sampler", "batch_sampler")  # which were derived from each other
_BATCHES_AHEAD = 2


def _refuse(reason: str, **given: object) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise ValueError(f"DataLoader: {reason}; leave out {' and '.join(names)}")


class DataLoader(Generic[T_co]):
    """Batches of a dataset, for `for` and `async for`. Workers are threads, not processes.

    Under `async for` batches are always prefetched, and the dataset's `def` code and `collate_fn` run off the loop.
    Leaving the loop in any way stops the prefetching. Any number of tasks may iterate at once.

    Args:
        batch_size: with None, each sample comes alone.
        num_workers: threads, which help where loading waits or releases the GIL. With 0, `for` loads on the calling
            thread, and `async for` on one other.
        timeout: seconds to wait for a batch before a `RuntimeError`; 0 for no limit.
        worker_init_fn: called with its number on each worker's thread, in every epoch.
        generator: seeds the shuffle and `get_worker_info().seed`.
        prefetch_factor: how many batches each worker may be ahead; 2 by default.
        in_order: with False, batches come as they get ready.
        max_in_flight: how many samples of an async dataset one iterator awaits at once.
        pin_memory, pin_memory_device, multiprocessing_context, persistent_workers: accepted, and change nothing.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: object = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        max_in_flight: int = 64,
    ) -> None:
        self.num_workers = checked_count(self, "num_workers", num_workers, least=0)
        self.max_in_flight = checked_count(self, "max_in_flight", max_in_flight)
        if not timeout >= 0:
            raise ValueError(f"DataLoader: timeout must be 0, for no limit, or more seconds; got {timeout}")
        if not num_workers:
            _refuse(
                "with num_workers=0 there are no workers to set up",
                prefetch_factor=prefetch_factor is not None,
                persistent_workers=persistent_workers,
                multiprocessing_context=multiprocessing_context,
            )
        else:
            prefetch_factor = _BATCHES_AHEAD if prefetch_factor is None else prefetch_factor
            checked_count(self, "prefetch_factor", prefetch_factor)
        for name, function in (("collate_fn", collate_fn), ("worker_init_fn", worker_init_fn)):
            if function is not None and (not callable(function) or is_async(function)):
                raise TypeError(f"DataLoader: {name} runs on a thread, so it must be a plain def; got {function!r}")
        if not isinstance(generator, Generator | None):
            raise TypeError(f"DataLoader: generator must be an aiograd.Generator, got {type(generator).__name__}")
        self.dataset, self.generator = dataset, generator
        self._set_batching(batch_size, bool(shuffle), sampler, batch_sampler, drop_last)
        default = default_collate if self._is_batched else default_convert
        self.collate_fn: Callable[[Any], Any] = default if collate_fn is None else collate_fn
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.prefetch_factor, self.in_order = prefetch_factor, in_order
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.multiprocessing_context, self.persistent_workers = multiprocessing_context, persistent_workers

    def _set_batching(
        self,
        batch_size: int | None,
        shuffle: bool,
        sampler: Iterable[Any] | None,
        batch_sampler: Iterable[Iterable[Any]] | None,
        drop_last: bool,
    ) -> None:
        dataset, orders = self.dataset, {"shuffle": shuffle, "sampler": sampler is not None}
        if is_stream(dataset):
            _refuse("an IterableDataset has its own order", **orders, batch_sampler=batch_sampler is not None)
        elif not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__getitems__"):
            raise TypeError(
                f"DataLoader: a dataset has __getitem__, __iter__ or __aiter__; got {type(dataset).__name__}"
            )
        if batch_sampler is not None:
            _refuse("batch_sampler decides the batches", **orders, batch_size=batch_size != 1, drop_last=drop_last)
            batch_size = None
        elif batch_size is None:
            _refuse("with batch_size=None there are no batches to drop", drop_last=drop_last)
        else:
            batch_size = checked_count(self, "batch_size", batch_size)
        if sampler is not None:
            _refuse("sampler decides the order", shuffle=shuffle)
        elif not is_stream(dataset):
            sampler = RandomSampler(dataset, generator=self.generator) if shuffle else SequentialSampler(dataset)
        self.drop_last = checked_flag(self, "drop_last", drop_last)
        if sampler is not None and batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.batch_size, self.sampler, self.batch_sampler = batch_size, sampler, batch_sampler
        self._is_batched = batch_size is not None or batch_sampler is not None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_is_batched" in vars(self):
            raise ValueError(f"DataLoader: {name} cannot be changed; make another loader")
        super().__setattr__(name, value)

    def _index_sampler(self) -> Iterable[Any] | None:
        """What gives a key for each batch; None for a stream."""
        return self.batch_sampler if self._is_batched else self.sampler

    def _batches_ahead(self) -> int:
        return self.prefetch_factor or _BATCHES_AHEAD

    def __len__(self) -> int:
        """The number of batches. For a stream it is what the dataset's own length suggests."""
        if (sampler := self._index_sampler()) is not None:
            return len(sampler)  # type: ignore[arg-type]
        return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)

    def __iter__(self) -> InlineEpoch | ThreadedEpoch:
        if self.num_workers:
            return ThreadedEpoch(self)
        if self.timeout:
            raise AssertionError(f"DataLoader: timeout={self.timeout} needs num_workers of 1 or more, or `async for`")
        return InlineEpoch(self)

    def __aiter__(self) -> AsyncEpoch:
        return AsyncEpoch(self)
