"""Every row of the op table gives on a GPU what it gives on the host, where `tests/ops` checks it."""

import numpy as np
import pytest

import aiograd
from aiograd.autograd import forward_ad
from tests.cuda.placing import PlacingOn
from tests.ops.table import all_rows
from tests.ops.test_table import fits_in_place, inplace_form
from tests.ops.trial import Trial, assert_all_close, flatten, leaf_arrays, make_tensor, noise, to_array


def tensors_among(values):
    return [each for each in flatten(values) if isinstance(each, aiograd.Tensor)]


def measure(row, library):
    trial = Trial(row, library)
    found = {"values": trial.values()}
    if trial.differentiable:
        directions = noise(3, leaf_arrays(row))
        found["gradients"] = trial.gradients()
        found["second order"] = flatten(trial.second_order(directions))
        with forward_ad.dual_level():
            tangents = [make_tensor(library, each) for each in directions]
            dual = Trial(row, library, prepare=lambda leaf, at: forward_ad.make_dual(leaf, tangents[at]))
            found["tangents"] = [to_array(forward_ad.unpack_dual(each).tangent) for each in dual.differentiable]
    if fits_in_place(row):
        written = Trial(row, library, function=inplace_form(row), prepare=lambda leaf, at: leaf.clone())
        found["in place"] = written.values() + written.gradients()
    return trial, found


@pytest.mark.sampled(4)
@pytest.mark.parametrize("row", all_rows().values(), ids=all_rows())
def test_row(row, cupy, gpu):
    (host, expected), (trial, found) = measure(row, aiograd), measure(row, PlacingOn(gpu))
    assert found.keys() == expected.keys()
    for part in expected:
        assert_all_close(found[part], expected[part], max(row.tolerance, 1e-7), same_dtype=True)
    for output, on_host in zip(tensors_among(trial.result), tensors_among(host.result), strict=True):
        assert isinstance(output._data, cupy.ndarray if output.is_cuda else np.ndarray)
        if not output.is_cuda:
            assert row.name in ("Tensor.cpu", "Tensor.to")
        elif on_host.numel():
            assert output._data.device.id == output.device.index
            assert any(np.may_share_memory(output._data, each._data) for each in trial.tensors) == row.view
