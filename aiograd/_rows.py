"""Reductions of a matrix's rows or columns. NumPy's own are slow to start, and slow on short rows."""

from __future__ import annotations

import numpy as np

from aiograd._dtypes import Array, float32, float64

# Elements up to which a product with ones is quickest, and no version of OpenBLAS wakes its threads for it.
_FEW = 9_000
# Up to this length, adding in order is as exact as NumPy's adding in pairs.
_SHORT = 256
_ONES = {dtype: np.ones(_SHORT, dtype) for dtype in (float32, float64)}


def row_sums(matrix: Array) -> Array:
    width = matrix.shape[1]
    if type(matrix) is not np.ndarray or width > _SHORT or (ones := _ONES.get(matrix.dtype)) is None:
        return matrix.sum(1)
    return matrix.dot(ones[:width]) if matrix.size <= _FEW else np.einsum("ij->i", matrix)


def row_peaks(matrix: Array) -> Array:
    """The largest element of each row; NaN if there is one."""
    if type(matrix) is not np.ndarray or matrix.shape[1] > _SHORT or len(matrix) < 32 or not matrix.flags.c_contiguous:
        return matrix.max(1)
    return matrix.take(np.arange(0, matrix.size, matrix.shape[1]) + matrix.argmax(1))


def column_sums(matrix: Array) -> Array:
    """Of a Tensor too."""
    if type(matrix) is not np.ndarray:
        return matrix.sum(0)
    if matrix.size > _FEW or len(matrix) > _SHORT or (ones := _ONES.get(matrix.dtype)) is None:
        return np.add.reduce(matrix)
    return ones[: len(matrix)].dot(matrix)
