"""Device threads: started on demand, shared by all loops, gone when idle, and never waited for at exit."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import perf_counter

from aiograd._kernels.blocks import let_go_of_unused_blocks
from aiograd._scheduler.fair_queue import FairQueue

IDLE_SECONDS = 5.0
_STOP_CHECK_SECONDS = 2e-3


class Job:
    """`run` and `then` should not raise: errors cross threads as values."""

    __slots__ = ("has_slot", "priority", "run", "then", "waiting")

    def __init__(self, run: Callable[[], None], then: Callable[[], None] | None = None, priority: float = 0) -> None:
        self.run = run
        self.then = then  # called once the thread counts as free, so that what it triggers can reuse the thread
        self.priority = priority
        self.has_slot = False
        self.waiting: threading.Event | None = None  # while it has given way, and is queued to go on


class ThreadPool:
    """At most `limit` jobs hold a slot and run. A slot is free only while the queue is empty."""

    def __init__(self, name: str, limit: int) -> None:
        self.queue: FairQueue[Job] = FairQueue()
        self.busy = 0
        self.busy_seconds = 0.0
        self._name = name
        self._free_slots = limit
        self._idle: list[SimpleQueue[Job | None]] = []  # a mailbox for each idle thread
        self._closed = False
        self._lock = threading.RLock()

    def submit(self, job: Job, *, beyond_limit: bool = False) -> None:
        """`beyond_limit` is for nested work, whose parents may be what holds every slot."""
        with self._lock:
            if not (beyond_limit or self._free_slots):
                self.queue.append(job)
                return
            job.has_slot = not beyond_limit
            self._start(job)
            self._free_slots -= job.has_slot

    def has_room(self) -> bool:
        return self._free_slots > 0 and not self._closed

    def withdraw(self, job: Job) -> bool:
        """True if the job had not started, and now never will."""
        with self._lock:
            return job.waiting is None and self.queue.remove(job)

    def give_way(self, job: Job, is_stopped: Callable[[], bool]) -> None:
        """From inside a long job: let the queue have its slot, and wait for another or for a stop."""
        with self._lock:
            if not (job.has_slot and self.queue):
                return
            granted = job.waiting = threading.Event()
            job.has_slot = False
            self.queue.append(job)
            self._pass_slot_on()
        start = perf_counter()
        while not granted.wait(_STOP_CHECK_SECONDS) and not is_stopped():
            pass
        with self._lock:
            self.queue.remove(job)
            job.waiting = None
            self.busy_seconds -= perf_counter() - start

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _start(self, job: Job) -> None:
        if self._idle:
            mailbox = self._idle.pop()
        else:
            mailbox = SimpleQueue()
            # A thread inherits no context of the caller that happened to start it.
            serve = contextvars.Context().run
            threading.Thread(target=serve, args=[self._serve, mailbox], name=self._name, daemon=True).start()
        self.busy += 1
        mailbox.put(job)

    def _pass_slot_on(self) -> None:
        if not self.queue:
            self._free_slots += 1
            return
        job = self.queue.popleft()
        job.has_slot = True
        if job.waiting is not None:
            job.waiting.set()
        else:
            self._start(job)

    def _serve(self, mailbox: SimpleQueue[Job | None]) -> None:
        while self._serve_one(mailbox):
            pass
        let_go_of_unused_blocks()  # the process has gone quiet

    def _serve_one(self, mailbox: SimpleQueue[Job | None]) -> bool:
        try:
            job = mailbox.get(timeout=0 if self._closed else IDLE_SECONDS)
        except Empty:
            with self._lock:
                if mailbox not in self._idle:  # a job is on its way
                    return True
                self._idle.remove(mailbox)
            return False
        if job is None:
            return False
        start = perf_counter()
        try:
            job.run()
        except BaseException:
            logging.getLogger("aiograd").exception("a job failed on %s", self._name)
        with self._lock:
            self.busy -= 1
            self.busy_seconds += perf_counter() - start
            self._idle.append(mailbox)
            if job.has_slot:
                self._pass_slot_on()
        if job.then is not None:
            job.then()
        return True
