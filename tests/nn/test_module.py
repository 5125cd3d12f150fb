"""`Module`, `Parameter` and the containers."""

import asyncio
import copy
import pickle
from collections import OrderedDict

import pytest

import aiograd as ag
from aiograd import nn
from tests.helpers import Blocker


class Scale(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = nn.Parameter(ag.tensor([factor]))

    def forward(self, x, shift=0):
        return x * self.factor + shift


class AwaitedScale(Scale):
    async def forward(self, x, shift=0):
        await asyncio.sleep(0)
        return super().forward(x, shift)


class Net(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.first = Scale(factor)
        self.own = nn.Parameter(ag.full((2,), factor))
        self.rest = nn.ModuleList([Scale(factor + 1), self.first])
        self.register_buffer("count", ag.tensor(int(factor)))
        self.register_buffer("cache", ag.zeros(1), persistent=False)


def values(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


def add_one(module, args, output):
    return output + 1


def test_a_parameter_is_a_leaf_on_the_same_memory_whose_results_are_plain():
    source = ag.ones(2, requires_grad=True) * 2
    parameter = nn.Parameter(source)
    assert (parameter.is_leaf, parameter.requires_grad, parameter.data_ptr()) == (True, True, source.data_ptr())
    assert {type(result) for result in (parameter + 1, parameter[0], parameter.detach())} == {ag.Tensor}
    with pytest.raises(RuntimeError, match="floating point"):
        nn.Parameter(ag.tensor([1]))
    with pytest.raises(TypeError, match="must be a Tensor"):
        nn.Parameter([1.0])


def test_walking_the_tree_meets_shared_things_once():
    net, visited = Net(), []
    assert list(dict(net.named_parameters())) == ["own", "first.factor", "rest.0.factor"]
    assert list(dict(net.named_parameters("net", recurse=False))) == ["net.own"]
    assert list(dict(net.named_modules())) == ["", "first", "rest", "rest.0"]
    assert list(dict(net.named_buffers())) == ["count", "cache"]
    assert list(net.state_dict()) == ["own", "count", "first.factor", "rest.0.factor", "rest.1.factor"]
    assert net.get_parameter("rest.1.factor") is net.get_submodule("first").factor
    assert net.apply(visited.append) is net
    assert visited[0] is net.first and visited[-1] is net
    assert {module.training for module in net.eval().modules()} == {False}
    assert {parameter.requires_grad for parameter in net.requires_grad_(False).parameters()} == {False}


def test_get_buffer_finds_only_buffers():
    outer = nn.Sequential(Net())
    outer[0].plain = ag.ones(1)
    assert outer.get_buffer("0.cache") is outer[0].cache
    for path in ("0.own", "0.plain"):
        with pytest.raises(AttributeError, match="not registered as a buffer"):
            outer.get_buffer(path)


def test_assignment_moves_a_name_between_kinds_but_never_drops_a_parameter_unasked():
    net = Net()
    net.plain = 1
    net.plain = nn.Parameter(ag.ones(1))
    net.count = ag.tensor(5)
    net.first = None
    del net.rest
    assert values(net) == {"own": [2, 2], "plain": [1], "count": 5}
    with pytest.raises(TypeError, match=r"nn\.Parameter"):
        net.own = net.own * 2
    for name in ("a.b", "", "own", "train"):
        with pytest.raises(KeyError):
            net.add_module(name, Scale())
    with pytest.raises(AttributeError, match=r"super\(\).__init__"):
        object.__new__(Net).weight = net.own
    with pytest.raises(NotImplementedError, match="Net has no forward"):
        net(1)


def test_to_keeps_parameters_and_integer_dtypes_and_converts_gradients():
    net = Net()
    own = net.own
    own.sum().backward()
    net.to("cpu:1", ag.float64)
    assert net.own is own
    assert [each.dtype for each in (own, own.grad, net.cache, net.count)] == [ag.float64] * 3 + [ag.int64]
    assert {str(each.device) for each in (own, own.grad, net.cache, net.count)} == {"cpu:1"}
    assert str(net.float().count.device) == "cpu:1"
    own.sum().backward()
    assert (own.grad.dtype, own.grad.tolist()) == (ag.float32, [2, 2])
    with pytest.raises(TypeError, match="float dtype"):
        net.to(ag.int64)
    net.zero_grad()
    assert own.grad is None


def test_loading_copies_in_place_and_converts():
    net, other = Net(), Net(5.0).double()
    own, alias = net.own, net.own.detach()
    assert net.load_state_dict(other.state_dict()) == ([], [])
    assert values(net) == values(other)
    assert (net.own is own, own.dtype, alias.tolist(), own._version) == (True, ag.float32, [5, 5], 1)
    assert net.load_state_dict({"own": ag.zeros(2), "extra": 1}, strict=False).unexpected_keys == ["extra"]
    assert own.tolist() == [0, 0]


def test_loading_a_modules_own_tensors_swapped():
    pair = nn.ModuleList([Scale(1.0), Scale(2.0)])
    pair.load_state_dict({"0.factor": pair[1].factor, "1.factor": pair[0].factor})
    assert values(pair) == {"0.factor": [2], "1.factor": [1]}


def test_assigning_takes_over_the_tensors_and_keeps_ties():
    net, state = Net(), Net(5.0).double().state_dict()
    net.rest[0].factor = net.first.factor
    net.own.requires_grad_(False)
    net.load_state_dict(state, assign=True)
    assert (type(net.own), net.own.data_ptr(), net.own.requires_grad) == (nn.Parameter, state["own"].data_ptr(), False)
    assert net.first.factor is net.rest[0].factor


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda state: state.pop("rest.0.factor"), "Missing keys: 'rest.0.factor'"),
        (lambda state: state.update(cache=ag.ones(1)), "Unexpected keys: 'cache'"),
        (lambda state: state.update({"rest.0.factor": ag.ones(3)}), r"'rest.0.factor'.*\(3,\).*\(1,\)"),
        (lambda state: state.update({"rest.0.factor": [1.0]}), "must be a Tensor"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, words, assign):
    net, state = Net(), Net(5.0).state_dict()
    spoil(state)
    with pytest.raises(RuntimeError, match=words):
        net.load_state_dict(state, assign=assign)
    assert values(net) == values(Net())


async def test_a_cancel_does_not_cut_loading_in_half():
    blocker = Blocker()

    class Slow(ag.Tensor):
        def detach(self):
            blocker()
            return super().detach()

    net, state = Net(), Net(5.0).double().state_dict()
    state["count"] = state["count"].as_subclass(Slow)
    task = asyncio.create_task(ag.offload(net.load_state_dict, state))
    await blocker.wait_entered()
    task.cancel()
    blocker.release.set()
    await asyncio.wait([task])
    assert (task.cancelled(), values(net)) == (True, values(Net(5.0)))


def test_hooks_change_arguments_and_results_in_order_until_removed():
    scale = Scale()
    handles = [
        scale.register_forward_pre_hook(lambda module, args: args[0] + 1),
        scale.register_forward_pre_hook(lambda module, args, kwargs: (args, {"shift": 100}), with_kwargs=True),
        scale.register_forward_hook(add_one),
        scale.register_forward_hook(lambda module, args, output: output * 10, prepend=True),
        scale.register_forward_hook(lambda module, args, output: None),
    ]
    assert scale(ag.ones(1)).item() == 1041
    for handle in handles:
        handle.remove()
    assert scale(ag.ones(1)).item() == 2
    with pytest.raises(TypeError, match="nothing would await"):
        scale.register_forward_hook(asyncio.sleep)


@pytest.mark.parametrize("kind", [Scale, AwaitedScale])
async def test_only_hooks_that_ask_for_it_run_after_an_error(kind):
    scale, calls = kind(), []
    scale.register_forward_hook(lambda *args: calls.append("plain"))
    scale.register_forward_hook(lambda module, args, output: calls.append(output), always_call=True)
    with pytest.raises(TypeError):
        await scale(None)
    assert calls == [None]


async def test_an_async_forward_is_awaited_with_its_hooks_also_inside_a_sequential():
    async def add_ten(module, args):
        await asyncio.sleep(0)
        return args[0] + 10

    model = nn.Sequential(Scale(), AwaitedScale(3.0), Scale(), AwaitedScale(1.0))
    model[1].register_forward_pre_hook(add_ten)
    for module in (model[1], model):
        module.register_forward_hook(add_one)
    output = await model(ag.ones(1))
    await output.backward_async()
    assert (output.item(), model[1].factor.grad.item()) == (75, 24)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_independent_and_keeps_ties_and_hooks(duplicate):
    net = Net()
    net.rest[0].factor = net.first.factor
    net.first.register_forward_hook(add_one)
    other = duplicate(net)
    nn.init.zeros_(net.first.factor)
    assert other.rest[1] is other.first and other.rest[0].factor is other.first.factor
    assert (type(other.own), other.own.requires_grad, other.first(ag.ones(1)).item()) == (nn.Parameter, True, 3)


def test_repr():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.ModuleDict({"act": nn.LeakyReLU(0.5)}), nn.Tanh())
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): Linear(in_features=2, out_features=3, bias=False)",
        "  (1): ModuleDict(",
        "    (act): LeakyReLU(negative_slope=0.5, inplace=False)",
        "  )",
        "  (2): Tanh()",
        ")",
    ]


@pytest.mark.parametrize(
    ("make", "item"),
    [
        (lambda items: nn.Sequential(*items), Scale),
        (nn.ModuleList, Scale),
        (nn.ParameterList, lambda value: ag.tensor([value])),
    ],
)
def test_lists_keep_their_keys_in_order(make, item):
    items = make([item(1.0), item(2.0), item(3.0)])
    items.append(item(4.0)).insert(0, item(0.0))
    del items[1]
    items[-1] = item(5.0)
    items += items[1:2]
    assert [(key[0], value) for key, (value,) in values(items).items()] == list(zip("01234", [0, 2, 3, 5, 2]))
    with pytest.raises(IndexError, match="5 items"):
        items[5]
    with pytest.raises(TypeError):
        items.extend([item(6.0), len])
    assert len(items) == 5


@pytest.mark.parametrize("container", [nn.Sequential, nn.ModuleList])
def test_adding_subclasses_gives_the_plain_container(container):
    class Repeated(container):
        def __init__(self, times):
            super().__init__()
            self.extend(Scale() for _ in range(times))

    joined = Repeated(2) + Repeated(1)
    assert (type(joined), len(joined)) == (container, 3)


def test_a_slice_of_a_subclass_is_made_from_its_items():
    class Blocks(nn.ModuleList):
        def __init__(self, blocks):
            super().__init__(blocks)

    rest = Blocks([Scale(1.0), Scale(2.0)])[1:]
    assert (type(rest), values(rest)) == (Blocks, {"0.factor": [2]})


def test_none_in_a_parameter_list_is_no_parameter():
    items = nn.ParameterList([None, ag.ones(1)])
    assert (items[0], values(items), "(0): None" in repr(items)) == (None, {"1": [1]}, True)


def test_named_containers():
    named = nn.Sequential(OrderedDict(a=Scale(2.0), b=Scale(3.0)))
    assert (named(ag.ones(1)).item(), values(named[1:])) == (6, {"b.factor": [3]})
    table = nn.ModuleDict({"z": named.a, "y": named.b})
    table.update([("x", table.pop("z"))])
    assert (list(table), "z" in table, table["x"] is table.x is named.a) == (["y", "x"], False, True)


def test_a_parameter_dict_registers_its_items_and_sorts_only_a_plain_dict():
    table = nn.ParameterDict({"b": ag.ones(2), "a": nn.Parameter(ag.ones(1)), "none": None})
    table.update(OrderedDict(z=ag.ones(1), y=ag.ones(1)))
    assert list(table) == list(table.copy()) == list(reversed(table))[::-1] == ["a", "b", "none", "z", "y"]
    assert list(nn.Sequential(table).state_dict()) == ["0.a", "0.b", "0.z", "0.y"]
    assert (
        table["b"]
        is table.b
        is table.get("b")
        is table.setdefault("b")
        is pickle.loads(pickle.dumps(table)).get("c", table.b)
    )
    assert type(table["b"]) is nn.Parameter and "(b): float32 of shape (2,)" in repr(table)
    assert (table.popitem()[0], table.pop("none"), table.setdefault("c", ag.ones(1)).requires_grad) == ("y", None, True)
    assert list({"d": None} | table | table.fromkeys("fe")) == ["d", "a", "b", "z", "c", "f", "e"]
    with pytest.raises(KeyError, match="already has an attribute 'keys'"):
        table["keys"] = ag.ones(1)
    with pytest.raises(TypeError, match="must be a Tensor"):
        table["text"] = "text"
    assert len(table) == 4


def test_a_subclass_with_a_torch_function_is_refused_and_not_ignored():
    class Logged(nn.Parameter):
        @classmethod
        def __torch_function__(cls, *args): ...

    for make in Logged, lambda x: x.as_subclass(Logged), lambda x: ag.Tensor._make_subclass(Logged, x):
        with pytest.raises(NotImplementedError, match="Logged defines __torch_function__"):
            make(ag.ones(1))
