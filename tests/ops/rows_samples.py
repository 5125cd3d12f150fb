"""Cutting, pasting and choosing, and statistics and calculus on samples."""

import itertools

import numpy as np

from tests.ops.table import call, constant, normal, positive

nan = np.nan
WITH_NAN = np.array([[3.0, nan, 1.0, 2.5], [nan, 0.5, nan, 4.0]])
COORDINATES = np.array([0.0, 1.0, 2.5, 4.5])


def pasted(key):
    def reference(x, src, *_):
        x[key] = src
        return x

    return reference


def put(x, index, source, accumulate=False):
    flat = x.reshape(-1)
    np.add.at(flat, index, source) if accumulate else np.put(flat, index, source)
    return x


def columns_reduced(x, dim, index, source, reduce):
    if reduce == "prod":
        np.multiply.at(x.T, index, source.T)
    else:
        x[:, 0], x[:, 2] = source[:, 1], source[:, ::2].mean(1)
    return x


def renormed(x, p, dim, maxnorm):
    norms = np.linalg.norm(x, p, 1, True)
    return x * np.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


ROWS = [
    call("hsplit", normal(2, 4), 2).gives(np.hsplit, view=True),
    call("vsplit", normal(3, 2), [1]).gives(np.vsplit, view=True),
    call("dsplit", normal(1, 2, 2), 2).gives(np.dsplit, view=True),
    call("split_with_sizes", normal(2, 3), [1, 2], -1).gives(lambda x, *_: np.hsplit(x, [1]), view=True),
    call("diagonal_scatter", normal(2, 3), normal(2), 1).gives(pasted(([0, 1], [1, 2]))),
    call("select_scatter", normal(2, 3), normal(2), -1, -2).gives(pasted((..., 1))),
    call("slice_scatter", normal(2, 4), normal(2, 2), 1, 1, None, 2).gives(pasted((..., slice(1, None, 2)))),
    call("put", normal(2, 3), np.array([4, -1]), normal(2)).gives(put),
    call("put", normal(2, 3), np.array([4, 4]), normal(2), True).gives(put),
    call("index_reduce", normal(2, 3), 1, np.array([2, 0, 2]), normal(2, 3), "prod").gives(columns_reduced),
    call("index_reduce", normal(2, 3), -1, np.array([2, 0, 2]), normal(2, 3), "mean", include_self=False).gives(
        columns_reduced
    ),
    call("cartesian_prod", normal(2), normal(3)).gives(lambda *x: np.array([*itertools.product(*x)])),
    call("combinations", normal(4), 3).gives(lambda x, r: np.array([*itertools.combinations(x, r)])),
    call("combinations", normal(3), 2, True).gives(
        lambda x, r, _: np.array([*itertools.combinations_with_replacement(x, r)])
    ),
    call("renorm", np.array([[3.0, -4.0], [0.1, 0.2]]), 3, 0, 1.5).gives(renormed),
    call("mode", normal(3)).gives(lambda x: (x.min(), x.argmin())),
    call("mode", np.array([[2, 1], [1, 3], [2, 3], [1, 0]]), 0, True).gives(([[1, 3]], [[3, 2]])),
    call("nanmedian", WITH_NAN).gives(2.5),
    call("nanmedian", WITH_NAN, 1).gives(([2.5, 0.5], [3, 1])),
    call("nanquantile", constant(WITH_NAN), 0.3, 1).gives(np.nanquantile),
    call("nanquantile", normal(2, 3), np.array([0.2, 0.7]), 1).gives(np.nanquantile, keeps_dtype=False),
    call("cov", normal(2, 3), fweights=np.array([1, 3, 2]), aweights=np.array([0.5, 1, 2])).gives(
        lambda x: np.cov(x, fweights=[1, 3, 2], aweights=[0.5, 1, 2])
    ),
    call("gradient", normal(4), spacing=0.5).gives(lambda x: [np.gradient(x, 0.5)]),
    call("gradient", constant(normal(2, 3))).gives(np.gradient),
    call("gradient", normal(2, 4), spacing=[COORDINATES], dim=1, edge_order=2).gives(
        lambda x: np.gradient(x, COORDINATES, axis=1, edge_order=2)
    ),
    call("trapezoid", normal(2, 3), positive(3)).gives(np.trapezoid),
    call("cumulative_trapezoid", positive(3, 2), dx=0.5, dim=0).gives(lambda y: np.cumsum(y[1:] + y[:-1], 0) / 4),
]
