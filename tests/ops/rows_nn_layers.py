"""The references here go element by element, and share nothing with the kernels."""

import math

import numpy as np

from tests.ops.table import call, constant, integers, mask, normal, positive

F = "nn.functional."
inf = math.inf


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def per_channel(x, values):
    return np.reshape(values, (-1, *(1,) * (x.ndim - 2)))


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    unit = standardized(x, tuple(range(-len(shape), 0)), eps)
    return unit * (1 if weight is None else weight) + (0 if bias is None else bias)


def rms_norm(x, shape, weight=1, eps=0):
    return x / np.sqrt(np.mean(x * x, tuple(range(-len(shape), 0)), keepdims=True) + eps) * weight


def group_norm(x, groups, weight=1, bias=0):
    unit = standardized(x.reshape(len(x), groups, -1), 2).reshape(x.shape)
    return unit * per_channel(x, weight) + per_channel(x, bias)


def batch_norm(x, mean, variance, weight=1, bias=0, training=False):
    if training:
        unit = standardized(x, (0, *range(2, x.ndim)))
    else:
        unit = (x - per_channel(x, mean)) / np.sqrt(per_channel(x, variance) + 1e-5)
    return unit * per_channel(x, weight) + per_channel(x, bias)


def windows(x, spatial, kernel, stride, padding, dilation, fill):
    """Every window of `x`, as (..., *windows, *kernel)."""
    kernel, stride, padding, dilation = (np.broadcast_to(each, spatial) for each in (kernel, stride, padding, dilation))
    x = np.pad(x, [(0, 0)] * (x.ndim - spatial) + [(pad, pad) for pad in padding], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(x, (kernel - 1) * dilation + 1, range(-spatial, 0))
    return views[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    spatial = weight.ndim - 2
    if x.ndim < weight.ndim:
        return conv(x[None], weight, bias, stride, padding, dilation, groups)[0]
    seen = np.split(windows(x, spatial, weight.shape[2:], stride, padding, dilation, 0), groups, 1)
    subscripts = ("ncxi,oci->nox", "ncxyij,ocij->noxy")[spatial - 1]
    result = np.concatenate([np.einsum(subscripts, *pair) for pair in zip(seen, np.split(weight, groups))], 1)
    return result if bias is None else result + per_channel(result, bias)


def max_pool(spatial):
    def reference(x, kernel, stride=None, padding=0, dilation=1):
        return windows(x, spatial, kernel, stride or kernel, padding, dilation, -inf).max(tuple(range(-spatial, 0)))

    return reference


def avg_pool(spatial):
    def reference(x, kernel, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
        seen = windows(x, spatial, kernel, stride or kernel, padding, 1, 0 if count_include_pad else math.nan)
        return np.nanmean(seen, tuple(range(-spatial, 0)))

    return reference


def adaptive_pool(x, sizes):
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        size, count = x.shape[axis], count or x.shape[axis]
        spans = [range(math.floor(at * size / count), math.ceil((at + 1) * size / count)) for at in range(count)]
        x = np.stack([x.take(span, axis).mean(axis) for span in spans], axis)
    return x


def pad(x, amounts, mode="constant", value=0):
    pairs = np.array([(0, 0)] * (x.ndim - len(amounts) // 2) + list(np.reshape(amounts, (-1, 2))[::-1]))
    options = {"constant_values": value} if mode == "constant" else {}
    x = np.pad(x, pairs.clip(0), {"replicate": "edge", "circular": "wrap"}.get(mode, mode), **options)
    return x[tuple(slice(low, size - high) for (low, high), size in zip((-pairs).clip(0), x.shape))]


def attention(query, key, value, attn_mask=None, dropout_p=0, is_causal=False, scale=None):
    weights = np.exp(query @ key.swapaxes(-1, -2) * (scale or query.shape[-1] ** -0.5))
    if attn_mask is not None:
        weights = weights * (attn_mask if attn_mask.dtype == bool else np.exp(attn_mask))
    weights = np.tril(weights) if is_causal else weights
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ value


def unit(x, order=2, dim=1):
    return x / np.linalg.norm(x, order, dim, keepdims=True)


def rows(name, reference, *cases):
    return [call(F + name, *case).gives(reference) for case in cases]


def sums_by_row(g, indices, table, scale=1):
    return (np.arange(len(table))[:, None] == indices) * np.reshape(scale, (-1, 1)) @ g


def bags(indices, table, offsets=None, mode="mean", weights=None, include_last_offset=False, padding_idx=None):
    if offsets is None:
        spans = [range(bag * indices.shape[1], (bag + 1) * indices.shape[1]) for bag in range(len(indices))]
    else:
        spans = list(map(range, offsets, [*offsets[1:], *([] if include_last_offset else [len(indices)])]))
    result, padding = np.zeros((len(spans), table.shape[1])), None if padding_idx is None else padding_idx % len(table)
    for bag, span in enumerate(spans):
        places = [at for at in span if indices.flat[at] != padding]
        if places:
            members = [table[indices.flat[at]] * (1 if weights is None else weights.flat[at]) for at in places]
            result[bag] = getattr(np, mode)(members, 0)
    return result


def bag_row(indices, offsets=None, mode="mean", weights=None, **options):
    given = indices, normal(4, 3), offsets, None, 2, False, mode, False, weights
    return call(F + "embedding_bag", *given, **options).gives(
        lambda indices, table, offsets, *rest: bags(indices, table, offsets, mode, rest[-1], **options)
    )


SDPA = "scaled_dot_product_attention"
ONE_ROW_HIDDEN = np.array([[True, False, True, True], [False] * 4, [False, False, True, False]])
REPEATS = np.array([3, 0, 3, 1, 3])
STATISTICS = constant(normal(3)), constant(positive(3))

ROWS = [
    *rows(
        "layer_norm",
        layer_norm,
        (normal(2, 3, 4), (4,), normal(4), normal(4)),
        (normal(2, 3, 4), (3, 4), None, normal(3, 4), 0.5),
        (normal(5), (5,)),
        (constant(normal(2, 4)), (4,), normal(4)),
        (normal(0, 4), (4,), normal(4), normal(4)),
    ),
    *rows("rms_norm", rms_norm, (normal(2, 3, 4), (4,)), (normal(2, 3, 4), (3, 4), normal(3, 4), 0.5)),
    *rows("group_norm", group_norm, (normal(2, 6, 3), 2, normal(6), normal(6)), (normal(2, 2, 2, 3), 2)),
    *rows("group_norm", group_norm, (normal(3, 4), 1, normal(4), normal(4))),
    *rows(
        "batch_norm",
        batch_norm,
        (normal(2, 3, 4), None, None, normal(3), normal(3), True),
        (normal(5, 3), *STATISTICS, normal(3), normal(3), True),
        (normal(2, 3, 2, 2), *STATISTICS, normal(3), normal(3)),
        (normal(1, 3), *STATISTICS),
    ),
    *rows("normalize", unit, (normal(2, 3),), (normal(2, 3), 1, 0), (normal(4), 3, -1)),
    call(F + "normalize", np.zeros((1, 2)), eps=0.5).gives([[0.0, 0.0]], gradient=lambda g, x: 2 * g),
    *rows("cosine_similarity", lambda x, y: np.sum(unit(x) * unit(y), 1), (normal(2, 3), normal(1, 3))),
    *rows(
        "conv1d",
        conv,
        (normal(2, 3, 7), normal(4, 3, 3), normal(4)),
        (normal(4, 9), normal(2, 2, 2), None, 2, 3, 2, 2),
        (normal(0, 2, 4), normal(3, 2, 3), normal(3)),
    ),
    *rows(
        "conv2d",
        conv,
        (normal(2, 2, 4, 5), normal(3, 2, 3, 3), normal(3), 1, 1),
        (normal(2, 2, 4, 5), normal(3, 2, 1, 1)),
        (normal(1, 4, 6, 5), normal(6, 2, 2, 3), normal(6), (2, 1), (0, 2), (1, 2), 2),
        (normal(2, 3, 5, 5), normal(3, 1, 2, 2), None, 3, 0, 1, 3),
        (normal(1, 2, 2), normal(1, 1, 5, 5), None, 1, 2),
    ),
    call(F + "conv1d", normal(1, 2, 5), normal(3, 2, 4), padding="same").gives(
        lambda x, weight: conv(pad(x, (1, 2)), weight)
    ),
    *rows("max_pool1d", max_pool(1), (normal(2, 3, 7), 2), (normal(2, 9), 3, 1, 1, 2), (normal(1, 2, 130), 60, 35, 9)),
    *rows(
        "max_pool2d",
        max_pool(2),
        (normal(2, 2, 5, 4), 2),
        (-positive(2, 5, 6), (3, 2), (2, 1), 1),
        (normal(0, 2, 4, 4), 2),
        (normal(1, 1, 16, 9), (8, 7), 1, (0, 1), (2, 1)),
    ),
    call(F + "max_pool1d", np.array([[1.0, 5, 2, 0, 3]]), 2, ceil_mode=True, return_indices=True).gives(
        ([[5.0, 2, 3]], [[1, 2, 4]])
    ),
    call(F + "max_pool2d", np.array([[[0.0, 1], [1, 1]]]), 2).gives(
        [[[1.0]]], gradient=lambda g, x, _: g * [[[0, 1], [0, 0]]]
    ),
    call(F + "max_pool1d", constant([[-inf, -inf, 1]]), 2, 2, 1, return_indices=True).gives(([[-inf, 1]], [[0, 2]])),
    *rows("avg_pool1d", avg_pool(1), (normal(2, 3, 7), 2), (normal(2, 8), 3, 2, 1, False, False)),
    *rows("avg_pool2d", avg_pool(2), (normal(2, 2, 5, 4), 2), (normal(2, 6, 7), (3, 2), (2, 3), 1)),
    call(F + "avg_pool1d", np.array([[1.0, 5, 3]]), 2, ceil_mode=True).gives([[3.0, 3]]),
    call(F + "avg_pool2d", normal(1, 2, 2), 2, divisor_override=3).gives(lambda x, _: x.sum(keepdims=True) / 3),
    *rows("adaptive_avg_pool1d", adaptive_pool, (normal(2, 3, 7), (3,)), (normal(2, 3), (7,))),
    *rows("adaptive_avg_pool2d", adaptive_pool, (normal(2, 2, 5, 4), (1, 1)), (normal(2, 5, 4), (3, None))),
    *rows(
        "pad", pad, (normal(2, 3), (1, 2)), (normal(2, 4), (-1, 2, 1, 0), "constant", 1.5), (normal(0, 2), (0, 0, 1, 1))
    ),
    *rows("pad", pad, *((normal(2, 3, 4), (3, 1, 0, 2), mode) for mode in ("reflect", "replicate", "circular"))),
    *rows("pad", pad, *((normal(2, 5), (-2, 3), mode) for mode in ("reflect", "replicate"))),
    *rows(
        "embedding",
        lambda indices, table: table[indices],
        (REPEATS, normal(4, 2)),
        (integers(0, 2, 3, 4).astype(np.int32), normal(2, 3)),
        (np.array(1), normal(3, 2)),
        (integers(0, 2, 0), normal(2, 3)),
    ),
    call(F + "embedding", np.array([0, 1, 0]), constant([[3, 4], [0.3, 0.4], [6, 8]]), max_norm=1).gives(
        [[0.6, 0.8], [0.3, 0.4], [0.6, 0.8]], tolerance=1e-6
    ),
    call(F + "embedding", REPEATS, normal(4, 2), padding_idx=-1).gives(
        lambda indices, table: table[indices],
        gradient=lambda *given: sums_by_row(*given, [1, 1, 1, 0]),
        rescales_gradient=True,
    ),
    call(F + "embedding", REPEATS, normal(4, 2), scale_grad_by_freq=True).gives(
        lambda indices, table: table[indices],
        gradient=lambda *given: sums_by_row(*given, [1, 1, 1, 1 / 3]),
        rescales_gradient=True,
        differs_from_torch="its second derivative leaves the frequencies out",
    ),
    *(
        row
        for mode in ("sum", "mean", "max")
        for row in [
            bag_row(integers(0, 4, 3, 2), None, mode),
            bag_row(REPEATS, np.array([0, 0, 3, 5]), mode),
            bag_row(REPEATS.astype(np.int32), np.array([0, 2, 5], np.int32), mode, include_last_offset=True),
            bag_row(REPEATS, np.array([0, 1, 4]), mode, padding_idx=-1),
            bag_row(integers(0, 4, 0), np.array([0, 0]), mode),
        ]
    ),
    bag_row(integers(0, 4, 2, 3), None, "sum", normal(2, 3)),
    bag_row(REPEATS, np.array([0, 2, 2]), "sum", normal(5), padding_idx=0),
    call(F + "embedding_bag", np.array([[0, 1], [2, 2]]), constant([[3, 4], [0.2, 0.4], [0, 8]]), max_norm=1).gives(
        [[0.4, 0.6], [0, 1]], tolerance=1e-6
    ),
    *rows(
        SDPA,
        attention,
        (normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 3)),
        (normal(2, 3, 4), normal(5, 4), normal(1, 5, 2), None, 0.0, True),
        (normal(5, 2), normal(3, 2), normal(3, 2), None, 0.0, True),
        (normal(2, 3, 2), normal(2, 4, 2), normal(2, 4, 2), normal(3, 4)),
        (normal(2, 3, 2), normal(2, 4, 2), constant(normal(2, 4, 2)), mask(2, 1, 4)),
        (normal(2, 3, 2), normal(2, 4, 2), normal(2, 4, 2), ONE_ROW_HIDDEN),
        (normal(2, 0, 2), normal(2, 4, 2), normal(2, 4, 2)),
    ),
    call(F + SDPA, normal(4, 3, 2), normal(2, 3, 2), normal(2, 3, 2), scale=0.3, enable_gqa=True).gives(
        lambda query, key, value: attention(query, key.repeat(2, 0), value.repeat(2, 0), scale=0.3)
    ),
    call(F + SDPA, normal(2, 3, 2), normal(2, 4, 2), normal(2, 4, 2), ONE_ROW_HIDDEN, 0.3).gives(None),
    *rows(
        "linear",
        lambda x, weight, bias=0: x @ weight.T + bias,
        (normal(2, 3, 4), normal(5, 4), normal(5)),
        (normal(4), normal(2, 4)),
    ),
]
