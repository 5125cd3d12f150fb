"""The workloads in HIPS autograd, where it has the ops, on the same seeded data as workloads.py."""

import itertools

import autograd
import autograd.numpy as np
from by_hand import ARRAYS, layer
from workloads import Data


def gradients_of(loss, data):
    return lambda: autograd.grad(lambda parameters: loss(*parameters))(data.parameters)


def chain():
    data = Data(ARRAYS)
    data.parameter(16), data.parameter(16)

    def loss(x, w):
        h = x
        for _ in range(2_000):
            h = np.tanh(h * w + x)
        return np.sum(h)

    return gradients_of(loss, data)


def dense():
    data = Data(ARRAYS)
    x, _ = data.input(256, 512), [data.parameter(512, 512) for _ in range(24)]

    def loss(*weights):
        h = x
        for weight in weights:
            h = np.tanh(np.dot(h, weight))
        return np.sum(h * x)

    return gradients_of(loss, data)


def classifier(batch, widths):
    data = Data(ARRAYS)
    x, y = data.input(batch, widths[0]), data.labels(widths[-1], batch)
    for pair in itertools.pairwise(widths):
        layer(data, *pair)

    def loss(*parameters):
        h = x
        for at in range(0, len(parameters), 2):
            h = np.dot(np.maximum(h, 0) if at else h, parameters[at].T) + parameters[at + 1]
        return np.mean(np.log(np.sum(np.exp(h), axis=1)) - h[np.arange(batch), y])

    return gradients_of(loss, data)


def mlp_small():
    return classifier(32, [64, 128, 128, 10])


def one_sample():
    return classifier(1, [20, 32, 4])


def mlp_wide():
    return classifier(256, [784, 1024, 1024, 10])


def lstm():
    data = Data(ARRAYS)
    steps, state = data.input(64, 32, 128), data.input(32, 128)
    layer(data, 128, 512), layer(data, 128, 512)

    def sigmoid(z):
        return 1 / (1 + np.exp(-z))

    def loss(from_input, input_bias, from_state, state_bias):
        h = c = state
        for x in steps:
            z = np.dot(x, from_input.T) + input_bias + np.dot(h, from_state.T) + state_bias
            i, f, g, o = (z[:, at : at + 128] for at in range(0, 512, 128))
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        return np.sum(h * state)

    return gradients_of(loss, data)


def recommender():
    data = Data(ARRAYS)
    data.parameter(20_000, 64), data.parameter(20_000, 64)
    who, what, rating = data.labels(20_000, 4_096), data.labels(20_000, 4_096), data.input(4_096)
    return gradients_of(lambda users, items: np.mean((np.sum(users[who] * items[what], axis=1) - rating) ** 2), data)
