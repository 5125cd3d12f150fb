"""Update rules against values worked out by hand, groups, state dicts and schedules."""

import copy
import math
import pickle

import numpy as np
import pytest

import aiograd as ag
from aiograd import optim
from aiograd.optim.lr_scheduler import (
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    ReduceLROnPlateau,
    StepLR,
)
from tests.helpers import leaf


def step_on(optimizer, *grads):
    for grad in grads:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = ag.full_like(parameter, grad)
        optimizer.step()


# From 1, with rate 0.1, on the gradients 4 and then -2.
HALVES = {"betas": (0.5, 0.5), "eps": 0}
RULES = [
    (optim.SGD, {}, 1 - 0.4 + 0.2),
    (optim.SGD, {"maximize": True}, 1 + 0.4 - 0.2),
    (optim.SGD, {"weight_decay": 1}, 0.5 + 0.15),
    (optim.SGD, {"momentum": 0.75}, 0.6 - 0.1),
    (optim.SGD, {"momentum": 0.75, "dampening": 0.5}, 0.6 - 0.2),
    (optim.SGD, {"momentum": 0.75, "nesterov": True}, 1 - 0.7 + 0.125),
    (optim.Adam, {"betas": (0.75, 0.5), "eps": 0}, 0.9 - 0.1 * (0.25 / 0.4375) / math.sqrt(6 / 0.75)),
    (optim.Adam, {"betas": (0, 0.5), "eps": 0, "amsgrad": True}, 0.9 + 0.2 / math.sqrt(8 / 0.75)),
    (optim.Adam, {"betas": (0, 0), "eps": 1, "weight_decay": 1}, 11 / 12 + 0.1 * 13 / 25),
    (optim.AdamW, {**HALVES, "weight_decay": 1}, (0.9 - 0.1) * 0.9),
    (optim.RMSprop, {"alpha": 0.75, "eps": 0}, 1 - 0.2 + 0.1),
    (optim.RMSprop, {"alpha": 0.75, "eps": 0, "momentum": 0.25}, 1 - 0.2 + 0.05),
    (optim.RMSprop, {"alpha": 0.5, "eps": 0, "centered": True}, 1 - 0.2 + 0.2 / math.sqrt(6)),
    (optim.NAdam, {**HALVES, "momentum_decay": 0}, 1 - 0.1 * (1 + 2 / 15) + 0.16 / math.sqrt(8)),
    (optim.RAdam, {**HALVES, "weight_decay": 1, "decoupled_weight_decay": True}, (0.9 - 0.4) * 0.9),
    (optim.Adamax, {"betas": (0.75, 0.25), "eps": 0}, 0.9 - 0.1 * (0.25 / 0.4375) / 2),
    (optim.Adadelta, {"rho": 0, "eps": 9}, 1 - 0.24 + 0.2 * math.sqrt((2.4**2 + 9) / 13)),
]


@pytest.mark.parametrize("shape", [(), (2,), (0, 3)])
@pytest.mark.parametrize(("kind", "settings", "expected"), RULES)
def test_two_steps(kind, settings, expected, shape):
    w = ag.ones(shape, requires_grad=True)
    alias = w.detach()
    step_on(kind([w], lr=np.float64(0.1), **settings), 4, -2)
    np.testing.assert_allclose(alias.numpy(), np.full(shape, expected, np.float32), rtol=1e-5, strict=True)
    assert (w._version, w.is_leaf) == (2, True)


@pytest.mark.parametrize("number", [np.float64, lambda value: ag.tensor(value, dtype=ag.float64)])
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (optim.SGD, ["momentum", "dampening"]),
        (optim.Adam, ["eps"]),
        (optim.AdamW, ["eps"]),
        (optim.NAdam, ["eps", "momentum_decay"]),
        (optim.RAdam, ["eps"]),
        (optim.Adamax, ["eps"]),
        (optim.Adadelta, ["eps", "rho"]),
        (optim.RMSprop, ["alpha", "eps", "momentum"]),
    ],
)
async def test_settings_of_any_number_type_leave_the_dtype_alone(kind, names, number):
    results = []
    for value in (0.5, number(0.5)):
        w = ag.ones(2, requires_grad=True)
        optimizer = kind([w], **dict.fromkeys(["lr", "weight_decay", *names], value))
        for _ in range(2):
            await optimizer.step_async([ag.ones(2)])
        results.append((w.dtype, w.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("dtype", "subnormal", "kept"), [(ag.float16, 1e-5, True), (ag.float32, 1e-40, False), (ag.float64, 1e-310, False)]
)
def test_adam_drops_subnormal_averages_that_cannot_move_a_weight(dtype, subnormal, kept):
    w = ag.ones(2, dtype=dtype, requires_grad=True)
    optimizer = optim.Adam([w], eps=0.01)
    w.grad = ag.tensor([subnormal, 1], dtype=dtype)
    for _ in range(32):
        optimizer.step()
    tiny, normal = optimizer.state[w]["exp_avg"].tolist()
    assert (tiny > 0, normal) == (kept, pytest.approx(1 - 0.9**32, rel=0.01))


def test_a_step_neither_changes_nor_keeps_the_gradient():
    w = leaf(0.0)
    optimizer = optim.SGD([w], lr=1, momentum=0.5)
    step_on(optimizer, 2)
    assert w.grad.item() == 2
    optimizer.zero_grad(set_to_none=False)
    assert (w.grad.item(), optimizer.state[w]["momentum_buffer"].item()) == (0, 2)
    optimizer.zero_grad()
    optimizer.step()
    assert (w.grad, w.item()) == (None, -2)


def test_a_closure_runs_with_grad_on():
    w = leaf(3.0)

    def closure():
        (w * w).sum().backward()
        return "loss"

    with ag.no_grad():
        assert optim.SGD([w], lr=0.5).step(closure) == "loss"
    assert w.item() == 0


def test_a_parameter_that_cannot_be_written_stops_the_whole_step():
    frozen = np.ones(1)
    frozen.flags.writeable = False
    w = leaf(1.0)
    optimizer = optim.Adam([w, ag.from_numpy(frozen).requires_grad_()])
    with pytest.raises(RuntimeError, match="read-only"):
        step_on(optimizer, 1)
    assert (w.item(), optimizer.state) == (1, {})


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda w: optim.SGD(w), TypeError, "put it in a list"),
        (lambda w: optim.SGD({w}), TypeError, "no fixed order"),
        (lambda w: optim.SGD([]), ValueError, "empty"),
        (lambda w: optim.SGD([1.0]), TypeError, "must be a Tensor"),
        (lambda w: optim.SGD([w * 2]), ValueError, "not a leaf"),
        (lambda w: optim.SGD([{"params": w}, {"params": w}]), ValueError, "two groups"),
        (lambda w: optim.SGD([{"params": w, "lr": -1}]), ValueError, "lr must be"),
        (lambda w: optim.SGD([w], nesterov=True), ValueError, "momentum=0"),
        (lambda w: optim.Adam([w], lr=math.nan), ValueError, "lr must be"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), ValueError, "betas"),
        (lambda w: optim.RMSprop([w], alpha=-1), ValueError, "alpha"),
        (lambda w: StepLR([w], 1), TypeError, "Optimizer"),
        (lambda w: StepLR(optim.SGD([w]), 0), ValueError, "step_size"),
        (lambda w: StepLR(optim.SGD([w]), 1, last_epoch=3), KeyError, "initial_lr"),
        (lambda w: LambdaLR(optim.SGD([w]), [abs, abs]), ValueError, "2 functions for 1 groups"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make(leaf(1.0))


def test_a_parameter_listed_twice_steps_once():
    w = leaf(0.0)
    with pytest.warns(UserWarning, match="twice"):
        optimizer = optim.SGD([w, w], lr=1)
    step_on(optimizer, 1)
    assert w.item() == -1


def test_a_state_dict_numbers_the_parameters_and_stays_as_it_was():
    optimizer = optim.Adam([{"params": [("a", leaf(1.0))]}, {"params": [("b", leaf(1.0))], "lr": 0.5}])
    step_on(optimizer, 1)
    state = optimizer.state_dict()
    step_on(optimizer, 1)
    groups = [(group["params"], group["param_names"], group["lr"]) for group in state["param_groups"]]
    assert groups == [([0], ["a"], 1e-3), ([1], ["b"], 0.5)]
    assert {name: value.item() for name, value in state["state"][1].items()} == pytest.approx(
        {"step": 1, "exp_avg": 0.1, "exp_avg_sq": 0.001}
    )


def through_state_dict(optimizer):
    resumed = optim.Adam(copy.deepcopy(optimizer.param_groups[0]["params"]))
    resumed.load_state_dict(optimizer.state_dict())
    return resumed


@pytest.mark.parametrize("resume", [through_state_dict, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_resumed_optimizer_goes_on_the_same(resume):
    optimizer = optim.Adam([leaf(1.0)], lr=0.3, amsgrad=True)
    step_on(optimizer, 4, -2)
    both = optimizer, resume(optimizer)
    for each in both:
        step_on(each, 1, 3)
    first, second = (each.param_groups[0]["params"][0] for each in both)
    assert first is not second and first.item() == second.item()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: optim.Adam([leaf(1.0), leaf(1.0)]), r"have \[2\] parameters"),
        (lambda: optim.Adam([leaf(1.0, 2.0)]), r"shape \(1,\), got \(2,\)"),
        (lambda: optim.SGD([leaf(1.0)]), "same kind of optimizer"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, words):
    w, other = leaf(1.0), other()
    optimizer = optim.Adam([w], lr=0.5)
    step_on(optimizer, 1, 1)
    step_on(other, 1)
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(other.state_dict())
    assert (optimizer.param_groups[0]["lr"], optimizer.state[w]["step"].item()) == (0.5, 2)


def test_adamw_stays_decoupled_with_the_state_of_an_adam():
    w = leaf(1.0)
    optimizer = optim.AdamW([w])
    optimizer.load_state_dict(optim.Adam([w], lr=0.1, weight_decay=0.5).state_dict())
    step_on(optimizer, 1)
    assert w.item() == pytest.approx(0.85)


def test_the_state_of_a_users_own_optimizer_is_copied_to_its_parameter():
    w, saved = ag.ones(1, dtype=ag.float64, device="cpu:1", requires_grad=True), ag.ones(1)
    optimizer = optim.Optimizer([w], {})
    entries = {"step": saved, "average": saved, "history": [{"grad": saved}], "count": ag.tensor(1)}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: entries}})
    saved.zero_()
    step, average, history, count = optimizer.state[w].values()
    found = [(each.item(), each.dtype, str(each.device)) for each in (step, average, history[0]["grad"], count)]
    assert found == [(1, ag.float32, "cpu"), *[(1, ag.float64, "cpu:1")] * 2, (1, ag.int64, "cpu:1")]


def test_a_momentum_buffer_of_none_counts_as_no_momentum_yet():
    w = leaf(0.0)
    optimizer = optim.SGD([w], lr=1, momentum=0.5)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"momentum_buffer": None}}})
    step_on(optimizer, 2, 2)
    assert w.item() == -5


SCHEDULES = [
    (lambda it: StepLR(it, 2, 0.5), [8, 8, 4, 4, 2, 2]),
    (lambda it: CosineAnnealingLR(it, 3, eta_min=4), [8, 7, 5, 4, 5, 7]),
    (lambda it: LambdaLR(it, lambda epoch: epoch / 8), [0, 1, 2, 3, 4, 5]),
    (lambda it: ExponentialLR(it, 0.5), [8, 4, 2, 1]),
    (lambda it: MultiStepLR(it, [3, 1, 3], 0.5), [8, 4, 4, 1, 1]),
    (lambda it: LinearLR(it, 0.25, total_iters=3), [2, 4, 6, 8, 8]),
    (lambda it: LinearLR(it, 1, 0, 2), [8, 4, 0, 0]),
]


@pytest.mark.parametrize(("make", "expected"), SCHEDULES)
def test_schedules_also_when_resumed_at_every_epoch(make, expected):
    optimizer = optim.SGD([leaf(1.0)], lr=8)
    schedule = make(optimizer)
    for rate in expected:
        assert [optimizer.param_groups[0]["lr"]] == schedule.get_last_lr() == pytest.approx([rate])
        schedule.step()
        saved = optimizer.state_dict(), schedule.state_dict()
        optimizer = optim.SGD([leaf(1.0)], lr=100)
        schedule = make(optimizer)
        optimizer.load_state_dict(saved[0])
        schedule.load_state_dict(saved[1])


def test_a_schedule_does_not_silently_skip_a_group_added_later():
    optimizer = optim.SGD([leaf(1.0)], lr=1)
    schedule = LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    optimizer.add_param_group({"params": [leaf(1.0)]})
    with pytest.raises(ValueError, match="1 rates for 2 groups"):
        schedule.step()
    assert (schedule.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 1)


@pytest.mark.parametrize(
    ("settings", "metrics", "expected"),
    [
        ({"patience": 1}, [5, 5, 4, 4, math.nan, 4], [8, 8, 8, 8, 4, 4]),
        ({"cooldown": 1, "min_lr": 3}, [5, 5, 5, 5, 5, 5], [8, 4, 4, 3, 3, 3]),
        ({"mode": "max", "threshold": 0.5}, [4, 6, 7], [8, 4, 4]),
        ({"threshold": 1, "threshold_mode": "abs", "eps": 2}, [5, 3, 2, 2], [8, 8, 4, 4]),
    ],
)
def test_a_plateau_cuts_the_rate_also_when_resumed_at_every_epoch(settings, metrics, expected):
    optimizer = optim.SGD([leaf(1.0)], lr=8)
    schedule = ReduceLROnPlateau(optimizer, **{"factor": 0.5, "patience": 0, **settings})
    for metric, rate in zip(metrics, expected, strict=True):
        schedule.step(leaf(metric))
        assert [optimizer.param_groups[0]["lr"]] == schedule.get_last_lr() == [rate]
        saved, schedule = schedule.state_dict(), ReduceLROnPlateau(optimizer)
        schedule.load_state_dict(saved)


def test_a_plateau_takes_a_group_added_later_unless_each_had_its_own_floor():
    optimizer = optim.SGD([leaf(1.0)], lr=1)
    shared, own = (ReduceLROnPlateau(optimizer, patience=0, min_lr=floor) for floor in (0.5, [0.5]))
    optimizer.add_param_group({"params": [leaf(1.0)]})
    shared.step(math.inf)
    assert shared.get_last_lr() == [0.5, 0.5]
    with pytest.raises(ValueError, match="1 rates for 2 groups"):
        own.step(1)
    assert own.last_epoch == 0


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (LinearLR, "start_factor", 0),
        (LinearLR, "end_factor", 2),
        (ReduceLROnPlateau, "factor", 1),
        (ReduceLROnPlateau, "mode", "low"),
        (ReduceLROnPlateau, "threshold_mode", "relative"),
        (ReduceLROnPlateau, "min_lr", [0, 0]),
    ],
)
def test_bad_settings_of_a_schedule(kind, name, value):
    with pytest.raises(ValueError, match=f"{kind.__name__}: {name} "):
        kind(optim.SGD([leaf(1.0)]), **{name: value})


def test_gradients_given_to_step_are_sent_to_step_async():
    with pytest.raises(TypeError, match=r"got a tuple.*step_async\(grads\)"):
        optim.SGD([leaf(1.0)]).step((ag.ones(1),))
