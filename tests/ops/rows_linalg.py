import math

import numpy as np
from scipy.linalg import expm

import aiograd
from tests.ops.table import call, constant, normal

inf = math.inf
L = "linalg."


def regular(*shape):
    return normal(*shape) + 3 * np.eye(*shape[-2:])


def symmetrized(a):
    return (a + a.swapaxes(-1, -2)) / 2


def definite(size):
    return symmetrized(normal(size, size)) + 4 * np.eye(size)


# These ops read one triangle, but their gradient is that for symmetric changes, which finite differences here do not
# make. `test_linalg.py` checks their second derivatives.
def cholesky_gradient(g, a):
    factor = np.linalg.cholesky(a)
    inverse = np.linalg.inv(factor)

    def slope(change):
        inner = inverse @ symmetrized(change.reshape(a.shape)) @ inverse.T
        return np.sum(g * (factor @ (np.tril(inner) - np.diag(np.diag(inner)) / 2)))

    return np.reshape([slope(change) for change in np.eye(a.size)], a.shape)


def eigenvalues_gradient(g, a, triangle="L"):
    vectors = np.linalg.eigh(a, triangle).eigenvectors
    return vectors * g[..., None, :] @ vectors.swapaxes(-1, -2)


def squared(eigen):
    values, vectors = eigen
    return vectors * values**2 @ vectors.T


def factor_solved(b, factor, upper=False):
    return np.linalg.solve(factor.T @ factor if upper else factor @ factor.T, b)


# As in PyTorch, the gradient of a Cholesky factor is that for a whole matrix, though one triangle is read.
def factor_solved_gradient(g, b, lower):
    half = factor_solved(g, lower) @ factor_solved(b, lower).T
    return factor_solved(g, lower), -(half + half.T) @ lower


def triangular_solve(a, b, upper, left, unit):
    a = np.triu(a, unit) if upper else np.tril(a, -unit)
    inverse = np.linalg.inv(a + unit * np.eye(a.shape[-1]))
    return inverse @ b if left else b @ inverse


def fixed_signs(factors):
    """Squares and products in which the arbitrary sign of each vector cancels."""
    u, values, vh = factors
    count = values.shape[-1]
    u, vh = u[..., :count], vh[..., :count, :]
    return u * u, values, vh * vh, u @ vh


def positive_diagonal(factors):
    q, r = factors
    signs = r.diagonal(0, -2, -1) / abs(r.diagonal(0, -2, -1))
    return q * signs[..., None, :], r * signs[..., None]


def rows(name, *cases, reference=None):
    return [call(L + name, *case).gives(reference or getattr(np.linalg, name)) for case in cases]


SQUARES = [(regular(3, 3),), (regular(2, 1, 4, 4),), (regular(1, 1),), (regular(0, 2, 2),), (regular(0, 0),)]
RECTANGLES = [normal(4, 2), normal(2, 2, 4), normal(3, 3), normal(0, 2, 3)]
RANK_TWO, RANK_ONE = np.arange(9.0).reshape(3, 3), np.outer([1.0, 2, -1], [2.0, 0, 1])

ROWS = [
    *rows("inv", *SQUARES),
    *rows("det", *SQUARES),
    *(
        call(L + "det", a).gives(np.linalg.det, differs_from_torch="its gradient at a singular matrix can be 0")
        for a in (RANK_TWO, RANK_ONE, np.zeros((2, 2)), np.stack([RANK_ONE, regular(3, 3)]))
    ),
    *rows("slogdet", *SQUARES, (-regular(3, 3),)),
    *rows("matrix_power", *((regular(2, 3, 3) / 3, n) for n in (0, 1, 2, 5, -1, -3)), (np.array([[1, 1], [1, 0]]), 9)),
    *rows("solve", (regular(3, 3), normal(3, 2)), (regular(2, 3, 3), normal(3)), (regular(3, 3), normal(2, 3, 1))),
    *rows("solve", (regular(0, 0), normal(0, 2)), (constant(regular(2, 2)), normal(2))),
    call(L + "solve", regular(2, 3, 3), normal(2, 3)).gives(lambda a, b: np.linalg.solve(a, b[..., None])[..., 0]),
    call(L + "solve", regular(3, 3), normal(2, 3), left=False).gives(lambda a, b: b @ np.linalg.inv(a)),
    *rows("cross", (normal(2, 3), normal(1, 3)), (normal(3), normal(3))),
    call(L + "cross", normal(3, 2), normal(3, 2), dim=0).gives(lambda a, b: np.cross(a.T, b.T).T),
    *rows("svdvals", *((a,) for a in RECTANGLES)),
    *rows("pinv", *((a,) for a in RECTANGLES), (normal(3, 0),)),
    call(L + "pinv", constant(np.diag([4, 1, 0.1])), rtol=0.1).gives(np.diag([0.25, 1, 0])),
    call(L + "pinv", constant(np.diag([4, -1, 0.1])), atol=0.5, hermitian=True).gives(np.diag([0.25, -1, 0])),
    call(L + "pinv", constant([np.diag([4, 1, 0.1])] * 2), atol=constant([0.5, 2])).gives(
        np.array([np.diag([0.25, 1, 0]), np.diag([0.25, 0, 0])])
    ),
    call(L + "cholesky", definite(3)).gives(np.linalg.cholesky, gradient=cholesky_gradient),
    call(L + "cholesky", definite(3), upper=True).gives(
        lambda a: np.linalg.cholesky(a).T, gradient=lambda g, a: cholesky_gradient(g.T, a)
    ),
    *(
        call(L + "eigvalsh", *case).gives(np.linalg.eigvalsh, gradient=eigenvalues_gradient)
        for case in ((definite(3),), (normal(2, 3, 3), "U"), (normal(0, 0),))
    ),
    call(L + "eigh", definite(4)).gives(
        lambda a: a @ a, then=squared, gradient=lambda g, a: symmetrized(g @ a + a @ g)
    ),
    call(L + "qr", constant([[3], [4]]), "r").gives((np.zeros(0), [[5.0]]), then=lambda qr: (qr.Q, abs(qr.R))),
    call(L + "qr", constant(normal(4, 2)), "complete").gives(
        lambda a, _: (a, np.eye(4)), then=lambda qr: (qr.Q @ qr.R, qr.Q @ qr.Q.T)
    ),
]
for a in RECTANGLES:
    ROWS.append(call(L + "qr", a).gives(lambda a: positive_diagonal(np.linalg.qr(a)), then=positive_diagonal))
    ROWS += [
        call(L + "svd", a, full).gives(lambda a, full: fixed_signs(np.linalg.svd(a, full)), then=fixed_signs)
        for full in (False, True)
    ]
for upper, left, unit in np.ndindex(2, 2, 2):
    options = {"upper": bool(upper), "left": bool(left), "unitriangular": bool(unit)}
    row = call(L + "solve_triangular", regular(2, 3, 3), normal(3, 2) if left else normal(2, 3), **options)
    ROWS.append(row.gives(lambda a, b, options=(upper, left, unit): triangular_solve(a, b, *options)))

for order in (2, 1, 0, 3, 0.5, -1.5, inf, -inf):
    ROWS += rows(
        "vector_norm",
        (normal(2, 3, 4), order, (0, 2), True),
        (normal(2, 3), order),
        reference=lambda x, order, dim=None, keep=False: np.linalg.vector_norm(x, ord=order, axis=dim, keepdims=keep),
    )
    ROWS.append(call(L + "vector_norm", np.zeros(3), order).gives(0.0, gradient=lambda g, x, _: np.zeros(3)))
for order in ("fro", "nuc", 1, -1, 2, -2, inf, -inf):
    ROWS += rows("matrix_norm", (normal(3, 2, 4), order, (2, 0), True), reference=np.linalg.norm)
ROWS += [
    *rows("norm", (normal(2, 3, 2),), (normal(4), 3), (normal(2, 3), 1), (normal(2, 3), None, 1, True), (normal(),)),
    *rows("vector_norm", (np.array([3.0, 0, 4]),), (normal(0),)),
    call(L + "vector_norm", np.array([2.0, -2, 1]), inf).gives(
        2.0, gradient=lambda g, *_: g * np.array([0.5, -0.5, 0])
    ),
    call(L + "vector_norm", np.array([4.0, 0]), 0.5).gives(4.0, gradient=lambda g, *_: g * np.array([1.0, 0])),
    call(L + "vector_norm", normal(3), dtype=aiograd.float64).gives(np.linalg.norm, keeps_dtype=False),
]
ROWS += [
    call(L + "matrix_exp", normal(2, 2, 2)).gives(expm),
    call("cholesky_solve", normal(2, 3), np.tril(regular(2, 2))).gives(factor_solved, gradient=factor_solved_gradient),
    call("cholesky_solve", normal(2, 1), constant(np.triu(regular(2, 2))), True).gives(factor_solved),
    call("cholesky_inverse", np.tril(regular(2, 2))).gives(
        lambda lower: factor_solved(np.eye(2), lower),
        gradient=lambda g, lower: factor_solved_gradient(g, np.eye(2), lower)[1],
    ),
    call("triangular_solve", normal(2, 2, 1), regular(2, 2), False, True).gives(
        lambda b, a, *_: (np.linalg.solve(np.tril(a).T, b), np.stack([a, a]))
    ),
    call(L + "cholesky_ex", definite(2)).gives(lambda a: (np.linalg.cholesky(a), 0), gradient=cholesky_gradient),
    call(L + "inv_ex", regular(2, 2)).gives(lambda a: (np.linalg.inv(a), 0)),
    call(L + "solve_ex", regular(2, 2), normal(2)).gives(lambda a, b: (np.linalg.solve(a, b), 0)),
    call(L + "cond", regular(2, 3)).gives(np.linalg.cond),
    call(L + "cond", regular(2, 2), 1).gives(np.linalg.cond),
    call(L + "multi_dot", [normal(2), normal(2, 3), normal(3, 1), normal(1, 2)]).gives(np.linalg.multi_dot),
    call(L + "vecdot", normal(2, 3), normal(3)).gives(np.vecdot),
    call(L + "vander", np.array([0.0, -1.5]), N=3).gives(lambda x: np.vander(x, 3, True)),
    call(L + "lstsq", regular(3, 2), normal(3, 2), driver="gelsd").gives(
        lambda a, b: np.linalg.lstsq(a, b)[:3], then=lambda fit: fit[:3]
    ),
    call(L + "lstsq", regular(2, 2, 3), normal(2, 2)).gives(
        lambda a, b: (np.linalg.pinv(a) @ b[..., None])[..., 0], then=lambda fit: fit.solution
    ),
]
