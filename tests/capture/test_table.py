"""Every row of the op table, recorded on its own input and replayed on others, against the eager call.

NumPy's replay must give the same bits.
"""

import numpy as np
import pytest

import aiograd as ag
from tests.capture.conftest import needs_llvmlite, ready
from tests.ops.table import resolve
from tests.ops.test_replay import READS, ROWS, VARIANTS, arrays_of, listed, outcome, varied
from tests.ops.test_table import fits_in_place, inplace_form
from tests.ops.trial import flatten, is_leaf, make_tensor, map_arrays, noise

pytestmark = pytest.mark.filterwarnings("ignore:linalg.svd")


def on_tensors(row, function, copies_first=False):
    def call(*tensors):
        remaining = iter([tensors[0] * 1, *tensors[1:]] if copies_first else tensors)
        args, kwargs = map_arrays(lambda _: next(remaining), (row.args, row.kwargs))
        result = function(*args, **kwargs)
        return result if row.then is None else row.then(result)

    return call


def observed(function, tensors, order):
    """The results, their layouts and gradients, and the arguments, which the call may have written to."""
    ag.manual_seed(0)
    results = [each for each in flatten(function(*tensors)) if isinstance(each, ag.Tensor)]
    leaves, found = [tensor for tensor in tensors if tensor.requires_grad], results
    facts = [
        (each.requires_grad, [s for s, n in zip(each.stride(), each.shape) if n > 1])
        for each in results
        if each.numel()
    ]
    for remaining in reversed(range(order)):
        if not (roots := [each for each in results if each is not None and each.requires_grad]):
            break
        upstream = [ag.tensor(each, dtype=root.dtype) for each, root in zip(noise(1, roots), roots)]
        results = ag.autograd.grad(roots, leaves, upstream, create_graph=bool(remaining), allow_unused=True)
        found = [*found, *results]
    return facts, [None if each is None else each.detach().to_dense().numpy() for each in [*found, *tensors]]


def compare(row, function, dtype, tolerance, *, learns=True, strided=False):
    """Returns the statistics of the captured function."""
    arrays = arrays_of(row)

    def tensors_of(values):
        values = [each.astype(dtype) if each.dtype.kind == "f" else each for each in values]
        return [make_tensor(ag, each, learns and is_leaf(array), strided) for each, array in zip(values, arrays)]

    if isinstance(outcome(lambda: [function(*tensors_of(arrays))]), tuple) and dtype != "d":
        pytest.skip("the row needs float64")
    fast = ready(function, *tensors_of(arrays))
    for number, values in enumerate([arrays, *([varied(array, variant) for array in arrays] for variant in VARIANTS)]):
        for order in (1, 2) if number == 0 else (1,):
            got, expected = (outcome(lambda: observed(each, tensors_of(values), order)) for each in (fast, function))  # noqa: B023
            assert got[0] == expected[0]
            if isinstance(expected[1], str):
                assert got[1] == expected[1]
                continue
            for one, other in zip(got[1], expected[1], strict=True):
                assert (one is None) == (other is None)
                if other is not None and (tolerance or order == 2):
                    margin = (tolerance or 1e-12) * (1 + np.abs(other[np.isfinite(other)].astype(float)).max(initial=0))
                    np.testing.assert_allclose(one, other, 0, margin, strict=True)
                elif other is not None:
                    np.testing.assert_array_equal(one, other, strict=True)
    return fast.statistics()


def forms_of(row):
    yield on_tensors(row, resolve(ag, row.name)), True
    if row.reference is not None and not row.view and fits_in_place(row):
        yield on_tensors(row, inplace_form(row)), False
        if is_leaf(row.args[0]):
            yield on_tensors(row, inplace_form(row), copies_first=True), True


def check_replayed(row, statistics):
    if listed(row) is READS:
        assert not statistics.replays
    elif listed(row) is None:
        assert statistics.replays or set(statistics.reasons) == {"gives a tensor from outside a new history"}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_numpy_gives_the_eager_bits(row):
    with ag.Engine(deterministic=True).use():
        for function, learns in forms_of(row):
            statistics = compare(row, function, "d", 0, learns=learns)
            check_replayed(row, statistics)
            assert not statistics.native_replays


@needs_llvmlite
@pytest.mark.sampled(48)
@pytest.mark.parametrize("dtype", "df")
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_native_code_gives_the_eager_results(row, dtype):
    for function, learns in forms_of(row):
        tolerance = 1e-10 if dtype == "d" else 1e-4
        statistics = compare(row, function, dtype, tolerance, learns=learns, strided=dtype == "f" and row.any_layout)
        check_replayed(row, statistics)
        assert all("float16" in reason or "rare path" in reason for reason in statistics.numpy_reasons)
