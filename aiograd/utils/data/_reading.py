"""Making one batch, on whichever thread. Batches are asked for by number, so any thread makes the same one."""

from __future__ import annotations

import copy
import inspect
import itertools
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from aiograd._scheduler import as_failure, raise_as_it_is
from aiograd._values.interrupt import uninterrupted
from aiograd.utils.data._datasets import needs_async_for
from aiograd.utils.data._samples import END, collected, discard, samples_at

if TYPE_CHECKING:
    from aiograd.utils.data._loader import DataLoader


class WorkerInfo(NamedTuple):
    """What `get_worker_info` returns."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


worker_info: ContextVar[WorkerInfo | None] = ContextVar("aiograd.worker_info", default=None)


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and `dataset`. Anywhere else, None."""
    return worker_info.get()


class Failure:
    """An error in the place of a batch. It travels as a value, since futures alter some errors and log others."""

    def __init__(self, error: BaseException) -> None:
        self._error = [as_failure(error)]

    def throw(self) -> NoReturn:
        raise_as_it_is(self._error.pop())  # and let go of it, or its traceback would hold a cycle


class Unfinished:
    """A batch whose samples must be awaited before they are collated: each of them, or first their list."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples


class Keys:
    """The sampler's answer for each batch number, drawn in order whichever worker asks first."""

    def __init__(self, sampler: Iterable[Any], is_batched: bool) -> None:
        self._undrawn: Iterator[Any] | None = map(list, sampler) if is_batched else iter(sampler)
        self._drawn: dict[int, Any] = {}
        self._count = 0
        self._lock = threading.Lock()

    def get(self, number: int) -> Any:
        """A key, a `Failure` of the sampler, or `END`."""
        with uninterrupted(), self._lock:  # a stop must not kill the sampler, as the epoch may be resumed
            while self._undrawn is not None and self._count <= number:
                try:
                    self._drawn[self._count] = next(self._undrawn)
                except StopIteration:
                    self._undrawn = None
                except Exception as error:
                    self._drawn[self._count], self._undrawn = Failure(error), None
                self._count += 1
            return self._drawn.get(number, END)

    def release(self, number: int) -> bool:
        """Forget a key whose batch has been delivered. False if there was none."""
        return self._drawn.pop(number, END) is not END


class Reader:
    """One worker's use of the dataset, for one epoch. Without `keys`, the dataset is a stream."""

    def __init__(self, loader: DataLoader[Any], keys: Keys | None, worker: int | None = None, seed: int = 0) -> None:
        self._loader, self._keys = loader, keys
        self._initialize = None if worker is None else loader.worker_init_fn
        self._stream: Iterator[Any] | None = None
        # Both of those may keep a worker's own state on the dataset.
        needs_copy = worker is not None and (keys is None or self._initialize is not None)
        self.dataset = copy.copy(loader.dataset) if needs_copy else loader.dataset
        self.info = None if worker is None else WorkerInfo(worker, loader.num_workers, seed + worker, self.dataset)
        self.batch_size = loader.batch_size or 1

    def prepare(self) -> None:
        if self._initialize is not None and self.info is not None:
            self._initialize(self.info.id)
            self._initialize = None

    def read(self, number: int) -> Any:
        """The batch, or `Unfinished`, a `Failure` or `END`."""
        self.prepare()
        if self._keys is None:
            samples = self._from_stream()
            if not self.is_enough(samples):
                discard(samples)
                return END
        elif (key := self._keys.get(number)) is END or isinstance(key, Failure):
            return key
        else:
            samples = samples_at(self.dataset, key) if self._loader._is_batched else [self.dataset[key]]
        if inspect.isawaitable(samples) or (type(samples) is list and any(map(inspect.isawaitable, samples))):
            return Unfinished(samples)
        return self.collate(samples)

    def read_without_loop(self, number: int) -> Any:
        if isinstance(outcome := self.read(number), Unfinished):
            discard(outcome.samples)
            raise needs_async_for(self.dataset)
        return outcome

    def _from_stream(self) -> list[Any]:
        if self._stream is None:
            if not hasattr(self.dataset, "__iter__"):
                raise needs_async_for(self.dataset)
            self._stream = iter(self.dataset)
        samples = collected(itertools.islice(self._stream, self.batch_size))
        if len(samples) < self.batch_size:
            self.close()
        return samples

    def is_enough(self, samples: list[Any]) -> bool:
        """Whether these samples of a stream make a batch."""
        return len(samples) >= (self.batch_size if self._loader.drop_last else 1)

    def collate(self, samples: Any) -> Any:
        return self._loader.collate_fn(samples if self._loader._is_batched else samples[0])

    def close(self) -> None:
        """Let go of the stream here, so that a generator's clean-up runs on the thread that has run the rest of it."""
        self._stream = iter(())
