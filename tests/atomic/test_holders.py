"""Reference counts are calibrated, and without them nothing is taken over or reused."""

import pytest

from tests.helpers import run_program

PROGRAM = """
    import sys
    import numpy as np
    real = sys.getrefcount
    {change}
    import aiograd as ag
    from aiograd._atomic import other_holders
    x, kept = ag.ones(100_000, requires_grad=True), []
    y = x * 2
    y.register_hook(kept.append)
    for _ in range(2):
        ((y + x).sum() + (x * y).sum()).backward(retain_graph=True)
        seen = x.grad.numpy()
    x.sum().backward()
    print(set(seen.tolist()), [set(each.tolist()) for each in kept], other_holders([np.ones(1)], 0))
"""


@pytest.mark.parametrize(
    ("change", "others"),
    [
        ("", "0.0"),
        ("sys.getrefcount = lambda value: real(value) + 5", "0.0"),
        ("sys.getrefcount = lambda value: 2", "inf"),
        ("del sys.getrefcount", "inf"),
    ],
)
def test_gradients_are_right_whatever_the_counts_look_like(change, others):
    assert run_program(PROGRAM.format(change=change)) == f"{{15.0}} [{{2.0}}, {{2.0}}] {others}"
