"""The whole engine on random graphs, through every entry point, against the manual's reference scheduler."""

import ast
import asyncio
import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiograd as ag
from aiograd._backward.sprint import Sprint
from aiograd.nn import functional as F
from tests.helpers import awaiting, calling, grad_of, leaf, turns
from tests.project.test_docs import ROOT, blocks_of


@functools.cache
def reference_backward():
    """From the first block of the architecture page, without the example that ends it."""
    page, names = ROOT / "docs" / "architecture.md", {}
    tree = ast.parse(blocks_of(page, "python")[0])
    tree.body = [each for each in tree.body if not isinstance(each, ast.Assign | ast.Expr)]
    exec(compile(tree, page, "exec"), names)
    return names["reference_backward"]


ENTRY_POINTS = {
    "reference": lambda loss: reference_backward()(loss),
    "backward": lambda loss: ag.offload(loss.backward),
    "backward_async": ag.Tensor.backward_async,
    "start_backward": ag.Tensor.start_backward,
}

steps = st.tuples(
    st.sampled_from(["add", "def", "async", "cpu:1", "cpu:2"]),
    st.integers(0, 99),
    st.integers(0, 99),
    st.integers(0, 3),
)


@pytest.mark.parametrize("start", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
@settings(max_examples=60)
@given(st.lists(steps, min_size=1, max_size=12), st.sampled_from([None, "fail", "cancel"]), st.integers(1, 6))
def test_a_pass_commits_the_exact_gradient_or_nothing(start, program, fault, at_call):
    calls, running, task = [], set(), None

    def enter():
        calls.append(1)
        if len(calls) == at_call and fault == "fail":
            raise KeyError("planted")
        if len(calls) == at_call and fault == "cancel":
            cancel()

    def cancel():
        """From any thread, and in force when it returns."""
        loop = task.get_loop()
        if asyncio._get_running_loop() is loop:
            task.cancel()
            if start is ENTRY_POINTS["reference"]:  # which only notices at its next await
                raise asyncio.CancelledError
        else:
            asyncio.run_coroutine_threadsafe(cancelling(), loop).result()

    async def cancelling():
        task.cancel()

    def waiting(count):
        async def wait():
            running.add(wait)
            try:
                await turns(count)
                enter()
            finally:
                running.discard(wait)

        return wait

    leaves = [leaf(1.0), leaf(2.0)]
    values, slopes = list(leaves), [np.array([1.0, 0.0]), np.array([0.0, 1.0])]
    for kind, first, second, delay in program:
        a, b = first % len(values), second % len(values)
        if kind == "add":
            values.append(values[a] + values[b] * 2.0)
        elif kind == "async":
            values.append(awaiting(waiting(delay), values[a]))
        else:
            values.append(calling(enter, values[a].to("cpu" if kind == "def" else kind)).to("cpu"))
        slopes.append(slopes[a] + 2 * slopes[b] if kind == "add" else slopes[a])

    async def main():
        nonlocal task
        task = asyncio.ensure_future(start(sum(values).sum()))
        await asyncio.wait([task])
        assert not running

    asyncio.run(main())
    if fault is None or len(calls) < at_call:
        assert task.result() is None and [grad_of(x)[0] for x in leaves] == list(sum(slopes))
        return
    assert [x.grad for x in leaves] == [None, None]
    with pytest.raises(KeyError if fault == "fail" else asyncio.CancelledError):
        task.result()


OPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: (a @ b.T @ a) / a.numel(),
    lambda a, b: F.linear(a, b) @ b / a.numel(),
    lambda a, b: a.T.contiguous().T - b.mean(0),
    lambda a, b: F.layer_norm(a, a.shape[1:], b[0]),
    lambda a, b: a.softmax(1) * b[ag.arange(len(b)) // 2],
    lambda a, b: a.clone().mul_(b[:, :1]),
]


def gradients_by_entry_point(build, *arrays):
    """And whether the entry point sprinted."""

    def through(run):
        leaves = [ag.tensor(array, requires_grad=True) for array in arrays]
        with mock.patch.object(Sprint, "run", autospec=True, side_effect=Sprint.run) as sprint:
            grads = run(build(*leaves), leaves) or [each.grad for each in leaves]
        return [grad.numpy() for grad in grads], sprint.called

    async def awaited(start, loss):
        await start(loss)

    runs = {
        name: lambda loss, _, start=start: asyncio.run(awaited(start, loss)) for name, start in ENTRY_POINTS.items()
    }
    runs["blocking"] = lambda loss, _: loss.backward()
    runs["grad"] = ag.autograd.grad
    return {name: through(run) for name, run in runs.items()}


def assert_same_bits(found):
    expected, _ = found.pop("reference")
    assert found["backward_async"][1] and found["blocking"][1] and not found["start_backward"][1]
    for grads, _ in found.values():
        for grad, first, wanted in zip(grads, found["blocking"][0], expected, strict=True):
            assert grad.tobytes() == first.tobytes()
            np.testing.assert_allclose(grad, wanted, 1e-3, 1e-3 * abs(wanted).max())


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(OPS), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=10),
    st.sampled_from([(3, 4), (8, 300), (8, 300), (300, 256)]),
)
def test_built_in_ops_give_the_same_bits_through_every_entry_point(program, shape):
    def build(*values):
        for op, first, second in program:
            values += (op(values[first % len(values)], values[second % len(values)]),)
        return sum(value.sin().sum() for value in values)

    assert_same_bits(gradients_by_entry_point(build, *np.random.default_rng(0).standard_normal((2, *shape), "f")))


def test_a_product_that_is_cut_into_tiles_gives_the_same_bits_too():
    rng = np.random.default_rng(0)
    x, weight = ag.tensor(rng.standard_normal((6_000, 320), "f")), rng.standard_normal((320, 320), "f")
    assert_same_bits(gradients_by_entry_point(lambda w: ((x @ w) * x).sum(), weight))


async def test_the_reference_runs_callbacks_after_its_commit_and_none_after_an_error():
    x, seen = leaf(3.0), []
    await reference_backward()((x * x).sum(), [lambda: seen.append(x.grad.item())])
    with pytest.raises(KeyError):
        await reference_backward()(calling(lambda: {}[0], x).sum(), [seen.clear])
    assert seen == [6.0] and x.grad.item() == 6.0
