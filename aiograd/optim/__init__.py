"""Optimizers, each with a plain `step()` and a `step_async()` that is safe while passes are in flight."""

from aiograd.optim import lr_scheduler
from aiograd.optim._algorithms import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam
from aiograd.optim._optimizer import Optimizer
from aiograd.optim._transaction import transaction

__all__ = [
    "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "SGD", "SparseAdam", "lr_scheduler",
    "transaction",
]  # fmt: skip
