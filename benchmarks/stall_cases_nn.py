"""The cases of `stalls.py` for products, linear algebra and the ops of `nn.functional`."""

import numpy as np
from stalls import floats, op

CASES = [
    op("matmul", floats(1500, 1500), floats(1500, 1500)),
    op("matmul", floats(400, 400, dtype=np.float16), floats(400, 400, dtype=np.float16)),
]
EXEMPT = {}
