"""What the examples share: uvicorn on a free loopback port, on uvloop where that exists."""

import asyncio
import contextlib

import uvicorn

try:
    from uvloop import run
except ImportError:
    from asyncio import run

__all__ = ["run", "serving"]


class _EmbeddedServer(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()  # Ctrl-C belongs to the program around it


@contextlib.asynccontextmanager
async def serving(app, sockets=None, **options):
    """Serve an ASGI app on the running loop for the length of the block, which gets its URL."""
    server = _EmbeddedServer(uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None, **options))
    task = asyncio.create_task(server.serve(sockets))
    try:
        while not server.started:
            if (await asyncio.wait([task], timeout=0.005))[0]:
                raise RuntimeError("the server did not start")
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await task
