"""The cases of `stalls.py` that are not one op."""

import tempfile
from pathlib import Path

from stalls import job

import aiograd as ag

_own = ag.Generator().manual_seed(0)


async def _save(state):
    with tempfile.TemporaryDirectory() as folder:
        await ag.save_async(state, Path(folder) / "state.safetensors")


CASES = [
    job("draw_beside_another", lambda: ag.offload(ag.randn, 20_000_000), lambda: ag.rand(1, generator=_own)),
    job("save_a_large_tensor", lambda: _save({"weight": ag.ones(16_000_000)})),
    job("save_a_list", lambda: _save({"history": [0.5] * 200_000})),
    job("save_a_long_list", lambda: _save({"history": [0.5] * 1_000_000})).uncut("its start looks at every item"),
]
EXEMPT = {}
