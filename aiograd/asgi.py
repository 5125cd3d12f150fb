"""ASGI middleware that cancels a request's handler, and with it its passes, when the client leaves."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any, TypeAlias

__all__ = ["CancelOnDisconnect"]

_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Message]]
_Send: TypeAlias = Callable[[_Message], Awaitable[None]]
_App: TypeAlias = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_CLIENT_CLOSED_REQUEST = 499
# Charged for each buffered message, so that a flood of tiny or empty chunks fills the buffer too.
_MESSAGE_BYTES = 256


class CancelOnDisconnect:
    """Cancel an HTTP request's handler if the client leaves before the response is complete.

    The handler runs in the caller's own task and is cancelled once, so its `finally` blocks can await. Middleware
    further out then sees status 499, unless a response had already started. Where the server's task cannot be
    cancelled, as under Granian's `--task-impl rust`, the handler gets a task of its own.

    Args:
        app: the ASGI application.
        max_buffer: how many bytes of the request body to read ahead of the handler. A disconnect arrives behind the
            body, so while more than this is unread it goes unnoticed.
    """

    def __init__(self, app: _App, *, max_buffer: int = 1 << 20) -> None:
        if not callable(app):
            raise TypeError(f"CancelOnDisconnect: app must be an ASGI application, got {app!r}")
        if not isinstance(max_buffer, int) or isinstance(max_buffer, bool) or max_buffer < 1:
            raise ValueError(f"CancelOnDisconnect: max_buffer must be a positive number of bytes, got {max_buffer!r}")
        self.app = app
        self.max_buffer = max_buffer

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        handler = asyncio.current_task()
        if handler is None or not asyncio.isfuture(handler):  # a server's imitation of a task, which ignores a cancel
            await asyncio.Task(self(scope, receive, send), name="aiograd request handler")
            return
        request, response = _Request(scope, receive, self.max_buffer), _Response(scope, send)
        earlier_cancels, cancelled = handler.cancelling(), False

        async def watch() -> None:
            nonlocal cancelled
            if await request.read_until_disconnect() and not response.is_complete:
                cancelled = handler.cancel("the client disconnected")

        # Not `create_task`: under an eager task factory the cancel could come before the handler is there to take it.
        watcher = asyncio.Task(watch(), name="aiograd disconnect watcher")
        try:
            await self.app(scope, request.receive, response.send)
        except asyncio.CancelledError:
            if not cancelled or handler.cancelling() > earlier_cancels + 1:
                raise
        finally:
            if cancelled:
                handler.uncancel()
            if watcher.cancel():
                await asyncio.wait([watcher])
        if cancelled and not response.has_started:
            # Nobody will read it, but middleware further out takes a missing response for a bug.
            with contextlib.suppress(OSError):
                await send({"type": "http.response.start", "status": _CLIENT_CLOSED_REQUEST, "headers": []})
                await send({"type": "http.response.body", "body": b""})


class _Request:
    """Reads the server's messages ahead of the handler, and hands them on in order."""

    def __init__(self, scope: _Message, receive: _Receive, max_buffer: int) -> None:
        self._receive = receive
        self._free_bytes = max_buffer
        self._unread: deque[_Message] = deque()
        self._error: Exception | None = None
        self._disconnected = self._reading_has_ended = False
        self._arrived, self._may_read = asyncio.Event(), asyncio.Event()
        # The first read makes the server ask such a client for its body, which is for the handler to decide.
        if _header(scope.get("headers", ()), b"expect").lower() != b"100-continue":
            self._may_read.set()

    async def read_until_disconnect(self) -> bool:
        """False if a disconnect can no longer be noticed."""
        try:
            while True:
                await self._may_read.wait()
                message = await self._read()
                if self._disconnected or not message.get("more_body", False):
                    break
                if self._free_bytes <= 0:
                    self._may_read.clear()
            if not self._disconnected:
                await self._read()  # only once, as some middleware replays the body for ever
        except Exception as error:
            self._error = error  # the handler's to deal with, when it has read this far
        finally:
            self._reading_has_ended = True
            self._arrived.set()
        return self._disconnected

    async def _read(self) -> _Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._disconnected = True
        else:
            self._unread.append(message)
            self._free_bytes -= _size(message)
            self._arrived.set()
        return message

    async def receive(self) -> _Message:
        while not (self._unread or self._reading_has_ended):
            self._may_read.set()
            self._arrived.clear()
            await self._arrived.wait()
        if self._unread:
            self._free_bytes += _size(self._unread[0])
            if self._free_bytes > 0:
                self._may_read.set()
            return self._unread.popleft()
        if self._error is not None:
            raise self._error
        return {"type": "http.disconnect"} if self._disconnected else await self._receive()


class _Response:
    """Hands the handler's messages on, and knows when the client has all that it waits for."""

    def __init__(self, scope: _Message, send: _Send) -> None:
        self._send = send
        self._is_head = scope.get("method") == "HEAD"
        self._bytes_owed = math.inf
        self._owes_trailers = False
        self.has_started = False

    @property
    def is_complete(self) -> bool:
        return self._bytes_owed <= 0 and not self._owes_trailers

    async def send(self, message: _Message) -> None:
        # Noted before it is sent, since servers report a disconnect as soon as the response is complete.
        match message["type"]:
            case "http.response.start":
                message = {**message, "headers": list(message.get("headers", ()))}
                self._start(message)
            case "http.response.body" | "http.response.zerocopysend" | "http.response.pathsend":
                more = message.get("more_body", False)
                self._bytes_owed = self._bytes_owed - len(message.get("body", b"")) if more else 0
            case "http.response.trailers":
                self._owes_trailers = message.get("more_trailers", False)
        await self._send(message)

    def _start(self, message: _Message) -> None:
        self.has_started = True
        self._owes_trailers = message.get("trailers", False)
        # A client that knows the length leaves after the last byte, without waiting for the closing message.
        if self._is_head or message["status"] in (204, 304):
            self._bytes_owed = 0
        elif (length := _header(message["headers"], b"content-length")).isdigit():
            self._bytes_owed = int(length)


def _header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    return next((value for key, value in headers if key.lower() == name), b"")


def _size(message: _Message) -> int:
    return _MESSAGE_BYTES + len(message.get("body", b""))
