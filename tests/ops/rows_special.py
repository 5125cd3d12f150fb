import numpy as np
from scipy import special

from tests.ops.table import call, constant, normal, positive, uniform

# Each has a point on either side of where its kernel changes method.
POINTS = {
    "i0": [-21.0, -0.3, 2.0],
    "special.i0e": [-25.0, -0.3, 2.0],
    "special.i1": [-2.0, 0.0, 3.0],
    "special.i1e": [-25.0, -0.3, 2.0],
    "special.entr": [0.2, 1.5],
    "special.erfcx": [-1.0, 0.0, 3.0, 15.0],
    "special.ndtr": [-3.0, 0.0, 1.0],
    "special.log_ndtr": [-20.0, -1.0, 0.0, 3.0],
    "special.ndtri": [0.02, 0.5, 0.7, 0.97],
}

ROWS = [
    *(call(name, np.array(x)).gives(getattr(special, name.removeprefix("special."))) for name, x in POINTS.items()),
    call("special.entr", constant([0, -1, np.nan])).gives([0, -np.inf, np.nan]),
    call("special.xlog1py", normal(2, 3), uniform(-0.5, 2, 3)).gives(special.xlog1py),
    call("sinc", np.array([-2.3, 0.0, 0.1, 1.0])).gives(np.sinc, numpy=True),
    call("mvlgamma", uniform(1.5, 4, 3), 3).gives(special.multigammaln),
    call("float_power", positive(2, 3), normal(3)).gives(np.float_power, numpy=True, keeps_dtype=False),
    call("ldexp", normal(2, 3), normal(3)).gives(lambda x, y: x * 2**y),
    call("logaddexp2", normal(2, 3), normal(3)).gives(np.logaddexp2, numpy=True),
    call("nextafter", normal(2, 3), normal(3)).gives(np.nextafter, tolerance=0),
]
