"""Linear algebra on matrices and batches of them."""

from aiograd._ops.linalg.cross import cross
from aiograd._ops.linalg.determinants import det, slogdet
from aiograd._ops.linalg.factoring import cholesky, qr
from aiograd._ops.linalg.matrices import LinAlgError
from aiograd._ops.linalg.norms import matrix_norm, norm, vector_norm
from aiograd._ops.linalg.solving import inv, matrix_power, solve, solve_triangular
from aiograd._ops.linalg.spectra import eigh, eigvalsh, pinv, svd, svdvals

# fmt: off
__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "eigh", "eigvalsh", "inv", "matrix_norm", "matrix_power", "norm", "pinv",
    "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals", "vector_norm",
]
# fmt: on
