"""Layers on random geometries, at sizes that are computed in pieces, and in narrow dtypes, against PyTorch."""

import warnings

import numpy as np
import pytest
import torch

from tests.ops.table import Constant, all_rows, call
from tests.ops.trial import Trial, assert_all_close, map_arrays

F = "nn.functional."


@pytest.fixture(autouse=True)
def torch_may_warn():
    warnings.filterwarnings("ignore", category=UserWarning)


def compare(row, tolerance=1e-9, dtype=float):
    """Both libraries refuse, or both give the same. Returns whether they gave anything."""
    try:
        theirs = Trial(row, torch, dtype=dtype)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            Trial(row, dtype=dtype)
        return False
    ours = Trial(row, dtype=dtype)
    assert_all_close(ours.values() + ours.gradients(), theirs.values() + theirs.gradients(), tolerance, same_dtype=True)
    return True


def some(source, low, high, count):
    return tuple(source.integers(low, high + 1, count).tolist())


def random_conv(source, spatial):
    groups, inputs, outputs, batch = some(source, 1, 3, 4)
    x = source.standard_normal((batch, groups * inputs, *some(source, 1, 8, spatial)))
    weight = source.standard_normal((groups * outputs, inputs, *some(source, 1, 4, spatial)))
    same = source.random() < 0.4
    stride, padding = (1, "same") if same else (some(source, 1, 2, spatial), some(source, 0, 3, spatial))
    bias, dilation = source.standard_normal(len(weight)), some(source, 1, 2, spatial)
    return call(f"{F}conv{spatial}d", x, weight, bias, stride, padding, dilation, groups)


def pooling(source, spatial):
    x = source.integers(-2, 3, (2, 2, *some(source, 3, 11, spatial))).astype(float)  # full of ties
    return x, some(source, 1, 8, spatial), some(source, 1, 4, spatial), some(source, 0, 1, spatial)


def random_max_pool(source, spatial):
    x, *geometry = pooling(source, spatial)
    x[source.random(x.shape) < 0.02] = np.nan
    x[x == -2] = -np.inf
    return call(f"{F}max_pool{spatial}d", x, *geometry, some(source, 1, 2, spatial), source.random() < 0.5, True)


def random_avg_pool(source, spatial):
    return call(f"{F}avg_pool{spatial}d", *pooling(source, spatial), source.random() < 0.5, source.random() < 0.5)


def random_adaptive_pool(source, spatial):
    return call(f"{F}adaptive_avg_pool{spatial}d", pooling(source, spatial)[0], some(source, 1, 13, spatial))


def random_pad(source, spatial):
    x = source.standard_normal((2, 2, *some(source, 5, 7, spatial)))
    mode = str(source.choice(["constant", "reflect", "replicate", "circular"]))
    return call(F + "pad", x, some(source, 0 if mode == "circular" else -2, 6, 2 * spatial), mode)


@pytest.mark.parametrize("spatial", [1, 2])
@pytest.mark.parametrize("make", [random_conv, random_max_pool, random_avg_pool, random_adaptive_pool, random_pad])
def test_random_geometries(make, spatial):
    source = np.random.default_rng(spatial)
    assert sum(compare(make(source, spatial).gives(0)) for _ in range(150)) > 40


def large_calls():
    source = np.random.default_rng(0)

    def normal(*shape):
        return source.standard_normal(shape)

    statistics = normal(6).view(Constant), np.exp(normal(6)).view(Constant)
    return [
        call(F + "conv2d", normal(9, 8, 40, 40), normal(8, 8, 3, 3), normal(8), 1, 1),
        call(F + "conv2d", normal(2, 8, 150, 130), normal(4, 8, 3, 3), None, 1, 1),
        call(F + "conv2d", normal(2, 8, 250, 130), normal(4, 4, 5, 3), None, 2, (3, 0), 1, 2),
        call(F + "conv1d", normal(2, 16, 30_000), normal(4, 16, 5), None, 1, 2, 2),
        call(F + "max_pool2d", normal(8, 16, 41, 40), 3, 2, 1),
        call(F + "max_pool1d", normal(80, 30, 300), 300),
        call(F + "avg_pool2d", normal(8, 16, 41, 40), 3, 2, 1),
        call(F + "adaptive_avg_pool2d", normal(8, 16, 41, 40), 1),
        call(F + "layer_norm", normal(9, 70, 300) + 5, (300,), normal(300), normal(300)),
        call(F + "group_norm", normal(9, 6, 3000), 3, normal(6), normal(6)),
        call(F + "batch_norm", normal(9, 6, 3000), *statistics, normal(6), normal(6), True),
        call(F + "gelu", normal(300, 401) * 3),
        call(F + "gelu", normal(300, 401) * 3, approximate="tanh"),
        call(F + "mish", normal(300, 401) * 3),
        call(F + "cross_entropy", normal(300, 700), source.integers(0, 700, 300), ignore_index=5, reduction="none"),
        call("softmax", normal(40, 50, 60), 1),
        call("log_softmax", normal(40, 50, 60), 2),
        call(F + "embedding", source.integers(0, 900, (30, 40)), normal(900, 20), 7),
        call(F + "scaled_dot_product_attention", *normal(3, 2, 3, 500, 8), is_causal=True),
        call(F + "scaled_dot_product_attention", normal(2, 700, 8), *normal(2, 2, 300, 8), is_causal=True),
        call(F + "scaled_dot_product_attention", *normal(3, 5, 9, 100, 8), normal(9, 1, 100)),
        call("linalg.solve_triangular", normal(2, 100, 100) / 10 + 2 * np.eye(100), normal(100, 3), upper=False),
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 2e-3)])
@pytest.mark.parametrize("row", large_calls(), ids=lambda row: row.name)
def test_large_inputs(row, dtype, tolerance):
    assert compare(row.gives(0), tolerance, dtype)


HALF_ROWS = {
    name: row
    for name, row in all_rows().items()
    if name.startswith(F) and row.reference is not None and row.gradient is None
}


@pytest.mark.parametrize("row", HALF_ROWS.values(), ids=HALF_ROWS)
def test_float16_is_close_to_float32_on_the_same_numbers(row):
    def rounded(array):
        return array.astype(np.float16).astype(float) if array.dtype.kind == "f" else array

    row = call(row.name, *map_arrays(rounded, row.args), **map_arrays(rounded, row.kwargs)).gives(0)
    ours, theirs = Trial(row, dtype="float16"), Trial(row, torch, dtype="float32")
    found = ours.values() + ours.gradients()
    assert all(each.dtype == np.float16 for each in found if each.dtype.kind == "f")
    assert_all_close(found, theirs.values() + theirs.gradients(), 2e-2)
