"""A Learner that lives on a worker under a name, and the handles of the processes that use it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable
from typing import Any, Self

from distributed import Client

from aiograd import Overloaded, nn, offload
from aiograd._scheduler import run_to_end
from aiograd.distributed._errors import WorkerLost
from aiograd.distributed._handles import DEFAULT_EXPIRY
from aiograd.distributed._learner_host import LearnerHost
from aiograd.distributed._learner_session import Session
from aiograd.distributed._link import Link
from aiograd.distributed._local_copy import LocalCopy
from aiograd.distributed._pickling import dumps, loads
from aiograd.distributed._placement import find_workers, place
from aiograd.distributed._route import Route
from aiograd.distributed._wire import Locator
from aiograd.serving import Learner, LearnerStatistics
from aiograd.serving._learner import checked_key
from aiograd.serving._rows import Collate

_OP = "remote_learner"
_REMEDY = f"call `{_OP}` again with its `make`, and a new Learner resumes from the checkpoint"


class _Name:
    """A Learner's entries among the scheduler's datasets, which keep its actor alive without any client.

    Each successor has the next number. The scheduler refuses a second entry of one name, so of the processes that race
    to start a successor, exactly one does, and no lock is needed.
    """

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._route, self._prefix = client, Route(client), f"aiograd learner {name!r} "

    async def _on_loop(self, method: str, *args: Any, **kwargs: Any) -> Any:
        async def call() -> Any:
            return await getattr(self._client, method)(*args, **kwargs)

        return await self._route.on_loop(call)

    async def latest(self) -> tuple[int, Link | None]:
        names = [each for each in await self._on_loop("list_datasets") if str(each).startswith(self._prefix)]
        number = max((int(each.removeprefix(self._prefix)) for each in names), default=0)
        entry = await self._on_loop("get_dataset", f"{self._prefix}{number}", default=None)
        return number, entry and Link(Locator(*entry[0]), self._route)

    async def claim(self, number: int, link: Link) -> bool:
        try:
            await self._on_loop("publish_dataset", [[*link.locator], *link.pinned], name=f"{self._prefix}{number}")
        except KeyError:
            return False
        finally:
            link.pinned.clear()
        await self.release(number - 1)
        return True

    async def release(self, number: int) -> None:
        with contextlib.suppress(KeyError):
            await self._on_loop("unpublish_dataset", f"{self._prefix}{number}")


async def remote_learner(
    name: str, client: Client, make: Callable[[], Learner] | None = None, *, worker: str | None = None
) -> RemoteLearner:
    """Connect to the Learner of that name on the cluster. If there is none, or it is lost, start `make()` on a worker.

    Any number of processes may call this at once, and all get the same Learner. It outlives them, until `stop`.

    Args:
        make: builds the model, the optimizers and a `serving.Learner` that has not been entered. It runs on the worker.
        worker: the address of the worker for a new Learner. By default it is the one with the fewest actors.
    """
    if not isinstance(name, str) or not (make is None or callable(make)):
        raise TypeError(f"{_OP}: expected a name and a function that makes the Learner, got {name!r} and {make!r}")
    await find_workers(_OP, client, None)
    entries, has_started = _Name(client, name), False
    while True:
        number, link = await entries.latest()
        try:
            if link is not None:
                link.remedy = _REMEDY
                if (max_waiting := await link.ask("started")) is not None:
                    return RemoteLearner(link, max_waiting, lambda: entries.release(number))  # noqa: B023
        except WorkerLost:
            if make is None or has_started:
                raise
        except Exception:
            await entries.release(number)  # so that a corrected `make` can take the name
            raise
        if make is None:
            raise LookupError(f"{_OP}: no Learner named {name!r} runs on this cluster; pass `make` to start one")
        workers = await find_workers(_OP, client, None if worker is None else [worker])
        pickled = await offload(dumps, make, f"{_OP}: make")
        placed = await place(client, workers, f"Learner {name!r}", DEFAULT_EXPIRY, LearnerHost, pickled.data)
        has_started = await entries.claim(number + 1, placed)


class RemoteLearner:
    """What `remote_learner` returns. Use it on one event loop. Closing it leaves the Learner running for others."""

    def __init__(self, link: Link, max_waiting: int, release_name: Callable[[], Any]) -> None:
        self._link, self._max_waiting, self._release_name = link, max_waiting, release_name
        self._session: Session | None = None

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
        """As `Learner.predict`."""
        return loads(await self._call("predict", inputs))

    async def statistics(self) -> LearnerStatistics:
        """As `Learner.statistics`, for the calls of all processes."""
        return await self._link.ask("statistics")  # type: ignore[no-any-return]

    async def _call(self, method: str, *arguments: Any) -> Any:
        if self._session is None or self._session.error is not None:
            self._session = Session(self._link)
        # The Learner refuses long before. This bounds what piles up here while it does not answer.
        if len(self._session.replies) >= 4 * self._max_waiting + 1024:
            raise Overloaded(
                f"{self._link.locator}: {len(self._session.replies)} calls are unanswered; try again later"
            )
        return await self._session.call(method, dumps(arguments, f"{method}: the arguments").data)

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
        return LocalCopy(self._link, model, seconds, collate, self._max_waiting)

    async def stop(self) -> None:
        """End the Learner for all processes: it finishes what waits, saves its checkpoint, and frees its name."""

        async def stopping() -> None:
            try:
                await self._link.ask("stop")
            finally:
                await self._release_name()

        await run_to_end(stopping())

    async def close(self) -> None:
        """Cancel this handle's calls, and make no more."""
        if self._session is not None:
            self._session.close(RuntimeError(f"{self!r} has been closed; connect again with `{_OP}`"))
            await self._link.tell("release", [self._session.id])
        self._link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
