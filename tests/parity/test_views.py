"""Random views and writes, in any mode, on both libraries: values, flags, versions, refusals and two orders."""

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import aiograd as ag
from tests.autograd.view_programs import SHAPE, START, VIEWS, WRITES, blend, named, pick, places, two_orders

pytestmark = pytest.mark.filterwarnings("ignore")

RESULTS = VIEWS | {
    "expanded": lambda x: x.expand(2, *x.shape) if x.ndim < 3 else x[0],
    "one of several": lambda x: x.unbind()[-1] if x.ndim else x[None].split(1)[0],
    "detached": lambda x: x.detach(),
    "cloned": lambda x: x.clone(),
    "saving its input": lambda x: x.sin(),
    "saving its output": lambda x: x.tanh(),
}
IN_PLACE = {name: forms[0] for name, forms in WRITES.items() if name not in ("zero", "assign")} | {
    "tanh": lambda x, other: x.tanh_(),
    "by list": lambda x, other: x.__setitem__([0], other) if x.ndim and x.is_contiguous() else x.add_(other),
    "by slice": lambda x, other: x.__setitem__(slice(1), other) if x.ndim else x.add_(other),
}
modes = st.sampled_from(["enable_grad"] * 6 + ["no_grad", "inference_mode"])


class Refused:
    """Stands for a RuntimeError."""


def attempt(action):
    try:
        return action()
    except RuntimeError:
        return Refused


class AgainstPyTorch(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.tensors = {}
        for library in (ag, torch):
            leaf = library.tensor(START, dtype=library.float64, requires_grad=True)
            self.tensors[library] = [leaf, library.ones(SHAPE, dtype=library.float64), leaf * 1]

    def on_both(self, action):
        return [attempt(lambda pair=pair: action(*pair)) for pair in self.tensors.items()]

    @rule(place=places, result=named(RESULTS), mode=modes)
    def derive(self, place, result, mode):
        def run(library, tensors):
            # New inference tensors have scenarios of their own.
            with getattr(library, mode if result in VIEWS else "enable_grad")():
                tensors.append(RESULTS[result](pick(tensors, place)))

        ours, theirs = self.on_both(run)
        assert ours is theirs

    @rule(place=places, source=places, write=named(IN_PLACE), mode=modes)
    def write(self, place, source, write, mode):
        before = [each.tolist() for each in self.tensors[torch]]

        def run(library, tensors):
            other = blend(pick(tensors, source))
            with getattr(library, mode)():
                IN_PLACE[write](pick(tensors, place), other)

        ours, theirs = self.on_both(run)
        assert ours is theirs
        assert theirs is not Refused or before == [each.tolist() for each in self.tensors[torch]]

    @rule(place=places)
    def differentiate(self, place):
        ours, theirs = self.on_both(lambda lib, xs: two_orders(lib, blend(pick(xs, place)) + blend(xs[0]), xs[:1]))
        assert (ours is Refused) == (theirs is Refused)
        if ours is not Refused:
            np.testing.assert_allclose(ours, theirs, atol=1e-10)

    @invariant()
    def agree(self):
        for ours, theirs in zip(*self.tensors.values()):
            np.testing.assert_allclose(ours.tolist(), theirs.tolist(), atol=1e-12)
            for flag in ("_version", "requires_grad", "is_leaf"):
                assert attempt(lambda: getattr(ours, flag)) == attempt(lambda: getattr(theirs, flag)), flag  # noqa: B023


TestAgainstPyTorch = AgainstPyTorch.TestCase
TestAgainstPyTorch.settings = settings(max_examples=300, stateful_step_count=20)
