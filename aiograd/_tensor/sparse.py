"""The methods of a row-sparse gradient, from `Embedding(sparse=True)` or `EmbeddingBag(sparse=True)`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aiograd._graph.base import TensorBase, memory_of, requires_grad, values_of, wrap
from aiograd._kernels.row_sparse import RowSparse
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class Sparse(TensorBase):
    """A sparse tensor has no history, and only its first dimension is sparse."""

    __slots__ = ()

    @property
    def is_sparse(self) -> bool:
        """Whether this is a gradient that holds only some of its rows."""
        return type(self._data) is RowSparse

    def _as_sparse(self, op: str, *, coalesced: bool = False) -> RowSparse:
        array = values_of(self)
        if type(array) is not RowSparse:
            raise RuntimeError(f"{op}: this tensor of shape {array.shape} is dense; check .is_sparse first")
        if coalesced and not array.is_coalesced:
            raise RuntimeError(f"{op}: a row may be listed several times in this tensor; call .coalesce() first")
        return array

    def _with_no_history(self, op: str) -> RowSparse:
        array = self._as_sparse(op)
        if current_mode().records and requires_grad(self):
            raise RuntimeError(
                f"{op}: this sparse tensor requires grad, and no gradient flows through one; "
                "call .to_dense() on the sparse operand before computing with it, or use .detach()"
            )
        return array

    def is_coalesced(self) -> bool:
        """Whether a sparse tensor is known to list its rows in order, each once."""
        return self._as_sparse("is_coalesced").is_coalesced  # type: ignore[no-any-return]

    def coalesce(self: Tensor) -> Tensor:  # type: ignore[misc]
        """The sparse tensor with its rows in order, and the values of each added up."""
        array = self._with_no_history("coalesce")
        return self if array.is_coalesced else wrap(array.coalesced(), self._device)

    def indices(self) -> Tensor:
        """The rows of a coalesced tensor, with shape (1, rows)."""
        self._as_sparse("indices", coalesced=True)
        return self._indices()

    def values(self) -> Tensor:
        """The values at those rows, on the tensor's own memory."""
        self._as_sparse("values", coalesced=True)
        return self._values()

    def _indices(self) -> Tensor:
        return wrap(self._as_sparse("_indices").rows[None].copy(), self._device)

    def _values(self) -> Tensor:
        return wrap(self._with_no_history("values").values, self._device, None, memory_of(self)[1])

    def _nnz(self) -> int:
        return len(self._as_sparse("_nnz").rows)

    def to_dense(self: Tensor) -> Tensor:  # type: ignore[misc]
        """A sparse tensor with all its zeros; any other as it is."""
        return wrap(self._with_no_history("to_dense").to_dense(), self._device) if self.is_sparse else self
