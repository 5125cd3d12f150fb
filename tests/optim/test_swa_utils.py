"""Averaged models, their batch norms and their schedule."""

import pickle

import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.optim import swa_utils
from tests.helpers import leaf, run_program, unrelated_thread


def filled(model, value):
    model.load_state_dict({name: ag.full_like(each, value) for name, each in model.state_dict().items()})
    return model


def values(module):
    return {value for each in module.state_dict().values() for value in each.flatten().tolist()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 8),
        ({"avg_fn": swa_utils.get_swa_avg_fn()}, 8),
        ({"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()}, 8),
        ({"avg_fn": swa_utils.get_ema_avg_fn(0.5)}, 9),
        ({"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)}, 9),
    ],
)
@pytest.mark.parametrize("use_buffers", [False, True])
def test_three_updates_with_a_pickle_between(options, expected, use_buffers):
    model = nn.BatchNorm1d(2)
    average = swa_utils.AveragedModel(model, use_buffers=use_buffers, **options)
    for value in 4, 8, 12:
        average.update_parameters(filled(model, value))
        average = pickle.loads(pickle.dumps(average))
    norm = average.module
    assert (norm.weight.tolist(), average.n_averaged.item(), values(model)) == ([expected] * 2, 3, {12})
    assert norm.running_mean[0].item() == norm.num_batches_tracked.item() == (expected if use_buffers else 12)


def test_a_failing_update_changes_nothing_and_others_spare_graphs_in_flight():
    model = filled(nn.Linear(1, 1), 2)
    average = swa_utils.AveragedModel(model, avg_fn=lambda old, new, _: new if new.ndim == 2 else 1 / 0)
    output = average(x := ag.ones(1, requires_grad=True))
    average.update_parameters(filled(model, 3))
    with pytest.raises(ZeroDivisionError):
        average.update_parameters(filled(model, 4))
    with pytest.raises(ValueError, match="shapes"):
        average.update_parameters(nn.Linear(2, 1))
    output.backward()
    assert (values(average.module), average.n_averaged.item(), x.grad.item()) == ({3}, 1, 2)


def test_an_update_reads_one_version_while_steps_land(monkeypatch):
    model, clone = filled(nn.Linear(2, 2), 0), ag.Tensor.clone
    average, optimizer = swa_utils.AveragedModel(model), optim.SGD(model.parameters(), lr=1)
    for each in model.parameters():
        each.grad = ag.ones_like(each)

    def clone_and_step(tensor):
        result = clone(tensor)
        optimizer.step()
        return result

    monkeypatch.setattr(ag.Tensor, "clone", clone_and_step)
    average.update_parameters(model)
    assert values(average.module) == {0} != values(model)


def test_concurrent_updates_each_count_once():
    def mean(old, new, count):
        if pending:
            (thread := unrelated_thread(average.update_parameters, pending.pop())).start()
            thread.join()
        return old + (new - old) / (count + 1)

    first, second, *pending = (filled(nn.Linear(1, 1), value) for value in (0, 3, 6))
    average = swa_utils.AveragedModel(first, avg_fn=mean)
    average.update_parameters(first)
    average.update_parameters(second)
    assert (values(average.module), average.n_averaged.item()) == ({3}, 3)


def test_update_bn_takes_the_mean_over_batches_or_changes_nothing():
    norm, batches = nn.BatchNorm1d(1).eval(), [ag.tensor([[0.0], [2.0]]), (ag.tensor([[3.0], [7.0]]), "labels")]
    with ag.eval_mode():
        swa_utils.update_bn(batches, norm)
    with pytest.raises(ValueError, match="dimensions"):
        swa_utils.update_bn([batches[0], ag.ones(1)], norm)
    assert (norm.running_mean.item(), norm.running_var.item(), norm.momentum, norm.training) == (3, 5, 0.1, False)


def test_swalr_reaches_its_rate_and_stays():
    schedule, rates = swa_utils.SWALR(optim.SGD([leaf(0.0)], lr=1), 5, 4, "linear"), []
    for _ in range(6):
        rates += schedule.get_last_lr()
        schedule.step()
    assert rates == pytest.approx([1, 2, 3, 4, 5, 5])


def test_it_loads_on_first_use():
    program = """
        import sys, aiograd.optim as optim
        print("aiograd.nn" in sys.modules, optim.swa_utils.AveragedModel.__name__)
    """
    assert run_program(program) == "False AveragedModel"
