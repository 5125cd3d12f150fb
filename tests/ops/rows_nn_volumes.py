"""Layers in three dimensions, transposed and undone, and those that resize. The references go element by element."""

import itertools
import math

import numpy as np

from tests.ops.table import call, constant, normal, positive, uniform

F = "nn.functional."


def by_channel(values, like):
    return np.reshape(values, (-1, *(1,) * (like.ndim - 2)))


def places(size):
    return itertools.product(*map(range, size))


def meetings(count, size, kernel, stride, padding, dilation):
    """Each window, each of its taps that is inside the data, and where in the data that is."""
    for window, tap in itertools.product(places(count), places(kernel)):
        place = np.multiply(window, stride) + np.multiply(tap, dilation) - padding
        if (place >= 0).all() and (place < size).all():
            yield (..., *window), (..., *tap), (..., *place)


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if groups > 1:
        parts = zip(np.split(x, groups, 1), np.split(weight, groups))
        result = np.concatenate([conv(*part, None, stride, padding, dilation) for part in parts], 1)
    else:
        size, kernel = np.array(x.shape[2:]), np.array(weight.shape[2:])
        count = (size + np.multiply(2, padding) - (kernel - 1) * dilation - 1) // stride + 1
        result = np.zeros((len(x), len(weight), *count))
        for window, tap, place in meetings(count, size, kernel, stride, padding, dilation):
            result[window] += x[place] @ weight[tap].T
    return result if bias is None else result + by_channel(bias, result)


def conv_transpose(x, weight, bias=None, stride=1, padding=0, extra=0, groups=1, dilation=1):
    if x.ndim < weight.ndim:
        return conv_transpose(x[None], weight, bias, stride, padding, extra, groups, dilation)[0]
    if groups > 1:
        parts = zip(np.split(x, groups, 1), np.split(weight, groups))
        result = np.concatenate([conv_transpose(*part, None, stride, padding, extra, 1, dilation) for part in parts], 1)
    else:
        count, kernel = np.array(x.shape[2:]), np.array(weight.shape[2:])
        size = (count - 1) * stride + (kernel - 1) * dilation + 1 - np.multiply(2, padding) + extra
        result = np.zeros((len(x), weight.shape[1], *size))
        for window, tap, place in meetings(count, size, kernel, stride, padding, dilation):
            result[place] += x[window] @ weight[tap]
    return result if bias is None else result + by_channel(bias, result)


def unfold(x, kernel, dilation=1, padding=0, stride=1):
    """A convolution whose filters each pick one element."""
    taps = x.shape[1] * math.prod(kernel)
    return conv(x, np.eye(taps).reshape(taps, -1, *kernel), None, stride, padding, dilation).reshape(len(x), taps, -1)


def fold(columns, size, kernel, *geometry):
    shape = columns.shape[1] // math.prod(kernel), *size
    pixels = unfold(np.eye(math.prod(shape)).reshape(-1, *shape), kernel, *geometry)
    return np.einsum("ncw,pcw->np", columns, pixels).reshape(-1, *shape)


def adaptive(combine):
    def reference(x, counts):
        for axis, count in enumerate(counts, x.ndim - len(counts)):
            size = x.shape[axis]
            spans = [range(at * size // count, math.ceil((at + 1) * size / count)) for at in range(count)]
            x = np.stack([combine(x.take(span, axis), axis) for span in spans], axis)
        return x

    return reference


def unpool(x, indices, kernel):
    size = np.multiply(x.shape[2:], kernel)
    hits = indices.reshape(*x.shape[:2], -1, 1) == np.arange(size.prod())
    return np.sum(x.reshape(*x.shape[:2], -1, 1) * hits, 2).reshape(*x.shape[:2], *size)


def tent(distance):
    return max(1 - abs(distance), 0)


def keys(distance, a=-0.75):
    d = abs(distance)
    return np.polyval([a + 2, -a - 3, 0, 1] if d < 1 else [a, -5 * a, 8 * a, -4 * a], d) * (d < 2)


def resized(x, counts, scale_factor=None, mode="nearest", align_corners=None, recompute=None, antialias=False):
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        matrix, ratio = np.zeros((count, size)), size / count
        for at, row in enumerate(matrix):
            point = at * (size - 1) / (count - 1) if align_corners else (at + 0.5) * ratio - 0.5
            if mode.startswith("nearest"):
                row[int((at + 0.5 * (mode != "nearest")) * ratio)] = 1
            elif antialias:
                distances = (np.arange(size) - point) / max(ratio, 1)
                row[:] = [keys(each, -0.5) if mode == "bicubic" else tent(each) for each in distances]
                row /= row.sum()
            else:
                for near in range(math.floor(point) - 1, math.floor(point) + 3):
                    row[min(max(near, 0), size - 1)] += (keys if mode == "bicubic" else tent)(near - point)
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def sampled(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    """From a copy of `x` with so wide a margin that no point is outside."""
    size, margin = np.array(x.shape[2:]), 6
    style = {"zeros": "constant", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    padded = np.pad(x, [(0, 0)] * 2 + [(margin, margin)] * len(size), style[padding_mode])
    weight = {"bilinear": tent, "bicubic": keys, "nearest": lambda distance: abs(distance) < 0.5}[mode]
    result = np.zeros((*x.shape[:2], *grid.shape[1:-1]))
    for sample, *place in places(grid.shape[:-1]):
        unit, values = (grid[(sample, *place)][::-1] + 1) / 2, padded[sample]
        for point in unit * (size - 1) if align_corners else unit * size - 0.5:
            weights = [weight(at - margin - point) for at in range(values.shape[1])]
            values = np.tensordot(values, np.array(weights, float), (1, 0))
        result[(sample, ..., *place)] = values
    return result


def affine_grid(theta, size, align_corners):
    lines = [np.linspace(-1, 1, n) * (1 if align_corners else 1 - 1 / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("...j,nij->n...i", points, theta)


def shuffled(x, r):
    result = np.zeros((*x.shape[:-3], x.shape[-3] // r**2, x.shape[-2] * r, x.shape[-1] * r))
    for row, column in places((r, r)):
        result[..., row::r, column::r] = x[..., row * r + column :: r * r, :, :]
    return result


def instance_norm(x, mean=None, variance=None, weight=1, bias=0, use_input_stats=True):
    if use_input_stats:
        mean, variance = (moment(x, tuple(range(2, x.ndim)), keepdims=True) for moment in (np.mean, np.var))
    else:
        mean, variance = by_channel(mean, x), by_channel(variance, x)
    return (x - mean) / np.sqrt(variance + 1e-5) * by_channel(weight, x) + by_channel(bias, x)


def rows(name, reference, *cases):
    return [call(F + name, *case).gives(reference) for case in cases]


STATISTICS = constant(normal(2)), constant(positive(2))

ROWS = [
    *rows(
        "conv3d",
        conv,
        (normal(2, 2, 3, 3, 2), normal(2, 2, 3, 3, 1), normal(2), 1, (1, 1, 0)),
        (normal(1, 4, 4, 3, 3), normal(2, 2, 2, 2, 2), None, 1, (1, 0, 0), (2, 1, 1), 2),
        (normal(1, 1, 4, 2, 3), normal(2, 1, 2, 1, 2), None, 2),
    ),
    *rows("conv_transpose1d", conv_transpose, (normal(4, 3), normal(4, 1, 2), normal(2), 1, 1, 2, 2, 3)),
    *rows("conv_transpose2d", conv_transpose, (normal(2, 2, 2, 3), normal(2, 3, 3, 2), normal(3), 2, (1, 0), (1, 0))),
    *rows("conv_transpose3d", conv_transpose, (normal(1, 1, 2, 3, 2), normal(1, 2, 2, 2, 1))),
    *rows("unfold", unfold, (normal(2, 2, 3, 4), (2, 2), (1, 2), (1, 0), (2, 1))),
    *rows("fold", fold, (normal(2, 8, 6), (3, 4), (2, 2))),
    *rows("max_pool3d", lambda x, _: adaptive(np.max)(x, (1, 2, 1)), (normal(2, 2, 4, 2), 2)),
    *rows("avg_pool3d", lambda x, _: adaptive(np.mean)(x, (1, 2, 1)), (normal(1, 2, 2, 4, 2), 2)),
    *rows("adaptive_avg_pool3d", adaptive(np.mean), (normal(2, 3, 2, 3), (2, 1, 4))),
    *rows("adaptive_max_pool2d", adaptive(np.max), (normal(2, 1, 5, 4), (3, 2))),
    *rows("adaptive_max_pool3d", adaptive(np.max), (normal(1, 2, 3, 2), (3, 2, 1))),
    call(F + "adaptive_max_pool1d", np.array([[1.0, 5, 2, 0, 3]]), 3, True).gives(([[5.0, 5, 3]], [[1, 1, 4]])),
    *rows("max_unpool1d", unpool, (normal(1, 2, 2), np.array([[[1, 2], [0, 3]]]), 2)),
    *rows("max_unpool2d", unpool, (normal(2, 1, 1, 2), np.array([[[[5, 2]]], [[[0, 7]]]]), 2)),
    *rows("max_unpool3d", unpool, (normal(1, 2, 1, 1, 1), np.array([6, 1]).reshape(1, 2, 1, 1, 1), 2)),
    *rows(
        "interpolate",
        resized,
        (normal(1, 2, 2, 3), (5, 2)),
        (normal(2, 1, 5), (3,), None, "nearest-exact"),
        (normal(4, 8, 3), (5,), None, "linear", True),
        (normal(1, 1, 3, 4), (4, 3), None, "bicubic"),
        (normal(1, 1, 6, 2), (2, 3), None, "bilinear", False, None, True),
        (normal(1, 1, 2, 3, 2), (3, 2, 2), None, "trilinear"),
    ),
    *rows(
        "grid_sample",
        sampled,
        (normal(2, 2, 2, 3), uniform(-1.5, 1.5, 2, 1, 3, 2), "bilinear", "reflection", False),
        (normal(1, 1, 3, 3), uniform(-1.5, 1.5, 1, 2, 2, 2), "bicubic", "zeros", True),
        (normal(1, 2, 2, 3, 2), uniform(-1.5, 1.5, 1, 1, 2, 2, 3), "nearest", "border", False),
    ),
    *rows("affine_grid", affine_grid, (normal(2, 2, 3), (2, 1, 2, 3), False), (normal(1, 3, 4), (1, 1, 2, 2, 3), True)),
    *rows("pixel_shuffle", shuffled, (normal(2, 8, 1, 2), 2)),
    call(F + "pixel_unshuffle", shuffled(packed := normal(8, 2, 1), 2), 2).gives(packed),
    *rows(
        "instance_norm",
        instance_norm,
        (normal(2, 2, 4), *STATISTICS, normal(2), normal(2)),
        (normal(1, 2, 1, 2), *STATISTICS, normal(2), normal(2), False),
    ),
    *rows(
        "bilinear",
        lambda a, b, weight, bias: np.einsum("...i,kij,...j->...k", a, weight, b) + bias,
        (normal(2, 1, 3), normal(2, 1, 2), normal(4, 3, 2), normal(4)),
    ),
    call(F + "dropout3d", normal(4, 2, 1, 2), 0.3).gives(None),
]
