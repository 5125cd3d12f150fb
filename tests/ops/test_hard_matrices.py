"""Matrices that are singular, indefinite, badly scaled or of low rank."""

import numpy as np
import pytest
from scipy.linalg import expm, expm_frechet

import aiograd as ag
from aiograd import linalg

GOOD, SINGULAR = [[2.0, 1, 0], [1, 3, 1], [0, 1, 4]], [[1.0, 2, 0], [2, 4, 0], [0, 0, 1]]
LOW_RANK, TARGET = np.array([[1.0, 2], [2, 4], [3, 6]]), np.array([1.0, 2, 4])


@pytest.mark.parametrize(
    ("reporting", "raising", "others"),
    [
        (linalg.cholesky_ex, linalg.cholesky, ()),
        (linalg.inv_ex, linalg.inv, ()),
        (linalg.solve_ex, linalg.solve, (ag.tensor(TARGET),)),
    ],
)
def test_one_failure_spoils_no_other_matrix(reporting, raising, others):
    batch = ag.tensor(np.array([GOOD, SINGULAR, np.zeros((3, 3))]), requires_grad=True)
    result, info = reporting(batch, *others)
    assert info.tolist() == [0, 2, 1] and info.dtype == ag.int32
    expected = raising(batch[0], *others)
    assert ag.allclose(result[0], expected)
    assert ag.allclose(*[ag.autograd.grad(each.sum(), batch)[0][0] for each in (result[0], expected)])
    with pytest.raises(linalg.LinAlgError):
        reporting(batch, *others, check_errors=True)


def test_info_has_the_batch_of_the_matrix():
    result, info = linalg.solve_ex(ag.tensor(SINGULAR), ag.ones(4, 3, 2))
    assert result.shape == (4, 3, 2) and info.tolist() == 2 and not result.isfinite().all()


def test_a_singular_matrix_has_no_finite_condition_or_inverse():
    assert [linalg.cond(ag.tensor(SINGULAR), p).item() for p in (1, "fro")] == [np.inf] * 2
    with pytest.raises(linalg.LinAlgError, match="0 on its diagonal"):
        ag.cholesky_inverse(ag.zeros(2, 2))


def test_exponentials_of_very_different_sizes_in_one_batch():
    turn = np.array([[0.0, 1], [-1, 0]])
    batch = np.array([1e-9 * turn, 40 * turn, turn - 300 * np.eye(2), [[1, 1e8], [0, -1]], np.zeros((2, 2))])
    np.testing.assert_allclose(ag.matrix_exp(ag.tensor(batch)).numpy(), expm(batch), 1e-11)
    assert ag.matrix_exp(ag.tensor([[np.inf, 0], [0, 1]])).isnan().all()


@pytest.mark.filterwarnings("ignore:numpy.isfortran")  # which SciPy calls, and NumPy 2.6 deprecates
def test_a_large_gradient_of_an_exponential_costs_no_digits():
    a, upstream = ag.tensor(np.array(GOOD), requires_grad=True), np.array(SINGULAR)
    ag.matrix_exp(a).backward(ag.tensor(upstream * 1e100))
    np.testing.assert_allclose(a.grad.numpy() / 1e100, expm_frechet(np.array(GOOD).T, upstream)[1], 1e-13)


def test_least_squares_of_low_rank():
    fit = linalg.lstsq(ag.tensor(LOW_RANK), ag.tensor(TARGET), driver="gelsd")
    for found, expected in zip(fit, np.linalg.lstsq(LOW_RANK, TARGET), strict=True):
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-14)
    assert linalg.lstsq(ag.diag(ag.tensor([1, 0.01])), ag.ones(2), 0.1).solution.tolist() == [1, 0]


def test_its_gradient_holds_along_changes_that_keep_the_rank():
    def solution(column, row, target):
        return linalg.lstsq(ag.outer(column, row), target, 1e-9).solution

    leaves = [ag.tensor(each, requires_grad=True) for each in (LOW_RANK[:, 0], LOW_RANK[0], TARGET)]
    assert ag.autograd.gradcheck(solution, leaves)


@pytest.mark.parametrize(
    ("driver", "shapes"),
    [(None, [(0,), (4,), (0,)]), ("gels", [(4, 1), (0,), (0,)]), ("gelss", [(4, 1), (4,), (4, 2)])],
)
def test_the_driver_says_which_results_are_empty(driver, shapes):
    fit = linalg.lstsq(ag.eye(3, 2).expand(4, 3, 2), ag.ones(4, 3), driver=driver)
    assert [each.shape for each in fit] == [(4, 2), *shapes]


def test_least_squares_without_rows_and_with_bad_input():
    assert linalg.lstsq(ag.ones(0, 2), ag.ones(0)).solution.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="needs 3 rows"):
        linalg.lstsq(ag.ones(3, 2), ag.ones(2))
    with pytest.raises(linalg.LinAlgError, match=r"lstsq.*NaN"):
        linalg.lstsq(ag.full((3, 2), np.nan), ag.ones(3))
