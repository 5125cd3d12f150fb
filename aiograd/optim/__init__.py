"""Optimizers, each with a plain `step()` and a `step_async()` that is safe while passes are in flight."""

from aiograd.optim import lr_scheduler
from aiograd.optim._algorithms import SGD, Adam, AdamW, RMSprop
from aiograd.optim._optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
