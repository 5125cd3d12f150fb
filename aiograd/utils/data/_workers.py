"""A loader's workers. Each is a thread, and under `async for` also the tasks that await its samples."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import aclosing
from queue import SimpleQueue
from typing import Any

from aiograd._scheduler import as_failure, call_on, context_outside_work, is_own_cancel, raise_as_it_is
from aiograd._values.interrupt import Watch, watching
from aiograd._values.mode import change_mode
from aiograd.utils.data._reading import Failure, Reader, Unfinished, worker_info
from aiograd.utils.data._samples import END, awaited, discard, opened


class Worker:
    """Reads batches in turn on one thread, in a copy of the context of the task that made it.

    A `ThreadPoolExecutor` would make the interpreter's exit wait for a dataset that is stuck.
    """

    def __init__(self, reader: Reader) -> None:
        self.stopped = False
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()
        self._reader, self._context = reader, context_outside_work()
        if reader.info is not None:
            self._context.run(worker_info.set, reader.info)
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        self.thread = threading.Thread(
            target=self._context.copy().run, args=[self._serve], name="aiograd-loader", daemon=True
        )
        self.thread.start()

    def request(self, number: int) -> Any:
        """A future of what `Reader.read` gives, with nothing left to await."""
        return self._submit(self._reader.read_without_loop, number)

    def stop(self) -> None:
        """From any thread. The call in progress ends at its next sample or op."""
        self.stopped = True
        self._jobs.put(None)

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if self.stopped:
            future.cancel()
        self._jobs.put((future, function, args))
        return future

    def _serve(self) -> None:
        change_mode(watched=True)
        try:
            with watching(Watch(self, between_breaths=lambda: None)):
                while (job := self._jobs.get()) is not None:
                    self._run(*job)
                    del job  # or it would keep its batch alive
            self._reader.close()
        finally:
            self.ended.set_result(None)

    def _run(self, future: Future[Any], function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if self.stopped:
            future.cancel()
        elif future.set_running_or_notify_cancel():
            try:
                outcome = function(*args)
            except BaseException as error:
                outcome = Failure(error)
            future.set_result(outcome)


async def _outcome_of(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except (Exception, asyncio.CancelledError) as error:
        if is_own_cancel(error):
            raise
        return Failure(error)


class Awaiter:
    """Awaits the samples of an epoch's batches, at most `limit` at once, and those of an earlier batch first."""

    def __init__(self, limit: int) -> None:
        self._slots, self._starting = asyncio.Semaphore(limit), asyncio.Lock()

    async def finish(self, batch: Unfinished) -> None:
        if inspect.isawaitable(batch.samples):
            async with self._slots:
                batch.samples = await awaited(batch.samples)
        if type(batch.samples) is not list:
            return
        samples = batch.samples = batch.samples.copy()  # which may be the dataset's own list

        async def finish_sample(position: int) -> None:
            try:
                samples[position] = await awaited(samples[position])
            except asyncio.CancelledError as error:  # a task group would take it for a success
                if is_own_cancel(error):
                    raise
                raise as_failure(error) from error

        try:
            async with asyncio.TaskGroup() as group, self._starting:
                for position in [at for at, sample in enumerate(samples) if inspect.isawaitable(sample)]:
                    await self._slots.acquire()
                    group.create_task(finish_sample(position)).add_done_callback(lambda _: self._slots.release())
        except ExceptionGroup as errors:
            raise_as_it_is(errors.exceptions[0])


def _discard_unfinished(reading: Future[Any]) -> None:
    if not reading.cancelled() and isinstance(outcome := reading.result(), Unfinished):
        discard(outcome.samples)


class LoopWorker(Worker):
    """Indexes the dataset and collates on its thread, and awaits on the loop what has to be awaited in between."""

    def __init__(self, reader: Reader, awaiter: Awaiter) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self._awaiter, self._loop = awaiter, asyncio.get_running_loop()
        super().__init__(reader)

    def request(self, number: int) -> asyncio.Future[Any]:
        reading = self._submit(self._reader.read, number)
        task = self._start(self._finish(reading))
        task.add_done_callback(lambda _: reading.add_done_callback(_discard_unfinished))
        return task

    def stop(self) -> None:
        super().stop()
        if asyncio._get_running_loop() is self._loop:
            self._cancel_tasks()
        else:
            call_on(self._loop, self._cancel_tasks)

    def _cancel_tasks(self) -> None:
        for task in list(self.tasks):
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        # Not `create_task`: an eager task factory would run user code in the middle of the bookkeeping.
        task = asyncio.Task(work, loop=self._loop, context=self._context.copy())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def _on_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.wrap_future(self._submit(function, *args))

    async def _finish(self, reading: Future[Any]) -> Any:
        outcome = await asyncio.wrap_future(reading)
        if not isinstance(outcome, Unfinished):
            return outcome
        failure = await _outcome_of(self._awaiter.finish(outcome))
        return failure or await self._on_thread(self._reader.collate, outcome.samples)


class StreamWorker(LoopWorker):
    """Runs an async stream from its start to its clean-up in one task, which its timeouts and scopes rely on."""

    def __init__(self, reader: Reader, awaiter: Awaiter) -> None:
        super().__init__(reader, awaiter)
        self._requests: asyncio.Queue[asyncio.Future[Any]] = asyncio.Queue()
        self._start(self._answer())

    def request(self, number: int) -> asyncio.Future[Any]:
        self._requests.put_nowait(future := self._loop.create_future())
        return future

    async def _answer(self) -> None:
        async with aclosing(self._batches()) as batches:
            while not self.stopped:
                future = await self._requests.get()
                future.set_result(await _outcome_of(anext(batches, END)))

    async def _batches(self) -> AsyncGenerator[Any, None]:
        reader, samples = self._reader, []
        if failure := await self._on_thread(reader.prepare):
            failure.throw()
        async with opened(reader.dataset) as stream:
            async for sample in stream:
                samples.append(sample)
                if len(samples) == reader.batch_size:
                    yield await self._on_thread(reader.collate, samples)
                    samples = []
        if reader.is_enough(samples):
            yield await self._on_thread(reader.collate, samples)
