"""`fused=True` changes how a step is computed, and not a bit of its result."""

import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd._capture.compiler import Compiled
from aiograd.optim import _fused

pytestmark = pytest.mark.one_loop
CASES = [
    (optim.SGD, dict(momentum=0.9, nesterov=True, weight_decay=0.1)),
    (optim.SGD, dict(momentum=0.5, dampening=0.2, maximize=True)),
    (optim.Adam, dict(amsgrad=True, weight_decay=0.1)),
    (optim.AdamW, {}),
    (optim.RMSprop, dict(centered=True, momentum=0.5)),
    (optim.Adagrad, dict(lr_decay=0.1)),
    (optim.SparseAdam, {}),
    (optim.NAdam, dict(weight_decay=0.1, decoupled_weight_decay=True)),
    (optim.RAdam, dict(weight_decay=0.1, betas=(0.9, 0.99))),
    (optim.Adamax, dict(maximize=True)),
    (optim.Adadelta, dict(weight_decay=0.1)),
]


@pytest.fixture
def compiled(monkeypatch):
    """The programs that steps have asked for, which are compiled at once."""
    pytest.importorskip("llvmlite")
    found = []
    monkeypatch.setattr(_fused, "_programs", {})
    monkeypatch.setattr(Compiled, "compile_later", lambda self: found.append(self.compile() or self))
    return found


async def trained(kind, options, fused, awaits=True):
    ag.manual_seed(0)
    table = nn.Embedding(9, 3, sparse=kind in (optim.SparseAdam, optim.Adagrad))
    others = [ag.randn(5, 19).T.clone(), ag.randn(4, dtype=ag.float64), ag.randn(()), ag.zeros(0)]
    others = [] if kind is optim.SparseAdam else list(map(nn.Parameter, others))
    optimizer = kind([table.weight, *others], lr=0.1, fused=fused, **options)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(7):
        (table(ag.tensor([step, 8, 8])).sin().sum() + sum(each.sin().sum() for each in others)).backward()
        await optimizer.step_async() if awaits else (optimizer.step(), optimizer.zero_grad())
        schedule.step()
    state = [each for entries in optimizer.state.values() for each in entries.values()]
    return [(each.tolist(), each.dtype) for each in (table.weight, *others, *state)], [each.stride() for each in others]


@pytest.mark.parametrize("awaits", [True, False])
@pytest.mark.parametrize(("kind", "options"), CASES)
async def test_a_fused_step_gives_the_same_bits(kind, options, awaits, compiled):
    assert await trained(kind, options, True, awaits) == await trained(kind, options, False, awaits)
    assert compiled and all(any(line.startswith("loop") for line in each.native.lines()) for each in compiled)


async def test_it_works_without_llvmlite(monkeypatch):
    monkeypatch.setattr(Compiled, "_try_compile", lambda self: "llvmlite is missing")
    monkeypatch.setattr(_fused, "_programs", {})
    assert await trained(optim.Adam, {}, True) == await trained(optim.Adam, {}, False)


def test_a_state_dict_loads_with_or_without_it():
    weight = nn.Parameter(ag.ones(1))
    fused, plain = optim.Adam([weight], fused=True), optim.Adam([weight])
    fused.load_state_dict(plain.state_dict())
    fused.load_state_dict({"state": {}, "param_groups": [plain.state_dict()["param_groups"][0] | {"fused": None}]})
    assert fused.param_groups[0]["fused"] is True
    plain.load_state_dict(fused.state_dict())
