import math

import numpy as np

from tests.ops.table import call, constant, integers, mask, normal, positive

inf, nan = math.inf, math.nan
TIES = np.array([[1.0, 3, 3], [2, 2, 0]])
WITH_ZEROS = np.array([[2.0, 0, 3, -1, 1.5], [0, 4, 0, 2, -2], [1, -2, 3, 0.5, 2], [0, 0, 0, 0, 0]])
WITH_NAN = np.array([[1.0, nan, 3], [2, -1, 4]])
# Shape, dim and keepdim.
CASES = [((2, 3, 2), None, False), ((2, 3, 2), -2, False), ((2, 3, 2), (0, 2), True), ((3, 0, 2), 0, False)]
REDUCTIONS = {"sum": np.sum, "mean": np.mean, "amax": np.max, "amin": np.min, "nansum": np.nansum}


def over(function, keepdims=False, **options):
    return lambda x, dim=None: function(x, dim, keepdims=keepdims, **options)


def picked(x, dim, indices):
    return np.take_along_axis(x, indices, dim), indices


def ranked(x, dim, rank):
    return tuple(each.squeeze(dim) for each in picked(x, dim, np.argsort(x, dim).take([rank], dim)))


def running(function):
    return lambda x, dim: (
        function.accumulate(x, dim),
        np.maximum.accumulate((x == function.accumulate(x, dim)) * np.arange(x.shape[dim]), dim),
    )


ROWS = [
    *(
        call(name, normal(*shape), dim, keepdim=keepdim).gives(over(function, keepdim), numpy=True)
        for name, function in REDUCTIONS.items()
        for shape, dim, keepdim in CASES
    ),
    *(call(name, normal(), 0).gives(lambda x, dim: x) for name in (*REDUCTIONS, "prod", "cumsum", "cumprod")),
    call("sum", normal(0, 3), axis=0, keepdims=True).gives(np.zeros((1, 3))),
    call("sum", mask(2, 3)).gives(np.sum),
    call("sum", normal(3), dtype=np.dtype("float64")).gives(np.sum, keeps_dtype=False),
    call("nansum", WITH_NAN, 1).gives(np.nansum, numpy=True),
    call("nanmean", WITH_NAN, 1).gives(np.nanmean, numpy=True),
    *(
        call("prod", x, *dim).gives(np.prod, numpy=True)
        for x in (normal(2, 3), WITH_ZEROS, WITH_ZEROS[:1], normal(2, 0))
        for dim in [(), (0,), (-1,)]
    ),
    call("prod", np.zeros(())).gives(0.0),
    call("prod", WITH_ZEROS.reshape(2, 2, 5), 1, keepdim=True).gives(over(np.prod, True), numpy=True),
    *(
        call(name, x, dim).gives(getattr(np, name), numpy=True)
        for name in ("cumsum", "cumprod")
        for x in (normal(3, 4), WITH_ZEROS, normal(2, 0), np.zeros((1, 1)))
        for dim in (0, -1)
    ),
    call("cumsum", mask(5), 0).gives(np.cumsum),
    *(
        row
        for name, function in {"var": np.var, "std": np.std}.items()
        for row in (
            call(name, normal(3, 4)).gives(over(function, ddof=1), numpy=True),
            call(name, normal(3, 4), False).gives(lambda x, _, function=function: function(x), numpy=True),
            call(name, normal(3, 4), 0, unbiased=False).gives(over(function), numpy=True),
            call(name, normal(3, 2, 2), (0, 2), correction=2, keepdim=True).gives(over(function, True, ddof=2)),
            call(f"{name}_mean", normal(3, 4), 1).gives(lambda x, dim, f=function: (f(x, dim, ddof=1), x.mean(dim))),
        )
    ),
    call("std", np.ones(3)).gives(0.0, gradient=lambda g, x: np.zeros(3)),
    *(
        call(name, WITH_ZEROS, *dim).gives(getattr(np, name), numpy=True)
        for name in ("all", "any")
        for dim in [(), (1,)]
    ),
    call("all", mask(0, 2), 0, keepdim=True).gives([[True, True]]),
    call("count_nonzero", WITH_ZEROS, 1).gives(np.count_nonzero, numpy=True),
    *(
        row
        for name, find in {"max": np.argmax, "min": np.argmin}.items()
        for row in (
            call(name, normal(2, 3)).gives(getattr(np, name), numpy=True),
            call(name, normal(2, 3), normal(3)).gives(getattr(np, f"{name}imum"), numpy=True),
            call(name, normal(2, 3, 2), 1).gives(lambda x, dim, find=find: ranked(x, dim, -(find is np.argmax))),
            call(name, normal(2, 3), -1, True).gives(lambda x, dim, _, f=find: picked(x, dim, f(x, dim)[:, None])),
            call(name, normal(), 0).gives(lambda x, dim: (x, 0)),
            call(name, normal(3), 0).gives(lambda x, dim, find=find: (x[find(x)], find(x))),
            call(name, normal(3, 0), 0).gives((np.zeros(0), np.zeros(0, int))),
            call(f"arg{name}", TIES).gives(find, numpy=True),
            call(f"arg{name}", TIES, 1, keepdim=True).gives(over(find, True), numpy=True),
            call(f"cum{name}", normal(2, 7), 1).gives(running(getattr(np, f"{name}imum"))),
        )
    ),
    call("max", TIES).gives(3.0, gradient=lambda g, x: g * (x == 3) / 2),
    call("max", TIES, 1).gives(([3.0, 2], [1, 0]), gradient=lambda g, *_: g[:, None] * [[0, 1, 0], [1, 0, 0]]),
    call("max", constant(WITH_NAN), 1).gives(([nan, 4], [1, 2])),
    call("amax", TIES, 1).gives([3.0, 2], gradient=lambda g, *_: g[:, None] * [[0, 0.5, 0.5], [0.5, 0.5, 0]]),
    call("amin", -TIES, 1).gives([-3.0, -2], gradient=lambda g, *_: g[:, None] * [[0, 0.5, 0.5], [0.5, 0.5, 0]]),
    call("aminmax", normal(2, 3), dim=1).gives(lambda x: (x.min(1), x.max(1))),
    call("cummax", constant([1, 1, nan, 5, nan]), 0).gives(([1, 1, nan, nan, nan], [0, 1, 2, 2, 4])),
    call("median", normal(2, 3)).gives(lambda x: np.sort(x, None)[2]),
    call("median", normal(3, 3)).gives(np.median, numpy=True),
    call("median", normal(4, 3), 0).gives(lambda x, dim: ranked(x, dim, 1)),
    call("median", constant(WITH_NAN), 1).gives(([nan, 2], [1, 0])),
    call("median", TIES).gives(2.0, gradient=lambda g, x: g * (x == 2) / 2),
    call("kthvalue", normal(2, 5), 4).gives(lambda x, k: ranked(x, 1, k - 1)),
    call("sort", normal(3, 4), 0).gives(lambda x, dim: (np.sort(x, dim), np.argsort(x, dim)), numpy=True),
    call("sort", normal()).gives(lambda x: (x, 0)),
    call("sort", normal(2, 0)).gives(lambda x: (x, x.astype(int))),
    call("sort", constant([1, nan, 1, 2]), descending=True, stable=True).gives(([nan, 2, 1, 1], [1, 3, 0, 2])),
    call("argsort", TIES, descending=True, stable=True).gives([[1, 2, 0], [0, 1, 2]]),
    call("argsort", normal(3, 2), 0).gives(np.argsort, numpy=True),
    *(
        call("topk", normal(2, length), k, 1, largest).gives(
            lambda x, k, dim, largest: picked(x, dim, np.argsort(-x if largest else x)[:, :k])
        )
        for length, k in [(5, 2), (80, 3), (4, 0)]
        for largest in (True, False)
    ),
    call("diff", normal(2, 5), 2).gives(np.diff, numpy=True),
    call("diff", normal(3, 2), 1, 0, normal(1, 2), normal(2, 2)).gives(np.diff, numpy=True),
    call("Tensor.sum_to_size", normal(2, 3, 2), 3, 1).gives(lambda x, *_: x.sum((0, 2))[:, None]),
    call("logcumsumexp", 500 * normal(2, 5), 1).gives(np.logaddexp.accumulate),
    call("logcumsumexp", np.array([-inf, -inf, 1, -inf, 2]), 0).gives(
        np.logaddexp.accumulate, differs_from_torch="it gives NaN gradients"
    ),
    call("cov", normal(2, 4)).gives(np.cov, numpy=True),
    call("corrcoef", normal(2, 4)).gives(np.corrcoef, numpy=True),
    call("diff", mask(6)).gives(np.diff),
    *(
        row
        for x in (normal(2, 4), normal(2, 4) * 1000, np.array([[0.5, -inf, 2], [-inf, -inf, 1]]))
        for row in (
            call("logsumexp", x, 1).gives(np.logaddexp.reduce, numpy=True),
            call("softmax", x, 1).gives(lambda x, dim: np.exp(x - np.logaddexp.reduce(x, dim, keepdims=True))),
            call("log_softmax", x, -1).gives(lambda x, dim: x - np.logaddexp.reduce(x, dim, keepdims=True)),
        )
    ),
    call("softmax", constant([[-inf, -inf], [0, 0]]), 1).gives([[nan, nan], [0.5, 0.5]]),
    call("logsumexp", constant([[-inf, -inf], [inf, 0]]), 1).gives([-inf, inf]),
    call("softmax", normal(0, 2), 0).gives(np.zeros((0, 2))),
    call("nonzero", WITH_ZEROS).gives(np.argwhere, numpy=True),
    call("nonzero", WITH_ZEROS, as_tuple=True).gives(np.nonzero, numpy=True),
    call("argwhere", mask(2, 3)).gives(np.argwhere),
    call("searchsorted", np.array([1.0, 2, 2, 4]), np.array([[2.0, 0], [5, 3]])).gives(np.searchsorted, numpy=True),
    call("searchsorted", np.array([[1.0, 2, 2], [0, 1, 5]]), np.array([[2.0], [9]]), right=True).gives([[3], [3]]),
    call("searchsorted", np.array([[1.0, 2, 2], [0, 1, 5]]), np.array([[2.0], [0]])).gives([[1], [0]]),
    call("searchsorted", np.array([4.0, 1, 2]), np.array([3.0]), sorter=np.array([1, 2, 0])).gives([2]),
    call("bucketize", 3 * positive(4), np.array([2.0, 3, 4])).gives(lambda x, edges: np.searchsorted(edges, x)),
    call("isin", integers(0, 5, 2, 3), np.array([1, 3])).gives(np.isin, numpy=True),
    call("unique", integers(0, 4, 2, 3)).gives(np.unique, numpy=True),
    call("unique", integers(0, 4, 7), return_inverse=True, return_counts=True).gives(
        lambda x: np.unique(x, return_inverse=True, return_counts=True)
    ),
    call("unique", np.array([[1, 2], [0, 5], [1, 2]]), return_inverse=True, dim=0).gives(([[0, 5], [1, 2]], [1, 0, 1])),
    call("bincount", integers(0, 4, 7), minlength=6).gives(lambda x: np.bincount(x, minlength=6), numpy=True),
    call("bincount", integers(0, 4, 7), normal(7)).gives(np.bincount, numpy=True),
    call("quantile", normal(3, 4), 0.3).gives(np.quantile, numpy=True),
    *(
        call("quantile", normal(2, 5), constant([0, 0.3, 0.9]), 1, keepdim=True, interpolation=how).gives(
            lambda x, q, dim, how=how: np.quantile(x, q, dim, method=how, keepdims=True), numpy=True
        )
        for how in ("linear", "lower", "higher", "nearest", "midpoint")
    ),
]
