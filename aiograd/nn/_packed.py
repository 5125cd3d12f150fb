"""`PackedSequence`: sequences of different lengths, stored step by step with no padding."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

from aiograd._ops.core.arguments import data_of
from aiograd._tensor import Tensor
from aiograd._values import dtypes


class _Fields(NamedTuple):
    """A named tuple cannot have a constructor of its own, but its subclass can."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The indices that undo these."""
    return None if permutation is None else permutation.argsort()


class PackedSequence(_Fields):
    """A batch of sequences without padding, as `pack_padded_sequence` and `pack_sequence` make it.

    Attributes:
        data: the first step of every sequence, longest first, then the second of those that have one, and so on.
        batch_sizes: how many sequences have each step.
        sorted_indices: where in the batch each of the sorted sequences came from; None if they came sorted.
        unsorted_indices: the inverse of that.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor | None = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if batch_sizes is None:
            raise AssertionError("PackedSequence: batch_sizes is missing; make one with pack_padded_sequence")
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    @property
    def is_cuda(self) -> bool:
        """Whether the data is on a GPU."""
        return self.data.is_cuda

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """With `data.to(...)` as its data. The indices follow it to its device, and `batch_sizes` stays."""
        data = self.data.to(*args, **kwargs)
        if data is self.data:
            return self
        orders = (self.sorted_indices, self.unsorted_indices)
        return type(self)(data, self.batch_sizes, *(each if each is None else each.to(data.device) for each in orders))

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        """`to("cuda:N")`."""
        return self.to(self.data.new_empty(0).cuda(device).device)

    def half(self) -> Self:
        """`to(float16)`."""
        return self.to(dtypes.float16)

    def float(self) -> Self:
        """`to(float32)`."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """`to(float64)`."""
        return self.to(dtypes.float64)

    def byte(self) -> Self:
        """`to(uint8)`."""
        return self.to(dtypes.uint8)

    def char(self) -> Self:
        """`to(int8)`."""
        return self.to(dtypes.int8)

    def short(self) -> Self:
        """`to(int16)`."""
        return self.to(dtypes.int16)

    def int(self) -> Self:
        """`to(int32)`."""
        return self.to(dtypes.int32)

    def long(self) -> Self:
        """`to(int64)`."""
        return self.to(dtypes.int64)


def checked_batch_sizes(op: str, packed: PackedSequence) -> list[int]:
    """The batch sizes, once they are known to fit the rest, which anybody may have put together."""
    if not isinstance(packed, PackedSequence):
        raise TypeError(f"{op}: expected a PackedSequence, got {type(packed).__name__}; use pack_padded_sequence")
    shape, counts = data_of(packed.data, op, "data").shape, data_of(packed.batch_sizes, op, "batch_sizes")
    sizes: list[int] = packed.batch_sizes.tolist() if counts.ndim == 1 and counts.dtype.kind in "iu" else []
    if not sizes or sizes != sorted(sizes, reverse=True) or sizes[-1] < 1 or shape[:1] != (sum(sizes),):
        raise RuntimeError(
            f"{op}: batch_sizes must be positive integers that never rise, and add up to the length of the data; "
            f"got {packed.batch_sizes} for data of shape {shape}"
        )
    for order in (packed.sorted_indices, packed.unsorted_indices):
        if order is not None and (found := data_of(order, op, "each order of indices").shape) != (sizes[0],):
            raise RuntimeError(f"{op}: {sizes[0]} packed sequences need as many indices, got shape {found}")
    return sizes
