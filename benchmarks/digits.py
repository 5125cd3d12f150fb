"""The digits service under concurrent learn requests, beside the same service on PyTorch with `to_thread` and a lock.

Each server runs in a process of its own, in turn, on uvicorn and uvloop with default thread settings. This process
is the load: connections that each replay encoded requests of 32 images, one after another. A side's figures are
those of its best round.

    python digits.py              requests per second and p99
    python digits.py ratio=1.5    exit 1 if aiograd serves under 1.5 times PyTorch's requests per second
"""

import argparse
import asyncio
import importlib
import itertools
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import uvloop
from fastapi import FastAPI

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import digits_service
import loopback

WARM_UP_SECONDS = 1


def torch_app():
    torch = importlib.import_module("torch")
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer, lock, app = torch.optim.Adam(model.parameters(), lr=2e-3), threading.Lock(), FastAPI()

    def step(images, labels):
        with lock:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        return loss.item()

    @app.post("/learn")
    async def learn(batch: digits_service.Batch):
        images = torch.tensor([example.pixels for example in batch.examples]) / 8 - 1
        labels = torch.tensor([example.label for example in batch.examples])
        return {"loss": await asyncio.to_thread(step, images, labels)}

    return app


APPS = {"aiograd": digits_service.create_app, "torch": torch_app}


async def serve_until_stdin_closes(library):
    async with loopback.serving(APPS[library]()) as url:
        print(url.rpartition(":")[2], flush=True)
        await asyncio.to_thread(sys.stdin.read)


def encoded_requests():
    images, labels = importlib.import_module("sklearn.datasets").load_digits(return_X_y=True)
    examples = [{"pixels": pixels, "label": label} for pixels, label in zip(images.tolist(), labels.tolist())]
    head = b"POST /learn HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    bodies = [json.dumps({"examples": examples[end - 32 : end]}).encode() for end in range(32, len(examples), 32)]
    return [head % len(body) + body for body in bodies]


async def load(port, requests, connections, seconds):
    """Requests per second, and the p99 of their round trips in ms."""
    begin, requests, trips = time.perf_counter() + WARM_UP_SECONDS, itertools.cycle(requests), []

    async def connection():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (start := time.perf_counter()) < begin + seconds:
            writer.write(next(requests))
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"the server answered {head.splitlines()[0].decode()}: {body.decode()}")
            trips.append((start, time.perf_counter()))
        writer.close()

    await asyncio.gather(*(connection() for _ in range(connections)))
    served = sum(begin <= end < begin + seconds for _, end in trips)
    return served / seconds, np.percentile([end - start for start, end in trips if end >= begin], 99) * 1e3


def measure(library, requests, options):
    command = [sys.executable, __file__, "--child", library]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        port = server.stdout.readline()
        if not port:
            sys.exit(f"the {library} server did not start")
        return uvloop.run(load(int(port), requests, options.connections, options.seconds))


def ratio_bound(text):
    name, _, bound = text.partition("=")
    if name != "ratio":
        raise argparse.ArgumentTypeError(f"expected a bound such as ratio=1.5, got {text!r}")
    return float(bound)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bound", nargs="?", metavar="ratio=BOUND", type=ratio_bound, default=0.0)
    parser.add_argument("--connections", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", choices=APPS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        uvloop.run(serve_until_stdin_closes(options.child))
        return
    if not min(options.connections, options.seconds, options.rounds) > 0:
        parser.error("--connections, --seconds and --rounds must be above 0")
    requests = encoded_requests()
    rounds = [[measure(library, requests, options) for library in APPS] for _ in range(options.rounds)]
    ours, theirs = map(max, zip(*rounds))
    for library, (rate, p99) in zip(APPS, (ours, theirs)):
        print(f"{library:8} {rate:7.0f} requests/s   p99 {p99:7.1f} ms")
    ratio = ours[0] / theirs[0]
    print(f"ratio    {ratio:7.2f}")
    if ratio < options.bound:
        sys.exit(f"under the bound: ratio {ratio:.2f} < {options.bound}")


if __name__ == "__main__":
    main()
