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
    ("NAdam", {}),
    ("NAdam", {"betas": (0.99, 0.9), "momentum_decay": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("RAdam", {"weight_decay": 0.1, "maximize": True}),
    ("RAdam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("Adamax", {}),
    ("Adamax", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "maximize": True}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "eps": 1e-2, "weight_decay": 0.1, "maximize": True}),
]
SCHEDULES = [
    ("StepLR", {"step_size": 7, "gamma": 0.8}),
    ("CosineAnnealingLR", {"T_max": 15, "eta_min": 1e-4}),
    ("LambdaLR", {"lr_lambda": [lambda epoch: 0.97**epoch, lambda epoch: 1 + math.sin(epoch)]}),
    ("CosineAnnealingWarmRestarts", {"T_0": 7, "T_mult": 2, "eta_min": 1e-4}),
    ("OneCycleLR", {"max_lr": [0.1, 0.05], "total_steps": 100}),
    (
        "OneCycleLR",
        {"max_lr": 0.1, "epochs": 11, "steps_per_epoch": 10, "three_phase": True, "max_momentum": [0.9, 0.87]},
    ),
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 101, "anneal_strategy": "linear", "cycle_momentum": False}),
    ("ExponentialLR", {"gamma": 0.97}),
    ("MultiStepLR", {"milestones": [0, 20, 20, 7, 50], "gamma": 0.8}),
    ("LinearLR", {}),
    ("ConstantLR", {"factor": 0.5, "total_iters": 20}),
    ("PolynomialLR", {"total_iters": 70, "power": 2.5}),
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
    if isinstance(value, list):
        return [converted(item, lib) for item in value]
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
    "chosen", [*([each] for each in SCHEDULES), SCHEDULES[:2], SCHEDULES[7:]], ids=lambda it: it[-1][0]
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


def sequential(lib, optimizer, *names):
    schedules = lib.optim.lr_scheduler
    makers = {
        "constant": lambda: schedules.ConstantLR(optimizer, 0.2, 3),
        "linear": lambda: schedules.LinearLR(optimizer, 0.1, total_iters=4),
        "exponential": lambda: schedules.ExponentialLR(optimizer, 0.9),
        "cosine": lambda: schedules.CosineAnnealingLR(optimizer, 9),
        "steps": lambda: schedules.MultiStepLR(optimizer, [0, 2]),
        "polynomial": lambda: schedules.PolynomialLR(optimizer, 8, 2),
        "lambda": lambda: schedules.LambdaLR(optimizer, lambda epoch: 1 / (2 + epoch)),
        "restarts": lambda: schedules.CosineAnnealingWarmRestarts(optimizer, 3),
        "cycle": lambda: schedules.OneCycleLR(optimizer, 0.1, 30),
        "swa": lambda: lib.optim.swa_utils.SWALR(optimizer, [0.1, 0.2], 4),
        "linear swa": lambda: lib.optim.swa_utils.SWALR(optimizer, 0.1, 0, "linear"),
        "chain": lambda: schedules.ChainedScheduler([makers["constant"](), makers["exponential"]()]),
    }
    parts = [makers[name]() for name in names]
    return schedules.SequentialLR(optimizer, parts, [5, 12][: len(parts) - 1]) if len(parts) > 1 else parts[0]


@pytest.mark.parametrize(
    "names",
    [
        *([name] for name in ["swa", "linear swa", "chain", "cycle", "restarts"]),
        ["linear", "cosine"],
        ["constant", "exponential", "steps"],
        ["restarts", "polynomial", "lambda"],
        ["exponential", "restarts", "constant"],
        ["linear", "cycle"],
        ["cycle", "linear"],
        ["cosine", "swa"],
    ],
    ids="-".join,
)
def test_schedules_in_sequence_also_when_resumed_from_pytorchs_state(names):
    ours, theirs = Run(aiograd, "NAdam", {}), Run(torch, "NAdam", {})
    own, other = sequential(aiograd, ours.optimizer, *names), sequential(torch, theirs.optimizer, *names)
    for number in range(25):
        np.testing.assert_allclose(own.get_last_lr(), other.get_last_lr(), rtol=1e-9, atol=1e-15, err_msg=str(number))
        if number == 14:
            own.load_state_dict(other.state_dict())
        for run, schedule in (ours, own), (theirs, other):
            run.step(number)
            schedule.step()
    np.testing.assert_allclose(ours.values(), theirs.values(), atol=1e-9, rtol=0)


@pytest.mark.parametrize("growth", [1, 2, 3])
def test_warm_restarts_at_given_epochs(growth):
    def trajectory(lib):
        schedule = lib.optim.lr_scheduler.CosineAnnealingWarmRestarts(Run(lib, "SGD", {}).optimizer, 2, growth)
        schedule.optimizer.step()
        for epoch in [*np.arange(0, 30, 0.25).tolist(), None, None, 1.5, None, None, None, 26, None]:
            schedule.step(epoch)
            yield [*schedule.get_last_lr(), schedule.last_epoch, schedule.T_cur, schedule.T_i]

    np.testing.assert_allclose(list(trajectory(aiograd)), list(trajectory(torch)), rtol=1e-9)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", [None, "ema_avg_fn", "ema_multi_avg_fn", "swa_avg_fn"])
def test_an_averaged_model(kind, use_buffers):
    def final_state(lib):
        utils, random = lib.optim.swa_utils, np.random.default_rng(0)
        model = lib.nn.Sequential(lib.nn.Linear(2, 3), lib.nn.BatchNorm1d(3)).double()
        options = {kind[4:]: getattr(utils, f"get_{kind}")(*[0.75] * kind.startswith("ema"))} if kind else {}
        average = utils.AveragedModel(model, use_buffers=use_buffers, **options)
        for _ in range(6):
            for parameter in model.parameters():
                parameter.detach().copy_(lib.tensor(random.normal(size=tuple(parameter.shape))))
            model(lib.tensor(random.normal(size=(4, 2))))
            average.update_parameters(model)
        yield {name: value.numpy().copy() for name, value in average.state_dict().items()}
        utils.update_bn([(lib.tensor(random.normal(size=(size, 2))), None) for size in (3, 5, 4)], average.eval())
        assert not average.training and average.module[1].momentum == 0.1
        yield {name: value.numpy().copy() for name, value in average.state_dict().items()}

    for ours, theirs in zip(final_state(aiograd), final_state(torch)):
        assert list(ours) == list(theirs)
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-10, strict=True, err_msg=name)
