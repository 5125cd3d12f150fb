"""Random views and writes give what a program without any in-place write gives."""

import numpy as np
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import aiograd as ag
from tests.autograd.view_programs import SHAPE, START, VIEWS, WRITES, blend, named, pick, places, two_orders


class AgainstCopies(RuleBasedStateMachine):
    """The reference keeps each block of memory as a flat tensor, and each view as the positions that it shows."""

    def __init__(self):
        super().__init__()
        self.leaf = ag.tensor(START, dtype=ag.float64, requires_grad=True)
        bases = [ag.ones(SHAPE, dtype=ag.float64), self.leaf * 1]
        self.memories = [base.reshape(-1).clone() for base in bases]
        self.writes = [0, 0]
        self.entries = [(base, block, ag.tensor(np.arange(6).reshape(SHAPE))) for block, base in enumerate(bases)]

    def reference(self, entry):
        _, block, positions = entry
        return self.memories[block][positions.reshape(-1).clone()].reshape(positions.shape)

    @rule(place=places, view=named(VIEWS))
    def take_view(self, place, view):
        tensor, block, positions = pick(self.entries, place)
        self.entries.append((VIEWS[view](tensor), block, VIEWS[view](positions)))

    @rule(place=places, source=places, write=named(WRITES))
    def write(self, place, source, write):
        target, source = pick(self.entries, place), pick(self.entries, source)
        tensor, block, positions = target
        in_place, out_of_place = WRITES[write]
        values = out_of_place(self.reference(target), blend(self.reference(source)))
        placement = ag.tensor(np.eye(6)[positions.numpy().reshape(-1)])
        self.memories[block] = self.memories[block] * (1 - placement.sum(0)) + values.reshape(-1) @ placement
        self.writes[block] += 1
        in_place(tensor, blend(source[0]))

    @invariant()
    def values_and_versions_agree(self):
        for entry in self.entries:
            np.testing.assert_allclose(entry[0].tolist(), self.reference(entry).tolist(), atol=1e-12)
            assert entry[0]._version == self.writes[entry[1]]

    def teardown(self):
        losses = [
            sum(map(blend, tensors), blend(self.leaf))
            for tensors in ([entry[0] for entry in self.entries], map(self.reference, self.entries))
        ]
        np.testing.assert_allclose(*(two_orders(ag, loss, [self.leaf]) for loss in losses), atol=1e-10)


TestAgainstCopies = AgainstCopies.TestCase
TestAgainstCopies.settings = settings(max_examples=40, stateful_step_count=12)
