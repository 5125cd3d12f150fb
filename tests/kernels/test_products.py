"""Products and factorizations in tiles: their values, and where a cancel can land."""

import asyncio
import itertools
import math

import numpy as np
import pytest

import aiograd as ag
from aiograd._kernels import blas, lapack
from aiograd._ops.linalg import matrices
from aiograd._values import interrupt
from aiograd._values.routines import HEAVY
from tests.ops.test_functional import StopsAtCheck, count_checks


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def watched(function, *args):
    with interrupt.watching(interrupt.Watch(StopsAtCheck(math.inf), lambda: None)):
        return function(*args)


SHAPES = [
    ((130, 110), (110, 120)),
    ((3, 1, 70, 60), (2, 60, 50)),
    ((30_000, 3, 3), (30_000, 3, 3)),
    ((1_100_000,), (1_100_000,)),
    ((1100, 1000), (1000,)),
    ((1000,), (1000, 1100)),
    ((3, 150_000), (150_000, 3)),
    ((1100, 1), (1, 1000)),
    ((4, 300, 0), (4, 0, 300)),
]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.int64])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_a_tiled_product_is_exact_and_takes_a_cancel(left, right, dtype, monkeypatch):
    monkeypatch.setattr(blas, "TILE", 1 << 18 if math.prod(left) < 10**5 else 1 << 23)
    source = np.random.default_rng(0)
    a, b = (source.integers(-1, 2, shape, np.int8) for shape in (left, right))
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(np.int64).astype(dtype)
    x, y = ag.from_numpy(a.astype(dtype)), ag.from_numpy(b.astype(dtype))
    np.testing.assert_array_equal(watched(ag.matmul, x, y).numpy(), expected, strict=True)
    with interrupt.watching(interrupt.Watch(StopsAtCheck(4), lambda: None)), pytest.raises(ag.Cancelled):
        x @ y


def test_the_parts_of_a_float16_sum_are_added_in_float32():
    """Each half alone is beyond float16's range."""
    a, b = ag.ones(3_000_001, dtype=ag.float16), ag.ones(3_000_001, dtype=ag.float16)
    b[1_500_001:] = -1
    assert (a @ b).item() == 1


async def test_the_backward_of_a_float16_product_is_cancelled_between_tiles(monkeypatch):
    a, checks = ag.ones(1100, 1100, dtype=ag.float16, requires_grad=True), []
    y = a @ a.detach()

    def cancel_at_second_tile():
        checks.append(None)
        if len(checks) == 2:
            task.cancel()
        ag.check_cancelled()

    monkeypatch.setattr(blas, "check_between_tiles", cancel_at_second_tile)
    task = y.start_backward(ag.ones_like(y))
    await asyncio.wait([task])
    assert task.cancelled() and len(checks) == 2 and a.grad is None


def test_a_product_that_may_run_on_the_loop_is_never_tiled():
    """It has no watch there, and must give the bits that it gives on a thread."""
    cheap = 0
    for batch, rows, inner, columns in itertools.product([(), (1,), (40,), (2000,)], *[[1, 3, 100, 1000, 140_000]] * 3):
        a, b = (np.broadcast_to(np.float32(1), (*batch, *shape)) for shape in [(rows, inner), (inner, columns)])
        for operands in [(a, b), (a[:, None], b)] if batch else [(a, b)]:
            if blas.matrix_product_cost(*operands) <= HEAVY:
                cheap += 1
                assert count_checks(lambda operands=operands: blas.product(*operands)) == 0
    assert cheap > 50


def with_row(matrix, row):
    matrix = matrix.copy()
    matrix[3] = row
    return matrix


SQUARE = normal(150, 150) / 7


@pytest.mark.parametrize(
    "matrix",
    [SQUARE, SQUARE[::-1], np.float32(SQUARE[None]), np.ones((150, 150)), np.eye(150)[::-1], with_row(SQUARE, 0)],
    ids=["plain", "reversed", "batch of one", "rank 1", "swaps only", "a zero row"],
)
def test_a_large_determinant_is_found_by_panels(matrix, monkeypatch):
    monkeypatch.setattr(lapack, "_LARGEST_DETERMINANT", 40)
    monkeypatch.setattr(lapack, "_PANEL", 32)
    a = ag.tensor(matrix)
    found = [*watched(ag.linalg.slogdet, a), watched(ag.linalg.det, a)]
    for result, expected in zip(found, [*np.linalg.slogdet(matrix), np.linalg.det(matrix)]):
        np.testing.assert_allclose(result.numpy(), expected, 1e3 * np.finfo(matrix.dtype).eps, strict=True)
    assert count_checks(lambda: ag.linalg.slogdet(a)) >= 32


def test_panels_pass_nan_on(monkeypatch):
    monkeypatch.setattr(lapack, "_LARGEST_DETERMINANT", 130)
    assert watched(ag.linalg.slogdet, ag.tensor(with_row(SQUARE, np.nan)))[1].isnan()


@pytest.mark.parametrize("shape", [(1003, 7), (7, 1003), (1, 500, 20), (2, 3000, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_thin_matrix_is_factored_in_stretches_with_lapacks_signs(shape, dtype, monkeypatch):
    monkeypatch.setattr(lapack, "_STRETCH", 256)
    monkeypatch.setattr(matrices, "_PIECE", 256)
    matrix = normal(*shape).astype(dtype)
    a, (q, r) = ag.tensor(matrix), np.linalg.qr(matrix)
    found = [*ag.linalg.qr(a), ag.linalg.qr(a, "r").R, ag.linalg.svdvals(a)]
    for result, expected in zip(found, [q, r, r, np.linalg.svdvals(matrix)]):
        np.testing.assert_allclose(result.numpy(), expected, 0, 1e3 * np.finfo(dtype).eps, strict=True)
    assert count_checks(lambda: ag.linalg.svdvals(a)) >= 3


class Spied(np.ndarray):
    """Notes what `matmul` is given."""

    products = []

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if ufunc is np.matmul:
            self.products.append(inputs)
        (out,) = options["out"]
        ufunc(*map(np.asarray, inputs), out=np.asarray(out))
        return out


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((10_001,), (10_001,)),
        ((1, 20_000), (20_000,)),
        ((3, 1, 20_000), (20_000, 1)),
        ((700, 700), (700,)),
        ((250_000,), (250_000, 2)),
        ((2, 250_000), (250_000, 2)),
        ((9, 340), (340, 340)),
        ((1, 101, 101), (101, 101)),
        ((101, 49), None),
        ((2, 100, 50), None),
        ((3, 100_000), None),
    ],
)
def test_a_small_product_is_cut_into_pieces_that_openblas_keeps_on_one_thread(left, right, monkeypatch):
    monkeypatch.setattr(blas, "host_array", lambda shape, dtype: np.empty(shape, dtype).view(Spied))
    monkeypatch.setattr(Spied, "products", [])
    a = normal(*left)
    b = a.mT if right is None else normal(*right).copy()
    found = (blas.vector_product if 1 in (a.ndim, b.ndim) else blas.product)(a, b)
    assert type(found) is Spied
    np.testing.assert_allclose(np.asarray(found), a @ b, atol=1e-8, strict=True)
    for x, y in Spied.products:
        (rows, inner), columns = x.shape[-2:], y.shape[-1]
        most = 10_000 if rows == columns == 1 else 460_799 if 1 in (rows, columns) else 524_287
        assert rows * inner * columns <= most
        assert not (rows == columns and x.ctypes.data == y.ctypes.data)
