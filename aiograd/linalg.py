"""Linear algebra on matrices and batches of them."""

from aiograd import det, matrix_exp, matrix_power, slogdet
from aiograd._ops.linalg import composed as _composed
from aiograd._ops.linalg import cross as _cross
from aiograd._ops.linalg import factoring as _factoring
from aiograd._ops.linalg import least_squares as _least_squares
from aiograd._ops.linalg import norms as _norms
from aiograd._ops.linalg import reporting as _reporting
from aiograd._ops.linalg import solving as _solving
from aiograd._ops.linalg import spectra as _spectra
from aiograd._ops.linalg.composed import vander
from aiograd._ops.linalg.matrices import LinAlgError
from aiograd._tensor.out import taking_out as _taking_out

cond = _taking_out(_composed.cond)
multi_dot = _taking_out(_composed.multi_dot, "same")
vecdot = _taking_out(_composed.vecdot, "same")
cross = _taking_out(_cross.cross, "same")
cholesky = _taking_out(_factoring.cholesky, "same")
qr = _taking_out(_factoring.qr, "same")
lstsq = _taking_out(_least_squares.lstsq)
matrix_norm = _taking_out(_norms.matrix_norm, "same")
norm = _taking_out(_norms.norm, "same")
vector_norm = _taking_out(_norms.vector_norm, "same")
cholesky_ex = _taking_out(_reporting.cholesky_ex, "same")
inv_ex = _taking_out(_reporting.inv_ex, "same")
solve_ex = _taking_out(_reporting.solve_ex, "same")
inv = _taking_out(_solving.inv, "same")
solve = _taking_out(_solving.solve, "same")
solve_triangular = _taking_out(_solving.solve_triangular, "same")
eigh = _taking_out(_spectra.eigh, "same")
eigvalsh = _taking_out(_spectra.eigvalsh, "same")
pinv = _taking_out(_spectra.pinv)
svd = _taking_out(_spectra.svd, "same")
svdvals = _taking_out(_spectra.svdvals, "same")

# fmt: off
__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "cond", "cross", "det", "eigh", "eigvalsh", "inv", "inv_ex", "lstsq",
    "matrix_exp", "matrix_norm", "matrix_power", "multi_dot", "norm", "pinv", "qr", "slogdet", "solve", "solve_ex",
    "solve_triangular", "svd", "svdvals", "vander", "vecdot", "vector_norm",
]
# fmt: on
