"""L-BFGS calls its closure at the same points as PyTorch's, and state dicts go both ways."""

import asyncio

import numpy as np
import pytest
import torch

import aiograd
from tests.parity.test_optim import converted

WOLFE = {"line_search_fn": "strong_wolfe"}
LOSSES = {
    "rosenbrock": lambda x, y: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() + (y - 1) ** 2,
    "waves": lambda x, y: (3 * x + y).sin().sum() + 0.1 * (x * x).sum() + y**4,
    "flat": lambda x, y: 1e-3 * ((x - 30) ** 2 + 1).sqrt().sum(),
    "bowl": lambda x, y: (x * x).sum() + 3 * y * y,
}
SETTINGS = [
    {"lr": 0.1, "max_iter": 6},
    {"lr": 0.3, "max_iter": 9, "max_eval": 4, "history_size": 2},
    {"lr": 0.1, "max_iter": 1},
    {**WOLFE, "max_iter": 8},
    {**WOLFE, "max_iter": 1},
    {**WOLFE, "max_iter": 2},
    {**WOLFE, "lr": 30, "max_iter": 5, "max_eval": 40, "history_size": 3},
    {**WOLFE, "lr": 0.01, "max_iter": 5, "max_eval": 9},
    {**WOLFE, "tolerance_grad": 1e-1, "tolerance_change": 1e-2},
]


class Run:
    def __init__(self, lib, loss, settings, clamps=False, seed=0):
        random = np.random.default_rng(seed)
        self.weights = [lib.tensor(random.normal(size=shape), requires_grad=True) for shape in [(4,), (), (2, 3)]]
        self.optimizer, self.loss, self.clamps, self.points = (
            lib.optim.LBFGS(self.weights, **settings),
            loss,
            clamps,
            [],
        )

    def values(self):
        return np.concatenate([weight.detach().numpy().ravel() for weight in self.weights])

    def closure(self):
        self.optimizer.zero_grad()
        if self.clamps:
            self.weights[0].data.clamp_(-0.5, 0.5)
        self.points.append(self.values())
        loss = LOSSES[self.loss](*self.weights[:2])
        loss.backward()
        return loss

    def steps(self, count, awaited=False):
        step = (lambda closure: asyncio.run(self.optimizer.step_async(closure))) if awaited else self.optimizer.step
        return [step(self.closure).item() for _ in range(count)]


def assert_same(ours, theirs, awaited):
    np.testing.assert_allclose(ours.steps(3, awaited), theirs.steps(3), rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose([*ours.points, ours.values()], [*theirs.points, theirs.values()], rtol=1e-6, atol=1e-7)
    own, other = (run.optimizer.state_dict()["state"][0] for run in (ours, theirs))
    assert own.keys() == other.keys() and (own["n_iter"], own["func_evals"]) == (other["n_iter"], other["func_evals"])


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("loss", LOSSES)
def test_three_steps(loss, settings, awaited):
    assert_same(*(Run(lib, loss, settings, seed=int(awaited)) for lib in (aiograd, torch)), awaited)


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[3]])
def test_a_closure_that_clamps_the_weights(settings, awaited):
    assert_same(*(Run(lib, "rosenbrock", settings, clamps=True) for lib in (aiograd, torch)), awaited)


@pytest.mark.parametrize(("source", "target"), [(torch, aiograd), (aiograd, torch)], ids=["from_torch", "to_torch"])
def test_the_other_library_resumes_from_a_state_dict(source, target):
    first, second = Run(source, "rosenbrock", SETTINGS[3]), Run(target, "rosenbrock", {})
    first.steps(1)
    for old, new in zip(first.weights, second.weights):
        new.detach().copy_(converted(old.detach(), target))
    second.optimizer.load_state_dict(converted(first.optimizer.state_dict(), target))
    np.testing.assert_allclose(first.steps(2), second.steps(2), rtol=1e-7)
    np.testing.assert_allclose(first.values(), second.values(), rtol=1e-6)
