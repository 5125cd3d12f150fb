"""Random programs with random layouts, broadcasts, views and writes, against the eager call."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import aiograd as ag
from tests.capture.conftest import ready


def written(x, y, write):
    write(copy := x * 1, y)
    return copy


def write_rows(x, y):
    x[::2] = y.expand_as(x)[::2]


def add_through_a_view(x, y):
    view = x.transpose(0, -1)
    x.flip(0)
    view.mul_(2)
    x[..., :1].add_(y.mean())


def reversed_rows(x):
    return ag.arange(len(x) - 1, -1, -1) // 2


# Each keeps the broadcast shape of its operands, or makes one of its sizes 1.
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (y * y + 1),
    lambda x, y: x.sigmoid() - y.abs().log1p(),
    lambda x, y: ag.where(x > y + 0.123, x, y * 2),
    lambda x, y: x.sin() + y,
    lambda x, y: x.sum(0, keepdim=True) / 8 + y,
    lambda x, y: x.mean((0, 2), keepdim=True),
    lambda x, y: x - x.amax(-1, keepdim=True),
    lambda x, y: x.logsumexp(1, keepdim=True) * y,
    lambda x, y: x.softmax(-1) + y.log_softmax(0),
    lambda x, y: x.flip(1).contiguous() + y,
    lambda x, y: x.permute(2, 0, 1).reshape(-1).tanh().reshape(x.permute(2, 0, 1).shape).permute(1, 2, 0),
    lambda x, y: ag.cat([x[..., 1:], x[..., :1]], -1),
    lambda x, y: x[reversed_rows(x)] + y.detach(),
    lambda x, y: x.index_add(0, reversed_rows(x), x.tanh()),
    lambda x, y: (x @ x.mT / 40).tanh() @ x,
    lambda x, y: ag.nn.functional.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x, y: written(x + y, y, write_rows),
    lambda x, y: written(x + y, y, add_through_a_view),
    lambda x, y: written(x + y, y, lambda x, y: x.copy_(x.flip(2)).relu_()),
]

sizes = st.tuples(*[st.sampled_from([1, 2, 3, 8, 17, 40])] * 3)
layouts = st.tuples(st.permutations([0, 1, 2]), st.tuples(*[st.booleans()] * 3), st.integers(1, 2), st.booleans())
steps = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=7)


def made(source, shape, order, is_broadcast, gap, learns):
    shape = [1 if broadcast else size for size, broadcast in zip(shape, is_broadcast)]
    memory = source.standard_normal([shape[axis] * gap for axis in order])[::gap, ::gap, ::gap]
    return ag.from_numpy(memory.transpose(np.argsort(order))).requires_grad_(learns)


@pytest.mark.sampled(1)
def test_a_random_program_gives_the_eager_results_and_gradients(backend, pytestconfig):
    examples = 400 if pytestconfig.getoption("--every-row") else 12 if backend == "native" else 60

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(sizes, st.lists(layouts, min_size=2, max_size=3), steps)
    def check(shape, inputs, program):
        def function(*tensors):
            values = list(tensors)
            for step, first, second in program:
                values.append(step(values[-1 - first % len(values)], values[second % len(values)]))
            return values[-1], values[-2]

        source = np.random.default_rng(0)
        fast = ready(function, *[made(source, shape, *layout) for layout in inputs])
        tensors = [made(source, shape, *layout) for layout in inputs]
        leaves, found = [each for each in tensors if each.requires_grad], []
        for results in fast(*tensors), function(*tensors):
            loss = sum((each * ag.arange(each.numel()).reshape(each.shape).cos()).sum() for each in results)
            grads = ag.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
            found.append([None if each is None else each.detach().numpy() for each in (*results, *grads)])
        statistics = fast.statistics()
        assert (statistics.replays, statistics.native_replays) == (1, backend == "native"), statistics
        for got, expected in zip(*found, strict=True):
            assert got is expected if expected is None else assert_allclose(got, expected, 1e-8, 1e-8) is None

    check()
