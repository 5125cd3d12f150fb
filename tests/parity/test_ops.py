"""The rows of the op table, against PyTorch."""

import warnings

import numpy as np
import pytest
import torch

from tests.ops.table import all_rows
from tests.ops.trial import Trial, assert_all_close, leaf_arrays, noise

ROWS = {name: row for name, row in all_rows().items() if row.reference is not None and not row.differs_from_torch}
for_rows = pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)


@pytest.fixture(autouse=True)
def torch_may_warn():
    warnings.filterwarnings("ignore", category=UserWarning)


@for_rows
def test_values_and_derivatives(row):
    ours, theirs = Trial(row), Trial(row, torch)
    assert_all_close(ours.values(), theirs.values(), max(row.tolerance, 1e-8), same_dtype=True)
    assert len(ours.differentiable) == len(theirs.differentiable)
    directions = noise(3, leaf_arrays(row))
    try:
        first = theirs.gradients()
    except RuntimeError:  # PyTorch has no such derivative
        return
    assert_all_close(ours.gradients(), first, 1e-7)
    try:
        second = [each for part in theirs.second_order(directions) for each in part]
    except RuntimeError:
        return
    if all(np.isfinite(each).all() for each in second):  # where NaN comes out is an accident of a formula
        assert_all_close([each for part in ours.second_order(directions) for each in part], second, 1e-7)


@for_rows
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "int8", "uint8", "bool"])
def test_other_dtypes(row, dtype):
    """Whatever PyTorch computes in a dtype, with the float arguments converted to it, aiograd computes too."""
    if row.name.startswith(("nn.", "linalg.")) and dtype != "float32":
        pytest.skip("layers and factorizations are for floats")
    if "float" not in dtype and row.name in ("softmax", "log_softmax", "topk", "kthvalue"):
        pytest.skip("softmax is for floats, and PyTorch's order among tied integers is unspecified")
    with np.errstate(all="ignore"):
        try:
            theirs = Trial(row, torch, dtype=dtype).values()
        except (RuntimeError, TypeError, IndexError, ValueError):
            pytest.skip("PyTorch does not take this dtype")
        ours = Trial(row, dtype=dtype).values()
    assert_all_close(ours, theirs, 2e-2 if dtype == "float16" else 1e-4, same_dtype=True)
