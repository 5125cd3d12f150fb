"""The cases of `stalls.py` that are not one op."""

from stalls import job

import aiograd as ag

_own = ag.Generator().manual_seed(0)

CASES = [
    job("draw_beside_another", lambda: ag.offload(ag.randn, 20_000_000), lambda: ag.rand(1, generator=_own)),
]
EXEMPT = {}
