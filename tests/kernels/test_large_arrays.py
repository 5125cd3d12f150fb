"""The other paths that kernels take at large sizes give what plain NumPy does."""

import numpy as np
import pytest

import aiograd as ag

SIZES = [(32, 128, 128), (31, 129, 127), (32, 128, 512), (512, 32, 128), (3, 700, 701), (1, 1024, 1024), (800, 8, 800)]
SIZES += [(256, 1, 256), (900, 1, 900), (1500, 1, 1500), (301, 3, 700), (700, 3, 301)]


@pytest.mark.parametrize(("rows", "inner", "columns"), SIZES)
@pytest.mark.parametrize("transposed", [False, True])
def test_split_products_agree_with_numpy(rows, inner, columns, transposed):
    rng = np.random.default_rng(0)
    a, b, g = (rng.standard_normal(shape) for shape in [(rows, inner), (inner, columns), (rows, columns)])
    left, right = ag.tensor(a, requires_grad=True), ag.tensor(b.T if transposed else b, requires_grad=True)
    result = left @ (right.T if transposed else right)
    result.backward(ag.tensor(g))
    right_grad = right.grad.T if transposed else right.grad
    for found, expected in [(result.detach(), a @ b), (left.grad, g @ b.T), (right_grad, a.T @ g)]:
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("left", "right"), [((3, 40, 1), (3, 1, 50)), ((40, 1), (2, 3, 1, 50)), ((5, 200, 8), (8, 90))]
)
def test_batched_products_agree_with_numpy(left, right):
    a, b = (np.random.default_rng(0).standard_normal(shape) for shape in (left, right))
    np.testing.assert_allclose((ag.tensor(a) @ ag.tensor(b)).numpy(), a @ b, atol=1e-12)


INDICES = {
    "distinct": lambda rng: rng.permutation(3000),
    "repeated": lambda rng: rng.integers(-3000, 3000, 9000),
    "a few very common": lambda rng: np.minimum(rng.zipf(1.3, (90, 100)), 3000) - 1,
    "all one": lambda rng: np.full(5000, 7),
}


@pytest.mark.parametrize("indices", INDICES)
@pytest.mark.parametrize("shape", [(3000,), (3000, 3), (3000, 8, 5)])
@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_rows_are_taken_and_added_once_for_each_mention(indices, shape, leading):
    rng = np.random.default_rng(0)
    index, start = INDICES[indices](rng), rng.integers(9, size=leading + shape).astype(float)
    key, x = (*[slice(None)] * len(leading), index), ag.tensor(start, requires_grad=True)
    values, expected = rng.integers(9, size=start[key].shape).astype(float), np.zeros_like(start)
    np.add.at(expected, key, values)
    taken = x[key]
    taken.backward(ag.tensor(values))
    assert np.array_equal(taken.detach().numpy(), start[key]) and np.array_equal(x.grad.numpy(), expected)
    if not leading:
        added = x.detach().index_put((ag.tensor(index),), ag.tensor(values), accumulate=True)
        assert np.array_equal(added.numpy(), start + expected)


def test_an_index_out_of_range_is_refused_among_many():
    with pytest.raises(IndexError, match="out of bounds"):
        ag.ones(100, 64)[ag.arange(5000) % 101]


def with_oddities(dtype, size):
    values = np.random.default_rng(size).standard_normal(size).astype(dtype)
    values[:10] = [np.nan, np.inf, -np.inf, -0.0, 0.0] * 2
    return values


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("size", [3_000, 70_000])
def test_choices_keep_every_bit(dtype, size):
    x, y, mask = with_oddities(dtype, size), with_oddities(dtype, size)[::-1].copy(), np.arange(size) % 3 > 0
    for other in (y, 2.5):
        found = ag.where(ag.tensor(mask), ag.tensor(x), other if other is not y else ag.tensor(y)).numpy()
        assert found.tobytes() == np.where(mask, x, other).tobytes()
    np.testing.assert_array_equal(ag.tensor(x).clamp(-0.5, 1.0).numpy(), x.clip(-0.5, 1.0), strict=True)


ELEMENTWISE = [
    "relu",
    "leaky_relu",
    "elu",
    "selu",
    "softplus",
    "silu",
    "mish",
    "hardtanh",
    "hardsigmoid",
    "sigmoid",
    "tanh",
    "logsigmoid",
]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_activation_gives_the_same_at_once_as_in_small_parts(name):
    function, values = getattr(ag.nn.functional, name), with_oddities(np.float32, 70_000)
    whole, parts = (ag.tensor(values, requires_grad=True) for _ in range(2))
    results = function(whole), ag.cat([function(part) for part in parts.split(700)])
    ag.autograd.backward([result.sum() for result in results])
    np.testing.assert_allclose(*(result.detach().numpy() for result in results), rtol=1e-6, strict=True)
    np.testing.assert_allclose(whole.grad.numpy(), parts.grad.numpy(), rtol=1e-6, strict=True)


def test_a_large_result_follows_its_operands_order_in_memory():
    x = ag.ones(400, 500)
    assert (x * 2).is_contiguous() and (x.T * 2).stride() == x.T.stride()


@pytest.mark.parametrize("shape", [(40, 10), (500, 200), (40, 300)])
def test_reductions_of_rows_agree_with_numpy(shape):
    values = with_oddities(np.float64, shape[0] * shape[1]).reshape(shape)
    values[1, 3], values[2, 0] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        odds = np.exp(values - values.max(1, keepdims=True))
        np.testing.assert_allclose(ag.tensor(values).softmax(1).numpy(), odds / odds.sum(1, keepdims=True))
        np.testing.assert_allclose(ag.tensor(values).sum(1).numpy(), values.sum(1))


@pytest.mark.parametrize("function", [ag.relu, ag.sigmoid, ag.rsqrt, lambda x: 1 - x, lambda x: x.lerp(x[0], 0.2)])
@pytest.mark.parametrize("order", [(2, 0, 1), (1, 2, 0), (0, 2, 1)])
def test_a_result_made_in_pieces_follows_that_order_too(function, order):
    x = ag.tensor(np.random.default_rng(0).random((40, 50, 60))).permute(order)
    result = function(x)
    assert result.stride() == x.stride()
    assert ag.equal(result, function(x.contiguous()))


def test_many_bools_are_added_to_one_row():
    added = ag.zeros(2, 16).bool().index_add(0, ag.zeros(5000).long(), ag.ones(5000, 16).bool())
    assert added.tolist() == [[True] * 16, [False] * 16]


def test_rows_added_to_their_own_tensor_are_read_before_any_is_written():
    values = np.arange(9000.0 * 16).reshape(9000, 16)
    x = ag.tensor(values)
    x.index_put_((ag.arange(8999, -1, -1),), x, accumulate=True)
    assert np.array_equal(x.numpy(), values + values[::-1])


def test_the_gradient_of_a_widely_broadcast_operand_does_not_drift():
    bias = ag.zeros(2, requires_grad=True)
    (ag.zeros(1000, 2000, 2) + bias).backward(ag.full((1000, 2000, 2), 0.1))
    np.testing.assert_allclose(bias.grad.numpy(), [2e5, 2e5], rtol=1e-4)


@pytest.mark.parametrize(
    ("table", "count", "width"),
    [(5000, 1500, 64), (5000, 5000, 64), (90_000, 70_000, 16), (50, 5000, 16), (6, 3, 70_000)],
    ids=["few repeats", "a third repeats", "several pieces", "mostly repeats", "very wide rows"],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_mention_of_a_row_counts_once_in_its_gradient(table, count, width, dtype):
    rng = np.random.default_rng(0)
    rows, grad = rng.integers(-table, table, count), rng.integers(-3, 4, (count, width)).astype(dtype)
    rows[-1] = rows[0]
    x, expected = ag.tensor(np.zeros((table, width), dtype), requires_grad=True), np.zeros((table, width))
    x[ag.tensor(rows)].backward(ag.tensor(grad))
    np.add.at(expected, rows, grad)
    assert np.array_equal(x.grad.numpy(), expected)


@pytest.mark.parametrize("other_shape", [(400, 500), (500,), (400, 1), ()])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_gradients_of_a_large_product_agree_with_numpy(other_shape, transposed):
    rng = np.random.default_rng(0)
    a, b, g = rng.random((400, 500)), rng.random(other_shape), rng.random((400, 1))
    x, y = ag.tensor(a.T.copy() if transposed else a, requires_grad=True), ag.tensor(b, requires_grad=True)
    ((x.T if transposed else x) * y * 3).sum(1, keepdim=True).backward(ag.tensor(g))
    axes = {(400, 500): (), (500,): 0, (400, 1): 1, (): None}[other_shape]
    np.testing.assert_allclose((x.grad.T if transposed else x.grad).numpy(), np.broadcast_to(3 * g * b, a.shape))
    np.testing.assert_allclose(y.grad.numpy(), (3 * g * a).sum(axes).reshape(other_shape))


def test_a_common_row_among_rare_ones_is_summed_wide_in_float16():
    x, rows = ag.zeros(8000, 16, dtype=ag.float16, requires_grad=True), ag.arange(8000)
    rows[:3000] = 0
    x[rows].sum().backward()
    assert x.grad[0].tolist() == [3000] * 16
