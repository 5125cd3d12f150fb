import math

import numpy as np

from tests.ops.table import call, constant, integers, normal

MATMUL_SHAPES = [
    ((3,), (3,)),
    ((2, 3), (3,)),
    ((3,), (3, 2)),
    ((2, 2, 3), (3,)),
    ((3,), (2, 3, 2)),
    ((2, 3), (3, 4)),
    ((2, 2, 3), (3, 2)),
    ((2, 1, 2, 3), (3, 3, 2)),
    ((2, 0), (0, 3)),
    ((0, 2, 3), (1, 3, 2)),
]
EQUATIONS = {
    "ij,jk->ik": [(2, 3), (3, 2)],
    "ii": [(3, 3)],
    "iij,jkk->ki": [(2, 2, 3), (3, 2, 2)],
    "iii,i->i": [(2, 2, 2), (2,)],
    "Ba,a": [(2, 3), (3,)],
    "i,j": [(2,), (3,)],
    ",i->": [(), (3,)],
    "ij,ij->j": [(1, 3), (2, 3)],
    "...ij,...jk->...ki": [(2, 1, 2, 3), (3, 3, 2)],
    "ab,bc,cd,da->": [(2, 3), (3, 2), (2, 4), (4, 2)],
    "bi,oij,bj->bo": [(2, 3), (2, 3, 2), (2, 2)],
    "ij,jk": [(2, 0), (0, 3)],
}


def distances(x, y, p=2.0):
    return np.linalg.norm(x[..., :, None, :] - y[..., None, :, :], p, axis=-1)


def invertible(*batch):
    return normal(*batch, 3, 3) + 4 * np.eye(3)


ROWS = [
    *(call("matmul", normal(*a), normal(*b)).gives(np.matmul, numpy=True) for a, b in MATMUL_SHAPES),
    call("matmul", integers(-5, 5, 2, 3), integers(-5, 5, 3)).gives(np.matmul),
    call("mm", normal(2, 3), normal(3, 2)).gives(np.dot, numpy=True),
    call("bmm", normal(2, 2, 3), normal(2, 3, 1)).gives(np.matmul),
    call("mv", normal(2, 3), normal(3)).gives(np.vecdot, numpy=True),
    call("dot", normal(3), normal(3)).gives(np.vdot, numpy=True),
    call("outer", normal(2), normal(3)).gives(np.outer, numpy=True),
    call("outer", normal(2), normal(3)).gives(np.multiply.outer, numpy=True),
    call("inner", normal(2, 3), normal(2, 2, 3)).gives(np.inner, numpy=True),
    call("kron", normal(2, 3), normal(2)).gives(np.kron, numpy=True),
    call("addmm", normal(2), normal(3, 4), normal(4, 2), beta=2, alpha=-3).gives(lambda x, a, b: 2 * x - 3 * a @ b),
    call("addmm", np.full((2, 2), math.nan), normal(2, 3), normal(3, 2), beta=0).gives(lambda x, a, b: a @ b),
    call("addmv", normal(2), normal(2, 3), normal(3)).gives(lambda x, a, b: x + a @ b),
    call("baddbmm", normal(2, 2, 1), normal(2, 2, 3), normal(2, 3, 1), alpha=2).gives(lambda x, a, b: x + 2 * a @ b),
    *(
        call("tensordot", normal(2, 3, 2), normal(3, 2, 2), dims).gives(np.tensordot, numpy=True)
        for dims in (0, 2, ([1, 0], [0, -1]))
    ),
    *(
        call("einsum", equation, *(normal(*shape) for shape in shapes)).gives(np.einsum, numpy=True)
        for equation, shapes in EQUATIONS.items()
    ),
    call("einsum", "ij->ji", normal(2, 3)).gives(np.einsum, view=True),
    call("einsum", normal(2, 3), [0, 1], normal(2, 3), [..., 1], [..., 0]).gives(np.einsum, numpy=True),
    *(call("cdist", normal(2, 3, 2), normal(4, 2), p).gives(distances) for p in (0.5, 1.0, 2.0, 3.0, math.inf)),
    call("cdist", normal(30, 3), normal(2, 3)).gives(distances),
    *(
        call("cdist", np.ones((1, 2)), np.ones((1, 2)), compute_mode=mode).gives(
            [[0.0]], gradient=lambda g, x, y: (0 * x, 0 * y)
        )
        for mode in ("use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
    ),
    call("dist", normal(2, 3), normal(3), 1).gives(lambda x, y, p: np.abs(x - y).sum()),
    call("norm", normal(2, 3, 2)).gives(np.linalg.norm, numpy=True),
    *(call("norm", normal(2, 3), p, 1).gives(np.linalg.norm, numpy=True) for p in (1, 2, 3, math.inf)),
    *(call("norm", normal(2, 3), p).gives(np.linalg.norm, numpy=True) for p in ("fro", "nuc")),
    call("norm", normal(2, 3), 1).gives(lambda x, p: np.linalg.vector_norm(x, ord=p), numpy=True),
    call("norm", np.zeros(3)).gives(0.0, gradient=lambda g, x: 0 * x),
    call("det", normal(2, 3, 3)).gives(np.linalg.det, numpy=True),
    call("logdet", invertible(2)).gives(lambda x: np.log(np.linalg.det(x))),
    call("logdet", constant([[[0, 1], [1, 0]], [[0, 0], [0, 0]]])).gives([math.nan, -math.inf]),
    call("slogdet", normal(3, 3)).gives(np.linalg.slogdet, numpy=True),
    call("inverse", invertible(2)).gives(np.linalg.inv, numpy=True),
    call("pinverse", normal(2, 3)).gives(np.linalg.pinv, numpy=True),
    call("matrix_power", invertible(), -2).gives(np.linalg.matrix_power, numpy=True),
    call("cross", normal(3, 3), normal(3, 3)).gives(lambda x, y: np.cross(x, y, axis=0), numpy=True),
    call("cross", normal(3, 3), normal(1, 3), -1).gives(lambda x, y, dim: np.cross(x, y), numpy=True),
    call("vdot", normal(3), normal(3)).gives(np.vdot),
    call("addr", normal(3), normal(2), normal(3), beta=2, alpha=3).gives(lambda x, a, b: 2 * x + 3 * np.outer(a, b)),
    call("addbmm", normal(2, 1), normal(2, 2, 3), normal(2, 3, 1), beta=2).gives(lambda x, a, b: 2 * x + sum(a @ b)),
]
