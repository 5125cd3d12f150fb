import operator

import numpy as np

from tests.ops.table import call, constant, integers, mask, normal

REPEATED = np.array([2, 0, 2, -1])
ROWS_TWICE = np.array([[0, 2], [0, 1], [0, 2]])
DISTINCT = np.array([[1, 0], [2, 2]])


def written(x, key, values, combine=None):
    result = x.copy()
    if combine is None:
        result[key] = values
    else:
        combine.at(result, key, values)
    return result


def scattered(combine=None):
    """Along dimension 0 of a matrix."""

    def reference(x, dim, index, source):
        source = source[: len(index), : index.shape[1]] if np.ndim(source) else source
        return written(x, (index, np.arange(index.shape[1])), source, combine)

    return reference


def reduced(function, include_self):
    def reference(x, dim, index, source, how):
        result = x.copy()
        for row, column in np.ndindex(x.shape):
            met = [*source[index[:, column] == row, column]]
            result[row, column] = function([*met, x[row, column]] if include_self or not met else met)
        return result

    return reference


ROWS = [
    *(
        call("Tensor.__getitem__", normal(3, 4, 2), key).gives(operator.getitem, view=True)
        for key in [-1, (1, 2, 0), np.s_[1:, ::2], np.s_[..., None, 1], np.s_[2:1]]
    ),
    *(
        call("Tensor.__getitem__", normal(3, 4, 2), key).gives(operator.getitem)
        for key in [
            REPEATED,
            (slice(None), REPEATED),
            (REPEATED[:, None], REPEATED),
            (REPEATED, REPEATED, REPEATED % 2 - 2),
            (REPEATED, slice(1, 3), np.array([0])),
            mask(3, 4),
            (..., np.array([True, False])),
            integers(0, 1, 0),
        ]
    ),
    call("index_put", normal(3, 2), (np.array([2, -3]),), normal(2)).gives(written),
    call("index_put", normal(3, 2), (mask(3, 2),), normal()).gives(written),
    call("index_put", normal(3, 3), (REPEATED, REPEATED), normal(4), accumulate=True).gives(
        lambda x, key, values: written(x, key, values, np.add)
    ),
    call("index_put_", constant(normal(3)), (np.array([1]),), normal(1)).gives(written, view=True),
    call("gather", normal(3, 2), 0, ROWS_TWICE).gives(lambda x, dim, i: np.take_along_axis(x, i, dim), numpy=True),
    call("gather", normal(4, 3), -1, ROWS_TWICE).gives(lambda x, dim, index: np.take_along_axis(x[:3], index, dim)),
    call("gather", normal(), 0, np.array([0, 0])).gives(lambda x, *_: np.full(2, x)),
    call("gather", normal(2, 3), 1, integers(0, 1, 2, 0)).gives(np.zeros((2, 0))),
    call("take_along_dim", normal(1, 3), ROWS_TWICE, 1).gives(np.take_along_axis, numpy=True),
    call("take_along_dim", normal(2, 2), ROWS_TWICE).gives(lambda x, index: np.take(x, np.ravel(index)), numpy=True),
    call("take", normal(2, 3), REPEATED.reshape(2, 2)).gives(np.take, numpy=True),
    call("scatter", normal(3, 3), 0, DISTINCT, normal(2, 2)).gives(scattered()),
    call("scatter", normal(3, 3), 0, DISTINCT, normal(3, 4)).gives(scattered()),
    call("scatter", normal(3, 2), 0, ROWS_TWICE, 1.0).gives(scattered()),
    call("scatter", normal(3, 2), 0, ROWS_TWICE, 2.0, reduce="multiply").gives(scattered(np.multiply)),
    call("scatter", normal(3, 2), 0, ROWS_TWICE, 2.0, reduce="add").gives(scattered(np.add)),
    call("scatter", normal(2), 0, integers(0, 1, 0), normal(0)).gives(lambda x, *_: x),
    call("scatter_add", normal(3, 2), 0, ROWS_TWICE, normal(3, 2)).gives(scattered(np.add)),
    call("scatter_add", normal(), 0, np.array(0), normal()).gives(lambda x, dim, index, source: x + source),
    *(
        call("scatter_reduce", normal(3, 2), 0, ROWS_TWICE, normal(3, 2), how, include_self=include_self).gives(
            reduced(getattr(np, how), include_self)
        )
        for how in ("sum", "prod", "mean", "amax", "amin")
        for include_self in (True, False)
    ),
    call("index_select", normal(2, 3), 1, REPEATED % 3).gives(lambda x, dim, i: np.take(x, i, dim), numpy=True),
    call("index_select", normal(3, 2), 0, np.array(1)).gives(lambda x, *_: x[1:2]),
    call("index_add", normal(2, 3), 1, REPEATED % 3, normal(2, 4), alpha=2).gives(
        lambda x, dim, index, source: written(x, np.s_[:, index], 2 * source, np.add)
    ),
    call("index_copy", normal(3, 2), 0, np.array([2, 0]), normal(2, 2)).gives(lambda x, _, i, y: written(x, i, y)),
    call("index_fill", normal(2, 3), 1, REPEATED, normal()).gives(lambda x, _, i, y: written(x, np.s_[:, i], y)),
    call("masked_select", normal(3), mask(4, 3)).gives(lambda x, at: np.broadcast_to(x, at.shape)[at], numpy=True),
    call("masked_select", normal(), np.array(True)).gives(lambda x, at: x[None]),
    call("masked_scatter", normal(2, 3), np.array([True, False, True]), normal(5)).gives(
        lambda x, at, source: written(x, np.s_[:, at], source[:4].reshape(2, 2))
    ),
    call("masked_scatter", normal(2, 2), np.zeros((2, 2), bool), normal(2, 3)).gives(lambda x, *_: x),
    call("Tensor.__getitem__", normal(3, 2), np.array(-1)).gives(lambda x, at: x[int(at)], view=True),
    call("take_along_dim", normal(3, 3), ROWS_TWICE - 2, 1).gives(np.take_along_axis, numpy=True),
    call("index_select", normal(3, 2), 0, np.array([2, 0], np.int32)).gives(lambda x, dim, index: x[index]),
    call("index_put", normal(3, 2), (np.array([2, 0]),), normal(1, 1, 2)).gives(
        written, differs_from_torch="it drops leading dimensions only in x[key] = values"
    ),
    *(
        call("scatter_reduce", normal(3, 2), 0, index, factors, "prod").gives(reduced(np.prod, True))
        for index, factors in [
            (ROWS_TWICE, np.array([[0.0, 2], [3, 0], [0.5, 0]])),
            (integers(0, 2, 9, 2), normal(9, 2)),
        ]
    ),
]
