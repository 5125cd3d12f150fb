"""The top-level forms of linear algebra, where they differ from those of `aiograd.linalg`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels.blas import product
from aiograd._kernels.tiles import blockwise
from aiograd._ops import checks
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.factories import eye
from aiograd._ops.linalg.cross import cross as cross_along
from aiograd._ops.linalg.determinants import slogdet
from aiograd._ops.linalg.matrices import checked, factoring_cost, failure
from aiograd._ops.linalg.solving import check_system, inv, substitute
from aiograd._ops.linalg.spectra import pinv
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class TriangularSolution(NamedTuple):
    """The solution, and a copy of the matrix with the solution's batch."""

    solution: Tensor
    cloned_coefficient: Tensor


def inverse(input: Tensor) -> Tensor:
    """`linalg.inv`."""
    return inv(input)


def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`."""
    return pinv(input, rcond)


def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant; NaN where that is negative."""
    checked("logdet", input, square=True, argument="input")
    sign, logarithm = slogdet(input)
    return logarithm.masked_fill(sign < 0, math.nan)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, by default the first dimension of size 3."""
    shape = data_of(input, "cross").shape
    return cross_along(input, other, dim=dim if dim is not None else shape.index(3) if 3 in shape else -1)


def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> TriangularSolution:
    """`linalg.solve_triangular(A, input)`, or with `transpose` that for `A.mT`; and a copy of A."""
    check_system("triangular_solve", A, input, True)
    solution = substitute(transposed(A) if transpose else A, input, bool(upper) != bool(transpose), unitriangular)
    return TriangularSolution(solution, A.expand(*solution.shape[:-2], -1, -1).clone())


def _factored_rule(g: Any, needs: Any, lower: Any, out: Any) -> tuple[Any, Any]:
    """That of `solve(lower @ lower.mT, b)`, so as in PyTorch the triangle that is not read gets a gradient too."""
    b_grad = _solve_factored(lower, g)
    if not needs[0]:
        return None, b_grad
    half = product(b_grad, transposed(out))
    return blockwise(np.negative, product(half + transposed(half), lower)), b_grad


_solve_factored: Op = Op(
    "cholesky_solve",
    lambda lower, b: substitute(transposed(lower), substitute(lower, b, False, False), True, False),
    inputs=("lower", "b"),
    backward=_factored_rule,
    cost=factoring_cost,
)


def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The X with `A @ X = input`, given the Cholesky factor `input2` of A."""
    check_system("cholesky_solve", input2, input, True)
    return _solve_factored(transposed(input2) if upper else input2, input)


def _check_regular(factor: Array) -> None:
    if not factor.diagonal(0, -2, -1).all():
        raise failure("cholesky_inverse", factor, "has a 0 on its diagonal, so it is the factor of a singular matrix")


def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of a matrix, given its Cholesky factor."""
    size = checked("cholesky_inverse", input, square=True, argument="input").shape[-1]
    checks.checked(input, _check_regular)
    return cholesky_solve(eye(size, dtype=input.dtype, device=input.device), input, upper)
