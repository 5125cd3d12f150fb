"""The whole engine on random graphs, with a failure or a cancel at a random node."""

import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import awaiting, calling, grad_of, leaf, turns

steps = st.tuples(
    st.sampled_from(["add", "def", "async", "cpu:1", "cpu:2"]),
    st.integers(0, 99),
    st.integers(0, 99),
    st.integers(0, 3),
)


@settings(max_examples=120)
@given(st.lists(steps, min_size=1, max_size=12), st.sampled_from([None, "fail", "cancel"]), st.integers(1, 6))
def test_a_pass_commits_the_exact_gradient_or_nothing(program, fault, at_call):
    calls, running, task = [], set(), None

    def enter():
        calls.append(1)
        if len(calls) == at_call and fault == "fail":
            raise KeyError("planted")
        if len(calls) == at_call and fault == "cancel":
            task.cancel()

    def waiting(count):
        async def wait():
            running.add(wait)
            try:
                await turns(count)
                enter()
            finally:
                running.discard(wait)

        return wait

    leaves = [leaf(1.0), leaf(2.0)]
    values, slopes = list(leaves), [np.array([1.0, 0.0]), np.array([0.0, 1.0])]
    for kind, first, second, delay in program:
        a, b = first % len(values), second % len(values)
        if kind == "add":
            values.append(values[a] + values[b] * 2.0)
        elif kind == "async":
            values.append(awaiting(waiting(delay), values[a]))
        else:
            values.append(calling(enter, values[a].to("cpu" if kind == "def" else kind)).to("cpu"))
        slopes.append(slopes[a] + 2 * slopes[b] if kind == "add" else slopes[a])

    async def main():
        nonlocal task
        task = sum(values).sum().start_backward()
        await asyncio.wait([task])
        assert not running

    asyncio.run(main())
    if fault is None or len(calls) < at_call:
        assert task.committed and [grad_of(x)[0] for x in leaves] == list(sum(slopes))
        return
    assert not task.committed and [x.grad for x in leaves] == [None, None]
    with pytest.raises(KeyError if fault == "fail" else asyncio.CancelledError):
        task.result()
