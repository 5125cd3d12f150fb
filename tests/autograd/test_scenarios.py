"""Every scenario on aiograd, with blocking passes and with awaited ones."""

import asyncio

import pytest

import aiograd as ag
from tests.autograd.scenario import all_scenarios

SCENARIOS = all_scenarios()


def await_every_pass(monkeypatch):
    for owner, blocking in ((ag.Tensor, "backward"), (ag.autograd, "backward"), (ag.autograd, "grad")):
        awaited = getattr(owner, f"{blocking}_async")
        monkeypatch.setattr(owner, blocking, lambda *args, f=awaited, **kwargs: asyncio.run(f(*args, **kwargs)))


@pytest.mark.parametrize("form", ["blocking", "awaited"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, form, monkeypatch):
    if form == "awaited":
        await_every_pass(monkeypatch)
    assert SCENARIOS[name].run(ag) == SCENARIOS[name].expected
