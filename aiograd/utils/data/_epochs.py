"""A loader's iterators: one epoch each, sharing nothing with any other."""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import sys
import threading
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from aiograd._scheduler import as_failure, outlast_cancels, raise_as_it_is, running_loop
from aiograd.utils.data._datasets import is_async_stream
from aiograd.utils.data._reading import Failure, Keys, Reader
from aiograd.utils.data._samplers import draw_seed
from aiograd.utils.data._samples import END
from aiograd.utils.data._workers import Awaiter, LoopWorker, StreamWorker, Worker

if TYPE_CHECKING:
    from aiograd.utils.data._loader import DataLoader

W = TypeVar("W", bound=Worker)
_GRACE_SECONDS = 1.0  # for stopped threads to end; one that is blocked for longer ends when its call returns


class _Epoch:
    """Every kind takes the same random numbers at its start, so a seed gives each the same order."""

    _is_over = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._numbers = loader, itertools.count()
        sampler = loader._index_sampler()
        self._keys = None if sampler is None else Keys(sampler, loader._is_batched)
        self._seed = draw_seed(loader.generator)

    def __len__(self) -> int:
        return len(self._loader)


def _delivered(outcome: Any, end: type[Exception]) -> Any:
    if outcome is END:
        raise end
    if isinstance(outcome, Failure):
        outcome.throw()
    return outcome


class InlineEpoch(_Epoch):
    """Makes each batch when it is asked for, on the caller's thread."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._reader = Reader(loader, self._keys)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._is_over:
            raise StopIteration
        number = next(self._numbers)
        try:
            outcome = self._reader.read_without_loop(number)
        except StopIteration as error:
            raise as_failure(error) from error
        finally:
            if self._keys is not None:
                self._keys.release(number)
        return _delivered(outcome, StopIteration)

    def close(self) -> None:
        """End the epoch now."""
        self._is_over = True
        self._reader.close()


class _Prefetching(_Epoch, Generic[W]):
    """A worker is asked for a further batch when one of its own is delivered, which bounds the prefetching.

    Workers do not refer to the iterator, so it is finalized, and stops them, as soon as a loop is left. An error, a
    timeout or a cancel stops them too. If the iterator is used again, new ones take up the batches not yet delivered.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._workers: list[W] = []
        self._pending: dict[Any, tuple[int, W]] = {}  # by future, the oldest first
        self._undelivered: deque[int] = deque()
        super().__init__(loader)

    def _new_worker(self, reader: Reader) -> W:
        raise NotImplementedError

    def _candidates(self) -> list[Any]:
        """The futures of which the first to finish is the next to be delivered; none at the end."""
        if not (self._workers or self._is_over):
            ids = range(self._loader.num_workers) or [None]
            for reader in [Reader(self._loader, self._keys, worker, self._seed) for worker in ids]:
                self._workers.append(self._new_worker(reader))
            for worker in self._workers * self._loader._batches_ahead():
                self._request(worker)
        return list(itertools.islice(self._pending, 1 if self._loader.in_order else None))

    def _request(self, worker: W) -> None:
        number = self._undelivered.popleft() if self._undelivered else next(self._numbers)
        self._pending[worker.request(number)] = number, worker

    def _take(self, done: Collection[Any]) -> Any:
        """`END` here means only that one worker has no more."""
        if not done:
            raise RuntimeError(
                f"DataLoader timed out: no batch came within timeout={self._loader.timeout} seconds; "
                "raise that, or see what the dataset is waiting for"
            )
        future = next(each for each in self._pending if each in done)
        number, worker = self._pending.pop(future)
        outcome = Failure(asyncio.CancelledError()) if future.cancelled() else future.result()
        had_key = self._keys is not None and self._keys.release(number)
        if isinstance(outcome, Failure):
            self._is_over = not had_key
        elif outcome is END:
            self._is_over = not self._pending
        else:
            self._request(worker)
        return outcome

    def _stop(self) -> list[W]:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.stop()
        self._undelivered.extendleft(reversed([number for number, _ in self._pending.values()]))
        self._pending.clear()
        self._is_over = self._is_over or not workers or self._keys is None  # a stream cannot be taken up again
        return workers


class ThreadedEpoch(_Prefetching[Worker]):
    """For `for` with workers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._turn = threading.Lock()
        super().__init__(loader)

    def _new_worker(self, reader: Reader) -> Worker:
        return Worker(reader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._turn:
            outcome, timeout = END, self._loader.timeout or None
            try:
                while outcome is END and (futures := self._candidates()):
                    outcome = self._take(concurrent.futures.wait(futures, timeout, "FIRST_COMPLETED").done)
            except BaseException:
                self._stop()
                raise
            if outcome is END or isinstance(outcome, Failure):
                self._unwind()
        return _delivered(outcome, StopIteration)

    def _unwind(self) -> None:
        others = [worker for worker in self._stop() if worker.thread is not threading.current_thread()]
        if others and not sys.is_finalizing():
            concurrent.futures.wait([worker.ended for worker in others], _GRACE_SECONDS)
            _join_ended(others)

    def close(self) -> None:
        """End the epoch now. Dropping the iterator does the same."""
        with self._turn:
            self._is_over = True
            self._unwind()

    __del__ = close


def _join_ended(workers: Collection[Worker]) -> None:
    for worker in workers:
        if worker.ended.done():
            worker.thread.join()


class AsyncEpoch(_Prefetching[LoopWorker]):
    """For `async for`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._turn, self._awaiter = asyncio.Lock(), Awaiter(loader.max_in_flight)
        super().__init__(loader)

    def _new_worker(self, reader: Reader) -> LoopWorker:
        return (StreamWorker if is_async_stream(reader.dataset) else LoopWorker)(reader, self._awaiter)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        running_loop("DataLoader")
        async with self._turn:
            outcome, timeout = END, self._loader.timeout or None
            try:
                while outcome is END and (futures := self._candidates()):
                    done, _ = await asyncio.wait(futures, timeout=timeout, return_when="FIRST_COMPLETED")
                    outcome = self._take(done)
            except (Exception, asyncio.CancelledError) as error:
                await self._unwind(0, error if isinstance(error, asyncio.CancelledError) else None)
                raise
            if outcome is END or isinstance(outcome, Failure):
                await self._unwind(_GRACE_SECONDS)
        return _delivered(outcome, StopAsyncIteration)

    async def _unwind(self, grace: float, cancel: asyncio.CancelledError | None = None) -> None:
        workers = self._stop()
        tasks = [task for worker in workers for task in worker.tasks]
        cancel = await outlast_cancels(lambda: all(task.done() for task in tasks), lambda: asyncio.wait(tasks), cancel)
        if cancel is not None:
            raise_as_it_is(cancel)
        if workers and grace:
            ends = [asyncio.wrap_future(worker.ended) for worker in workers]
            try:
                await asyncio.wait(ends, timeout=grace)
            finally:
                for end in ends:  # or a late thread would call on a loop that may be closed
                    end.cancel()
            _join_ended(workers)

    async def aclose(self) -> None:
        """End the epoch now, and wait until the workers have unwound. Dropping the iterator ends it without waiting."""
        async with self._turn:
            self._is_over = True
            await self._unwind(_GRACE_SECONDS)

    def __del__(self) -> None:
        self._stop()
