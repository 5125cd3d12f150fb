"""Models whose weights say what they have been taught."""

import aiograd as ag
from aiograd import nn, optim
from aiograd.serving import Learner


def line(weight=0.0):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, weight)
    return model


def squared_error(output, target):
    return (output.squeeze(1) - target) ** 2


def learner_of(model, rate=0.5, **options):
    return Learner(model, optim.SGD(model.parameters(), lr=rate), squared_error, **options)


def counter(size, **options):
    """A Learner whose table's row `n` counts how often `learn(n, 1.0)` was applied, whatever the batches were."""
    table = nn.Embedding.from_pretrained(ag.zeros(size, 1, dtype=ag.float64), freeze=False, sparse=True)

    def loss(output, target):
        return -len(output) * output.squeeze(1) * target

    return Learner(table, optim.SGD(table.parameters(), lr=1), loss, **options)


def counts_of(learner):
    return [round(count) for count in learner.model.weight.squeeze(1).tolist()]
