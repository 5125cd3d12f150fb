"""The gradient of a weight that a pass meets many times, as in a recurrent net, from a few large products.

Each use adds `left.T @ right`, whose factors have a row for each sample. With few samples, writing that product and
adding it in costs more than computing it. Stacking the rows of several uses gives their sum in one product.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from aiograd._graph.node import Edges, Node
from aiograd._kernels.blas import product, product_cost
from aiograd._kernels.blocks import host_array
from aiograd._values.dtypes import Array

# For an op whose first two arguments are multiplied: from the output's gradient and one of them, the factors of the
# other's gradient. By the position of that other one.
Factors: TypeAlias = Mapping[int, Callable[[Array, Array], tuple[Array, Array]]]

_ENOUGH_ROWS = 256  # for BLAS to run at full speed
_MOST_PER_WEIGHT = 3  # a stack's size, in sizes of its weight


class _StackedProducts:
    def __init__(self, left: Array, right: Array) -> None:
        """With room for a number of uses like this one."""
        affordable = _MOST_PER_WEIGHT * left.shape[1] * right.shape[1] // (left.size + right.size)
        room = len(left) * min(_ENOUGH_ROWS // len(left), affordable)
        self._left = host_array((room, left.shape[1]), left.dtype)
        self._right = host_array((room, right.shape[1]), right.dtype)
        self._rows = 0
        self.is_due = False

    @property
    def cost(self) -> float:
        size = self._left.shape[1] * self._right.shape[1]
        return max(product_cost(self._rows * size, self._left, self._right), size)

    def add(self, left: Array, right: Array) -> bool:
        """False if there is no room. The factors are copied, so a later write to what was saved does no harm."""
        start, end = self._rows, self._rows + len(left)
        self.is_due = end + len(left) > len(self._left)
        if end > len(self._left):
            return False
        self._left[start:end], self._right[start:end], self._rows = left, right, end
        return True

    def compute(self, by_columns: bool) -> Array:
        left, right = self._left[: self._rows], self._right[: self._rows]
        return product(right.T, left).T if by_columns else product(left.T, right)


def defer_products(
    factors: Factors, edges: Edges, kept: Any, grad: Array, totals: Mapping[Node, Array], deferred: dict[Node, Any]
) -> Edges:
    """See `Node._defer`."""
    for position, factors_of in factors.items():
        edge = edges[position]
        if edge is None or type(totals.get(edge)) is not np.ndarray or edge._out_dtype is not grad.dtype:
            continue
        left, right = factors_of(grad, kept[1 - position])
        if not left.ndim == right.ndim == 2 or (left.shape[1], right.shape[1]) != edge._out_shape:
            continue  # a batch of products
        if not 0 < 2 * len(left) <= _ENOUGH_ROWS or 2 * (left.size + right.size) > totals[edge].size:
            continue  # too many samples for it to pay
        if edge not in deferred:
            deferred[edge] = _StackedProducts(left, right)
        if deferred[edge].add(left, right):
            edges = (*edges[:position], None, *edges[position + 1 :])
    return edges
