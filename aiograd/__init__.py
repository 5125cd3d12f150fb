"""Autograd for async Python: NumPy tensors whose backward pass can be awaited and cancelled."""

import importlib
from typing import TYPE_CHECKING

from aiograd import autograd
from aiograd._device import device
from aiograd._dtypes import bool_ as bool
from aiograd._dtypes import (
    can_cast,
    float16,
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    set_default_dtype,
    uint8,
    uint16,
    uint32,
    uint64,
)
from aiograd._engine.engine import Engine, current_engine
from aiograd._engine.graph_task import GraphTask
from aiograd._engine.offload import offload
from aiograd._errors import Cancelled, Overloaded
from aiograd._interrupt import check_cancelled
from aiograd._ops.arithmetic import add, div, mul, pow, sub, where
from aiograd._ops.comparison import bitwise_and, bitwise_not, bitwise_or, bitwise_xor, eq, ge, gt, isnan, le, lt, ne
from aiograd._ops.copies import cat, clone, detach, stack
from aiograd._ops.core.generator import Generator, default_generator
from aiograd._ops.factories import (
    as_tensor,
    empty,
    empty_like,
    from_numpy,
    full,
    full_like,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from aiograd._ops.products import matmul
from aiograd._ops.random import manual_seed, rand, rand_like, randn, randn_like
from aiograd._ops.reductions import mean, sum
from aiograd._ops.unary import abs, cos, exp, log, neg, relu, sigmoid, sign, sin, sqrt, tanh
from aiograd._ops.views import chunk, flatten, permute, reshape, split, squeeze, t, transpose, unbind, unsqueeze
from aiograd._tensor import Tensor
from aiograd._tensor.values import Size
from aiograd.autograd.anomaly_mode import is_anomaly_check_nan_enabled, is_anomaly_enabled
from aiograd.autograd.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)

if TYPE_CHECKING:
    from aiograd import nn
else:
    # Loaded on first use, which keeps `import aiograd` quick.
    _SUBMODULES = {"asgi", "diagnostics", "distributed", "library", "linalg", "nn", "optim", "stochastic", "utils"}
    _FROM_SERIALIZATION = {"load", "load_async", "save", "save_async"}

    def __getattr__(name):
        if name in _SUBMODULES:
            return importlib.import_module(f"aiograd.{name}")
        if name in _FROM_SERIALIZATION:
            return getattr(importlib.import_module("aiograd.serialization"), name)
        raise AttributeError(f"module 'aiograd' has no attribute {name!r}")


__version__ = "0.1.0"

half, float, double = float16, float32, float64
short, int, long = int16, int32, int64

# fmt: off
__all__ = [
    "Cancelled", "Engine", "Generator", "GraphTask", "Overloaded", "Size", "Tensor", "abs", "add", "as_tensor",
    "autograd", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "bool", "can_cast", "cat", "check_cancelled",
    "chunk", "clone", "cos", "current_engine", "default_generator", "detach", "device", "div", "double", "empty",
    "empty_like", "enable_grad", "eq", "exp", "flatten", "float", "float16", "float32", "float64", "from_numpy", "full",
    "full_like", "ge", "get_default_dtype", "gt", "half", "inference_mode", "int", "int16", "int32", "int64", "int8",
    "is_anomaly_check_nan_enabled", "is_anomaly_enabled", "is_grad_enabled", "is_inference_mode_enabled", "isnan", "le",
    "log", "long", "lt", "manual_seed", "matmul", "mean", "mul", "ne", "neg", "nn", "no_grad", "offload", "ones",
    "ones_like", "permute", "pow", "promote_types", "rand", "rand_like", "randn", "randn_like", "relu", "reshape",
    "set_default_dtype", "set_grad_enabled", "short", "sigmoid", "sign", "sin", "split", "sqrt", "squeeze", "stack",
    "sub", "sum", "t", "tanh", "tensor", "transpose", "uint16", "uint32", "uint64", "uint8", "unbind", "unsqueeze",
    "where", "zeros", "zeros_like",
]
# fmt: on
