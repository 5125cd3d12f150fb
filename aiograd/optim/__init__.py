"""Optimizers, each with a plain `step()` and a `step_async()` that is safe while passes are in flight."""

from typing import TYPE_CHECKING

from aiograd._values.lazy import loading_on_use
from aiograd.optim import lr_scheduler
from aiograd.optim._algorithms import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop, SparseAdam
from aiograd.optim._lbfgs import LBFGS
from aiograd.optim._optimizer import Optimizer
from aiograd.optim._transaction import transaction

__all__ = [
    "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS", "NAdam", "Optimizer", "RAdam", "RMSprop", "SGD",
    "SparseAdam", "lr_scheduler", "swa_utils", "transaction",
]  # fmt: skip

if TYPE_CHECKING:
    from aiograd.optim import swa_utils
else:
    __getattr__, __dir__ = loading_on_use(globals(), ["swa_utils"], {})  # which needs `nn`
