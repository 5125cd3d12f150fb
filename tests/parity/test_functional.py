"""Layers on random geometries, at sizes that are computed in pieces, and in narrow dtypes, against PyTorch."""

import itertools
import warnings

import numpy as np
import pytest
import torch

from aiograd._ops.nn import columns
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


def random_conv_transpose(source, spatial):
    groups, inputs, outputs, batch = some(source, 1, 3, 4)
    x = source.standard_normal((batch, groups * inputs, *some(source, 1, 5, spatial)))
    weight = source.standard_normal((groups * inputs, outputs, *some(source, 1, 4, spatial)))
    stride, dilation = some(source, 1, 3 if source.random() < 0.6 else 1, spatial), some(source, 1, 2, spatial)
    extra = source.integers(0, np.maximum(stride, dilation)).tolist()
    options = source.standard_normal(groups * outputs), stride, some(source, 0, 2, spatial), extra, groups, dilation
    return call(f"{F}conv_transpose{spatial}d", x, weight, *options)


def random_resizing(source, spatial):
    x = source.standard_normal((*some(source, 1, 4, 2), *some(source, 4, 9, spatial)))
    smooth = [["linear"], ["bilinear", "bicubic", "lanczos"] * 2, ["trilinear"]][spatial - 1]
    mode = str(source.choice(["nearest", "nearest-exact", "area", *smooth]))
    options = {"align_corners": source.random() < 0.5 and mode != "lanczos"} if mode in smooth else {}
    options["antialias"] = mode == "lanczos" or (mode.startswith("bi") and source.random() < 0.5)
    if source.random() < 0.5:  # PyTorch's antialiasing goes wrong at a width of 1
        return call(F + "interpolate", x, some(source, 1 + options["antialias"], 14, spatial), mode=mode, **options)
    # With other factors, PyTorch's gradient is not always that of its result.
    factors, recompute = source.choice([0.6, 1.5, 1.7, 2, 3], spatial).tolist(), source.random() < 0.5
    return call(F + "interpolate", x, None, factors, mode, recompute_scale_factor=recompute, **options)


def random_sampling(source, spatial):
    x = source.standard_normal((2, 2, *some(source, 1, 5, spatial)))
    grid = source.uniform(-4, 4, (2, *some(source, 1, 3, spatial), spatial)) * source.choice([0.3, 1])
    mode = str(source.choice(["bilinear", "nearest", "bicubic"][: 5 - spatial]))
    padding = str(source.choice(["zeros", "border", "reflection"]))
    return call(F + "grid_sample", x, grid, mode, padding, source.random() < 0.5)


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


def random_adaptive_max_pool(source, spatial):
    return call(
        f"{F}adaptive_max_pool{spatial}d", random_max_pool(source, spatial).args[0], some(source, 1, 13, spatial), True
    )


def random_pad(source, spatial):
    x = source.standard_normal((2, 2, *some(source, 5, 7, spatial)))
    mode = str(source.choice(["constant", "reflect", "replicate", "circular"]))
    return call(F + "pad", x, some(source, 0 if mode == "circular" else -2, 6, 2 * spatial), mode)


@pytest.mark.parametrize("spatial", [1, 2])
@pytest.mark.parametrize("make", [random_conv, random_max_pool, random_avg_pool, random_adaptive_pool, random_pad])
def test_random_geometries(make, spatial):
    source = np.random.default_rng(spatial)
    assert sum(compare(make(source, spatial).gives(0)) for _ in range(150)) > 40


@pytest.mark.parametrize(
    ("make", "spatial"),
    [
        *((make, 3) for make in (random_conv, random_max_pool, random_adaptive_pool)),
        *itertools.product([random_conv_transpose, random_adaptive_max_pool, random_resizing], [1, 2, 3]),
        *((random_sampling, spatial) for spatial in (2, 3)),
    ],
)
def test_random_geometries_of_volumes_and_resizing(make, spatial, monkeypatch):
    monkeypatch.setattr(columns, "_LARGE_TAP", 0)
    source = np.random.default_rng(spatial)
    assert sum(compare(make(source, spatial).gives(0)) for _ in range(80)) > 15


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
        call(F + "conv2d", normal(2, 8, 256, 256), normal(4, 8, 3, 3), None, 2, 1),
        call(F + "conv3d", normal(2, 16, 16, 16, 32), normal(8, 8, 3, 3, 3), normal(8), 1, 1, 1, 2),
        call(F + "conv3d", normal(2, 6, 30, 30, 30), normal(4, 6, 3, 3, 3)),
        call(F + "conv_transpose2d", normal(3, 8, 64, 64), normal(8, 8, 4, 4), normal(8), 2, 1),
        call(F + "pdist", normal(200, 3)),
        call(F + "unfold", normal(2, 1, 300, 300), 3, 1, 1),
        call(F + "interpolate", normal(2, 3, 150, 130), None, 2, "bilinear"),
        call(F + "interpolate", normal(2, 3, 150, 130), (200, 77)),
        call(F + "interpolate", normal(1, 3, 400, 300), (3, 90), None, "bicubic", antialias=True),
        call(F + "interpolate", normal(1, 2, 70_000), None, 2, "linear"),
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
