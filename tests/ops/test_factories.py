"""Factories, random draws, conversions and questions about dtypes."""

import math

import numpy as np
import pytest

import aiograd
from aiograd import float16, float32, float64, int8, int64, uint8

SMALL = aiograd.zeros(2, dtype=int8, device="cpu:1")


@pytest.fixture(autouse=True)
def seeded():
    aiograd.manual_seed(0)


@pytest.mark.parametrize(
    ("made", "values", "dtype"),
    [
        (aiograd.arange(3), [0, 1, 2], int64),
        (aiograd.arange(end=2), [0, 1], int64),
        (aiograd.arange(5, 0, -2), [5, 3, 1], int64),
        (aiograd.arange(2, 2), [], int64),
        (aiograd.arange(2**60, 2**60 + 2), [2**60, 2**60 + 1], int64),
        (aiograd.arange(0, 1, 0.25), [0, 0.25, 0.5, 0.75], float32),
        (aiograd.arange(aiograd.tensor(2), dtype=float16), [0, 1], float16),
        (aiograd.linspace(1, 0, 3), [1, 0.5, 0], float32),
        (aiograd.linspace(4, 9, 1), [4], float32),
        (aiograd.logspace(0, 2, 3, base=2), [1, 2, 4], float32),
        (aiograd.eye(2, 3), [[1, 0, 0], [0, 1, 0]], float32),
        (aiograd.full((2,), 7), [7, 7], int64),
        (aiograd.full((), 0.5), 0.5, float32),
        (aiograd.full_like(SMALL, 3), [3, 3], int8),
        (aiograd.ones_like(SMALL, dtype=float64), [1, 1], float64),
        (aiograd.tril_indices(2, 2), [[0, 1, 1], [0, 0, 1]], int64),
        (aiograd.triu_indices(2, 3, 2), [[0], [2]], int64),
        (SMALL.new_ones(1, 2), [[1, 1]], int8),
        (SMALL.new_zeros((1,)), [0], int8),
        (SMALL.new_full((1,), 5), [5], int8),
        (SMALL.new_tensor([1.9]), [1], int8),
        (aiograd.tensor([1.9]).type(uint8), [1], uint8),
        (aiograd.tensor([300]).byte(), [44], uint8),
    ],
)
def test_values_and_dtype(made, values, dtype):
    assert (made.tolist(), made.dtype) == (values, dtype)


def test_options():
    assert SMALL.new_empty(3).device == aiograd.rand_like(SMALL, dtype=float32).device == aiograd.device("cpu:1")
    x = aiograd.linspace(0, 1, 2, requires_grad=True)
    assert x.is_leaf and x.requires_grad


def test_asarray_copies_as_told():
    array = np.zeros(2)
    assert not np.shares_memory(aiograd.asarray(array, copy=True).numpy(), array)
    assert np.shares_memory(aiograd.asarray(array, copy=False).numpy(), array)
    with pytest.raises(ValueError, match="without a copy"):
        aiograd.asarray([1.0], copy=False)


def test_typed_constructors():
    x = aiograd.LongTensor([1.5])
    assert (x.tolist(), x.type(), aiograd.DoubleTensor(2, 3).shape) == ([1], "aiograd.LongTensor", (2, 3))
    assert isinstance(x, aiograd.LongTensor) and not isinstance(x, aiograd.FloatTensor)
    assert x.type(aiograd.FloatTensor).dtype == x.type("torch.FloatTensor").dtype == float32


def test_new_keeps_the_dtype_on_another_device():
    for made in (SMALL.new([1, 2], device="cpu:1"), SMALL.new(2, device="cpu:1"), SMALL.to("cpu:1").new(2)):
        assert (made.dtype, made.shape, str(made.device)) == (int8, (2,), "cpu:1")


def test_questions():
    assert aiograd.is_tensor(SMALL) and not aiograd.is_tensor(np.zeros(1))
    assert (aiograd.numel(SMALL), aiograd.is_floating_point(SMALL), SMALL.is_complex()) == (2, False, False)
    assert aiograd.result_type(SMALL, 1.0) == float32
    assert aiograd.result_type(SMALL, aiograd.tensor(1)) == int8
    assert (aiograd.finfo().eps, aiograd.finfo(float16).min, aiograd.iinfo(int8).min) == (2**-23, -65504, -128)
    assert (aiograd.broadcast_shapes((2, 1), 3), SMALL.nbytes, SMALL.new(SMALL.shape).shape) == ((2, 3), 2, (2,))
    assert 0 in SMALL and 1 not in SMALL


COUNT = 20_000
# A draw, its mean and its standard deviation.
DRAWS = {
    "rand": (lambda **k: aiograd.rand(COUNT, dtype=float16, **k), 0.5, 12**-0.5),
    "randn": (lambda **k: aiograd.randn(COUNT, **k), 0, 1),
    "randint": (lambda **k: aiograd.randint(2, (COUNT,), **k), 0.5, 0.5),
    "randint from": (lambda **k: aiograd.randint(-2, 0, size=(COUNT,), dtype=float32, **k), -1.5, 0.5),
    "randint_like": (lambda **k: aiograd.randint_like(aiograd.empty(COUNT), 3, 5, **k), 3.5, 0.5),
    "normal": (lambda **k: aiograd.normal(3, 2, (COUNT,), **k), 3, 2),
    "normal of tensors": (lambda **k: aiograd.normal(aiograd.ones(COUNT), 0.5, **k), 1, 0.5),
    "bernoulli": (lambda **k: aiograd.full((COUNT,), 0.2).bernoulli(**k), 0.2, 0.4),
    "multinomial": (lambda **k: aiograd.tensor([8.0, 0, 2, 0]).multinomial(COUNT, True, **k), 0.4, 0.8),
    "multinomial by row": (
        lambda **k: aiograd.tensor([8.0, 0, 2]).expand(COUNT, 3).multinomial(1, True, **k),
        0.4,
        0.8,
    ),
    "multinomial once": (lambda **k: aiograd.tensor([8.0, 0, 2]).expand(COUNT, 3).multinomial(2, **k)[:, 0], 0.4, 0.8),
    "uniform_": (lambda **k: aiograd.empty(COUNT).uniform_(-1, 3, **k), 1, 4 / 12**0.5),
    "normal_": (lambda **k: aiograd.empty(COUNT).normal_(-1, 3, **k), -1, 3),
    "exponential_": (lambda **k: aiograd.empty(COUNT).exponential_(4, **k), 0.25, 0.25),
    "bernoulli_": (lambda **k: aiograd.empty(COUNT, dtype=int8).bernoulli_(0.8, **k), 0.8, 0.4),
    "random_": (lambda **k: aiograd.empty(COUNT).random_(2, **k), 0.5, 0.5),
}


@pytest.mark.parametrize(("draw", "mean", "std"), DRAWS.values(), ids=DRAWS)
def test_draws_have_their_distribution_and_follow_their_generator(draw, mean, std):
    state = aiograd.get_rng_state()
    first, again = (draw(generator=aiograd.Generator().manual_seed(1)) for _ in range(2))
    assert first.equal(again) and state.equal(aiograd.get_rng_state())
    assert first.double().mean().item() == pytest.approx(mean, abs=4 * std / COUNT**0.5)
    assert first.double().std().item() == pytest.approx(std, rel=0.04)
    shared = draw()
    assert not shared.equal(draw())
    aiograd.set_rng_state(state)
    assert shared.equal(draw())


def test_draws_without_replacement_repeat_nothing():
    for drawn in (aiograd.randperm(50), aiograd.ones(50).multinomial(50)):
        assert drawn.tolist() != sorted(drawn.tolist()) == list(range(50))


def test_a_sample_has_a_gradient_of_zero():
    mean = aiograd.full((2, 1), 0.5, requires_grad=True)
    (aiograd.normal(mean, aiograd.ones(3)) + mean.bernoulli()).sum().backward()
    assert mean.grad.tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("error", "message", "make"),
    [
        (RuntimeError, "arange: steps of -1", lambda: aiograd.arange(0, 3, -1)),
        (RuntimeError, "arange: steps of 0", lambda: aiograd.arange(0, 3, 0)),
        (RuntimeError, "arange", lambda: aiograd.arange(math.inf)),
        (RuntimeError, "end requires grad", lambda: aiograd.linspace(0, aiograd.ones((), requires_grad=True), 3)),
        (RuntimeError, "negative", lambda: aiograd.eye(-1)),
        (TypeError, "must be a number", lambda: aiograd.full((2,), [1, 2])),
        (TypeError, "unexpected keyword 'into'", lambda: aiograd.zeros(2, into=SMALL)),
        (TypeError, "complex", lambda: aiograd.zeros(2, dtype=np.complex64)),
        (TypeError, "size a tuple", lambda: aiograd.randint(0, 5)),
        (RuntimeError, "got 0 and 300", lambda: aiograd.randint(300, (1,), dtype=uint8)),
        (RuntimeError, "cannot hold", lambda: aiograd.randperm(300, dtype=uint8)),
        (RuntimeError, "std must be", lambda: aiograd.normal(0, -1, (1,))),
        (RuntimeError, "from 0 to 1", lambda: aiograd.tensor([math.nan]).bernoulli()),
        (RuntimeError, "cannot draw 3", lambda: aiograd.ones(2).multinomial(3)),
        (RuntimeError, "a positive one", lambda: aiograd.zeros(2).multinomial(1)),
        (RuntimeError, "leaf", lambda: aiograd.ones(2, requires_grad=True).normal_()),
        (TypeError, "use iinfo", lambda: aiograd.finfo(int8)),
    ],
)
def test_refusals(error, message, make):
    with pytest.raises(error, match=message):
        make()
