"""LU factors, by elimination in aiograd's ops. Each column costs a few ops, so it suits batches of small matrices."""

from __future__ import annotations

from typing import NamedTuple

import aiograd
from aiograd import Tensor, linalg


class Factors(NamedTuple):
    """Both triangles in one matrix, and for each row in turn the one that it was swapped with, counted from 1."""

    LU: Tensor
    pivots: Tensor


class ReportedFactors(NamedTuple):
    """`info` is the place of the first pivot that is 0, counted from 1, or 0 if there is none."""

    LU: Tensor
    pivots: Tensor
    info: Tensor


def _swapped(matrix: Tensor, row: int, other: Tensor) -> Tensor:
    rows, other = aiograd.arange(matrix.shape[-2], device=matrix.device), other.long()[..., None]
    order = aiograd.where(rows == row, other, aiograd.where(rows == other, row, rows))
    return matrix.take_along_dim(order[..., None], -2)


def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> ReportedFactors:
    if not pivot or A.ndim < 2 or 0 in A.shape[-2:] or not A.is_floating_point():
        raise NotImplementedError(
            f"aiograd's lu_factor takes float matrices that are not empty, and pivot=True; got {A.dtype}, "
            f"shape {A.shape} and pivot={pivot}"
        )
    pivots = []
    for at in range(min(A.shape[-2:])):
        pivots.append(A.detach()[..., at:, at].abs().argmax(-1) + at)
        A, past = _swapped(A, at, pivots[-1]), at + 1
        lead = A[..., at:past, at:past]
        ratios = A[..., past:, at:past] / lead.masked_fill(lead == 0, 1)
        below = aiograd.cat([A[..., past:, :at], ratios, A[..., past:, past:] - ratios * A[..., at:past, past:]], -1)
        A = aiograd.cat([A[..., :past, :], below], -2)
    is_zero = A.diagonal(0, -2, -1) == 0
    info = ((is_zero.int().argmax(-1) + 1) * is_zero.any(-1)).int()
    if check_errors and info.any():
        raise RuntimeError(f"aiograd's lu_factor: pivot {info.max().item()} is 0; lu_factor_ex reports that in `info`")
    return ReportedFactors(A, aiograd.stack(pivots, -1).int() + 1, info)


def lu_factor(A: Tensor, *, pivot: bool = True) -> Factors:
    return Factors(*lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    *batch, rows, columns = LU_data.shape
    rank, nothing = min(rows, columns), LU_data.new_empty(0)
    order = identity = aiograd.eye(rows, dtype=LU_data.dtype, device=LU_data.device).expand(*batch, rows, rows)
    for at, other in enumerate(LU_pivots.unbind(-1) if unpack_pivots else ()):
        order = _swapped(order, at, other - 1)
    lower, upper = LU_data[..., :rank].tril(-1) + identity[..., :rank], LU_data[..., :rank, :].triu()
    return order.mT if unpack_pivots else nothing, lower if unpack_data else nothing, upper if unpack_data else nothing


def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    order, lower, upper = lu_unpack(LU, pivots)
    solve, B = linalg.solve_triangular, B if left else B.mT
    if left == adjoint:
        X = order @ solve(lower.mT, solve(upper.mT, B, upper=False), upper=True)
    else:
        X = solve(upper, solve(lower, order.mT @ B, upper=False), upper=True)
    return X if left else X.mT
