"""The workloads' gradients written by hand in NumPy, with no graph: what an engine on NumPy can hope to reach.

Each takes the same seeded data as its namesake in workloads.py, and returns a function that gives the gradients.
Three kernels are borrowed from aiograd, being the quickest known in NumPy: memory without page faults, GELU and
scatter-add.
"""

import itertools
import types

import numpy as np
from workloads import Data

from aiograd._kernels.adding_at import add_at
from aiograd._kernels.blocks import host_array
from aiograd._ops.nn.gelu import _exact_into

ARRAYS = types.SimpleNamespace(tensor=lambda values, **options: values)


def new(*shape, zeroed=False):
    return host_array(shape, np.dtype(np.float32), zeroed=zeroed)


def times(a, b):
    return a.dot(b) if len(a) * b.shape[1] < 1 << 16 else np.matmul(a, b, out=new(len(a), b.shape[1]))


def chain():
    data = Data(ARRAYS)
    x, w = data.parameter(16), data.parameter(16)

    def gradients():
        states = [x]
        for _ in range(2_000):
            states.append(np.tanh(states[-1] * w + x))
        g, gx, gw = np.ones_like(x), np.zeros_like(x), np.zeros_like(x)
        for out, h in itertools.pairwise(reversed(states)):
            g = g * (1 - out * out)
            gx += g
            gw += g * h
            g *= w
        return [gx + g, gw]

    return gradients


def dense():
    data = Data(ARRAYS)
    x, weights = data.input(256, 512), [data.parameter(512, 512) for _ in range(24)]

    def gradients():
        states = [x]
        for weight in weights:
            h = times(states[-1], weight)
            states.append(np.tanh(h, out=h))
        g, grads = x, []
        for weight in reversed(weights):
            out = states.pop()
            out *= out
            np.subtract(1, out, out=out)
            out *= g
            grads.append(times(states[-1].T, out))
            g = times(out, weight.T) if len(states) > 1 else None
        return grads[::-1]

    return gradients


def cross_entropy_gradient(logits, labels):
    g = np.exp(logits - logits.max(1, keepdims=True))
    g /= g.sum(1, keepdims=True)
    g[np.arange(len(g)), labels] -= 1
    g /= len(g)
    return g


def layer(data, inputs, outputs):
    return data.parameter(outputs, inputs), data.parameter(outputs)


def affine(x, weight, bias):
    y = times(x, weight.T)
    y += bias
    return y


def classifier(batch, widths):
    data = Data(ARRAYS)
    x, y = data.input(batch, widths[0]), data.labels(widths[-1], batch)
    layers = [layer(data, *pair) for pair in itertools.pairwise(widths)]

    def gradients():
        states = [x]
        for each in layers[:-1]:
            h = affine(states[-1], *each)
            states.append(np.maximum(h, 0, out=h))
        g, grads = cross_entropy_gradient(affine(states[-1], *layers[-1]), y), []
        for weight, _ in reversed(layers):
            h = states.pop()
            grads += [g.sum(0), times(g.T, h)]
            if states:
                g = times(g, weight)
                g *= h > 0
        return grads[::-1]

    return gradients


def mlp_small():
    return classifier(32, [64, 128, 128, 10])


def one_sample():
    return classifier(1, [20, 32, 4])


def mlp_wide():
    return classifier(256, [784, 1024, 1024, 10])


def lstm():
    """The forward pass goes step by step, as the model is written. The weights' gradients are one product each."""
    data = Data(ARRAYS)
    steps, state = data.input(64, 32, 128), data.input(32, 128)
    from_input, from_state = layer(data, 128, 512), layer(data, 128, 512)

    def sigmoid(z):
        e = np.exp(-z)
        e += 1
        return np.reciprocal(e, out=e)

    def gradients():
        h, c, tape = state, state, []
        for x in steps:
            z = affine(x, *from_input)
            z += affine(h, *from_state)
            i, f, g, o = sigmoid(z[:, :128]), sigmoid(z[:, 128:256]), np.tanh(z[:, 256:384]), sigmoid(z[:, 384:])
            new_c = f * c + i * g
            squashed = np.tanh(new_c)
            tape.append((h, c, i, f, g, o, squashed))
            h, c = o * squashed, new_c
        gh, gc = state, 0
        gzs, hs = new(64, 32, 512), new(64, 32, 128)
        while tape:
            h, c, i, f, g, o, squashed = tape.pop()
            gc = gc + gh * o * (1 - squashed * squashed)
            parts = gc * g * i * (1 - i), gc * c * f * (1 - f), gc * i * (1 - g * g), gh * squashed * o * (1 - o)
            gz, hs[len(tape)] = np.concatenate(parts, 1, gzs[len(tape)]), h
            gh, gc = gz @ from_state[0], gc * f
        gzs = gzs.reshape(-1, 512)
        g_bias = gzs.sum(0)
        return [times(gzs.T, steps.reshape(-1, 128)), g_bias, times(gzs.T, hs.reshape(-1, 128)), g_bias]

    return gradients


def transformer():
    data, batch, tokens, width, heads = Data(ARRAYS), 8, 128, 256, 4
    x, target = (data.input(batch, tokens, width).reshape(-1, width) for _ in range(2))
    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    blocks = [
        [*((data.parameter(width), data.parameter(width)) for _ in range(2)), *(layer(data, *size) for size in sizes)]
        for _ in range(2)
    ]
    mask, scale = np.triu(np.full((tokens, tokens), -np.inf, np.float32), 1), (width // heads) ** -0.5

    def norm(h, gain, bias):
        unit = np.subtract(h, h.mean(1, keepdims=True), out=new(*h.shape))
        inverse = (np.einsum("ij,ij->i", unit, unit)[:, None] / width + 1e-5) ** -0.5
        unit *= inverse
        y = np.multiply(unit, gain, out=new(*h.shape))
        y += bias

        def back(g):
            grads = [np.einsum("ij,ij->j", g, unit), g.sum(0)]
            g *= gain
            along = np.einsum("ij,ij->i", g, unit)[:, None] / width
            g -= g.mean(1, keepdims=True)
            g -= np.multiply(unit, along, out=unit)
            g *= inverse
            return g, grads

        return y, back

    def linear(h, weight, bias):
        return affine(h, weight, bias), lambda g: (times(g, weight), [times(g.T, h), g.sum(0)])

    def split_heads(h, parts):
        return h.reshape(batch, tokens, parts, heads, -1).transpose(2, 0, 3, 1, 4)

    def attention(qkv):
        q, k, v = split_heads(qkv, 3)
        q *= scale
        p = np.matmul(q, k.mT, out=new(batch, heads, tokens, tokens))
        p += mask
        p -= p.max(-1, keepdims=True)
        np.exp(p, out=p)
        p /= p.sum(-1, keepdims=True)
        mixed = new(*x.shape)
        np.matmul(p, v, out=split_heads(mixed, 1)[0])

        def back(g):
            result, (g,) = new(*qkv.shape), split_heads(g, 1)
            gq, gk, gv = split_heads(result, 3)
            np.matmul(p.mT, g, out=gv)
            gp = np.matmul(g, v.mT, out=new(*p.shape))
            gp -= np.einsum("...j,...j->...", gp, p)[..., None]
            gp *= p
            np.matmul(gp, k, out=gq)
            gq *= scale
            np.matmul(gp.mT, q, out=gk)
            return result, []

        return mixed, back

    def gelu(h):
        out, slope = new(*h.shape), new(*h.shape)
        for start in range(0, len(h), 64):  # in pieces that fit the cache
            rows = slice(start, start + 64)
            _exact_into(out[rows], slope[rows], h[rows], True)
        return out, lambda g: (np.multiply(g, slope, out=g), [])

    def gradients():
        h, tape = x, []
        for norm1, norm2, qkv, project, up, down in blocks:
            for branch in (
                [(norm, norm1), (linear, qkv), (attention, ()), (linear, project)],
                [(norm, norm2), (linear, up), (gelu, ()), (linear, down)],
            ):
                y, backs = h, []
                for function, parameters in branch:
                    y, back = function(y, *parameters)
                    backs.append((back, parameters))
                h = np.add(h, y, out=y)
                tape.append(backs)
        g, found = (h - target) * (2 / h.size), {}
        while tape:
            inner = g
            for back, parameters in reversed(tape.pop()):
                inner, grads = back(inner)
                found.update(zip(map(id, parameters), grads))
            g += inner
        return [found[id(parameter)] for parameter in data.parameters]

    return gradients


def cnn():
    """Channels first and the batch last, so that every copy moves long runs."""
    data = Data(ARRAYS)
    x, y = data.input(32, 3, 32, 32), data.labels(10, 32)
    kernels, head = [data.parameter(32, 3, 3, 3), data.parameter(64, 32, 3, 3)], layer(data, 4096, 10)
    offsets, corners = list(itertools.product(range(3), repeat=2)), list(itertools.product(range(2), repeat=2))

    def gradients():
        h, tape = x.transpose(1, 2, 3, 0), []
        for kernel in kernels:
            channels, side, _, batch = h.shape
            padded, columns = new(channels, side + 2, side + 2, batch, zeroed=True), new(channels, 9, side, side, batch)
            padded[:, 1:-1, 1:-1] = h
            for at, (i, j) in enumerate(offsets):
                columns[:, at] = padded[:, i : i + side, j : j + side]
            columns = columns.reshape(channels * 9, -1)
            z = times(kernel.reshape(len(kernel), -1), columns).reshape(-1, side, side, batch)
            z.clip(0, np.inf, out=z)
            rows = np.maximum(z[:, ::2], z[:, 1::2], out=new(len(z), side // 2, side, batch))
            h = np.maximum(rows[:, :, ::2], rows[:, :, 1::2])
            tape.append((kernel, columns, z, h, padded.shape))
        flat = h.reshape(-1, batch).T
        g = cross_entropy_gradient(affine(flat, *head), y)
        grads, g = [g.T @ flat, g.sum(0)], (head[0].T @ g.T).reshape(h.shape)
        while tape:
            kernel, columns, z, h, shape = tape.pop()
            g = g * (h > 0)
            for i, j in corners:
                corner = z[:, i::2, j::2]
                np.multiply(corner == h, g, out=corner)
            gz, side = z.reshape(len(z), -1), z.shape[1]
            grads.insert(0, (gz @ columns.T).reshape(kernel.shape))
            if tape:
                pieces = np.matmul(kernel.reshape(len(kernel), -1).T, gz, out=columns).reshape(-1, 9, side, side, batch)
                padded = new(*shape, zeroed=True)
                for at, (i, j) in enumerate(offsets):
                    padded[:, i : i + side, j : j + side] += pieces[:, at]
                g = padded[:, 1:-1, 1:-1]
        return grads

    return gradients


def recommender():
    data = Data(ARRAYS)
    users, items = data.parameter(20_000, 64), data.parameter(20_000, 64)
    who, what, rating = data.labels(20_000, 4_096), data.labels(20_000, 4_096), data.input(4_096)

    def scatter(rows, values):
        total = new(*users.shape, zeroed=True)
        add_at(total, (rows,), values, is_zero=True)
        return total

    def gradients():
        u, v = (table.take(rows, 0, new(4_096, 64), "wrap") for table, rows in ((users, who), (items, what)))
        g = ((np.einsum("ij,ij->i", u, v) - rating) * (2 / len(rating)))[:, None]
        return [scatter(who, np.multiply(v, g, out=v)), scatter(what, np.multiply(u, g, out=u))]

    return gradients
