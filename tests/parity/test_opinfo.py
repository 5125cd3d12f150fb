"""PyTorch's own operator samples, through `opinfo.py`, to second order."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.parity.opinfo import listed_ops

# Ops beyond `ops.txt` and `more_ops.txt` that PyTorch has samples for.
FURTHER = str.split(
    """
    __radd__ __rmatmul__ __rmod__ __rmul__ addmv aminmax arange argwhere as_strided atleast_1d atleast_2d atleast_3d
    block_diag bool broadcast_tensors bucketize byte char column_stack copysign count_nonzero cross cummax cummin
    deg2rad diagflat digamma dist double dstack erfinv eye fliplr flipud fmax fmin frac full full_like half hstack
    index_copy index_fill inner int isin isneginf isposinf kron kthvalue linspace logdet logical_xor logspace long
    masked_scatter meshgrid nanmean nansum new_full new_ones new_zeros ones ones_like pinverse positive quantile rad2deg
    ravel reshape_as rot90 rsub scatter_reduce searchsorted sgn short signbit std_mean take tensor_split true_divide
    unique var_mean vstack zeros zeros_like
    """
)
PARTS = {"tensor ops": [name for name in listed_ops("ops.txt") if "." not in name]}
PARTS |= {"nn and linalg": [name for name in listed_ops("ops.txt") if "." in name], "further ops": FURTHER}
PARTS["more ops"] = listed_ops("more_ops.txt")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("names", PARTS.values(), ids=PARTS)
def test_every_sample_agrees(names):
    command = [sys.executable, "-m", "tests.parity.opinfo", "--second-order", "--cap", "40", *names]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert f"ops passing every sample: {len(names)}/{len(names)}" in run.stdout, run.stdout + run.stderr
