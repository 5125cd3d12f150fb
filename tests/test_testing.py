import numpy as np
import pytest

import aiograd as ag
from aiograd.testing import assert_close

ONE = ag.ones(2)


@pytest.mark.parametrize(
    ("actual", "expected", "options", "message"),
    [
        (ONE, ONE + 1e-6, {}, None),
        (ONE, ONE + 1e-4, {}, "2 of 2 elements are not close"),
        (ONE.double(), ONE.double() + 1e-6, {}, "not close"),
        (ONE, ONE + 0.1, {"rtol": 0, "atol": 0.2}, None),
        (ONE, ONE.double(), {}, "dtype differs"),
        (ONE, ONE.double(), {"check_dtype": False}, None),
        (ONE, ONE[None], {}, "shape differs"),
        (ONE * ag.nan, ONE * ag.nan, {}, "nan against nan"),
        (ONE * ag.nan, ONE * ag.nan, {"equal_nan": True}, None),
        (ag.tensor(2**60), ag.tensor(2**60 + 1), {}, "not close"),
        ({"a": [ONE, 1.0]}, {"a": (ag.nn.Parameter(ONE), 1.0)}, {}, None),
        ({"a": [np.ones(1), 1.0]}, {"a": [np.ones(1), 2.0]}, {}, r"of \['a'\]\[1\]"),
        ([ONE], [ONE, ONE], {}, "items differ"),
        (ONE, -ONE, {"msg": "mine: {}".format}, "mine: 2 of 2"),
    ],
)
def test_assert_close(actual, expected, options, message):
    if message is None:
        assert_close(actual, expected, **options)
    else:
        with pytest.raises(AssertionError, match=message):
            assert_close(actual, expected, **options)


def test_what_cannot_be_compared():
    with pytest.raises(TypeError, match="Tensor with ndarray"):
        assert_close(ONE, ONE.numpy())
    with pytest.raises(ValueError, match="both rtol and atol"):
        assert_close(ONE, ONE, rtol=1)
