"""Runs a row of the op table in a library: aiograd, or PyTorch in the parity tests."""

import numpy as np

import aiograd
from tests.ops.table import Constant, resolve


def make_tensor(library, array, requires_grad=False, strided=False):
    """Every tensor of the table is made here. A `strided` one has gaps in its memory, and its dimensions reversed."""
    array = np.asarray(array)
    tensor = library.from_numpy(np.array(np.stack([array.T, array.T], -1) if strided else array, order="C"))
    if strided:
        tensor = tensor[..., 0].permute(tuple(reversed(range(array.ndim)))).detach()
    return tensor.requires_grad_(requires_grad)


def to_array(value):
    return np.array(value.detach().cpu().clone().numpy() if hasattr(value, "detach") else value)


def map_arrays(function, value):
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_arrays(function, item) for item in value)
    return function(value) if isinstance(value, np.ndarray) else value


def flatten(result):
    return [part for item in result for part in flatten(item)] if isinstance(result, list | tuple) else [result]


def is_leaf(array):
    return array.dtype.kind == "f" and not isinstance(array, Constant)


def leaf_arrays(row):
    found = []
    map_arrays(lambda array: found.append(array) if is_leaf(array) else None, (row.args, row.kwargs))
    return found


def noise(seed, likes):
    """Signed and uneven, since a gradient of ones hides faults."""
    source = np.random.default_rng(seed)
    return [np.asarray(source.standard_normal(tuple(like.shape))) for like in likes]


class Trial:
    """One call of a row's op.

    Args:
        function: called in place of the op.
        dtype: of the float arguments.
        offsets: an array to add to each leaf.
        prepare: gets each leaf and its number, and returns what the op is given for it.
    """

    def __init__(self, row, library=aiograd, *, function=None, dtype=float, strided=False, offsets=None, prepare=None):
        self.library, self.tensors, self.leaves = library, [], []

        def convert(array):
            learns = is_leaf(array) and np.dtype(dtype).kind == "f"
            if learns and offsets is not None:
                array = np.asarray(array + offsets[len(self.leaves)])
            tensor = make_tensor(library, array.astype(dtype) if array.dtype.kind == "f" else array, learns, strided)
            if learns:
                self.leaves.append(tensor)
                tensor = tensor if prepare is None else prepare(tensor, len(self.leaves) - 1)
            self.tensors.append(tensor)
            return tensor

        args, kwargs = map_arrays(convert, (row.args, row.kwargs))
        kwargs = {key: getattr(library, v.name) if isinstance(v, np.dtype) else v for key, v in kwargs.items()}
        if row.reference is None:
            library.manual_seed(0)
        self.result = (function or resolve(library, row.name))(*args, **kwargs)
        self.outputs = flatten(self.result if row.then is None else row.then(self.result))
        self.differentiable = [output for output in self.outputs if getattr(output, "requires_grad", False)]

    def values(self):
        return [to_array(output) for output in self.outputs]

    def upstream(self):
        """A gradient for each differentiable output: 0 where that is not finite, as no loss could use it."""
        values = map(to_array, self.differentiable)
        return [np.where(np.isfinite(v), g, 0).astype(v.dtype) for v, g in zip(values, noise(1, self.differentiable))]

    def _grad(self, outputs, inputs, upstream, **options):
        found = [None] * len(inputs)
        if outputs:
            found = self.library.autograd.grad(
                outputs, inputs, upstream, retain_graph=True, allow_unused=True, **options
            )
        return [self.library.zeros_like(x) if grad is None else grad for grad, x in zip(found, inputs)]

    def gradients(self, create_graph=False):
        upstream = [make_tensor(self.library, each) for each in self.upstream()]
        return list(map(to_array, self._grad(self.differentiable, self.leaves, upstream, create_graph=create_graph)))

    def second_order(self, directions):
        """The gradient of `sum(gradients * directions)`: for the leaves, and for the upstream gradients."""
        upstream = [make_tensor(self.library, each, requires_grad=True) for each in self.upstream()]
        first = self._grad(self.differentiable, self.leaves, upstream, create_graph=True)
        live = [(grad, make_tensor(self.library, d)) for grad, d in zip(first, directions) if grad.requires_grad]
        second = self._grad([grad for grad, _ in live], self.leaves + upstream, [direction for _, direction in live])
        return list(map(to_array, second[: len(first)])), list(map(to_array, second[len(first) :]))


def assert_all_close(found, expected, tolerance, *, same_dtype=False):
    assert len(found) == len(expected)
    for one, other in zip(map(np.asarray, found), map(np.asarray, expected)):
        assert one.shape == other.shape
        assert one.dtype == other.dtype if same_dtype else one.dtype.kind == other.dtype.kind
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
