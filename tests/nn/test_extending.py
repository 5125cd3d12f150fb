"""What a module may add to `Module`'s own saving, loading, converting and differentiating."""

import asyncio
import copy
import pickle

import pytest

import aiograd as ag
from aiograd import nn
from tests.helpers import leaf


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.seen = {"rows": 0}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen["rows"] = int(state["rows"])


class Renamed(nn.Linear):
    """Its first version called the weight `kernel`."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state.pop(prefix + "kernel")
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.total = self.weight.sum().item()

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "bias"]


def values_of(module):
    return [each.tolist() for each in module.parameters()]


@pytest.mark.parametrize("awaited", [False, True])
async def test_extra_state_goes_through_a_file(tmp_path, awaited):
    source, target = nn.Sequential(Counting()), nn.Sequential(Counting())
    source[0].seen["rows"] = 7
    ag.save(source.state_dict(), tmp_path / "model.safetensors")
    state = ag.load(tmp_path / "model.safetensors")
    assert [*state] == ["0.weight", "0.bias", "0._extra_state"]
    await target.load_state_dict_async(state) if awaited else target.load_state_dict(state)
    assert target[0].seen == {"rows": 7} and values_of(target) == values_of(source)
    assert nn.Sequential(nn.Linear(2, 2)).load_state_dict(state, strict=False).unexpected_keys == ["0._extra_state"]
    assert "0._extra_state" in target.load_state_dict({}, strict=False).missing_keys


def test_a_module_reads_an_older_state_and_sees_what_it_loaded():
    model, old = nn.Sequential(Renamed(2, 1)), {"0.kernel": ag.ones(1, 2)}
    assert model.load_state_dict(old, strict=False) == (["0.bias"], [])
    assert model[0].total == 2 and [*old] == ["0.kernel"]
    assert [*model.state_dict()] == ["0.weight"]
    assert model.load_state_dict(model.state_dict(), strict=False) == (["0.bias"], [])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fault", [{"2._extra_state": {"rows": "many"}}, {"2.bias": ag.ones(3)}, {"3": ag.ones(1)}])
def test_a_failed_load_changes_nothing_though_modules_load_by_themselves(fault, assign):
    model = nn.Sequential(Renamed(2, 2), Counting(), Counting())
    state = {f"{at}.{name}": ag.ones(shape) for at in range(3) for name, shape in (("weight", (2, 2)), ("bias", (2,)))}
    state |= {"0.kernel": state.pop("0.weight"), "1._extra_state": {"rows": 5}, "2._extra_state": {"rows": 5}}
    before, parameters = values_of(model), [*map(id, model.parameters())]
    with pytest.raises((RuntimeError, ValueError)):
        model.load_state_dict(state | fault, assign=assign)
    assert values_of(model) == before and [*map(id, model.parameters())] == parameters
    assert model[1].seen == {"rows": 0} and not hasattr(model[0], "total")
    model.load_state_dict(state, assign=assign)
    assert model[1].seen == {"rows": 5} and model[0].total == 4


async def test_an_awaited_load_refuses_a_module_that_loads_by_itself():
    with pytest.raises(NotImplementedError, match=r"Renamed.*use load_state_dict"):
        await nn.Sequential(Renamed(2, 2)).load_state_dict_async({})


def forgive(module, keys):
    keys.missing_keys.remove("0.bias")


def test_the_hooks_on_state_dicts():
    model, calls = nn.Sequential(nn.Linear(1, 1)), []

    def pack(module, state, prefix, metadata):
        state[prefix + "twice"] = state.pop(prefix + "weight") * 2
        del state[prefix + "bias"]

    def unpack(module, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "twice") / 2

    handles = [
        model[0].register_state_dict_pre_hook(lambda module, prefix, keep_vars: calls.append(prefix)),
        model[0].register_state_dict_post_hook(pack),
        model[0].register_load_state_dict_pre_hook(unpack),
    ]
    model.register_load_state_dict_post_hook(forgive)
    assert [*model.state_dict()] == ["0.twice"] and calls == ["0."]
    assert model.load_state_dict({"0.twice": ag.tensor([[6.0]])}) == ([], []) and model[0].weight.item() == 3
    for handle in handles:
        handle.remove()
    assert pickle.loads(pickle.dumps(model)).load_state_dict({"0.weight": ag.ones(1, 1)}) == ([], [])


class Cached(nn.Linear):
    def _apply(self, fn):
        self.cache = fn(self.cache)
        return super()._apply(fn)


def test_apply_converts_what_is_not_registered():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sequential(cached := Cached(1, 1)))
    cached.cache = ag.ones(1)
    assert {each.dtype for each in (*model.double().parameters(), cached.cache)} == {ag.float64}


def test_call_super_init():
    class Named:
        def __init__(self, name):
            self.name = name

    class Both(nn.Module, Named):
        call_super_init = True

    assert Both("one").name == "one"
    with pytest.raises(TypeError, match="call_super_init"):
        nn.Module("one")


def test_a_buffer_registers_itself():
    module = nn.Module()
    module.mask, module.scratch = nn.Buffer(ag.ones(2)), nn.Buffer(ag.ones(2), persistent=False)
    assert [*dict(module.named_buffers())] == ["mask", "scratch"] and [*copy.deepcopy(module).state_dict()] == ["mask"]
    assert isinstance(module.mask, nn.Buffer) and not isinstance(module.mask * 2, nn.Buffer)


def test_a_wrapper_that_delegates_takes_its_child():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 1)
            self.weight = nn.Parameter(ag.ones(1))

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.inner, name)

    assert Wrapper().in_features == 3 and Wrapper().weight.shape == (1,)


def test_an_empty_module_dict_does_not_call_update():
    class Metrics(nn.ModuleDict):
        def update(self, predictions, targets):
            raise AssertionError

    assert len(Metrics()) == 0


class Product(nn.Module):
    def forward(self, x, scale, y):
        return x * y * scale, "label"


@pytest.mark.parametrize("awaited", [False, True])
async def test_backward_hooks_see_and_replace_gradients(awaited):
    module, seen = Product(), []

    def after(module, grad_input, grad_output):
        seen.append([[None if each is None else each.item() for each in grads] for grads in (grad_input, grad_output)])
        return grad_input[0] + 1, None, grad_input[2]

    async def after_a_wait(*args):
        await asyncio.sleep(0)
        return after(*args)

    module.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 10, None))
    handle = module.register_full_backward_hook(after_a_wait if awaited else after)
    x, y = leaf(2), leaf(3)
    await module(x, 1.0, y)[0].backward_async()
    assert seen == [[[30, None, 20], [10, None]]] and (x.grad.item(), y.grad.item()) == (31, 20)
    handle.remove()
    await module(x, 1.0, y)[0].backward_async()
    assert len(seen) == 1


def test_a_backward_hook_runs_though_no_input_requires_grad():
    layer, seen = nn.Linear(2, 1), []
    layer.register_full_backward_hook(lambda module, inputs, outputs: seen.append((inputs, outputs[0].tolist())))
    (3 * layer(ag.ones(2))).sum().backward()
    assert seen == [((None,), [3])] and layer.bias.grad.tolist() == [3]


async def test_passes_through_one_graph_give_a_hook_their_own_gradients():
    module, pairs, both = nn.Identity(), [], asyncio.Barrier(2)

    async def wait(grad):
        await both.wait()

    def inside(x):
        (doubled := x * 2).register_hook(wait)
        return doubled

    module.forward = inside
    module.register_full_backward_hook(lambda _, inputs, outputs: pairs.append((inputs[0].item(), outputs[0].item())))
    y = module(leaf(1))
    await asyncio.gather(*[y.backward_async(ag.full_like(y, each), retain_graph=True) for each in (1, 5)])
    assert sorted(pairs) == [(2, 1), (10, 5)]


def test_a_backward_hook_that_returns_too_little_fails_the_pass():
    module, x = Product(), leaf(2)
    module.register_full_backward_hook(lambda module, inputs, outputs: inputs[:1])
    with pytest.raises(RuntimeError, match="tuple of 3"):
        module(x, 1.0, x)[0].backward()
    assert x.grad is None


def test_a_layer_runs_the_parts_that_a_subclass_overrides():
    class Negated(nn.Conv1d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, -weight, None)

    class Constant(nn.TransformerDecoderLayer):
        def _sa_block(self, x, *masks):
            return 1

        def _mha_block(self, x, memory, *masks):
            return 10

        def _ff_block(self, x):
            return 100

    x, conv = ag.ones(1, 2), Negated(1, 1, 2)
    assert conv(x).item() == pytest.approx(-conv.weight.sum().item())
    assert Constant(2, 1, 2, norm_first=True)(x, x).tolist() == [[112, 112]]
    assert not nn.Embedding(2, 2, _freeze=True).weight.requires_grad


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_attribute_of_a_gradient_reaches_the_tensors_other_hooks(create_graph):
    """captum's LRP passes relevance over an activation in this way."""
    x, seen = ag.ones(2, requires_grad=True), []

    def mark(grad):
        grad.mark = 1
        return grad * 2

    y = x * 3
    for hook in seen.append, mark, seen.append:
        y.register_hook(hook)
    assert ag.autograd.grad(y.square().sum(), x, create_graph=create_graph)[0].tolist() == [36, 36]
    assert [getattr(grad, "mark", None) for grad in seen] == [1, None]
