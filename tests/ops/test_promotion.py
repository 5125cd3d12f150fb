import pytest

import aiograd as ag


def test_a_number_is_not_rounded_to_float16_first():
    x = ag.tensor([1e-3], dtype=ag.float16, requires_grad=True)
    scaled = x * 1e5
    assert scaled.dtype == ag.float16 and scaled.item() == pytest.approx(100, rel=1e-3)
    (scaled / 1e5).backward()
    assert x.grad.dtype == ag.float16 and x.grad.item() == pytest.approx(1, rel=1e-2)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (ag.ones(2), 2.5, ag.float32),
        (ag.ones(2), ag.ones(2, dtype=ag.int64), ag.float32),
        (ag.ones(2), ag.ones((), dtype=ag.float64), ag.float32),
        (ag.ones(2), ag.ones(1, dtype=ag.float64), ag.float64),
        (ag.ones(2, dtype=ag.float16), ag.ones(2, dtype=ag.int64), ag.float16),
        (ag.ones(2, dtype=ag.int32), 2.5, ag.float32),
        (ag.ones(2, dtype=ag.int32), ag.ones((), dtype=ag.float64), ag.float64),
        (ag.ones(2, dtype=ag.uint8), ag.ones(2, dtype=ag.int8), ag.int16),
        (ag.ones(2, dtype=ag.bool), 2, ag.int64),
    ],
)
def test_dtypes_are_promoted_by_category_and_then_by_size(first, second, expected):
    assert (first * second).dtype == (second * first).dtype == expected
