"""Which dtypes `out=` takes, against PyTorch."""

import contextlib
import warnings

import pytest
import torch

import aiograd
from tests.ops.table import resolve
from tests.ops.test_out import ROWS
from tests.ops.trial import Trial, assert_all_close, flatten, to_array

# For some of their arguments PyTorch refuses an `out` that aiograd fills.
LENIENT = {"all", "any", "clamp", "lerp", "matrix_power", "max", "median", "min", "nanmedian", "nansum"}
LENIENT |= {"clamp_max", "clamp_min", "prod", "std", "sum", "var"}


def written(library, row, other):
    """What the row writes to empty tensors, of which the first has another dtype; None if that is refused."""
    function, found = resolve(library, row.name), []

    def call(*args, **kwargs):
        usual = function(*args, **kwargs)
        targets = [each.new_empty(0) for each in flatten(usual)]
        targets[0] = targets[0].to(getattr(library, other))
        with library.no_grad(), contextlib.suppress(RuntimeError, TypeError):
            found.extend(flatten(function(*args, **kwargs, out=targets if isinstance(usual, tuple) else targets[0])))
        return usual

    Trial(row, library, function=call)
    return [*map(to_array, found)] or None


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if not row.differs_from_torch])
def test_it_takes_the_dtypes_that_pytorch_does(name):
    warnings.filterwarnings("ignore", category=UserWarning)
    row = ROWS[name]
    for other in ("float32", "int32", "uint8"):
        ours, theirs = (written(library, row, other) for library in (aiograd, torch))
        if theirs is None:
            assert ours is None or row.name.removeprefix("linalg.") in LENIENT, f"took {other}"
            continue
        assert ours is not None, f"refused {other}"
        if row.then is None and other == "float32":
            assert_all_close(ours, theirs, 1e-5, same_dtype=True)
