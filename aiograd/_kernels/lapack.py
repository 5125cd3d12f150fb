"""Factorizations in pieces, where NumPy's own would keep the GIL for as long as the matrix is large.

It does so when a routine has few results: for any determinant, and for the QR factors or singular values of a long,
thin matrix. Each function here takes what its namesake in `np.linalg` does, and like it computes in float64.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from aiograd._kernels.blas import MOST_RESULTS_WITH_GIL, product
from aiograd._kernels.forks import between_forks
from aiograd._kernels.tiles import LONG, blocks
from aiograd._values.dtypes import Array, float64
from aiograd._values.interrupt import check_cancelled, this_thread

_LARGEST_DETERMINANT = 640  # rows; a few milliseconds
_PANEL = 128  # columns that are eliminated together
_STRETCH = 1 << 16  # elements of a thin matrix


def _is_one_matrix(a: Array) -> bool:
    return type(a) is np.ndarray and math.prod(a.shape[:-2]) == 1


def _factor_panel(panel: Array) -> tuple[Array, int]:
    """LU in place, of the columns that are the rows of `panel`. Gives the new order of the rows, and the swaps."""
    order, swaps = np.arange(panel.shape[1]), 0
    for at, column in enumerate(panel):
        check_cancelled()
        column[at:] -= between_forks(np.matmul, column[:at], panel[:at, at:])
        if (pivot := at + np.absolute(column[at:]).argmax()) != at:
            panel[:, [at, pivot]], order[[at, pivot]] = panel[:, [pivot, at]], order[[pivot, at]]
            swaps += 1
        if column[at]:
            column[at + 1 :] /= column[at]
        panel[at + 1 :, at] -= between_forks(np.matmul, panel[at + 1 :, :at], panel[:at, at])
    return order, swaps


def _slogdet_by_panels(a: Array) -> tuple[Any, Any]:
    """Gaussian elimination with partial pivoting, until what remains is small."""
    sign, logarithm = 1.0, 0.0
    while len(a) > _LARGEST_DETERMINANT:
        panel = a[:, :_PANEL].T.astype(float64, order="C")
        order, swaps = _factor_panel(panel)
        pivots, lower = panel.diagonal(), np.tril(panel[:, :_PANEL].T, -1) + np.identity(_PANEL)
        if not pivots.all():
            return 0.0, -math.inf
        sign, logarithm = sign * (-1) ** swaps * np.sign(pivots).prod(), logarithm + np.log(np.absolute(pivots)).sum()
        upper = between_forks(np.linalg.solve, lower, a[order[:_PANEL], _PANEL:])
        rest = product(panel[:, _PANEL:].T, upper)
        for rows, *_ in blocks(rest.shape, max(len(rest), LONG // 16)):
            np.subtract(a[order[_PANEL:][rows], _PANEL:], rest[rows], out=rest[rows])
        a = rest
    last = between_forks(np.linalg.slogdet, a)
    return sign * last[0] if last[0] else 0.0, logarithm + last[1]


def _takes_panels(a: Array) -> bool:
    """They take longer than LAPACK does, so only where a loop may be waiting."""
    return a.shape[-1] > _LARGEST_DETERMINANT and this_thread.watch is not None and _is_one_matrix(a)


def slogdet(a: Array) -> tuple[Array, ...]:
    if not _takes_panels(a):
        return tuple(between_forks(np.linalg.slogdet, a))
    return tuple(np.full(a.shape[:-2], each, a.dtype) for each in _slogdet_by_panels(a.reshape(a.shape[-2:])))


def det(a: Array) -> Array:
    if not _takes_panels(a):
        return between_forks(np.linalg.det, a)
    sign, logarithm = _slogdet_by_panels(a.reshape(a.shape[-2:]))
    return np.full(a.shape[:-2], sign * np.exp(logarithm), a.dtype)


def _stretch(width: int) -> int:
    return max(4 * width, _STRETCH // width)


def _is_thin(a: Array) -> bool:
    width, length = sorted(a.shape[-2:])
    return 0 < width <= MOST_RESULTS_WITH_GIL and length > width + _stretch(width) and _is_one_matrix(a)


def _whole_qr(a: Array, mode: str) -> tuple[Array, Array]:
    factors: Any = between_forks(np.linalg.qr, a, mode)
    return (None, factors) if mode == "r" else tuple(factors)


def _tall_qr(a: Array, mode: str) -> tuple[Array, Array]:
    """Each stretch of rows is replaced by its own R. The first rows decide the signs, so they stay as they are."""
    if not _is_thin(a):
        return _whole_qr(a, mode)
    width, stretches = a.shape[1], []
    for start in range(width, len(a), _stretch(width)):
        check_cancelled()
        stretches.append((start, *_whole_qr(a[start : start + _stretch(width)].astype(float64), mode)))
    mixing, r = _tall_qr(np.concatenate([a[:width], *(r for _, _, r in stretches)]), mode)
    if mixing is None:
        return None, r
    q = np.empty(a.shape, a.dtype)
    q[:width] = mixing[:width]
    for number, (start, own, _) in enumerate(stretches, 1):
        check_cancelled()
        q[start : start + _stretch(width)] = product(own, mixing[number * width : (number + 1) * width])
    return q, r


def qr(a: Array, mode: str) -> tuple[Array | None, Array]:
    """Always Q and R, with None for Q in mode "r"."""
    rows, columns = a.shape[-2:]
    if not _is_thin(a) or (mode == "complete" and rows > columns):
        return _whole_qr(a, mode)
    matrix = a.reshape(rows, columns)
    if rows > columns:
        q, r = _tall_qr(matrix, mode)
    else:  # the leading square decides Q
        q, square = _whole_qr(matrix[:, :rows], "reduced")
        r = product(q.T, matrix)
        r[:, :rows] = square
    batch = (None,) * (a.ndim - 2)
    return None if mode == "r" else q[batch], r.astype(a.dtype, copy=False)[batch]


def svdvals(a: Array) -> Array:
    if not _is_thin(a):
        return between_forks(np.linalg.svd, a, False, False)
    matrix = a.reshape(a.shape[-2:])
    values = svdvals(_tall_qr(matrix if len(matrix) > matrix.shape[1] else matrix.T, "r")[1])
    return values.astype(a.dtype).reshape(*a.shape[:-2], -1)
