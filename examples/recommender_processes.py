"""The command line of recommender_service.py, and its processes: one, or several that share a Learner through Dask."""

import argparse
import asyncio
import contextlib
import functools
import importlib
import logging
import signal
import socket
import sys
from pathlib import Path

import loopback


@contextlib.asynccontextmanager
async def server_process(*arguments, **options):
    """Starts `recommender_service.py --serve`, which ends with the block, or with this process."""
    command = [sys.executable, Path(__file__).with_name("recommender_service.py"), "--serve", "--child", *arguments]
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*map(str, command), **pipes, **options)
    try:
        yield process
    finally:
        process.stdin.close()
        await process.wait()


async def port_of(process):
    """Waits until it serves."""
    if not (line := await process.stdout.readline()):
        sys.exit("the server did not start")
    return int(line.rpartition(b":")[2])


def shared_socket(port):
    """The kernel deals a port's connections out to all the processes that listen on it."""
    shared = socket.socket(proto=socket.IPPROTO_TCP)
    shared.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    shared.bind(("127.0.0.1", port))
    return shared


async def announce_and_wait(port, is_child):
    """Until Ctrl-C or SIGTERM; for a child, also until its parent closes the pipe or dies."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(number, stop.set)
    if is_child:
        loop.add_reader(sys.stdin, stop.set)
    print(f"The recommender is at http://127.0.0.1:{port}", flush=True)
    await stop.wait()
    if is_child:
        loop.remove_reader(sys.stdin)


async def serve_http(app, options):
    with shared_socket(options.port) as listener:
        async with loopback.serving(app, [listener], access_log=False, timeout_keep_alive=60):
            await announce_and_wait(listener.getsockname()[1], options.child)


def embedded_cluster():
    """One worker, in this process. A Dask cluster runs whatever its clients send, so every port stays on loopback."""
    return importlib.import_module("distributed").LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},  # its plain HTTP routes remain
        silence_logs=logging.ERROR,
        asynchronous=True,
    )


async def serve_from_cluster(make, create_app, options):
    dask, remote = importlib.import_module("distributed"), importlib.import_module("aiograd.distributed")
    name = f"recommender at {options.checkpoint}"
    async with contextlib.AsyncExitStack() as stack:
        if (address := options.scheduler) is None:
            address = (await stack.enter_async_context(embedded_cluster())).scheduler_address
        client = await stack.enter_async_context(dask.Client(address, asynchronous=True))
        learner = await remote.remote_learner(name, client, make)  # the first process to ask starts it
        if options.port == 0:  # and not a web process, which is told its port
            stack.push_async_callback(learner.stop)
            port = stack.enter_context(shared_socket(0)).getsockname()[1]
            arguments = "--scheduler", address, "--port", port, "--checkpoint", options.checkpoint
            webs = [await stack.enter_async_context(server_process(*arguments)) for _ in range(options.workers)]
            for web in webs:
                await port_of(web)
            await announce_and_wait(port, options.child)
        else:
            await serve_http(create_app(learner, unavailable=[remote.WorkerLost]), options)


def above_zero(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        return kind(text)

    return number


def main(make_learner, create_app, description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--workers", type=above_zero(int), default=1, metavar="N", help="web processes (default: 1)")
    add("--scheduler", metavar="ADDRESS", help="a running Dask scheduler (default: start one, for several workers)")
    add("--ratings", type=above_zero(int), metavar="N", help="send only the first N")
    add("--plot", type=Path, metavar="FILE", help="for the learning curve (default: in a temporary folder)")
    add("--serve", action="store_true", help="run only the service, until Ctrl-C")
    add("--checkpoint", type=lambda text: Path(text).absolute(), metavar="FILE", help="with --serve: the model's file")
    add("--checkpoint-seconds", type=above_zero(float), default=10, metavar="S", help="between saves (default: 10)")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    add("--port", type=int, default=0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve != (options.checkpoint is not None):
        parser.error("--serve and --checkpoint go together; the demonstration makes a checkpoint of its own")
    if options.plot is not None and not options.plot.parent.is_dir():
        parser.error(f"--plot: the folder {options.plot.parent} is missing")
    make = functools.partial(make_learner, options.checkpoint, options.checkpoint_seconds)
    with contextlib.suppress(KeyboardInterrupt):
        if not options.serve:
            loopback.run(importlib.import_module("recommender_demo").run_demo(options))
        elif options.workers == 1 and options.scheduler is None:
            loopback.run(serve_http(create_app(make()), options))
        else:
            loopback.run(serve_from_cluster(make, create_app, options))
