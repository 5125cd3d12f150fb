"""Backward passes, custom Functions, modes and gradient checks."""

from typing import TYPE_CHECKING

from aiograd._backward import Participant
from aiograd._values import lazy as _lazy
from aiograd.autograd import anomaly_mode, grad_mode
from aiograd.autograd._passes import (
    backward,
    backward_async,
    grad,
    grad_async,
    queue_callback,
    start_backward,
    start_grad,
)
from aiograd.autograd._transaction import join_pass
from aiograd.autograd.anomaly_mode import detect_anomaly, set_detect_anomaly
from aiograd.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled

# Not on first use: an import of the module `gradcheck` by its path would then hide the function of that name.
from aiograd.autograd.gradcheck import GradcheckError, gradcheck, gradcheck_async, gradgradcheck

if TYPE_CHECKING:
    from aiograd.autograd import forward_ad, function, functional, functions, graph
    from aiograd.autograd._checkpoint_reentrant import is_checkpoint_valid
    from aiograd.autograd.function import Function
    from aiograd.autograd.variable import Variable
else:
    __getattr__, __dir__ = _lazy.loading_on_use(
        globals(),
        submodules=["forward_ad", "function", "functional", "functions", "graph", "variable"],
        members={"Function": "function", "Variable": "variable", "is_checkpoint_valid": "_checkpoint_reentrant"},
    )

__all__ = [
    "Function",
    "GradcheckError",
    "Participant",
    "Variable",
    "anomaly_mode",
    "backward",
    "backward_async",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "function",
    "functional",
    "functions",
    "grad",
    "grad_async",
    "grad_mode",
    "gradcheck",
    "gradcheck_async",
    "gradgradcheck",
    "graph",
    "inference_mode",
    "is_checkpoint_valid",
    "join_pass",
    "no_grad",
    "queue_callback",
    "set_detect_anomaly",
    "set_grad_enabled",
    "start_backward",
    "start_grad",
]
