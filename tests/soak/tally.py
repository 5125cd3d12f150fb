"""A model whose weights count how often each example was applied, and whose every other part counts the steps."""

import math

import numpy as np

import aiograd as ag
from aiograd import nn, optim
from aiograd.serving import Learner

ROWS = 100_000  # as many as a Learner remembers keys
SOUND = 1.0
# Features that spoil the loss, only the gradient, and only batch norm's variance.
NON_FINITE = (math.nan, 0.0, 1e200)


def whole(tensor):
    """A batch's mean, times its size, is an integer but for rounding."""
    values = tensor.detach().numpy().copy()
    np.testing.assert_allclose(values, np.rint(values), rtol=0, atol=1e-4)
    return np.rint(values).astype(int)


class Tally(nn.Module):
    """In eval mode it gives the difference of two counts of the examples, which is 0 between any two steps."""

    def __init__(self, ballast=0):
        super().__init__()
        self.counts, self.under_adagrad = (
            nn.Embedding.from_pretrained(ag.zeros(ROWS, 1), freeze=False, sparse=True) for _ in range(2)
        )
        self.examples, self.steps, self.under_adam = (nn.Parameter(ag.zeros(())) for _ in range(3))
        self.norm = nn.BatchNorm1d(1, affine=False)
        self.register_buffer("ballast", ag.zeros(ballast))
        self.double()
        self.optimizers = [
            optim.SGD([self.counts.weight, self.examples, self.steps], lr=1),
            optim.Adagrad(self.under_adagrad.parameters()),
            optim.Adam([self.under_adam]),
        ]
        self.schedule = optim.lr_scheduler.ExponentialLR(self.optimizers[2], 0.9999)

    def forward(self, numbers, features):
        if not self.training:
            return (self.counts.weight.sum() - self.examples).expand(len(numbers))
        self.norm(ag.stack([features, -features], 1)[:, None])
        once_each = (self.counts(numbers) + self.under_adagrad(numbers))[:, 0] + self.examples
        return -(once_each * len(numbers) + self.steps + (self.under_adam * 0 + features).sqrt() * 0)

    def learner(self, **options):
        return Learner(self, self.optimizers, lambda output, _: output, schedules=[self.schedule], **options)

    def checked_counts(self, steps, examples):
        """How often each example was applied. Weights, buffers, optimizers and schedule must all be of that step."""
        counts, (_, adagrad, adam) = whole(self.counts.weight)[:, 0], self.optimizers
        found = {
            "weight": whole(self.steps),
            "batch norm": self.norm.num_batches_tracked.item(),
            "Adam": adam.state[self.under_adam]["step"].item() if steps else 0,
            "schedule": self.schedule.last_epoch,
        }
        assert all(each == steps for each in found.values()), (steps, found)
        assert counts.sum() == whole(self.examples) == examples, (counts.sum(), self.examples.item(), examples)
        assert self.norm.running_var.isfinite().all() and self.under_adam.item() == 0
        if steps:  # each gradient is 1, so Adagrad's sum of squares counts too
            np.testing.assert_array_equal(whole(adagrad.state[self.under_adagrad.weight]["sum"])[:, 0], counts)
        return counts
