"""Optimizers and schedules follow PyTorch's trajectory, and state dicts go both ways."""

import asyncio
import math

import numpy as np
import pytest
import torch

import aiograd

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.3, "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2, "eps": 0.1, "maximize": True}),
]
SCHEDULES = [
    ("StepLR", {"step_size": 7, "gamma": 0.8}),
    ("CosineAnnealingLR", {"T_max": 15, "eta_min": 1e-4}),
    ("LambdaLR", {"lr_lambda": [lambda epoch: 0.97**epoch, lambda epoch: 1 + math.sin(epoch)]}),
    ("ExponentialLR", {"gamma": 0.97}),
    ("MultiStepLR", {"milestones": [0, 20, 20, 7, 50], "gamma": 0.8}),
    ("LinearLR", {}),
    ("LinearLR", {"start_factor": 0.9, "end_factor": 0.0, "total_iters": 60}),
]


class Run:
    def __init__(self, lib, name, settings, dtype="float64"):
        random = np.random.default_rng(0)
        self.lib = lib
        self.weights = [lib.tensor(random.normal(size=s).astype(dtype), requires_grad=True) for s in [(3, 4), (), (5,)]]
        groups = [{"params": self.weights[:2]}, {"params": self.weights[2:], "lr": 0.003}]
        self.optimizer = getattr(lib.optim, name)(groups, lr=0.01, **settings)

    def step(self, number, awaited=False):
        self.optimizer.zero_grad()
        used = self.weights if number % 4 else self.weights[1:]  # so that step counts differ between parameters
        sum((weight * 2 + number / 10).sin().sum() for weight in used).backward()
        if awaited:
            asyncio.run(self.optimizer.step_async())
        else:
            self.optimizer.step()

    def values(self):
        return np.concatenate([weight.detach().numpy().ravel() for weight in self.weights])


def converted(value, lib):
    if isinstance(value, dict):
        return {key: converted(item, lib) for key, item in value.items()}
    return lib.tensor(value.numpy()) if hasattr(value, "numpy") else value


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_100_steps(name, settings, awaited, dtype, tolerance):
    ours, theirs = Run(aiograd, name, settings, dtype), Run(torch, name, settings, dtype)
    for number in range(100):
        ours.step(number, awaited)
        theirs.step(number)
        np.testing.assert_allclose(ours.values(), theirs.values(), atol=tolerance, rtol=0, strict=True)


@pytest.mark.parametrize(("source", "target"), [(torch, aiograd), (aiograd, torch)], ids=["from_torch", "to_torch"])
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_the_other_library_resumes_from_a_state_dict(name, settings, source, target):
    first, second = Run(source, name, settings), Run(target, name, {})
    for number in range(5):
        first.step(number)
    for old, new in zip(first.weights, second.weights):
        new.detach().copy_(converted(old.detach(), target))
    second.optimizer.load_state_dict(converted(first.optimizer.state_dict(), target))
    for number in range(5, 10):
        first.step(number)
        second.step(number)
    np.testing.assert_allclose(first.values(), second.values(), atol=1e-9, rtol=0)


@pytest.mark.parametrize("resume_at", [None, 20])
@pytest.mark.parametrize(
    "chosen", [*([each] for each in SCHEDULES), SCHEDULES[:2], SCHEDULES[3:]], ids=lambda it: it[-1][0]
)
def test_100_epochs_of_a_schedule(chosen, resume_at):
    def trajectory(lib):
        def make(**more):
            return [getattr(lib.optim.lr_scheduler, name)(run.optimizer, **given, **more) for name, given in chosen]

        run = Run(lib, "SGD", {"momentum": 0.5})
        schedules = make()
        for number in range(100):
            if number == resume_at:
                schedules = make(last_epoch=number - 1)
            run.step(number)
            for schedule in schedules:
                schedule.step()
            yield [*schedules[-1].get_last_lr(), *run.values()]

    np.testing.assert_allclose(list(trajectory(aiograd)), list(trajectory(torch)), rtol=1e-8, atol=1e-15)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"patience": 1, "factor": 0.9, "cooldown": 3, "threshold": 0.2, "min_lr": [0.005, 0]},
        {"patience": 0, "factor": 0.8, "threshold": 0.3, "threshold_mode": "abs", "eps": 1e-4},
    ],
)
def test_a_plateau_also_when_resumed_from_pytorchs_state(mode, settings):
    ours, theirs = (
        lib.optim.lr_scheduler.ReduceLROnPlateau(Run(lib, "SGD", {}).optimizer, mode, **settings)
        for lib in (aiograd, torch)
    )
    for epoch, metric in enumerate(np.random.default_rng(0).normal(size=200).cumsum()):
        if epoch == 100:
            ours.load_state_dict(theirs.state_dict())
        ours.step(metric)
        theirs.step(metric)
        assert ours.state_dict().items() <= theirs.state_dict().items()
