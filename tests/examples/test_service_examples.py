"""The digits service and the remote simulator, over real loopback sockets."""

import asyncio
import json
import re
import shlex
import subprocess
import sys

import pytest

import aiograd as ag
from tests.examples.conftest import EXAMPLES
from tests.helpers import PATIENCE, Gate

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
pytest.importorskip("tqdm")
pytestmark = pytest.mark.one_loop

GOOD = {"pixels": [8] * 64, "label": 3}


class Digits:
    def __init__(self, client, model):
        self.client, self.model = client, model

    def learn(self, *examples):
        body = json.dumps({"examples": examples})  # httpx's own encoder refuses NaN
        return self.client.post("/learn", content=body, headers={"Content-Type": "application/json"})

    def weights(self):
        return [parameter.tolist() for parameter in self.model.parameters()]


@pytest.fixture
async def digits(example):
    app = example("digits_service").create_app()
    async with example("loopback").serving(app) as url:  # noqa: SIM117
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=PATIENCE) as client:
            yield Digits(client, app.state.model)


async def test_concurrent_requests_teach_the_model(digits):
    responses = await asyncio.gather(*(digits.learn(GOOD) for _ in range(30)))
    assert {response.status_code for response in responses} == {200}
    assert (await digits.client.get("/health")).json() == {"steps": 0, "running": 0, "finished": 30}
    assert (await digits.client.post("/predict", json={"pixels": GOOD["pixels"]})).json()["digit"] == GOOD["label"]


async def test_bad_requests_get_422_and_change_nothing(digits):
    before = digits.weights()
    bad_pixels = [[8] * 63, [8] * 65, *([8] * 63 + [bad] for bad in (17, -1, float("nan"), float("inf"), "8", None))]
    batches = [[GOOD, GOOD | {"pixels": pixels}] for pixels in bad_pixels]
    batches += [[GOOD, GOOD | {"label": label}] for label in (10, -1, -100, 2.5, "3", True, None)]
    for batch in [*batches, [], [GOOD] * 257]:
        assert (await digits.learn(*batch)).status_code == 422, batch
    assert (await digits.client.post("/predict", json={"pixels": [8]})).status_code == 422
    assert digits.weights() == before


async def test_overload_gets_503_and_a_client_that_leaves_teaches_nothing(digits):
    gate, before = Gate(), digits.weights()

    async def hold(grad):
        await gate()

    next(digits.model.parameters()).register_hook(hold)
    async with asyncio.timeout(PATIENCE), ag.Engine(max_steps=1) as engine:
        first = asyncio.create_task(digits.learn(GOOD))
        await gate.wait_reached()
        refused = await digits.learn(GOOD)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        first.cancel()
    assert engine.statistics().cancelled == 1 and digits.weights() == before


def test_the_demo_measures_what_it_promises_and_serves_its_curl_line():
    pytest.importorskip("sklearn")
    command, output = [sys.executable, EXAMPLES / "digits_service.py", "--serve"], ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            while (line := demo.stdout.readline()) and not line.startswith("curl"):
                output += line
            _, url, _, header, _, body = shlex.split(line)
            answer = httpx.post(url, content=body, headers=[header.split(": ")], trust_env=False)
        finally:
            demo.terminate()
    assert answer.json()["digit"] == 0
    before, after = map(float, re.search(r"([\d.]+)% before, ([\d.]+)% after", output).groups())
    assert before < 30 and after >= 95
    blocking, awaited = map(int, re.findall(r"checks: (\d+)", output))
    assert awaited > blocking
    assert re.search(r"cut off after .* every \.grad is unchanged", output)


async def test_the_simulator_fit_overlaps_all_calls_and_finds_the_constants(example, capsys, tmp_path, monkeypatch):
    remote = example("remote_simulator")
    app = remote.simulator(latency=asyncio.Barrier(16).wait)  # no call is answered until all 16 have arrived
    monkeypatch.setattr(remote, "simulator", lambda: app)
    await remote.main(tmp_path / "trace.json")
    output = capsys.readouterr().out
    lbfgs, sgd = ([*map(float, each)] for each in re.findall(r"gravity ([\d.]+), drag ([\d.]+).* (\d+) calls", output))
    for found in lbfgs, sgd:
        assert found[:2] == pytest.approx([remote.TRUE_GRAVITY, remote.TRUE_DRAG], rel=0.01)
    assert lbfgs[2] < sgd[2] and f"saved {sgd[2] - lbfgs[2]:.0f} of {sgd[2]:.0f} remote calls" in output
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event["name"] == "SimulateBackward"}) == 16


def test_a_trace_is_drawn(example, tmp_path):
    pytest.importorskip("matplotlib")
    with ag.diagnostics.Profiler() as profiler:
        ag.ones(2, requires_grad=True).sum().backward()
    profiler.export_chrome_trace(tmp_path / "trace.json")
    example("draw_trace").draw(json.loads((tmp_path / "trace.json").read_text())["traceEvents"], tmp_path / "out.svg")
    assert "backward" in (tmp_path / "out.svg").read_text()
