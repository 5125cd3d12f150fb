"""Batches of sequences of different lengths: as a list, padded to one length, or packed for a recurrent layer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from aiograd._ops.copies import cat
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._ops.factories import tensor
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Array, int64
from aiograd.nn._packed import PackedSequence, checked_batch_sizes, invert_permutation

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def _checked_lengths(op: str, padded: Tensor, lengths: Any, batch_first: bool, least: int) -> Array:
    shape = data_of(padded, op).shape
    if len(shape) < 2:
        raise IndexError(f"{op}: the input needs a dimension for time and one for the batch, got shape {shape}")
    steps, batch = (shape[1], shape[0]) if batch_first else shape[:2]
    given = np.array((lengths if isinstance(lengths, Tensor) else tensor(lengths)).tolist())
    if given.shape != (batch,):
        raise RuntimeError(
            f"{op}: with batch_first={batch_first}, shape {shape} holds {batch} sequences, "
            f"but the lengths have shape {given.shape}; give one for each"
        )
    if not ((least <= given) & (given <= steps) & (given == given.round())).all():
        raise RuntimeError(f"{op}: each length must be a whole number from {least} to {steps}, got {given}")
    return given.astype(int64)


def _runs(counts: Array) -> tuple[Array, Array]:
    """For runs of these lengths, laid end to end: each element's run, and its place in that."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def _above(counts: Array) -> Array:
    """How many counts exceed 0, 1, 2 and so on. It turns lengths into batch sizes, and those back."""
    return len(counts) - np.bincount(counts).cumsum()[:-1]


def _index(like: Tensor, steps: Array, members: Array, batch_first: bool) -> tuple[Tensor, ...]:
    return tuple(tensor(part, device=like.device) for part in ((members, steps) if batch_first else (steps, members)))


def _padded(rows: Tensor, index: tuple[Tensor, ...], length: int, batch: int, batch_first: bool, fill: float) -> Tensor:
    sizes = (batch, length) if batch_first else (length, batch)
    return rows.new_full((*sizes, *rows.shape[1:]), fill).index_put(index, rows)


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack the first `lengths` steps of a batch of shape (length, batch, ...), or (batch, length, ...).

    The longest must come first, unless `enforce_sorted` is False.
    """
    op = "pack_padded_sequence"
    counts = _checked_lengths(op, input, lengths, batch_first, least=1)
    if not len(counts):
        raise RuntimeError(f"{op}: there is no sequence in shape {tuple(input.shape)}; pass at least one")
    if enforce_sorted and (counts[1:] > counts[:-1]).any():
        raise RuntimeError(
            f"{op}: the lengths {counts} are not sorted with the longest first; pass enforce_sorted=False"
        )
    order, batch_sizes = np.argsort(-counts, kind="stable"), _above(counts)
    steps, ranks = _runs(batch_sizes)
    data = input[_index(input, steps, order[ranks], batch_first)]
    return PackedSequence(data, tensor(batch_sizes), None if enforce_sorted else tensor(order, device=input.device))


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Undo `pack_padded_sequence`: the batch in its first order, padded to `total_length`, and the lengths."""
    op = "pad_packed_sequence"
    batch_sizes = np.array(checked_batch_sizes(op, sequence))
    length = len(batch_sizes) if total_length is None else as_int(total_length, op, "total_length")
    if length < len(batch_sizes):
        raise ValueError(f"{op}: total_length must be at least the longest length, {len(batch_sizes)}; got {length}")
    (steps, members), lengths = _runs(batch_sizes), _above(batch_sizes)
    if sequence.unsorted_indices is not None:
        ranks = np.array(sequence.unsorted_indices.tolist())
        members, lengths = ranks.argsort()[members], lengths[ranks]
    index = _index(sequence.data, steps, members, batch_first)
    return _padded(sequence.data, index, length, len(lengths), batch_first, padding_value), tensor(lengths)


def _listed(op: str, sequences: Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(sequences, Iterable):
        raise RuntimeError(f"{op}: expected a list of tensors, got {type(sequences).__name__}")
    if not (listed := list(sequences)):
        raise RuntimeError(f"{op}: the list of sequences is empty; pass at least one")
    first = listed[0]
    for each in listed:
        if not data_of(each, op, "each sequence").ndim or each.shape[1:] != first.shape[1:]:
            raise RuntimeError(
                f"{op}: sequences need a first dimension, and may differ in no other; "
                f"got shapes {tuple(first.shape)} and {tuple(each.shape)}"
            )
        if each.requires_grad and not first.is_floating_point():
            raise RuntimeError(f"{op}: all take the first dtype, {first.dtype}, which has no gradient; use .float()")
    return [each.to(first.device, first.dtype) for each in listed]


def pad_sequence(
    sequences: Tensor | Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors of shape (length, ...), each padded to the longest, with the dtype of the first."""
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"pad_sequence: padding_side is 'left' or 'right', got {padding_side!r}")
    listed = _listed("pad_sequence", sequences)
    lengths = np.array([len(each) for each in listed])
    (members, steps), longest, rows = _runs(lengths), int(lengths.max()), cat(listed)
    if padding_side == "left":
        steps += (longest - lengths)[members]
    return _padded(rows, _index(rows, steps, members, batch_first), longest, len(listed), batch_first, padding_value)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    """Undo `pad_sequence`: a copy of the first `lengths` steps of each sequence."""
    counts = _checked_lengths("unpad_sequence", padded_sequences, lengths, batch_first, least=0)
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    return [each[:count].clone() for each, count in zip(sequences, counts.tolist())]


def pack_sequence(sequences: Iterable[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack tensors of shape (length, ...). The longest must come first, unless `enforce_sorted` is False."""
    listed = _listed("pack_sequence", sequences)
    return pack_padded_sequence(pad_sequence(listed), [len(each) for each in listed], enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undo `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences, batch_first=True), batch_first=True)
