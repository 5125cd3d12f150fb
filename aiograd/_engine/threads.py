"""Device threads: started on demand, shared by all loops, gone when idle, and never waited for at exit."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from time import perf_counter

from aiograd._engine.fair_queue import FairQueue

IDLE_SECONDS = 5.0


class Job:
    """`run` and `then` must not raise: errors cross threads as values."""

    __slots__ = ("priority", "run", "then")

    def __init__(self, run: Callable[[], None], then: Callable[[], None] | None = None, priority: float = 0) -> None:
        self.run = run
        self.then = then  # called once the thread counts as free, so that what it triggers can reuse the thread
        self.priority = priority


class ThreadPool:
    def __init__(self, name: str, limit: int) -> None:
        self.queue: FairQueue[Job] = FairQueue()
        self.busy = 0
        self.busy_seconds = 0.0
        self._name = name
        self._limit = limit
        self._threads = 0
        self._closed = False
        self._changed = threading.Condition(threading.Lock())

    def submit(self, job: Job, *, beyond_limit: bool = False) -> None:
        """`beyond_limit` is for nested work, whose parents may be what occupies every thread."""
        with self._changed:
            if self._threads - self.busy <= len(self.queue) and (beyond_limit or self._threads < self._limit):
                # A thread inherits no context of the caller that happened to start it.
                serve = contextvars.Context().run
                threading.Thread(target=serve, args=[self._serve], name=self._name, daemon=True).start()
                self._threads += 1
            if beyond_limit:
                job.priority = float("inf")  # or older work could take the thread that was started for it
            self.queue.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> bool:
        """True if the job had not started, and now never will."""
        with self._changed:
            return self.queue.remove(job)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self.queue or self._closed, IDLE_SECONDS) or not self.queue:
                self._threads -= 1
                return False
            job = self.queue.popleft()
            self.busy += 1
        start = perf_counter()
        job.run()
        with self._changed:
            self.busy -= 1
            self.busy_seconds += perf_counter() - start
        if job.then is not None:
            job.then()
        return True
