"""Arguments, results, writes and the graph of a replay, each against the eager call."""

import asyncio
import copy
import dataclasses
import gc
import pickle
import threading
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import aiograd as ag
from aiograd import distributions, nn, optim
from aiograd._capture import compiler
from aiograd.utils.checkpoint import checkpoint
from tests.capture.conftest import needs_llvmlite, ready
from tests.helpers import PATIENCE, calling, leaf, needs_prompt_frees, run_program
from tests.ops.trial import flatten

F = nn.functional
pytestmark = pytest.mark.one_loop


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Output:
    value: object
    name: str


def test_arguments_and_results_keep_their_structure(backend):
    def function(pair, *, options):
        total = pair.first * options["scale"] + pair.second[0]
        return {"pair": Pair(total, None), "more": [Output(total * 2, "twice"), 3, total]}

    def call(fast, value):
        return fast(Pair(leaf(value), [leaf(1)]), options={"scale": 2})

    fast = ag.capture(function)
    result = [call(fast, value) for value in (1, 2, 3)][-1]
    assert fast.statistics().replays == 1 and result["pair"].first is result["more"][2]
    assert (result["pair"].first.item(), result["pair"].second) == (7, None)
    assert (result["more"][0].value.item(), result["more"][0].name, result["more"][1]) == (14, "twice", 3)


def test_equal_numbers_of_other_kinds_are_other_signatures(numpy_only):
    fast = ag.capture(lambda x, y: 1 / (x * y))
    for y in (0.0, -0.0, 1, 1.0, True) * 3:
        got, expected = fast(ag.tensor([1]), y), 1 / (ag.tensor([1]) * y)
        assert got.tolist() == expected.tolist()
    assert fast.statistics().programs == 5


def test_one_tensor_twice_is_not_two_tensors(numpy_only):
    x, y = leaf(2), leaf(3)
    fast = ready(lambda a, b: a * b, x, x)
    assert fast(x, y).item() == 6 and ag.autograd.grad(fast(y, y), y)[0].item() == 6


def test_a_result_that_others_are_computed_from_gets_all_of_its_gradient(backend):
    def function(x):
        return (hidden := x.exp()), (hidden * hidden).sum()

    x, seen = leaf(0), []
    hidden, loss = (fast := ready(function, x))(x)
    hidden.register_hook(lambda grad: seen.append(grad.item()) or grad * 10)
    loss.backward()
    assert seen == [2] and x.grad.item() == 20 and fast.statistics().replays == 1


def test_results_that_share_nothing_are_differentiated_in_turn(backend):
    x, y = leaf(2), leaf(3)
    first, second = ready(lambda x, y: (x * x, y * y), x, y)(x, y)
    first.backward()
    assert (x.grad.item(), y.grad) == (4, None)
    second.backward()
    assert y.grad.item() == 6


def test_an_unused_result_gives_no_gradient_and_no_nan(backend):
    def function(x, y):
        shared = x * 2
        return shared * 3, (shared * y).sqrt()

    x, y = leaf(0), leaf(1)
    fast = ready(function, x, y)
    for _ in range(3):
        grads = ag.autograd.grad(fast(x, y)[0], [x, y], allow_unused=True)
        assert grads[0].item() == 6 and grads[1] is None


def test_results_share_memory_as_the_eager_ones_do(backend):
    def function(x):
        whole = x * 2
        return x, x[1:], whole, whole[:1], ag.zeros(2)

    x = ag.ones(2)
    fast = ready(function, x)
    same, part, whole, first, zeros = fast(x)
    for each in (part, first, zeros):
        each.add_(5)
    assert same is x and x.tolist() == [1, 6] and whole.tolist() == [7, 2] and first._base is whole
    assert fast(x)[4].tolist() == [0, 0] and fast.statistics().replays == 2


def test_a_write_to_a_saved_result_is_refused(backend):
    x = leaf(1)
    y = ready(ag.exp, x)(x)
    y.mul_(2)
    with pytest.raises(RuntimeError, match=r"its output .* modified"):
        y.backward()


def test_a_write_that_breaks_the_gradient_inside_gives_the_eager_error(numpy_only):
    fast = ready(lambda x: x.exp().mul_(2), leaf(1))
    with pytest.raises(RuntimeError, match="ExpBackward0 needs its output"):
        fast(leaf(1)).backward()


def running_state():
    count, average, history, table = ag.zeros((), dtype=ag.int64), ag.zeros(3), ag.zeros(2, 3), ag.full((4, 3), 2.0)

    def function(x, rows):
        count.add_(1)
        with ag.no_grad():
            average.mul_(0.5).add_(x)
            history[1] = history[0]
            history[0].copy_(average)
        return (x - average.clone()) / count + history.sum(0) + F.embedding(rows, table, max_norm=1.0).sum(0)

    return function, (count, average, history, table)


def test_writes_to_tensors_from_outside_happen_again_and_are_read_back(backend):
    (function, state), (twin, expected) = running_state(), running_state()
    fast = ready(function, ag.ones(3, requires_grad=True), ag.tensor([0]))
    for row in range(4):
        x, rows = ag.randn(3, requires_grad=True), ag.tensor([row])
        assert ag.allclose(fast(x, rows), twin(x, rows), atol=1e-6)
        assert all(ag.equal(*pair) and pair[0]._version == pair[1]._version for pair in zip(state, expected))
    assert fast.statistics().replays == 4


def test_a_written_argument_that_shares_memory_with_another_runs_eagerly(numpy_only):
    fast, whole = ready(lambda a, b: a.add_(1) + b, ag.ones(2), ag.ones(2)), ag.ones(3)
    assert fast(whole[:2], whole[1:]).tolist() == [4, 3] and "shares memory" in str(fast.statistics().reasons)


def test_an_error_comes_with_the_writes_and_draws_of_the_eager_call(backend):
    count = ag.zeros(())

    def function(index):
        noise = ag.rand(2)
        count.add_(1)
        return noise[index]

    fast = ready(function, ag.tensor([0]))
    ag.manual_seed(0)
    with pytest.raises(IndexError):
        fast(ag.tensor([2]))
    after = ag.rand(1).item()
    ag.manual_seed(0)
    assert count.item() == 1 and (ag.rand(2), ag.rand(1))[1].item() == after


async def test_warming_up_moves_no_generator_and_runs_no_effect(numpy_only):
    w, seen = leaf(1), []
    state = ag.get_rng_state()
    await ag.capture(lambda: ag.rand(2) * w).warm_up()
    await ag.capture(lambda: (w * 2).backward()).warm_up()
    await ag.capture(lambda: w.register_hook(seen.append) and w * 2).warm_up()
    await ag.capture(lambda: ag.manual_seed(5) and w * 2).warm_up()
    assert ag.equal(state, ag.get_rng_state()) and w.grad is None
    w.backward()
    assert not seen


def catching(x):
    try:
        return x[ag.tensor([5])]
    except IndexError:
        return x * 1


EAGER = {
    "reads a value": lambda x: x * x.sum().item(),
    "custom Function": lambda x: calling(tuple, x),
    "backward pass": lambda x: ag.autograd.grad((x * x).sum(), x)[0],
    "uses a .grad": lambda x: x * (x.grad is None),
    "retain_grad": lambda x: (y := x * 2).retain_grad() or y,
    "hook on a node": lambda x: (y := x * 2).grad_fn.register_prehook(lambda grads: None) and y,
    "catches": catching,
    "several devices": lambda x: x.to("cpu:1"),
    "no op's": lambda x: ag.stochastic.bernoulli(x * 0 + 1) * 1,
    "returns a set": lambda x: (x * 1, set())[::-1],
}


@pytest.mark.parametrize(("reason", "function"), EAGER.items(), ids=EAGER)
def test_what_cannot_be_replayed_says_why(reason, function, numpy_only):
    fast, x = ag.capture(function), leaf(2)
    assert [repr(fast(x)) for _ in range(4)] == [repr(function(x))] * 4
    assert not fast.statistics().replays
    assert reason in fast.program(x)


async def test_an_async_function_is_just_awaited():
    async def function(x):
        return x * 2

    fast = ag.capture(function)
    await fast.warm_up(leaf(1))
    assert (await fast(leaf(1))).item() == 2 and fast.statistics().reasons == {"is async": 1}


def test_other_interpreters_see_the_ops(numpy_only):
    x = leaf(2)
    fast = ready(lambda x: x * x, x)
    with ag.autograd.forward_ad.dual_level():
        dual = ag.autograd.forward_ad.make_dual(x, ag.ones_like(x))
        assert ag.autograd.forward_ad.unpack_dual(fast(dual)).tangent.item() == 4
    assert ag.autograd.grad(checkpoint(fast, x, use_reentrant=False), x)[0].item() == 4
    assert not fast.statistics().replays


def test_inference_mode_gives_inference_tensors(backend):
    with ag.inference_mode():
        fast = ready(nn.Linear(2, 2), ag.ones(2))
        assert fast(ag.ones(2)).is_inference() and fast.statistics().replays == 1


@pytest.mark.parametrize("sparse", [False, True])
async def test_a_snapshot_hides_a_step_from_a_replay(backend, sparse):
    model, rows = nn.Sequential(nn.Embedding(5, 2, sparse=sparse), nn.Linear(2, 1)), ag.tensor([1, 1, 3])
    optimizer, fast = optim.SGD(model.parameters(), lr=1), ready(model, rows)
    await fast(rows).sum().backward_async()
    assert model[0].weight.grad.is_sparse == sparse and fast.statistics().replays == 1
    with ag.snapshot():
        before = fast(rows)
        await optimizer.step_async()
        assert ag.allclose(fast(rows), before)
    assert not ag.allclose(fast(rows), before)


async def test_a_failed_transaction_drops_the_statistics_of_a_replay(backend):
    norm = nn.BatchNorm1d(2)
    optimizer, fast = optim.SGD(norm.parameters()), ready(norm, ag.randn(4, 2))
    with pytest.raises(KeyError):
        async with optim.transaction(optimizer):
            fast(ag.randn(4, 2))
            raise KeyError
    async with optim.transaction(optimizer):
        await fast(ag.randn(4, 2)).sum().backward_async()
    assert norm.num_batches_tracked.item() == 1 and fast.statistics().replays == 2


def test_a_method_and_copies_work(numpy_only):
    class Scaled(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

        @ag.capture
        def forward(self, x):
            return x * self.scale

    assert [model(ag.ones(1)).item() for model in [Scaled(2), Scaled(3)] * 4] == [2, 3] * 4
    assert Scaled.forward.statistics().replays == 4
    fast = ready(nn.Linear(1, 1), ag.ones(1))
    for twin in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert twin.weight is not fast.weight and ag.equal(twin(ag.ones(1)), fast(ag.ones(1)))


def test_bad_arguments_say_what_to_do(numpy_only):
    with pytest.raises(TypeError, match="a function or a module, got a Tensor"):
        ag.capture(ag.ones(1))
    assert "from_numpy" in ag.capture(ag.tensor).program(np.ones(2))


@needs_prompt_frees
def test_a_recording_keeps_no_argument_and_a_replay_makes_no_cycle(backend):
    x, w = leaf(1, 2), leaf(3, 4)
    fast, first = ready(lambda x: (x * w).tanh(), x), weakref.ref(x)
    gc.disable()
    try:
        x = leaf(5, 6)
        second, node = weakref.ref(x), weakref.ref(fast(x).grad_fn)
        del x
        assert (first(), second(), node()) == (None, None, None)
    finally:
        gc.enable()


@needs_llvmlite
def test_no_call_waits_for_the_compiler_and_a_deterministic_engine_never_changes_its_bits():
    x = ag.randn(40, 33, requires_grad=True)
    fast = ag.capture(lambda x: (x @ x.T).softmax(1).log().sum())

    def bits():
        return (y := fast(x)).item(), ag.autograd.grad(y, x)[0].tolist()

    with compiler._queue.compiling:
        early = [bits() for _ in range(4)]
        assert fast.statistics().numpy_reasons == {compiler.NOT_YET: 2}
    while not fast.statistics().native_replays:
        late = bits()
    with ag.Engine(deterministic=True).use():
        assert early == [bits()] * 4
    assert_allclose(late[1], early[0][1], 1e-3, 1e-3)


def test_numpy_says_why_it_serves(backend):
    x = ag.ones(2, dtype=ag.float16)
    fast = ready(lambda x: x * 2, x)
    assert fast(x).tolist() == [2, 2]
    assert ("float16" if backend == "native" else "pip install") in str(fast.statistics().numpy_reasons)


@needs_llvmlite
def test_a_host_that_refuses_executable_memory_gets_numpy():
    printed = run_program("""
        import llvmlite.binding, aiograd as ag

        def refuse():
            raise OSError(13, "Permission denied")

        llvmlite.binding.check_jit_execution = refuse
        fast = ag.capture(ag.exp)
        fast._warm_up((ag.zeros(1),), {})
        print(fast(ag.zeros(1)).item(), fast.statistics().numpy_reasons)
    """)
    assert printed.startswith("1.0") and "refuses executable memory" in printed


@needs_llvmlite
def test_a_process_may_fork_and_exit_while_it_compiles():
    printed = run_program("""
        import os, warnings, aiograd as ag

        warnings.simplefilter("ignore", DeprecationWarning)
        fast, x = ag.capture(lambda x: (x @ x).tanh().log1p()), ag.ones(4, 4)
        for _ in range(3):
            fast(x)
        import aiograd._capture.native  # Python's own import locks do not survive a fork
        if not (child := os.fork()):
            while not fast.statistics().native_replays:
                fast(x)
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        other = ag.capture(lambda x: x.expm1().log().softmax(0))
        for _ in range(3):
            other(x)
    """)
    assert printed == "7"


async def test_a_long_node_stops_between_its_runs(backend):
    w, x = ag.randn(256, 256, requires_grad=True), ag.randn(256, 256)

    def function(h):
        for _ in range(30):
            h = ag.tanh(h @ w / 16)
        return h.sum()

    fast = ready(function, x)
    y, entered, resumed, ran = fast(x), threading.Event(), threading.Event(), []
    backward = y.grad_fn._derivatives.usual
    runs = (backward.native or backward.numpy).runs
    first, second = runs[:2]
    runs[:2] = (
        lambda slots: (first(slots), entered.set(), resumed.wait(PATIENCE)),
        lambda slots: ran.append(second(slots)),
    )
    task = y.start_backward()
    await asyncio.to_thread(entered.wait, PATIENCE)
    task.cancel()
    resumed.set()
    await asyncio.wait([task])
    assert task.cancelled() and w.grad is None and not ran


def test_the_program_reads_as_instructions(backend):
    x = ag.ones(2, 3, requires_grad=True)
    text = ready(lambda x: (x * 2).tanh(), x).program(x)
    assert "v1: float32[2, 3] = mul(v0, 2.0)" in text and "tanh.backward" in text
    assert ("loop [6]: multiply tanh" in text) == (backend == "native")


def in_slots(x):
    slots = ag.empty(3, 40)
    for at in ag.arange(3):
        slots[at] = x.sum() * at
    return slots / ag.tensor(4.0).sqrt().item()


def into_empty_outs(x):
    doubled, best = ag.empty(0), (ag.empty(0), ag.empty(0, dtype=ag.int64))
    ag.max(ag.mul(x, 2, out=doubled), 0, out=best)
    return doubled + best[0] * best[1]


def packed(x):
    sequence = nn.utils.rnn.pack_padded_sequence(x.expand(3, 2)[..., None], [2, 3], enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(sequence)[0]


@pytest.mark.parametrize("function", [in_slots, into_empty_outs, packed])
def test_empty_tensors_and_reads_of_constants_are_replayed(function, backend, monkeypatch):
    with monkeypatch.context() as patch:
        litter = iter(range(100))
        patch.setattr("aiograd._ops.factories.np", SimpleNamespace(**vars(np)))
        patch.setattr("aiograd._ops.factories.np.empty", lambda shape, dtype: np.full(shape, next(litter), dtype))
        fast = ready(function, ag.tensor([1.0, 0.0]))
    x = ag.tensor([2.0, 5.0])
    assert fast(x).tolist() == function(x).tolist() and fast.statistics().replays == 1


def read_after_a_write(x):
    array = (total := ag.zeros(2)).numpy()
    total += x
    return x * float(array[0])


def written_through_numpy(x):
    (scale := ag.zeros(2)).numpy()[:] = 3
    return x * scale


@pytest.mark.parametrize(
    "function",
    [
        read_after_a_write,
        written_through_numpy,
        lambda x: x * ag.zeros(2).add_(x)[1].item(),
        lambda x: x * ag.empty(()).uniform_().item(),
        ag.func.grad(lambda x: x.sum() * x[0].item()),
    ],
)
def test_a_read_of_what_only_began_as_a_constant_is_eager(function, numpy_only):
    fast, x, found = ready(function, ag.zeros(2)), ag.tensor([2.0, 5.0]), []
    for each in fast, function:
        ag.manual_seed(0)
        found.append(each(x).tolist())
    assert found[0] == found[1] and "reads a value" in fast.program(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda h: distributions.Categorical(logits=h),
        lambda h: distributions.Independent(distributions.Normal(h, h.exp()), 1),
        lambda h: distributions.MultivariateNormal(h, scale_tril=ag.eye(3)),
    ],
)
def test_a_distribution_may_be_a_result_and_an_argument(make, backend):
    layer, value = nn.Linear(2, 3), ag.tensor([2.0, 0.0, 1.0])

    def policy(x):
        return make(layer(x))

    def score(distribution):
        return distribution.log_prob(value).sum() + distribution.entropy().sum()

    fast_policy = ready(policy, ag.randn(3, 2))
    fast_score, x = ready(score, fast_policy(ag.randn(3, 2))), ag.randn(3, 2)
    found = [[y, *ag.autograd.grad(y, layer.weight)] for y in (fast_score(fast_policy(x)), score(policy(x)))]
    assert all(ag.allclose(*pair, atol=1e-4) for pair in zip(*found, strict=True))
    assert (fast_policy.statistics().replays, fast_score.statistics().replays) == (2, 1)


LAYERS = {
    "lstm": (lambda: nn.LSTM(4, 4, 2, dropout=0.5, bidirectional=True), (3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 4, batch_first=True), (3, 2, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"), (3, 2, 4)),
    "images": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.AvgPool2d(2)
        ),
        (2, 2, 8, 8),
    ),
}


@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)
def test_the_layers_replay(make, shape, backend):
    model, x, found = make(), ag.randn(shape), []
    fast = ready(model, x)
    for function in fast, model:
        ag.manual_seed(0)
        outputs = flatten(function(x))
        found.append([*outputs, *ag.autograd.grad(sum(each.cos().sum() for each in outputs), [*model.parameters()])])
    assert all(ag.allclose(*pair, atol=1e-4) for pair in zip(*found, strict=True))
    assert fast.statistics().replays == 1 and "    call " not in fast.program(x)


def test_an_error_in_compiling_one_program_does_not_stop_the_next(monkeypatch):
    reported, compiled = [], []
    monkeypatch.setattr(threading, "excepthook", lambda report: reported.append(report.exc_type))
    queue = compiler._Queue()
    queue.add([SimpleNamespace(compile=lambda: 1 / 0), SimpleNamespace(compile=lambda: compiled.append("next"))])
    if (thread := queue._thread) is not None:
        thread.join()
    assert reported == [ZeroDivisionError] and compiled == ["next"] and queue._thread is None
