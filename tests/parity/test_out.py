"""Which dtypes `out=` takes, against PyTorch."""

import contextlib
import warnings

import pytest
import torch

import aiograd
from tests.ops.table import resolve
from tests.ops.test_out import ROWS
from tests.ops.trial import Trial, assert_all_close, flatten, to_array


def written(library, row, other):
    """What the row writes to empty tensors, of which the first has another dtype; None if that is refused."""
    function, found = resolve(library, row.name), []

    def call(*args, **kwargs):
        usual = function(*args, **kwargs)
        targets = [each.new_empty(0) for each in flatten(usual)]
        targets[0] = targets[0].to(getattr(library, other))
        with library.no_grad(), contextlib.suppress(RuntimeError):
            found.extend(flatten(function(*args, **kwargs, out=targets if isinstance(usual, tuple) else targets[0])))
        return usual

    Trial(row, library, function=call)
    return [*map(to_array, found)] or None


@pytest.mark.parametrize("name", sorted(name for name, row in ROWS.items() if not row.differs_from_torch))
def test_it_takes_the_dtypes_that_pytorch_does(name):
    warnings.filterwarnings("ignore", category=UserWarning)
    name_there = "linalg.det" if name == "det" else name
    for other in ("float32", "int32", "uint8"):
        row = ROWS[name_there]
        ours, theirs = (written(library, row, other) for library in (aiograd, torch))
        assert (ours is None) == (theirs is None), (other, "we take it" if theirs is None else "we refuse it")
        if theirs is not None and row.then is None and other == "float32":
            assert_all_close(ours, theirs, 1e-5, same_dtype=True)
