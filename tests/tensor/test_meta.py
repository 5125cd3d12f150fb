"""The `meta` device, and the default device."""

import asyncio
import copy
import pickle

import pytest

import aiograd as ag
from aiograd import nn
from aiograd.nn import functional as F

HUGE = 1_000_000  # squared, it is terabytes


def test_a_model_too_large_for_any_memory_is_built_and_gives_its_shapes():
    with ag.device("meta"):
        model = nn.Sequential(nn.Embedding(HUGE, HUGE), nn.LayerNorm(HUGE), nn.Linear(HUGE, HUGE + 1), nn.GELU())
        ids = ag.zeros(2, 30, dtype=ag.long)
    for initialise in nn.init.trunc_normal_, nn.init.kaiming_normal_, nn.init.orthogonal_, nn.init.zeros_:
        initialise(model[2].weight)
    output = model.half()(ids).softmax(-1)
    assert (output.shape, output.dtype, output.is_meta, output.requires_grad) == (
        (2, 30, HUGE + 1),
        ag.half,
        True,
        True,
    )
    assert ag.cat([model[0].weight, model[2].weight]).T.sum(0).shape == (2 * HUGE + 1,)
    for duplicate in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert [repr(each) for each in duplicate.parameters()] == [repr(each) for each in model.parameters()]


CALLS = {
    "convolution": lambda x: F.max_pool2d(F.conv2d(x, x.new_ones(5, 11, 3, 3)), 2),
    "batch norm": lambda x: nn.BatchNorm2d(11, device=x.device)(x),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x[..., :10], is_causal=True),
    "views": lambda x: x.transpose(0, 2)[1:, None].unflatten(-1, (2, 10)),
    "promotion": lambda x: (x.int() // 2 + ag.tensor(0.5)) > x.amax(1, keepdim=True),
    "stacking": lambda x: ag.stack([x] * 12, 1).argmax(-1),
    "gathering": lambda x: x.gather(1, x[:, :9].long().clamp(0, 1)).topk(10).indices,
    "writing": lambda x: x.clone().mul_(2).index_fill_(0, x.new_zeros(1).long(), 1).copy_(ag.ones(20)),
    "a loss": lambda x: F.cross_entropy(x.flatten(1), x.new_zeros(2).long(), reduction="none"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_op_gives_the_shape_and_dtype_that_it_does_on_values(call):
    x = ag.randn(2, 11, 12, 20)
    real, blank = call(x), call(x.to("meta"))
    assert (blank.shape, blank.dtype, blank.is_meta) == (real.shape, real.dtype, True)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.detach().numpy(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.equal(x),
        lambda x: x.sum().backward(),
        lambda x: ag.zeros(3).copy_(x),
        lambda x: ag.zeros(3).copy_(x.detach()),
        lambda x: ag.zeros(()).add_(x.detach()[0]),
        lambda x: ag.zeros(3) + x,
        lambda x: nn.Linear(1, 3).load_state_dict({"bias": x}, strict=False),
    ],
)
def test_no_value_comes_out(read):
    with pytest.raises(RuntimeError, match="meta"):
        read(ag.ones(3, device="meta", requires_grad=True))


def test_it_cannot_be_saved(tmp_path):
    with pytest.raises(RuntimeError, match="meta"):
        ag.save({"x": ag.ones(3, device="meta")}, tmp_path / "x.safetensors")
    assert not [*tmp_path.iterdir()]


def test_the_ways_off_it():
    source, model = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
    with pytest.raises(RuntimeError, match="assign=True"):
        model.load_state_dict(source.state_dict())
    emptied = copy.deepcopy(model).to_empty(device="cpu")
    emptied.load_state_dict(source.state_dict())
    model.load_state_dict(source.state_dict(), assign=True)
    assert model(ag.ones(2)).tolist() == emptied(ag.ones(2)).tolist() == source(ag.ones(2)).tolist()
    assert source.to("meta").weight.is_meta


async def test_the_default_device_belongs_to_the_task():
    entered, checked = asyncio.Event(), asyncio.Event()

    async def build():
        with ag.device("meta"):
            entered.set()
            await checked.wait()
            with ag.device("cpu:1"):
                inner = ag.rand(1)
            return inner, ag.arange(3), ag.tensor([1]), await ag.offload(ag.ones, 1), ag.ones(1, device="cpu")

    task = asyncio.create_task(build())
    await entered.wait()
    assert ag.get_default_device() == ag.ones(1).device == ag.device("cpu")
    checked.set()
    assert [str(each.device) for each in await task] == ["cpu:1", "meta", "meta", "meta", "cpu"]


def test_a_captured_call_follows_the_default_device():
    captured = ag.capture(lambda: ag.ones(2) * 2)
    assert [captured().is_meta for _ in range(3)] == [False] * 3
    with ag.device("meta"):
        assert [captured().is_meta for _ in range(3)] == [True] * 3
    assert [ag.capture(ag.sin)(ag.ones(HUGE, HUGE, device="meta")).shape for _ in range(3)] == [(HUGE, HUGE)] * 3
