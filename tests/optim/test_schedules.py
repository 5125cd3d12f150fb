"""Schedules in phases, and those made of others."""

import pytest

import aiograd as ag
from aiograd import optim
from aiograd.optim import lr_scheduler as schedules
from tests.helpers import leaf


def sgd():
    return optim.SGD([leaf(0.0)], lr=1)


def rates(schedule, count):
    found = []
    for _ in range(count):
        assert schedule.get_last_lr() == [schedule.optimizer.param_groups[0]["lr"]]
        found += schedule.get_last_lr()
        schedule.step()
    return found


def parts(optimizer):
    return [schedules.ConstantLR(optimizer, 0.25, 3), schedules.ExponentialLR(optimizer, 0.5)]


def sequence(optimizer):
    return schedules.SequentialLR(optimizer, parts(optimizer), [2])


LINEAR = {"anneal_strategy": "linear", "div_factor": 2, "final_div_factor": 2}
CASES = [
    (lambda it: schedules.ConstantLR(it, 0.5, 3), [0.5, 0.5, 0.5, 1, 1, 1]),
    (lambda it: schedules.ConstantLR(it, 0, 1), [0, 1, 1, 1, 1, 1]),
    (lambda it: schedules.PolynomialLR(it, 4, 2), [1, 9 / 16, 1 / 4, 1 / 16, 0, 0]),
    (lambda it: schedules.CosineAnnealingWarmRestarts(it, 1, 2), [1, 1, 0.5, 1, 0.5 + 0.5**1.5, 0.5]),
    (lambda it: schedules.OneCycleLR(it, 8, 6, pct_start=0.5, **LINEAR), [4, 6, 8, 6, 4, 2]),
    (lambda it: schedules.OneCycleLR(it, 8, 6, pct_start=0.5, three_phase=True, **LINEAR), [4, 6, 8, 6, 4, 2]),
    (lambda it: schedules.ChainedScheduler(parts(it)), [1 / 4, 1 / 8, 1 / 16, 1 / 8, 1 / 16, 1 / 32]),
    (sequence, [0.25, 0.25, 1, 0.5, 0.25, 0.125]),
    (lambda it: schedules.SequentialLR(it, [parts(it)[1], sequence(it)], [2]), [1, 0.5, 0.25, 0.25, 1, 0.5]),
]


@pytest.mark.parametrize("saved_at", [1, 4])
@pytest.mark.parametrize(("make", "expected"), CASES)
def test_six_epochs_with_a_save_between(make, expected, saved_at, tmp_path):
    first, second = make(sgd()), make(sgd())
    found = rates(first, saved_at)
    ag.save([first.optimizer.state_dict(), first.state_dict()], tmp_path / "state")
    for part, state in zip((second.optimizer, second), ag.load(tmp_path / "state")):
        part.load_state_dict(state)
    assert found + rates(second, 6 - saved_at) == pytest.approx(expected)


def test_one_cycle_moves_the_momentum_against_the_rate_and_ends():
    adam = optim.Adam([leaf(0.0)])
    schedule, betas = schedules.OneCycleLR(adam, 1, 4, pct_start=0.5), []
    for _ in range(4):
        betas += adam.param_groups[0]["betas"]
        schedule.step()
    assert betas == pytest.approx([0.95, 0.999, 0.85, 0.999, 0.9, 0.999, 0.95, 0.999])
    with pytest.raises(ValueError, match="step 5 of a cycle of 4"):
        schedule.step()


def test_warm_restarts_go_to_any_epoch():
    schedule = schedules.CosineAnnealingWarmRestarts(sgd(), 1, 3)
    schedule.step(2.5)
    assert (schedule.get_last_lr(), schedule.last_epoch) == ([pytest.approx(0.5)], 2)


async def test_a_failed_transaction_takes_back_the_parts_too():
    optimizer = sgd()
    schedule, failing = sequence(optimizer), schedules.LambdaLR(optimizer, lambda epoch: 1 / (1 - epoch))
    before = schedule.state_dict()
    with pytest.raises(ZeroDivisionError):
        async with optim.transaction(optimizer, schedules=[schedule, failing]):
            pass
    assert schedule.state_dict() == before


def test_a_state_that_fits_only_some_parts_changes_nothing():
    schedule, other = sequence(sgd()), sequence(sgd())
    other.step()
    before, state = schedule.state_dict(), other.state_dict()
    del state["_schedulers"][1]["gamma"]
    with pytest.raises(KeyError, match="gamma"):
        schedule.load_state_dict(state)
    assert schedule.state_dict() == before


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda it: schedules.ConstantLR(it, 2), "factor"),
        (lambda it: schedules.CosineAnnealingWarmRestarts(it, 2.5), "T_0"),
        (lambda it: schedules.CosineAnnealingWarmRestarts(it, 2).step(-1), "epoch"),
        (lambda it: schedules.OneCycleLR(it, 1, epochs=3), "no length"),
        (lambda it: schedules.OneCycleLR(it, [1, 2], 9), "2 values for 1 groups"),
        (lambda it: schedules.OneCycleLR(it, 1, 9, anneal_strategy="square"), "square"),
        (lambda it: schedules.OneCycleLR(optim.Adagrad([leaf(0.0)]), 1, 9), "cycle_momentum=False"),
        (lambda it: schedules.SequentialLR(it, parts(it), [1, 2]), "milestones"),
        (lambda it: schedules.SequentialLR(it, parts(sgd()), [1]), "another optimizer"),
        (lambda it: schedules.ChainedScheduler([]), "empty"),
        (lambda it: schedules.ChainedScheduler([schedules.ReduceLROnPlateau(it)]), "metric"),
    ],
)
def test_bad_settings_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make(sgd())


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_a_combined_step_that_fails_moves_no_part(is_handed_over):
    optimizer, factors = sgd(), {0: 1.0}
    schedule = schedules.ChainedScheduler(
        [schedules.ExponentialLR(optimizer, 0.5), schedules.LambdaLR(optimizer, lambda epoch: factors[epoch])]
    )
    if is_handed_over:
        schedule = schedules.SequentialLR(optimizer, [schedules.ConstantLR(optimizer, 0.25), schedule], [1])
    factors.clear()
    before = schedule.state_dict(), optimizer.param_groups[0]["lr"]
    with pytest.raises(KeyError):
        schedule.step()
    assert (schedule.state_dict(), optimizer.param_groups[0]["lr"]) == before
