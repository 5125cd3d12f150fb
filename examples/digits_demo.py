"""Drives digits_service.py over HTTP and prints what it measured.

The client runs in a process of its own, so that a blocked server cannot hold up its clock. The images are
scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin (UCI ML Repository).
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import random
import shlex
import statistics
import sys
import time

import httpx
import loopback
from tqdm import tqdm

import aiograd as ag

CLIENTS, BATCH_SIZE, EPOCHS, HELD_OUT = 4, 32, 20, 360
LONG_PASS_IMAGES = 4_000
ZERO = [
    16 * (mark == "#")
    for row in ("...##...", "..####..", "..#..#..", "..#..#..", "..#..#..", "..#..#..", "..####..", "...##...")
    for mark in row
]


# In the server's process.


def add_long_pass(app):
    """A route that is only for measuring. It writes to `.grad`, which the service's own learning never reads."""
    model = app.state.model

    def long_loss():
        label = ag.tensor([0])
        return sum(ag.nn.functional.cross_entropy(model(ag.rand(1, 64)), label) for _ in range(LONG_PASS_IMAGES))

    def grads_digest():
        grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        return hashlib.sha256(b"".join(grad.numpy().tobytes() for grad in grads)).hexdigest()

    @app.post("/demo/long-pass")
    async def long_pass(blocking: bool = False, deadline: float | None = None):
        loss, before = await ag.offload(long_loss), grads_digest()
        report = {"start": time.time()}
        if blocking:
            loss.backward()
        else:
            task = loss.start_backward()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline):
                    await task
            report |= {"committed": task.committed, **task.progress._asdict()}
        return report | {"end": time.time(), "grads_unchanged": grads_digest() == before}


async def run_demo(app, keep_serving):
    add_long_pass(app)
    async with loopback.serving(app) as url:
        print(f"The digits service is at {url}", flush=True)
        client = await asyncio.create_subprocess_exec(sys.executable, __file__, url)
        try:
            await client.wait()
        finally:
            if client.returncode is None:
                client.terminate()
                await client.wait()
        if keep_serving and client.returncode == 0:
            question = shlex.quote(json.dumps({"pixels": ZERO}, separators=(",", ":")))
            print("\nStill serving; Ctrl-C stops it. To ask about a drawing of a zero:")
            print(f"curl {url}/predict -H 'Content-Type: application/json' -d {question}", flush=True)
            await asyncio.Event().wait()
    return client.returncode


def main(create_app):
    parser = argparse.ArgumentParser(description="Start the digits service, teach it over HTTP and measure it.")
    parser.add_argument("--serve", action="store_true", help="leave the service running afterwards")
    options = parser.parse_args()
    ag.manual_seed(0)
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(loopback.run(run_demo(create_app(), options.serve)))


# In the client's process.


async def post(client, path, **options):
    return (await client.post(path, **options)).raise_for_status().json()


async def accuracy(client, examples):
    answers = [await post(client, "/predict", json={"pixels": example["pixels"]}) for example in examples]
    return statistics.mean(answer["digit"] == example["label"] for answer, example in zip(answers, examples))


async def teach(client, examples, rng):
    stream = [example for _ in range(EPOCHS) for example in rng.sample(examples, len(examples))]
    batches = [stream[start : start + BATCH_SIZE] for start in range(0, len(stream), BATCH_SIZE)]
    unsent = iter(batches)

    async def send_batches():
        for batch in unsent:
            bar.set_postfix(await post(client, "/learn", json={"examples": batch}), refresh=False)
            bar.update()

    with tqdm(total=len(batches), desc=f"learning from {CLIENTS} clients", unit="request") as bar:
        await asyncio.gather(*(send_batches() for _ in range(CLIENTS)))


async def check_health_during_long_pass(client, *, blocking):
    """Prints the round trips that overlapped the pass, and returns the server's report of it."""
    request, trips = asyncio.create_task(post(client, "/demo/long-pass", params={"blocking": blocking})), []
    while not request.done():
        start = time.time()
        (await client.get("/health")).raise_for_status()
        trips.append((start, time.time()))
        await asyncio.sleep(0.002)
    report = request.result()
    during = [(end - start) * 1e3 for start, end in trips if end > report["start"] and start < report["end"]]
    name = "loss.backward()" if blocking else "awaited backward"
    latency = f", median {statistics.median(during):.1f} ms, worst {max(during):.1f} ms" if during else ""
    print(f"  {name:16}  pass {(report['end'] - report['start']) * 1e3:4.0f} ms; checks: {len(during)}{latency}")
    return report


async def drive(url):
    from sklearn.datasets import load_digits  # noqa: PLC0415  (slow to import, and the server has no use for it)

    images, labels = load_digits(return_X_y=True)
    examples = [{"pixels": pixels, "label": label} for pixels, label in zip(images.tolist(), labels.tolist())]
    rng = random.Random(0)
    rng.shuffle(examples)
    held_out, lessons = examples[:HELD_OUT], examples[HELD_OUT:]

    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
        before = await accuracy(client, held_out)
        await teach(client, lessons, rng)
        after = await accuracy(client, held_out)
        print(f"Accuracy on {len(held_out)} held-out digits: {before:.1%} before, {after:.1%} after")
        calls = (await client.get("/capture")).raise_for_status().json()
        print(f"Steps that ran as native code: {calls['native_replays']} of {calls['replays'] + calls['eager_calls']}")

        print("\nHealth checks during a long backward pass:")
        await check_health_during_long_pass(client, blocking=True)
        whole = await check_health_during_long_pass(client, blocking=False)

        deadline = (whole["end"] - whole["start"]) / 3
        while (cut := await post(client, "/demo/long-pass", params={"deadline": deadline}))["committed"]:
            deadline /= 2  # this pass beat its deadline, as one can when the machine has become less busy
        print(f"\nThe same pass with a deadline of {deadline * 1e3:.0f} ms:")
        print(
            f"  cut off after {(cut['end'] - cut['start']) * 1e3:.0f} ms, "
            f"at {cut['done']:,} of {cut['total']:,} nodes; "
            f"{'every .grad is unchanged' if cut['grads_unchanged'] else '.grad has changed'}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The demo's client. For the whole demo, run digits_service.py.")
    parser.add_argument("url")
    with contextlib.suppress(KeyboardInterrupt):
        loopback.run(drive(parser.parse_args().url))
