import operator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.ops.table import call, constant, normal

VIEW = {"view": True, "numpy": True}


def as_diagonals(x, offset):
    return np.stack([np.diag(row, offset) for row in x])


ROWS = [
    call("Tensor.view", normal(2, 3), 3, -1).gives(lambda x, *shape: np.reshape(x, shape), **VIEW, any_layout=False),
    call("Tensor.view", normal(), (1, 1)).gives(np.reshape, **VIEW),
    call("Tensor.view_as", normal(6), constant(normal(2, 3))).gives(lambda x, y: x.reshape(2, 3), view=True),
    call("Tensor.reshape_as", normal(3, 2), constant(normal(2, 3))).gives(lambda x, y: x.reshape(2, 3), view=True),
    call("reshape", normal(2, 3, 2), (4, -1)).gives(np.reshape, **VIEW),
    call("reshape", normal(0, 3), (3, 0, 2)).gives(np.reshape, **VIEW),
    call("ravel", normal(2, 3)).gives(np.ravel, **VIEW),
    call("flatten", normal(2, 3, 2), 1).gives(lambda x, start: x.reshape(2, 6), view=True),
    call("flatten", normal()).gives(np.ravel, **VIEW),
    call("unflatten", normal(2, 6), -1, (3, -1)).gives(lambda x, *_: x.reshape(2, 3, 2), view=True),
    call("squeeze", normal(1, 3, 1)).gives(np.squeeze, **VIEW),
    call("squeeze", normal(1, 3, 1), (1, 2)).gives(lambda x, dims: np.squeeze(x, 2), **VIEW),
    call("unsqueeze", normal(2, 3), -2).gives(np.expand_dims, **VIEW),
    call("permute", normal(2, 3, 4), (2, 0, -2)).gives(np.transpose, **VIEW),
    call("transpose", normal(2, 3, 4), 0, -1).gives(np.swapaxes, **VIEW),
    call("swapaxes", normal(2, 3, 4), 1, 2).gives(np.swapaxes, **VIEW),
    call("t", normal(2, 3)).gives(np.transpose, **VIEW),
    call("Tensor.T", normal(2, 3)).gives(np.transpose, **VIEW),
    call("Tensor.mT", normal(2, 3, 4)).gives(np.matrix_transpose, **VIEW),
    call("movedim", normal(2, 3, 4), (0, 1), (-1, 0)).gives(np.moveaxis, **VIEW),
    call("Tensor.expand", normal(3, 1), 2, -1, 4).gives(lambda x, *_: np.broadcast_to(x, (2, 3, 4)), **VIEW),
    call("Tensor.expand_as", normal(1), constant(normal(2, 3))).gives(lambda x, y: x + 0 * y, view=True),
    call("broadcast_to", normal(1, 3), (2, 0, 3)).gives(np.broadcast_to, **VIEW),
    call("broadcast_tensors", normal(2, 1), normal(3)).gives(np.broadcast_arrays, **VIEW),
    call("split", normal(5, 2), 2).gives(lambda x, size: np.split(x, [2, 4]), **VIEW),
    call("split", normal(2, 4), [1, 0, 3], 1).gives(lambda x, *_: np.hsplit(x, [1, 1]), **VIEW),
    call("Tensor.split", normal(3), split_size=2).gives(lambda x: (x[:2], x[2:]), view=True),
    call("Tensor.fill_diagonal_", constant(np.zeros((5, 2))), 1, wrap=True).gives(
        [[1.0, 0], [0, 1], [0, 0], [1, 0], [0, 1]], view=True
    ),
    call("chunk", normal(2, 6), 3, -1).gives(np.split, **VIEW),
    call("tensor_split", normal(7), 3).gives(np.array_split, **VIEW),
    call("tensor_split", normal(2, 5), [3, 1, 9], 1).gives(np.array_split, **VIEW),
    call("unbind", normal(2, 3), 1).gives(lambda x, dim: list(x.T), view=True),
    call("tensor_split", normal(7), np.array([2, 5])).gives(np.array_split, view=True),
    call("narrow", normal(5), 0, np.array(1), 2).gives(lambda x, *_: x[1:3], view=True),
    call("narrow", normal(2, 5), 1, -3, 2).gives(lambda x, *_: x[:, 2:4], view=True),
    call("select", normal(2, 5), 1, -2).gives(lambda x, *_: x[:, 3], view=True),
    call("diagonal", normal(3, 2, 4), 1, 0, -1).gives(np.diagonal, **VIEW),
    call("diagonal", normal(2, 3), -2).gives(np.diagonal, **VIEW),
    *(
        call("Tensor.unfold", normal(7, 2), 0, size, step).gives(
            lambda x, dim, size, step: sliding_window_view(x, size, dim)[::step], view=True
        )
        for size, step in [(3, 1), (3, 2), (2, 3), (6, 1)]
    ),
    call("as_strided", normal(2, 3), (2, 2), (1, 1), 2).gives(
        lambda x, *_: x.reshape(-1)[[[2, 3], [3, 4]]], view=True, any_layout=False
    ),
    *(
        call(f"atleast_{ndim}d", normal(), normal(2), normal(2, 3)).gives(getattr(np, f"atleast_{ndim}d"), **VIEW)
        for ndim in (1, 2, 3)
    ),
    *(
        call("meshgrid", normal(2), normal(3), normal(1), indexing=indexing).gives(
            lambda *vectors, indexing=indexing: np.meshgrid(*vectors, indexing=indexing), **VIEW
        )
        for indexing in ("ij", "xy")
    ),
    call("Tensor.contiguous", normal(2, 3)).gives(operator.pos, view=True),
    call("detach", constant(normal(2))).gives(operator.pos, view=True),
    call("clone", normal(2, 3)).gives(np.copy, numpy=True),
    call("Tensor.double", normal(2)).gives(operator.pos, view=True, keeps_dtype=False),
    call("Tensor.long", np.array([-1.5, 2.7])).gives([-1, 2]),
    call("Tensor.copy_", constant(normal(2, 3)), normal(3)).gives(lambda x, y: 0 * x + y, view=True),
    call("fill_", constant(normal(2, 3)), normal()).gives(lambda x, y: 0 * x + y, view=True),
    call("zero_", constant(normal(2))).gives([0.0, 0.0], view=True),
    call("cat", [normal(2, 1), normal(2, 0), constant(normal(2, 3)), normal(2, 2)], -1).gives(
        np.concatenate, numpy=True
    ),
    call("cat", [normal(2)]).gives(np.concatenate, numpy=True),
    call("stack", [normal(2, 3), normal(2, 3)], 1).gives(np.stack, numpy=True),
    call("stack", [normal(), normal()]).gives(np.stack, numpy=True),
    *(
        call(name, [normal(*shape), normal(*shape)]).gives(getattr(np, name), numpy=True)
        for name in ("hstack", "vstack", "dstack", "column_stack")
        for shape in [(3,), (2, 3)]
    ),
    call("block_diag", normal(2, 1), normal(2)).gives(lambda a, b: np.block([[a, np.zeros((2, 2))], [0, b]])),
    call("flip", normal(2, 3, 2), (0, -1)).gives(np.flip, numpy=True),
    call("flip", normal(2), ()).gives(np.flip, numpy=True),
    call("flipud", normal(2, 3)).gives(np.flipud, numpy=True),
    call("fliplr", normal(2, 3)).gives(np.fliplr, numpy=True),
    *(call("rot90", normal(2, 3, 2), k, (2, 1)).gives(np.rot90, numpy=True) for k in (-1, 0, 1, 2)),
    call("roll", normal(2, 3), 2).gives(np.roll, numpy=True),
    call("roll", normal(3, 4), (1, -5), (0, 1)).gives(np.roll, numpy=True),
    *(call("Tensor.repeat", normal(2, 3), counts).gives(np.tile, numpy=True) for counts in [(2, 1, 2), (1, 1), (0, 2)]),
    call("tile", normal(2, 3), (2,)).gives(np.tile, numpy=True),
    call("repeat_interleave", normal(2, 3), 2).gives(np.repeat, numpy=True),
    call("repeat_interleave", normal(2, 3), 1, 0).gives(np.repeat, numpy=True),
    call("repeat_interleave", normal(2, 3), np.array([2, 0, 1]), 1).gives(np.repeat, numpy=True),
    call("repeat_interleave", normal(2, 3), np.array(2), 1).gives(np.repeat),
    call("repeat_interleave", normal(3), np.array([2, 0, 1]), output_size=3).gives(np.repeat),
    call("repeat_interleave", np.array([2, 0, 1])).gives([0, 0, 2]),
    *(
        call(name, normal(2, 3, 4), k).gives(getattr(np, name), numpy=True)
        for name in ("tril", "triu")
        for k in (-1, 1)
    ),
    call("diag", normal(3), -1).gives(np.diag, numpy=True),
    call("diag", normal(3, 4), 1).gives(np.diag, numpy=True),
    call("diagflat", normal(2, 2), 1).gives(np.diagflat, numpy=True),
    call("diag_embed", normal(2, 3), 1).gives(as_diagonals, numpy=True),
    call("diag_embed", normal(2, 3), 1, 2, 0).gives(lambda x, k, *_: as_diagonals(x, k).transpose(2, 0, 1)),
    call("trace", normal(3, 4)).gives(np.trace, numpy=True),
]
