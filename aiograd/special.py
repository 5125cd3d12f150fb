"""Special functions, under SciPy's names."""

from aiograd import (
    digamma,
    erf,
    erfc,
    erfinv,
    exp2,
    expm1,
    i0,
    lgamma,
    log1p,
    log_softmax,
    logit,
    logsumexp,
    mvlgamma,
    polygamma,
    round,
    sigmoid,
    sinc,
    softmax,
    xlogy,
)
from aiograd._ops import special_only as _special_only
from aiograd._tensor.out import taking_out as _taking_out

entr = _taking_out(_special_only.entr)
erfcx = _taking_out(_special_only.erfcx)
i0e = _taking_out(_special_only.i0e)
i1 = _taking_out(_special_only.i1)
i1e = _taking_out(_special_only.i1e)
log_ndtr = _taking_out(_special_only.log_ndtr)
ndtr = _taking_out(_special_only.ndtr)
ndtri = _taking_out(_special_only.ndtri)
xlog1py = _taking_out(_special_only.xlog1py)

# Other names.
expit = sigmoid
gammaln = lgamma
multigammaln = mvlgamma
psi = digamma

# fmt: off
__all__ = [
    "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2", "expit", "expm1", "gammaln", "i0", "i0e", "i1", "i1e",
    "log1p", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri", "polygamma", "psi",
    "round", "sinc", "softmax", "xlog1py", "xlogy",
]
# fmt: on
