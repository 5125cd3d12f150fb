"""Products of every kind of edge and layout, and loops that threads share."""

import itertools
import threading

import numpy as np
import pytest

import aiograd as ag
from aiograd._capture.native import executable
from tests.capture.conftest import ready
from tests.capture.native.test_functions import natively

SOURCE = np.random.default_rng(0)


def integers(dtype, *shape):
    """Whose sums are exact in any order."""
    return SOURCE.integers(-3, 4, shape).astype(dtype)


@pytest.mark.usefixtures("vectors")
@pytest.mark.parametrize("dtype", "fd")
def test_every_edge_of_a_tile_in_every_layout(dtype):
    shapes = list(itertools.product([1, 6, 13], [1, 5, 131, 530], [1, 10, 64, 67]))
    arrays = [integers(dtype, *each) for m, k, n in shapes for each in ((m, k), (k, m), (k, n), (n, k), (n,))]

    def products(*arrays):
        results = []
        for a, a_across, b, b_across, bias in zip(*[iter(arrays)] * 5):
            results += [a @ b + bias, a_across.T @ b_across.T, a[:, ::2] @ b[::2, ::-1]]
        return results

    for got, expected in zip(*natively(products, *arrays)):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_batches_broadcast_and_what_is_not_finite_stays_in_its_place():
    a, b = integers("f", 2, 1, 3, 7, 9), integers("f", 4, 1, 9, 5)
    a[0, 0, 0, 0, 0], b[1, 0, 2, 3] = np.nan, np.inf
    (got,), (expected,) = natively(lambda a, b: [a @ b], a, b)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("cores", [1, 64], ids=["by its own kernels", "by BLAS"])
def test_a_large_product(cores, monkeypatch):
    monkeypatch.setattr(executable, "cores", lambda: cores)
    x, w, bias = (ag.tensor(integers("f", *each), requires_grad=True) for each in ((301, 200), (330, 200), (330,)))
    fast = ready(ag.nn.functional.linear, x, w, bias)
    results = [[y, *ag.autograd.grad(y, [x, w, bias], y.detach())] for y in (fast(x, w, bias), x @ w.T + bias)]
    assert all(ag.equal(*pair) for pair in zip(*results))
    assert ("call BLAS" in fast.program(x, w, bias)) == (cores > 2)


def test_calls_on_many_threads_share_out_their_loops_and_agree():
    table, rows = ag.randn(3_000, 64), ag.randint(3_000, (20_000,))
    fast = ready(lambda rows: (table[rows].tanh() @ table[:64]).sum(1), rows)
    expected, results = fast(rows), []

    def call():
        for _ in range(10):
            results.append(ag.equal(fast(rows), expected))
        with pytest.raises(IndexError, match="3000"):
            fast(rows.index_fill(0, ag.tensor([19_000]), 3_000))
        results.append(True)

    threads = [threading.Thread(target=call) for _ in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert results == [True] * 44 and fast.statistics().native_replays == 41


def test_an_index_that_numpy_has_changed_since_the_forward_pass_is_checked_again():
    table, rows = ag.randn(5, 4, requires_grad=True), ag.tensor([1, 2])
    y = ready(lambda table, rows: table[rows].sum(), table, rows)(table, rows)
    rows.numpy()[0] = 10**12
    y.backward()  # as in the eager pass, which counts such an index around the table
    assert table.grad.sum().item() == 8
