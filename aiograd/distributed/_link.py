"""The caller's end of a host: requests that can be cancelled and never hang, and leases on what the host keeps."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import uuid
import weakref
from collections import deque
from functools import cached_property
from typing import Any

from aiograd.autograd._transaction import run_to_end
from aiograd.distributed._background import TICKS_PER_EXPIRY, Alarm, spawn
from aiograd.distributed._errors import WorkerLost, closed_error
from aiograd.distributed._pickling import Pinned
from aiograd.distributed._route import CHECK_SECONDS, Route
from aiograd.distributed._wire import Locator, Reply, Request

# Releases are sent in batches, so that a busy caller does not pay a message for each.
_RELEASE_DELAY_SECONDS = 0.1
# Of the requests that are not calls, so many of each kind travel at once, which bounds the connections that they open.
_MOST_OF_A_KIND = 64


class Link(Pinned):
    """To one host. A pickled copy reaches it through the Dask client or worker of the process that it lands in."""

    remedy_for_loss = "make it again with `remote`, and load a saved state_dict"
    remedy_for_closing = "make another with `remote`"

    def __init__(self, locator: Locator, route: Route | None = None) -> None:
        self.locator = locator
        self.pinned: set[object] = set()  # Dask keeps the actor for as long as its future is in here
        self.is_closed = False
        self.loss: str | None = None  # why the host is known to have gone for good
        if route is not None:
            self.route = route
        self._neighbours: dict[Locator, Link] = {}
        self._waiting: set[asyncio.Timeout] = set()
        self._turns: dict[str, asyncio.Semaphore] = {}  # by method
        self._new_ids = map(f"{uuid.uuid4().hex}-{{}}".format, itertools.count())
        self._leased: set[str] = set()
        self._released: deque[str] = deque()
        self._is_checking = False
        self._check_alarm = Alarm(self._check, CHECK_SECONDS)
        self._renew_alarm = Alarm(self._renew, locator.expiry / TICKS_PER_EXPIRY)
        self._release_alarm = Alarm(self._send_releases, _RELEASE_DELAY_SECONDS, keeps_alive=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.locator,)

    @cached_property
    def route(self) -> Route:
        return Route.current(self.locator)

    def to(self, locator: Locator) -> Link:
        """A link to another host, by the same route."""
        if locator not in self._neighbours:
            self._neighbours[locator] = Link(locator, self.route)
        return self._neighbours[locator]

    def close(self) -> None:
        self.is_closed = True
        self.pinned.clear()

    async def ask(self, method: str, *args: Any) -> Any:
        """Call a method of the host that ends by itself. It never waits for a connection that a call holds."""
        return await self._exchange(Request(method, args))

    async def tell(self, method: str, *args: Any) -> None:
        """`ask`, where failure does no harm: a host that is gone keeps nothing, and one out of reach expires it."""
        with contextlib.suppress(RuntimeError):
            await self.ask(method, *args)

    async def work(self, method: str, *args: Any) -> Any:
        """Call a method that runs user code. A cancel is raised once that has stopped."""
        lease = Lease(self)
        result = await self._work(lease, method, args)
        lease.forget()
        return result

    async def make(self, lease: Lease, method: str, *args: Any) -> Any:
        """`work`, where the host keeps what the method makes for as long as `lease` lasts."""
        return await self._work(lease, method, (lease.id, *args))

    async def _work(self, lease: Lease, method: str, args: tuple[Any, ...]) -> Any:
        try:
            return await self._exchange(Request(method, args, lease.id))
        except asyncio.CancelledError as cancel:
            lease.forget()
            await run_to_end(self._cancel(lease.id), cancel)
            raise
        except Exception:
            lease.release()  # if only the connection broke, the work is still going on
            raise
        finally:
            self.route.sent.discard(lease.id)

    async def _cancel(self, call_id: str) -> None:
        async def if_sent() -> None:  # on the route's loop, where the call cannot be sent any more
            if call_id in self.route.sent:
                await self.tell("cancel", call_id)

        with contextlib.suppress(RuntimeError):
            self.route.check_open(self.locator)
            await self.route.on_loop(if_sent)

    async def _exchange(self, request: Request) -> Any:
        if self.is_closed:
            raise closed_error(self.locator, self.remedy_for_closing)
        self.route.check_open(self.locator)
        reply = await self.route.on_loop(self._send, request)
        if reply.failure is not None:
            raise reply.failure.exception(self.locator)
        return reply.value

    async def _send(self, request: Request) -> Reply:
        if self.loss is not None:
            raise self.lost(self.loss)
        try:
            async with asyncio.timeout(None) as wait:
                self._waiting.add(wait)
                self._check_alarm.set(self.route.loop)
                try:
                    async with self._turn_for(request):
                        return await self.route.execute(self.locator, request)
                finally:
                    self._waiting.discard(wait)
        except KeyError as error:
            self.loss = "the worker no longer has it: it was closed, its client has left, or the worker has restarted"
            raise self.lost(self.loss) from error
        except OSError as error:
            self.route.check_open(self.locator)
            raise self.lost(self.loss or "the connection to the worker broke") from error

    def _turn_for(self, request: Request) -> contextlib.AbstractAsyncContextManager[None]:
        if request.method == "cancel":  # each takes the place of a call, and lasts until that has stopped
            return contextlib.nullcontext()
        if request.method not in self._turns:
            most = _MOST_OF_A_KIND if request.call_id is None else self.route.most_calls
            self._turns[request.method] = asyncio.Semaphore(most)
        return self._turns[request.method]

    def lost(self, reason: str) -> WorkerLost:
        return WorkerLost(f"{self.locator} is lost ({reason}); {self.remedy_for_loss}", self.locator.worker)

    def _check(self) -> None:
        if self._waiting:
            self._check_alarm.set(self.route.loop)
            if not self._is_checking:
                self._is_checking = True
                spawn(self._end_waits_if_lost())

    async def _end_waits_if_lost(self) -> None:
        """Dask tries to connect to a dead worker for 30 s, and waits for a frozen one for ever."""
        try:
            self.route.check_open(self.locator)
            if self.locator.worker in await self.route.workers():
                return
            self.loss = "the worker has left the cluster"
        except OSError:  # without a scheduler the workers shut down, which ends the waits
            return
        except RuntimeError:  # the client has closed, but with it only the connections of its pool
            pass
        finally:
            self._is_checking = False
        while self._waiting:
            self._waiting.pop().reschedule(-1)

    def _start_lease(self, lease_id: str) -> None:
        self._leased.add(lease_id)
        self._renew_alarm.set(self.route.loop)

    def _renew(self) -> None:
        if self._leased and not self.is_closed and self.loss is None:
            self._renew_alarm.set(self.route.loop)
            spawn(self.tell("renew", list(self._leased)))

    def _release(self, lease_id: str) -> None:
        self._leased.discard(lease_id)
        self._released.append(lease_id)
        self._release_alarm.set(self.route.loop)

    def _send_releases(self) -> None:
        if self._released:
            spawn(self.tell("release", [self._released.popleft() for _ in range(len(self._released))]))


class Lease:
    """Names something on a host, which keeps it until this is released or collected, or goes unrenewed."""

    def __init__(self, link: Link, lease_id: str | None = None) -> None:
        self.link = link
        self.id = lease_id or next(link._new_ids)
        link._start_lease(self.id)
        self.release = weakref.finalize(self, link._release, self.id)
        self.release.atexit = False

    def forget(self) -> None:
        """Stop renewing, and send no release: the thing has gone, or is somebody else's now."""
        self.release.detach()
        self.link._leased.discard(self.id)
