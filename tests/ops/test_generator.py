"""Draws beside other draws, cancels, forks and copies."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest

import aiograd
from aiograd._ops.core.generator import draw
from aiograd._values import interrupt
from aiograd.utils.checkpoint import checkpoint
from tests.ops.test_pieces import stopped_at

LONG = 300_001


def seeded():
    return aiograd.Generator().manual_seed(7)


def of_integers(high, dtype):
    return lambda **options: aiograd.randint(high, (LONG,), dtype=dtype, **options), lambda source: source.integers(
        0, high, LONG, dtype
    )


DRAWS = {
    "rand": (lambda **options: aiograd.rand(LONG, **options), lambda source: source.random(LONG, np.float32)),
    "rand of float16": (
        lambda **options: aiograd.rand(LONG, dtype=aiograd.float16, **options),
        lambda source: source.integers(2048, size=LONG) / 2048,
    ),
    "normal": (
        lambda **options: aiograd.normal(1.0, 3.0, (LONG,), **options),
        lambda source: source.standard_normal(LONG, np.float32) * 3 + 1,
    ),
    "randperm": (lambda **options: aiograd.randperm(LONG, **options), lambda source: source.permutation(LONG)),
    **{
        f"{dtype} below {high}": of_integers(high, np.dtype(dtype))
        for high, dtype in [
            (999, "int64"),
            (3 << 40, "int64"),
            (999, "int32"),
            (999, "int16"),
            (64, "uint8"),
            (2, "bool"),
        ]
    },
}


@pytest.mark.parametrize(("ours", "whole"), DRAWS.values(), ids=DRAWS)
def test_a_long_draw_gives_the_numbers_of_one_call_and_leaves_the_stream_there(ours, whole):
    generator, source = seeded(), np.random.default_rng(7)
    for _ in range(2):  # one float32 is half a word
        assert aiograd.rand(1, generator=generator).item() == source.random(None, np.float32)
        assert np.array_equal(ours(generator=generator).numpy(), whole(source))


def test_a_cancelled_draw_leaves_the_stream_where_it_was():
    generator = seeded()
    with stopped_at(3), pytest.raises(aiograd.Cancelled):
        aiograd.randn(LONG, generator=generator)
    assert generator.get_state().equal(seeded().get_state())


class BetweenPieces:
    """Work that has another thread run `action` to its end in the middle of a long draw."""

    def __init__(self, action):
        self.thread, self.checks = threading.Thread(target=action, daemon=True), 0

    @property
    def stopped(self):
        self.checks += 1
        if self.checks == 3:
            self.thread.start()
            self.thread.join(10)
            assert not self.thread.is_alive()
        return False


def between_pieces(action):
    return interrupt.watching(interrupt.Watch(BetweenPieces(action), lambda: None))


@pytest.mark.parametrize("count", [9, LONG])
def test_a_draw_does_not_wait_for_a_long_one_and_no_number_comes_twice(count):
    generator, drawn = seeded(), []

    def take(count, generator=generator):
        return aiograd.rand(count, generator=generator, dtype=aiograd.float64)

    with between_pieces(lambda: drawn.append(take(count))):
        long = take(LONG)
    assert long.equal(take(LONG, seeded()))
    everything = aiograd.cat([long, *drawn, take(LONG), take(9)])
    assert len(np.unique(everything.numpy())) == 2 * LONG + count + 9


def test_seeding_during_a_long_draw_holds():
    generator = aiograd.Generator()
    with between_pieces(lambda: generator.manual_seed(7)):
        aiograd.rand(LONG, generator=generator)
    assert generator.get_state().equal(seeded().get_state())


def test_a_checkpoint_replays_a_long_draw_that_another_came_into():
    x, others = aiograd.ones(LONG, requires_grad=True), []

    def noisy(x):
        with between_pieces(lambda: others.append(aiograd.rand(1))):
            noise = aiograd.rand(LONG)
        return x * (noise + aiograd.rand(1))

    y = checkpoint(noisy, x, use_reentrant=False)
    y.sum().backward()
    assert len(others) == 2 and x.grad.equal(y.detach())


@pytest.fixture
def busy():
    """A generator in the middle of another thread's short draw."""
    generator, entered, leave = seeded(), threading.Event(), threading.Event()

    def sample(source):
        with source.bit_generator.lock:
            entered.set()
            leave.wait(10)

    thread = threading.Thread(target=draw, args=(generator, sample, 1))
    thread.start()
    entered.wait(10)
    yield generator
    assert thread.is_alive()
    leave.set()
    thread.join()


def test_generators_do_not_wait_for_each_other(busy):
    assert aiograd.rand(3, generator=seeded()).equal(aiograd.rand(3, generator=seeded()))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_draw_from_a_generator_that_was_busy_at_the_fork(busy):
    expected = aiograd.rand(1, generator=seeded()).item()
    if not (child := os.fork()):
        threading.Timer(5, os._exit, [2]).start()
        os._exit(aiograd.rand(1, generator=busy).item() != expected)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda generator: pickle.loads(pickle.dumps(generator))])
def test_a_copy_goes_on_by_itself(duplicate):
    generator = seeded()
    aiograd.rand(1, generator=generator)
    other = duplicate(generator)
    assert aiograd.rand(3, generator=other).equal(aiograd.rand(3, generator=generator))
    assert other.initial_seed() == 7
    assert generator.__reduce_ex__(2)[2].keys() == {"device", "_seed", "_source"}  # as in older pickles
