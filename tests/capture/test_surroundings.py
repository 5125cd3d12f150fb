"""A replay runs no Python, so it must notice every change that the Python would have."""

import contextvars
import dataclasses
import functools
import random
import sys
import types

import numpy as np
import pytest

import aiograd as ag
from aiograd import distributions, nn
from tests.capture.conftest import ready

pytestmark = pytest.mark.usefixtures("numpy_only")
SCALE = 2.0
VARIABLE = contextvars.ContextVar("scale", default=2.0)


def helper(x):
    return x * SCALE


class Settings:
    scale = 2.0

    @property
    def doubled(self):
        return 2 * self.scale

    def apply(self, x):
        return x * self.doubled


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


def a_global(patch):
    return lambda x: helper(x), lambda: patch.setattr(sys.modules[__name__], "SCALE", 3.0)


def a_replaced_helper(patch):
    return lambda x: helper(x), lambda: patch.setattr(sys.modules[__name__], "helper", ag.tanh)


def a_python_module(patch):
    config = types.ModuleType("config")
    config.scale = 2.0
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 3.0)


def a_class_attribute(patch):
    return Settings().apply, lambda: patch.setattr(Settings, "scale", 3.0)


def a_new_instance_attribute(patch):
    settings = Settings()
    return settings.apply, lambda: setattr(settings, "scale", 3.0)


def a_slot(patch):
    settings = Slotted()
    return lambda x: x * settings.scale, lambda: setattr(settings, "scale", 3.0)


def a_namespace_in_a_partial(patch):
    options = types.SimpleNamespace(scale=2.0)
    return functools.partial(lambda options, x: x * options.scale, options), lambda: setattr(options, "scale", 3.0)


def a_nested_dict(patch):
    config = {"model": {"scales": [1.0, 2.0]}}
    return lambda x: x * config["model"]["scales"][1], lambda: config["model"]["scales"].reverse()


def a_dict_that_also_counts(patch):
    state = {"calls": 0, "scale": 2.0}

    def function(x):
        state["calls"] += 1
        return x * state["scale"]

    return function, lambda: state.update(scale=3.0)


def a_longer_list(patch):
    layers = [ag.tanh]
    return lambda x: functools.reduce(lambda h, f: f(h), layers, x), lambda: layers.append(ag.exp)


def a_small_array(patch):
    scales = np.array([2.0])
    return lambda x: x * float(scales[0]), lambda: scales.fill(3)


def a_large_array(patch):
    table = np.ones(100_000, "f")
    return lambda x: x * ag.tensor(table)[-3:], lambda: table.fill(3)


def a_context_variable(patch):
    return lambda x: x * VARIABLE.get(), lambda: VARIABLE.set(3.0)


def a_decorated_function(patch):
    return ag.enable_grad()(helper), lambda: patch.setattr(sys.modules[__name__], "SCALE", 3.0)


def another_capture(patch):
    inner = ag.capture(helper)
    return lambda x: inner(x) + 1, lambda: patch.setattr(sys.modules[__name__], "SCALE", 3.0)


class Scaled(distributions.Transform):
    def _call(self, x):
        return x * SCALE


class Scaler:
    def __init__(self):
        self.factor = SCALE


def a_constructor(patch):
    return lambda x: x * Scaler().factor, lambda: patch.setattr(sys.modules[__name__], "SCALE", 3.0)


def a_method_that_only_aiograd_calls(patch):
    return lambda x: Scaled()(x), lambda: patch.setattr(sys.modules[__name__], "SCALE", 3.0)


def a_prior(patch):
    prior = distributions.Normal(ag.zeros(3), 1.0)
    return distributions.Independent(prior, 1).log_prob, lambda: setattr(prior, "loc", ag.ones(3))


def a_transform_in_a_distribution(patch):
    affine = distributions.AffineTransform(0.0, 2.0)
    flow = distributions.TransformedDistribution(distributions.Normal(0.0, 1.0), [affine])
    return lambda x: flow.log_prob(x), lambda: setattr(affine, "scale", 3.0)


def scheduled():
    optimizer = ag.optim.SGD([nn.Parameter(ag.ones(1))], lr=1.0)
    schedule = ag.optim.lr_scheduler.StepLR(optimizer, 1)
    return optimizer, schedule, lambda: (optimizer.step(), schedule.step())


def a_schedules_epoch(patch):
    _, schedule, step = scheduled()
    return lambda x: x * schedule.last_epoch, step


def a_schedules_rate(patch):
    _, schedule, step = scheduled()
    return lambda x: x * schedule.get_last_lr()[0], step


def an_optimizers_rate(patch):
    optimizer, _, step = scheduled()
    return lambda x: x * optimizer.param_groups[0]["lr"], step


def a_new_hook(patch):
    model = nn.Sequential(nn.Tanh())
    return model, lambda: model[0].register_forward_hook(lambda module, args, output: output + 1)


def a_module_out_of_sight(patch):
    model = nn.LeakyReLU(0.1)
    fetch = iter(lambda: model, None).__next__
    return lambda x: fetch()(-x), lambda: setattr(model, "negative_slope", 0.5)


def a_weight_of_another_shape(patch):
    weight = ag.ones(3)
    return lambda x: x * weight, lambda: setattr(weight, "data", ag.full((2, 3), 2.0))


def a_weight_of_another_dtype(patch):
    model = nn.Linear(3, 3)
    return lambda x: model(x.to(model.weight.dtype)), model.double


def the_default_dtype(patch):
    patch.setattr("aiograd._values.dtypes._default_float", ag.float32)
    return lambda x: ag.ones(3) / 3, lambda: ag.set_default_dtype(ag.float64)


CHANGES = [each for name, each in list(globals().items()) if name.startswith(("a_", "an_", "another_", "the_"))]


@pytest.mark.parametrize("make", CHANGES)
def test_a_change_is_seen(make, monkeypatch):
    def check():
        (function, change), x = make(monkeypatch), ag.tensor([1.0, 2.0, 3.0])
        fast = ready(function, x)
        before = fast(x).tolist()
        assert fast.statistics().replays == 1
        change()
        assert [fast(x).tolist() for _ in range(4)] == [function(x).tolist()] * 4 != [before] * 4

    contextvars.copy_context().run(check)


def test_a_transforms_cache_answers_only_for_its_own_tensor():
    exp = distributions.ExpTransform(cache_size=1)
    cached = exp(ag.tensor([5.0]))
    fast = ready(lambda y: exp.inv(y) + 1, cached)
    assert fast(cached).item() == 6 and fast(ag.ones(1)).item() == 1


def test_what_is_cached_at_its_first_use_is_replayed_from_then_on():
    class Tables:
        @functools.cached_property
        def ramp(self):
            return ag.arange(2.0) + 1

    tables, prior = Tables(), distributions.MultivariateNormal(ag.zeros(2), scale_tril=2 * ag.eye(2))
    fast = ag.capture(lambda x: x * tables.ramp @ prior.covariance_matrix)
    assert [fast(ag.ones(2)).tolist() for _ in range(5)] == [[4, 8]] * 5 and fast.statistics().replays == 2


async def test_an_optimizer_that_a_model_only_holds_may_step():
    class Agent(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["state"]).sum()

    agent = Agent(2, 2)
    agent.optimizer = ag.optim.Adam(agent.parameters())
    agent.schedule = ag.optim.lr_scheduler.ExponentialLR(agent.optimizer, 0.9)
    fast = ag.capture(agent)
    for _ in range(8):
        async with ag.optim.transaction(agent.optimizer, schedules=[agent.schedule]):
            await fast({"state": ag.ones(2)}).backward_async()
    assert fast.statistics().replays >= 5


def test_a_counter_that_only_the_constructor_names_may_count():
    class Trainer(Settings):
        def __init__(self):
            self.steps = 0

        def apply(self, x):
            return super().apply(x)

    fast = ready((trainer := Trainer()).apply, ag.ones(1))
    trainer.steps += 1
    assert fast(ag.ones(1)).item() == 4 and fast.statistics().replays == 1


def reasons_of(function, calls=8):
    fast, x = ag.capture(function), ag.ones(2, requires_grad=True)
    results = [fast(x) for _ in range(calls)]
    assert fast.statistics().eager_calls == calls
    return results, " ".join(fast.statistics().reasons)


def test_a_counter_makes_it_eager_even_before_it_matters():
    step = 0

    def function(x):
        nonlocal step
        step += 1
        return x * (1 if step < 6 else 2)

    results, reasons = reasons_of(function)
    assert [each[0].item() for each in results] == [1] * 5 + [2] * 3 and "changes step" in reasons


def test_a_counter_in_a_container_makes_the_recordings_disagree():
    seen = []
    results, reasons = reasons_of(lambda x: x * (seen.append(0) or len(seen)))
    assert [each[0].item() for each in results] == [*range(1, 9)] and "something else each time" in reasons


@pytest.mark.parametrize(
    "source",
    [
        *(random, random.Random(0), np.random, np.random.default_rng(0)),
        *(np.random.RandomState(0), np.random.RandomState(np.random.PCG64(0))),
    ],
)
def test_a_rare_random_branch_is_not_baked_in(source):
    assert "generator" in reasons_of(lambda x: x * 2 if source.random() < 1e-9 else x * 3)[1]


def test_a_rare_branch_on_raw_bits_is_not_baked_in():
    bits = np.random.PCG64(0)
    assert "generator" in reasons_of(lambda x: x * 2 if bits.random_raw() == 0 else x * 3)[1]


def test_numpys_global_generator_may_be_of_any_kind():
    earlier = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        x = ag.tensor([1.0, 2.0])
        fast = ready(lambda x: x * 2, x)
        assert fast(x).tolist() == [2.0, 4.0] and fast.statistics().replays == 1
    finally:
        np.random.set_bit_generator(earlier)


def test_a_module_that_keeps_a_result_goes_on_doing_so():
    class Keeping(nn.Module):
        def forward(self, x):
            self.last = x * 2
            return self.last + 1

    model, kept = Keeping(), []
    assert "a module's last" in reasons_of(model)[1]
    assert "tensors" in reasons_of(lambda x: kept.append(x * 2) or x + 1)[1] and len(kept) == 8


def test_a_cache_that_is_filled_once_delays_the_replay_by_a_call():
    cache = {}

    def function(x):
        if "table" not in cache:
            cache["table"] = ag.arange(2.0)
        return x + cache["table"]

    fast = ag.capture(function)
    assert [fast(ag.ones(2)).tolist() for _ in range(5)] == [[1, 2]] * 5 and fast.statistics().replays == 2


def test_an_argument_that_is_also_in_the_closure_is_not_taken_for_it():
    w = ag.tensor([2.0])
    fast = ready(lambda x: x * w, w)
    assert fast(w).item() == 4 and fast.statistics().replays == 1
    assert [fast(ag.tensor([5.0])).item() for _ in range(4)] == [10] * 4


def test_train_and_eval_each_keep_their_program():
    model, x = nn.Dropout(1.0), ag.ones(2)
    fast = ag.capture(model)
    for _ in range(6):
        assert fast.train()(x).tolist() == fast(x).tolist() == [0, 0]
        assert fast.eval()(x).tolist() == fast(x).tolist() == [1, 1]
    with ag.eval_mode():
        assert fast.train()(x).tolist() == [fast(x).tolist() for _ in range(3)][-1] == [1, 1]
    assert fast.statistics().recordings == 6


def test_ever_new_signatures_are_neither_all_kept_nor_all_recorded():
    fast = ag.capture(lambda x, scale: x * scale)
    for scale in range(3_000):
        assert fast(ag.ones(1), scale).item() == scale
    assert fast.statistics().recordings < 150
    for size in range(1, 100):
        fast._warm_up((ag.ones(size), 1), {})
    assert fast.statistics().programs == 64
