import math

import numpy as np

import aiograd
from tests.ops.table import call, normal, uniform

inf, nan = math.inf, math.nan
F = "nn.functional."
erfc = np.vectorize(math.erfc, otypes=[float])


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def elu(x, alpha=1.0):
    return np.maximum(x, 0) + alpha * (np.exp(np.minimum(x, 0)) - 1)


def logsumexp(x, dim, keepdim=False):
    return np.logaddexp.reduce(x, dim, keepdims=keepdim) if x.ndim else x


def log_softmax(x, dim):
    return x - logsumexp(x, dim, True)


def softmax(x, dim):
    return np.exp(log_softmax(x, dim))


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x, slope=0.01: np.maximum(x, 0) + slope * np.minimum(x, 0),
    "elu": elu,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "gelu": lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hardtanh": lambda x, low=-1, high=1: np.clip(x, low, high),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "logsigmoid": lambda x: -np.logaddexp(0, -x),
    "softplus": lambda x: np.logaddexp(0, x),
    "softsign": lambda x: x / (1 + abs(x)),
}
# By op: its kinks, and the slope at each.
KINKS = {
    "relu": ([0], [0]),
    "relu6": ([0, 6], [0, 0]),
    "leaky_relu": ([0], [0.01]),
    "hardtanh": ([-1, 1], [0, 0]),
    "hardsigmoid": ([-3, 3], [0, 0]),
    "hardswish": ([-3, 3], [0, 1]),
}
HUGE = np.array([-800.0, 800.0])
MASKED = np.array([[0.5, -inf, -1.0], [-inf, -inf, 2.0]])
LARGE_LOGITS = np.array([[1000.0, 999.0, -1000.0], [-1000.0, -1000.5, -1003.0]])

ROWS = []
for name, reference in ACTIVATIONS.items():
    ROWS += [call(F + name, x).gives(reference) for x in (uniform(-7, 7, 3, 5), normal(), normal(0, 2), HUGE)]
for name, (points, slopes) in KINKS.items():
    row = call(F + name, np.array(points, float))
    ROWS.append(row.gives(ACTIVATIONS[name], gradient=lambda g, x, slopes=slopes: g * slopes))
ROWS += [
    call(F + "leaky_relu", normal(6), -1.5).gives(ACTIVATIONS["leaky_relu"]),
    call(F + "elu", normal(6), 0.3).gives(elu),
    call(F + "hardtanh", normal(9), -0.2, 0.7).gives(ACTIVATIONS["hardtanh"]),
    call(F + "softplus", normal(9), 3, 1).gives(lambda x, *_: np.where(3 * x > 1, x, np.logaddexp(0, 3 * x) / 3)),
    *(call(F + "gelu", x, approximate="tanh").gives(tanh_gelu) for x in (uniform(-5, 5, 3, 5), normal(), HUGE)),
    call(F + "glu", normal(2, 6)).gives(lambda x: x[:, :3] * sigmoid(x[:, 3:])),
    call(F + "glu", normal(2, 3), 0).gives(lambda x, _: x[:1] * sigmoid(x[1:])),
    call(F + "dropout", normal(4, 5), 0.3).gives(None),
    call(F + "dropout1d", normal(3, 4, 2), 0.3).gives(None),
    call(F + "dropout2d", normal(3, 4, 2, 2), 0.3).gives(None),
    call(F + "dropout", normal(4), 1.0).gives(np.zeros(4)),
]
for name, reference in (("softmax", softmax), ("log_softmax", log_softmax), ("logsumexp", logsumexp)):
    cases = [(normal(2, 3, 4), dim) for dim in (0, 1, -1)] + [(normal(), 0)]
    ROWS += [call(name, x, dim).gives(reference) for x, dim in (*cases, (MASKED, 1), (LARGE_LOGITS, 1))]
    ROWS += [
        call(name, normal(*shape), 1).gives(
            reference, differs_from_torch="its softmax takes integers if there are none"
        )
        for shape in ((0, 3), (2, 0))
    ]
ROWS += [
    call(F + "softmax", normal(2, 3), 0).gives(softmax),
    call(F + "log_softmax", normal(2, 3), 1).gives(log_softmax),
    call("softmax", np.array([1, 2, 4]), 0, dtype=aiograd.float64).gives(softmax),
    call("logsumexp", normal(2, 3, 4), (0, 2), True).gives(lambda x, *_: np.log(np.exp(x).sum((0, 2), keepdims=True))),
    call("logsumexp", np.array([1, 2, 4]), 0).gives(logsumexp, tolerance=1e-6),
]
ROWS += [
    call(F + "celu", normal(6), 0.5).gives(lambda x, alpha: elu(x / alpha) * alpha),
    call(F + "prelu", normal(2, 3, 2), normal(3)).gives(lambda x, slopes: np.where(x > 0, x, x * slopes[:, None])),
    call(F + "softmin", normal(2, 3), 1).gives(lambda x, dim: softmax(-x, dim)),
    call(F + "tanhshrink", normal(3)).gives(lambda x: x - np.tanh(x)),
    call(F + "threshold", np.array([-1, 0.5, 2]), 0.5, 7).gives([7.0, 7, 2], gradient=lambda g, *_: g * [0, 0, 1]),
    call(F + "hardshrink", np.array([-1, 0.5, 2])).gives([-1.0, 0, 2], gradient=lambda g, x: g * [1, 0, 1]),
    call(F + "softshrink", np.array([-1, 0.5, 2])).gives([-0.5, 0, 1.5], gradient=lambda g, x: g * [1, 0, 1]),
]
