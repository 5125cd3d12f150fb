"""What the op table cannot say about `linalg`: refusals, singular matrices, and ops on symmetric ones."""

import math
import sys

import numpy as np
import pytest

import aiograd
from aiograd import linalg
from aiograd.autograd import grad, gradcheck, gradgradcheck
from tests.ops.table import call
from tests.ops.trial import Trial


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def leaf(array):
    return aiograd.tensor(array, dtype=aiograd.float64, requires_grad=True)


def refusal(error, match, name, *args, **kwargs):
    return pytest.param(call(f"linalg.{name}", *args, **kwargs).gives(0), error, match, id=f"{name}-{match}")


SINGULAR, EYE = np.ones((2, 2)), np.eye(2)
REFUSALS = [
    refusal(linalg.LinAlgError, "the matrix .* is singular", "inv", SINGULAR),
    refusal(linalg.LinAlgError, "in the batch", "solve", np.stack([EYE, SINGULAR]), normal(2)),
    refusal(linalg.LinAlgError, "positive-definite", "cholesky", -EYE),
    refusal(linalg.LinAlgError, "NaN", "cholesky", EYE * math.nan),
    refusal(linalg.LinAlgError, "NaN", "svd", EYE * math.nan),
    refusal(RuntimeError, "square", "det", normal(2, 3)),
    refusal(RuntimeError, "square", "matrix_power", normal(2, 3), 2),
    refusal(RuntimeError, "a matrix or a batch", "qr", normal(3)),
    refusal(RuntimeError, "float32 or float64, got int64", "inv", EYE.astype(np.int64)),
    refusal(RuntimeError, "2 rows", "solve", EYE, normal(3, 1)),
    refusal(RuntimeError, "2 columns", "solve_triangular", EYE, normal(2, 3), upper=True, left=False),
    refusal(RuntimeError, "broadcast", "solve", normal(2, 2, 2), normal(3, 2, 1)),
    refusal(RuntimeError, "mode", "qr", EYE, "full"),
    refusal(RuntimeError, "UPLO", "eigh", EYE, "X"),
    refusal(RuntimeError, "size 3", "cross", normal(2), normal(2)),
    refusal(RuntimeError, "no elements", "vector_norm", normal(0), math.inf),
    refusal(RuntimeError, "got 3", "matrix_norm", EYE, 3),
    refusal(RuntimeError, "two different", "matrix_norm", EYE, 1, (0, -2)),
    refusal(RuntimeError, "1 or 2 dimensions", "norm", normal(2, 2, 2), 2),
]


@pytest.mark.parametrize(("row", "error", "match"), REFUSALS)
def test_bad_input_is_refused_by_name(row, error, match):
    with pytest.raises(error, match=match) as caught:
        Trial(row)
    assert isinstance(caught.value, RuntimeError)
    assert str(caught.value).startswith(row.name)


def test_results_have_names():
    a = aiograd.eye(2)
    assert [getattr(linalg, name)(a)._fields for name in ("svd", "qr", "eigh", "slogdet")] == [
        ("U", "S", "Vh"),
        ("Q", "R"),
        ("eigenvalues", "eigenvectors"),
        ("sign", "logabsdet"),
    ]


def eigh_without_signs(a):
    values, vectors = linalg.eigh(a)
    return values, vectors * vectors[..., :1, :]


@pytest.mark.parametrize(
    "function",
    [
        linalg.cholesky,
        lambda a: linalg.cholesky(a, upper=True),
        linalg.eigvalsh,
        eigh_without_signs,
        lambda a: linalg.pinv(a, hermitian=True),
    ],
)
def test_derivatives_for_symmetric_changes(function):
    def of_any(x):
        return function(x + x.mT)

    x = leaf(normal(2, 3, 3) + 4 * np.eye(3))
    assert gradcheck(of_any, (x,), check_forward_ad=True)
    assert gradgradcheck(of_any, (x,))


def test_pinv_has_a_derivative_at_constant_low_rank():
    assert gradcheck(lambda a, b: linalg.pinv(a @ b, rtol=1e-9), (leaf(normal(4, 2)), leaf(normal(2, 3))))


def test_det_has_its_third_derivative_at_the_zero_matrix():
    diagonal = leaf(np.zeros(3))
    result = linalg.det(aiograd.diag(diagonal))
    for index in range(3):
        result = grad(result, diagonal, create_graph=True)[0][index]
    assert result.item() == pytest.approx(1)


@pytest.mark.parametrize("rank", [4, 2])
def test_the_third_and_fourth_derivatives_of_det(rank):
    def second(a):
        (first,) = grad(linalg.det(a), a, create_graph=True)
        return grad(first, a, aiograd.tensor(normal(4, 4)), create_graph=True)[0]

    a = leaf(normal(4, rank) @ normal(rank, 5)[:, 1:])
    assert gradcheck(second, (a,), eps=1e-3, atol=1e-4)
    assert gradgradcheck(second, (a,), eps=1e-3, atol=1e-4)


def test_a_singular_matrix_spoils_only_its_own_slogdet():
    a = leaf(np.stack([SINGULAR, 2 * EYE]))
    sign, size = linalg.slogdet(a)
    size.sum().backward()
    assert (sign.tolist(), size[0].item()) == ([0, 1], -math.inf)
    assert a.grad[0].isnan().all()
    assert a.grad[1].tolist() == (EYE / 2).tolist()


def test_repeated_values_have_a_gradient():
    a = leaf(np.eye(3))
    (linalg.eigh(a).eigenvalues.sum() + linalg.svd(a).S.sum()).backward()
    np.testing.assert_allclose(a.grad.numpy(), 2 * np.eye(3))


@pytest.mark.parametrize("upper", [True, False])
def test_a_large_triangle_is_solved_in_halves(upper):
    a, b = normal(2, 75, 75) / 9 + 2 * np.eye(75), normal(75, 3)
    found = linalg.solve_triangular(aiograd.tensor(a), aiograd.tensor(b), upper=upper).numpy()
    np.testing.assert_allclose((np.triu if upper else np.tril)(a) @ found, [b, b], atol=1e-12)


def test_a_singular_triangle_gives_infinities():
    a = aiograd.tensor([[0.0, 1], [0, 2]])
    assert linalg.solve_triangular(a, aiograd.ones(2, 1), upper=True).tolist() == [[math.inf], [0.5]]


@pytest.mark.parametrize("mode", ["r", "complete"])
def test_qr_refuses_a_derivative_that_it_lacks(mode):
    total = linalg.qr(leaf(normal(3, 2)), mode).R.sum()
    with pytest.raises(RuntimeError, match="use mode='reduced'"):
        total.backward()


@pytest.mark.skipif(getattr(sys.flags, "context_aware_warnings", 0), reason="kernels run outside the capturing context")
def test_svd_says_when_it_ignores_a_gradient():
    total = linalg.svd(leaf(normal(3, 2))).U.sum()
    with pytest.warns(UserWarning, match="full_matrices=False"):
        total.backward()
