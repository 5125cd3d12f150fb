"""The Dask actor that runs a Learner on a worker, for callers in any number of processes."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from distributed import WorkerPlugin, get_worker

from aiograd import Tensor, offload
from aiograd._capture import CaptureStatistics
from aiograd.autograd._nested import replace_leaves
from aiograd.distributed._change_log import ChangeLog, Changes
from aiograd.distributed._errors import WorkerLost
from aiograd.distributed._failure import Failure
from aiograd.distributed._host import Host
from aiograd.distributed._pickling import dumps, loads
from aiograd.distributed._wire import Reply
from aiograd.serving import Learner, LearnerStatistics

# The call's number in its session, "learn" or "predict", and the pickled arguments.
Sent: TypeAlias = tuple[int, str, bytes]

# How long a Learner that has stopped waits for its last replies to be fetched.
_FAREWELL_SECONDS = 1.0


class Limits(NamedTuple):
    """A Learner's settings of those names."""

    max_batch: int
    max_waiting: int


class _Session:
    """One caller's calls. Each gets exactly one reply, also if cancelled, which stays here until it is fetched."""

    def __init__(self) -> None:
        self.tasks: dict[int, asyncio.Task[Any]] = {}
        self.replies: list[tuple[int, Reply]] = []
        self.changed = asyncio.Event()

    def reply(self, number: int, task: asyncio.Task[Any]) -> None:
        del self.tasks[number]
        error = (
            RuntimeError("the Learner was stopped before it served this call") if task.cancelled() else task.exception()
        )
        self.replies.append((number, Reply(task.result()) if error is None else Reply(failure=Failure.of(error))))
        self.changed.set()


def _on_cpu(tensor: Tensor) -> Tensor:
    """The caller need not have the worker's devices."""
    return tensor.to("cpu")


class _WorkerWatch(WorkerPlugin):
    """A worker that closes in good order stops its Learner first, which saves the checkpoint and unlocks it."""

    def __init__(self, host: LearnerHost) -> None:
        self._host = host

    async def teardown(self, worker: Any) -> None:
        await self._host.stop_with_worker()


class LearnerHost(Host):
    """Whoever first asks starts the Learner, so that it does not depend on the process that placed it."""

    def __init__(self, name: str, expiry: float, make: bytes) -> None:
        super().__init__(name, expiry)
        self._make, self._worker, self._watch_name = make, get_worker(), f"aiograd-{uuid.uuid4().hex}"
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._is_worker_closing = False
        self._sessions: dict[str, _Session] = {}

    async def started(self) -> Limits | None:
        """None once it has been stopped."""
        self._starting = self._starting or asyncio.create_task(self._start())
        await asyncio.shield(self._starting)
        if self._stopping is None:
            return Limits(self._learner.max_batch, self._learner.max_waiting)
        await asyncio.wait([self._stopping])  # so that a successor finds the checkpoint free
        self._check_worker()
        return None

    async def _start(self) -> None:
        learner = await offload(lambda: loads(self._make)())
        if not isinstance(learner, Learner):
            raise TypeError(f"remote_learner: make must return a serving.Learner, got a {type(learner).__name__}")
        self._learner, self._log = await learner.__aenter__(), ChangeLog(learner.model)
        await self._worker.plugin_add(_WorkerWatch(self), self._watch_name)

    async def stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def stop_with_worker(self) -> None:
        self._is_worker_closing = True
        await self.stop()

    async def _stop(self) -> None:
        self._log.close()
        try:
            await self._learner.__aexit__(None)
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    while any(each.tasks or each.replies for each in self._sessions.values()):
                        await asyncio.sleep(0.005)
            if not self._is_worker_closing:
                self._worker.plugins.pop(self._watch_name, None)

    def _check_worker(self) -> None:
        if self._is_worker_closing:
            raise WorkerLost(
                f"{self._name} is lost (its worker is closing); call `remote_learner` again with its `make`",
                self._worker.address,
            )

    def _running(self) -> Learner:
        self._check_worker()
        if self._stopping is not None:
            raise RuntimeError(f"{self._name} has been stopped; start another with `remote_learner`")
        return self._learner

    async def send(self, session_id: str, is_first: bool, calls: Sequence[Sent], cancelled: Sequence[int]) -> None:
        if is_first and session_id not in self._cancelled:
            self._sessions[session_id] = _Session()
        session = self._session(session_id)
        for number, method, arguments in calls:
            session.tasks[number] = asyncio.Task(self._serve_one(method, arguments))
            session.tasks[number].add_done_callback(partial(session.reply, number))
        for number in session.tasks.keys() & cancelled:
            session.tasks[number].cancel()

    async def _serve_one(self, method: str, arguments: bytes) -> Any:
        result = await getattr(self._running(), method)(*loads(arguments))
        if method == "learn":
            return result
        return dumps(replace_leaves(result, _on_cpu), f"{self._name}: the prediction").data

    async def receive(self, session_id: str) -> list[tuple[int, Reply]]:
        """Waits until there is at least one reply."""
        while not (session := self._session(session_id)).replies:
            session.changed.clear()
            await session.changed.wait()
        replies, session.replies = session.replies, []
        return replies

    def _session(self, session_id: str) -> _Session:
        if session_id not in self._sessions:
            raise self._dropped("the calls")
        self._start_lease(session_id)
        return self._sessions[session_id]

    async def statistics(self) -> LearnerStatistics:
        return self._running().statistics()

    async def capture_statistics(self) -> CaptureStatistics | None:
        return self._running().capture_statistics()

    async def changes(self, then: int) -> tuple[int, int, Changes]:
        """The number of steps so far, and `ChangeLog.changes_since`."""
        return self._running().statistics().steps, *await self._log.changes_since(then)

    async def _drop(self, lease_id: str) -> None:
        if (session := self._sessions.pop(lease_id, None)) is not None:
            for task in session.tasks.values():
                task.cancel()
            session.changed.set()
        await super()._drop(lease_id)
