"""A Learner that lives on a worker under a name, and the handles of the processes that use it."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Self

from distributed import Client

from aiograd import Overloaded, nn, offload
from aiograd._capture import CaptureStatistics
from aiograd._scheduler import run_to_end
from aiograd.distributed._errors import WorkerLost
from aiograd.distributed._handles import DEFAULT_EXPIRY, check_expiry
from aiograd.distributed._learner_host import LearnerHost, Limits
from aiograd.distributed._learner_session import Session
from aiograd.distributed._link import Link
from aiograd.distributed._local_copy import LocalCopy
from aiograd.distributed._names import find_named, replace_named
from aiograd.distributed._pickling import dumps, loads
from aiograd.distributed._placement import check_client, find_workers, place
from aiograd.distributed._route import CHECK_SECONDS, Route
from aiograd.serving import Learner, LearnerStatistics
from aiograd.serving._learner import checked_key
from aiograd.serving._rows import Collate

_OP = "remote_learner"
_CONNECT_ATTEMPTS = 5


class _LearnerLink(Link):
    """With the advice that fits a Learner."""

    remedy_for_loss = f"call `{_OP}` again with its `make`, and a new Learner resumes from the checkpoint"
    remedy_for_closing = f"connect again with `{_OP}`"

    async def limits_once_started(self) -> Limits | None:
        """None if the Learner has gone for good. A broken connection does not prove that, and it may have no rival."""
        attempts = 0
        while True:
            attempts += 1
            try:
                return await self.ask("started")  # type: ignore[no-any-return]
            except WorkerLost:
                if self.loss is not None:
                    return None
                if attempts == _CONNECT_ATTEMPTS:
                    raise
            await asyncio.sleep(CHECK_SECONDS)


async def remote_learner(
    name: str,
    client: Client,
    make: Callable[[], Learner] | None = None,
    *,
    worker: str | None = None,
    expiry: float = DEFAULT_EXPIRY,
) -> RemoteLearner:
    """Connect to the Learner of that name on the cluster. If there is none, or it is lost, start `make()` on a worker.

    Any number of processes may call this at once, and all get the same Learner. It outlives them, until `stop`.

    Args:
        make: builds the model, the optimizers and a `serving.Learner` that has not been entered. It runs on the worker.
        worker: the address of the worker for a new Learner. By default it is the one with the fewest actors.
        expiry: the seconds after which a new Learner cancels the calls of a process that is silent.
    """
    if not isinstance(name, str) or not (make is None or callable(make)):
        raise TypeError(f"{_OP}: expected a name and a function that makes the Learner, got {name!r} and {make!r}")
    check_expiry(_OP, expiry)
    check_client(_OP, client)
    holder, own = await find_named(client, name), None
    while True:
        if holder is not None:
            link = _LearnerLink(holder, Route(client))
            try:
                limits = await link.limits_once_started()
            except WorkerLost:
                raise
            except Exception:
                await replace_named(client, name, holder, None)  # so that a corrected `make` can take the name
                raise
            if limits is not None:
                return RemoteLearner(link, limits, client, name)
            if link.loss is not None and (make is None or holder == own):
                raise link.lost(link.loss)
        if make is None:
            raise LookupError(f"{_OP}: no Learner named {name!r} runs on this cluster; pass `make` to start one")
        workers = await find_workers(_OP, client, None if worker is None else [worker])
        pickled = await offload(dumps, make, f"{_OP}: make")
        placed = await place(client, workers, f"Learner {name!r}", expiry, LearnerHost, pickled.data)
        try:
            holder, own = await replace_named(client, name, holder, placed.locator), placed.locator
        finally:
            placed.close()


class RemoteLearner:
    """What `remote_learner` returns. Use it on one event loop. Closing it leaves the Learner running for others."""

    def __init__(self, link: Link, limits: Limits, client: Client, name: str) -> None:
        self._link, self._limits, self._client, self._name = link, limits, client, name
        self._loop = asyncio.get_running_loop()
        self._session: Session | None = None
        self._unanswered = Counter[str]()  # by method

    @property
    def worker(self) -> str:
        """The worker's address."""
        return self._link.locator.worker

    def __repr__(self) -> str:
        return f"<RemoteLearner of {self._link.locator}>"

    async def learn(self, inputs: Any, target: Any, key: Hashable = None) -> float:
        """As `Learner.learn`. After `WorkerLost` the example may or may not be learned, so retry with its key."""
        return await self._call("learn", inputs, target, checked_key(key))  # type: ignore[no-any-return]

    async def predict(self, inputs: Any) -> Any:
        """As `Learner.predict`. Tensors arrive on `cpu`."""
        return loads(await self._call("predict", inputs))

    async def statistics(self) -> LearnerStatistics:
        """As `Learner.statistics`, for the calls of all processes."""
        return await self._link.ask("statistics")  # type: ignore[no-any-return]

    async def capture_statistics(self) -> CaptureStatistics | None:
        """As `Learner.capture_statistics`."""
        return await self._link.ask("capture_statistics")  # type: ignore[no-any-return]

    async def _call(self, method: str, *arguments: Any) -> Any:
        if asyncio._get_running_loop() is not self._loop:
            raise RuntimeError(f"RemoteLearner.{method}: this handle belongs to another event loop; connect on each")
        # The Learner could hold no more. So nothing piles up here, also while it does not answer.
        if self._unanswered[method] >= self._limits.max_waiting + self._limits.max_batch:
            raise Overloaded(
                f"RemoteLearner.{method}: {self._unanswered[method]} calls are waiting; "
                "try again later, or raise max_waiting"
            )
        pickled = dumps(arguments, f"RemoteLearner.{method}: the arguments")
        if self._session is None or self._session.error is not None:
            self._session = Session(self._link)
        self._unanswered[method] += 1
        try:
            return await self._session.call(method, pickled.data)
        finally:
            self._unanswered[method] -= 1

    def follow(self, model: nn.Module, *, seconds: float = 0.1, collate: Collate | None = None) -> LocalCopy:
        """`async with learner.follow(model) as local:` keeps a model of this process as the Learner's is.

        Args:
            seconds: the pause between two updates. Of a table with sparse gradients, only the changed rows travel.
            collate: as for the Learner, for `local.predict`.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"follow: expected an nn.Module like the Learner's, got a {type(model).__name__}")
        if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
            raise ValueError(f"follow: seconds must be a finite number of 0 or more, got {seconds!r}")
        if not (collate is None or callable(collate)):
            raise TypeError(f"follow: collate must be a function, got {collate!r}")
        return LocalCopy(self._link, model, seconds, collate, self._limits)

    async def stop(self) -> None:
        """End the Learner for all processes: it finishes what waits, saves its checkpoint, and frees its name."""

        async def stopping() -> None:
            try:
                await self._link.ask("stop")
            except WorkerLost:  # it keeps the name, since it may still be running; a successor will find out
                raise
            except Exception:
                await self._free_name()
                raise
            await self._free_name()

        await run_to_end(stopping())

    async def _free_name(self) -> None:
        if not self._link.is_closed:
            await replace_named(self._client, self._name, self._link.locator, None)

    async def close(self) -> None:
        """Cancel this handle's calls, which raise `RuntimeError`, and make no more. Closing twice is harmless."""
        session, self._session = self._session, None
        self._link.close()
        if session is not None:
            session.close(RuntimeError(f"{self!r} was closed during this call; connect again, and retry with its key"))
            still_open = Link(self._link.locator, self._link.route)
            await run_to_end(still_open.tell("cancel", session.id))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
