"""The paths that products and new arrays take at the sizes where they are split or aligned."""

import numpy as np
import pytest

import aiograd as ag
from aiograd._blocks import HUGE_PAGE, host_array

SIZES = [(32, 128, 128), (31, 129, 127), (32, 128, 512), (512, 32, 128), (3, 700, 701), (1, 1024, 1024), (800, 8, 800)]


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


@pytest.mark.parametrize("pages", [1, 1.24, 1.26, 1.74, 1.76, 2.25, 3])
def test_a_large_array_is_aligned_zeroed_and_in_a_block_of_bounded_size(pages):
    array = host_array((int(pages * HUGE_PAGE) // 4,), ag.float32, zeroed=True)
    assert array.ctypes.data % HUGE_PAGE == 0 and not array.any() and array.flags.writeable
    assert array.base.nbytes <= array.nbytes + 2.5 * HUGE_PAGE


def test_an_aligned_grad_is_still_seen_through_its_views():
    table, rows = ag.ones(20_000, 64, requires_grad=True), ag.arange(100)
    table[rows].sum().backward()
    seen = table.grad[0]
    table[rows].sum().backward()
    assert seen[0].item() == 2 and table.grad.sum().item() == 2 * 100 * 64
