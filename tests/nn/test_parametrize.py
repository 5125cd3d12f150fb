import asyncio
import copy
import pickle

import pytest

import aiograd as ag
from aiograd import nn
from aiograd.nn.utils import parametrize
from aiograd.nn.utils.parametrizations import spectral_norm, weight_norm
from aiograd.nn.utils.parametrize import cached, register_parametrization, remove_parametrizations
from aiograd.utils.checkpoint import checkpoint


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x

    def right_inverse(self, x):
        return x.div_(2)


class Shortened(Doubled):
    def forward(self, x):
        return x[:1]


def doubled():
    return register_parametrization(nn.Linear(2, 2), "weight", Doubled())


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 2), doubled])
def test_a_failed_registration_changes_nothing(make):
    layer, parametrization = make(), Shortened().eval()
    before, kind = values(layer), type(layer)
    with pytest.raises(ValueError, match="unsafe=True"):
        register_parametrization(layer, "weight", parametrization)
    assert values(layer) == before and type(layer) is kind and not parametrization.training


def test_the_original_stays_the_object_that_the_optimizer_has():
    layer = nn.Linear(2, 2)
    weight, before = layer.weight, layer.weight.tolist()
    register_parametrization(layer, "weight", Doubled())
    assert layer.parametrizations.weight.original is weight and layer.weight.tolist() == before
    assert parametrize.type_before_parametrizations(layer) is nn.Linear and "weight" in dir(layer)
    remove_parametrizations(layer, "weight")
    assert layer.weight is weight and weight.tolist() == before and type(layer) is nn.Linear


def test_a_step_that_lands_during_a_registration_is_not_lost():
    layer = nn.Linear(1, 1)
    weight, before = layer.weight, layer.weight.item()
    weight.grad, steps = ag.ones(1, 1), [ag.optim.SGD([weight], lr=1).step]

    class Overtaken(Doubled):
        def right_inverse(self, x):
            while steps:
                steps.pop()()
            return x / 2

    assert register_parametrization(layer, "weight", Overtaken()).weight.item() == pytest.approx(before - 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_independent(duplicate):
    layer = weight_norm(nn.Linear(2, 2))
    other, before = duplicate(layer), layer.weight.tolist()
    assert other.weight.tolist() == before
    other.weight = ag.ones(2, 2)
    remove_parametrizations(other, "weight")
    assert layer.weight.tolist() == before and ag.allclose(other.weight, ag.ones(2, 2))


def test_a_bare_module_and_a_parametrized_bias():
    module = nn.Module()
    module.scale = nn.Parameter(ag.ones(()))
    assert register_parametrization(module, "scale", Doubled()).scale.item() == 1
    assert "bias=True" in repr(register_parametrization(nn.Linear(1, 1), "bias", Doubled()))
    with pytest.raises(TypeError, match="module of its own"):
        register_parametrization(nn.ParameterList([ag.ones(1)]), "0", Doubled())


async def test_the_cache_belongs_to_the_task():
    layer, entered, left = doubled(), asyncio.Event(), asyncio.Event()

    async def is_cached_after(event):
        await event.wait()
        return layer.weight is layer.weight

    other = asyncio.create_task(is_cached_after(entered))
    with cached():
        with cached():
            first = layer.weight
        entered.set()
        outliving = asyncio.create_task(is_cached_after(left))
        assert not await other and layer.weight is first
    left.set()
    assert not await outliving and layer.weight is not first
    assert await cached()(is_cached_after)(left)


def test_the_cache_drops_no_gradient_and_hides_no_other_weights():
    layer, x = doubled(), ag.ones(2)
    with cached():
        with ag.no_grad():
            layer(x)
        assert layer.weight.requires_grad
        zero = {"parametrizations.weight.original": ag.zeros(2, 2)}
        assert ag.equal(ag.func.functional_call(layer, zero, x), layer.bias)
        assert ag.equal(ag.func.functional_call(layer, {"weight": ag.zeros(2, 2)}, x), layer.bias)
        layer.weight = ag.ones(2, 2)
        assert layer.weight.tolist() == [[1, 1], [1, 1]]


def test_a_checkpoint_may_be_run_again_after_the_cache_has_closed():
    layer, x = weight_norm(nn.Linear(2, 2)), ag.randn(3, 2)
    twice, weights = nn.Sequential(layer, layer), list(layer.parameters())
    with cached():
        output = checkpoint(twice, x, use_reentrant=False)
    assert all(map(ag.allclose, ag.autograd.grad(output.sum(), weights), ag.autograd.grad(twice(x).sum(), weights)))


def test_per_example_gradients():
    layer, x = weight_norm(nn.Linear(2, 3)), ag.randn(4, 2)
    weights = dict(layer.named_parameters())
    each = ag.vmap(ag.func.grad(lambda w, row: ag.func.functional_call(layer, w, row).sum()), (None, 0))(weights, x)
    layer(x).sum().backward()
    assert all(ag.allclose(each[name].sum(0), weight.grad, atol=1e-5) for name, weight in weights.items())


async def test_a_snapshot_hides_a_transactions_step():
    layer, x, go = weight_norm(nn.GRU(2, 2), "weight_hh_l0"), ag.randn(3, 2), asyncio.Event()
    optimizer = ag.optim.SGD(layer.parameters(), lr=1)

    async def step():
        await go.wait()
        async with ag.optim.transaction(optimizer):
            with cached():
                await layer(x)[0].sum().backward_async()

    task, before = asyncio.create_task(step()), layer.weight_hh_l0.tolist()
    with ag.snapshot():
        go.set()
        await task
        assert layer.weight_hh_l0.tolist() == before
    assert layer.weight_hh_l0.tolist() != before


def test_capture_follows_registration_assignment_and_the_cache():
    shift = [0.0]

    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + shift[0]

    layer, x = Shifted(2, 2), ag.ones(2)
    captured = ag.capture(layer)

    def check():
        replays = captured.statistics().replays
        assert all(ag.allclose(captured(x), layer(x)) for _ in range(4))
        return captured.statistics().replays > replays

    with ag.Engine(deterministic=True).use():
        assert check()
        weight_norm(layer)
        assert check()
        layer.weight, shift[0] = ag.ones(2, 2), 1.0
        assert check()
        with cached():
            assert not check()
        remove_parametrizations(layer, "weight")
        assert check()


def test_spectral_norm_follows_the_largest_singular_value_while_training():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = ag.tensor([[4.0, 0], [0, 1]])
    spectral_norm(layer, n_power_iterations=20)
    (layer.weight + layer.weight)[1, 1].backward()
    original = layer.parametrizations.weight.original
    ag.testing.assert_close(original.grad, ag.tensor([[-0.125, 0], [0, 0.5]]))
    original.data = ag.tensor([[3.0, 4], [0, 0]])
    assert layer.eval().weight[0, 0].item() == pytest.approx(1)
    assert layer.train().weight[0, 0].item() == pytest.approx(0.6)
    with pytest.raises(ValueError, match="at least 1, got 0"):
        spectral_norm(nn.Linear(1, 1), n_power_iterations=0)
