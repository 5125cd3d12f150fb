"""Dropout."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aiograd._kernels.tiles import blockwise, is_long
from aiograd._ops.core.arguments import data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.inplace import update
from aiograd._ops.core.precision import WideOp
from aiograd._ops.random import rand
from aiograd._values.dtypes import Array, float32

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _scale_survivors(x: Array, survives: Array, scale: float, *, out: Array = None) -> Array:
    if out is None and is_long(x):
        return blockwise(_scale_survivors, x, survives, scale)
    result = x * survives if out is None else np.multiply(x, survives, out)
    result *= scale
    return result


_thin: Op = WideOp("dropout", _scale_survivors, x=lambda g, survives, scale: _thin(g, survives, scale), linear=True)


def _drop(op: str, input: Tensor, p: float, training: bool, inplace: bool, shared_dims: int) -> Tensor:
    """One draw decides for all of the last `shared_dims` dimensions."""
    shape = data_of(input, op).shape
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: p is a probability, so it must be between 0 and 1, got {p}")
    if not training or p == 0:
        return input
    float_data_of(input, op)

    def thinned(x: Tensor) -> Tensor:
        draws = rand((*shape[: len(shape) - shared_dims], *(1,) * shared_dims), dtype=float32, device=x._device)
        return _thin(x, draws >= p, 1 / (1 - float(p)) if p < 1 else 0.0)

    return update(f"{op}_", input, thinned) if inplace else thinned(input)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with probability `p`, and scale the rest up to keep the mean."""
    return _drop("dropout", input, p, training, inplace, 0)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of a (batch, channels, length) or (channels, length) tensor."""
    shape = data_of(input, "dropout1d").shape
    if len(shape) not in (2, 3):
        raise RuntimeError(f"dropout1d: input must have 2 or 3 dimensions, got shape {shape}; see dropout2d")
    return _drop("dropout1d", input, p, training, inplace, 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of a (batch, channels, ...) tensor."""
    shape = data_of(input, "dropout2d").shape
    if len(shape) < 2:
        raise RuntimeError(f"dropout2d: input must have a batch and a channel dimension, got shape {shape}")
    return _drop("dropout2d", input, p, training, inplace, len(shape) - 2)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of a (batch, channels, depth, height, width) tensor, or of one sample."""
    shape = data_of(input, "dropout3d").shape
    if len(shape) not in (4, 5):
        raise RuntimeError(f"dropout3d: input must have 4 or 5 dimensions, got shape {shape}; see dropout")
    return _drop("dropout3d", input, p, training, inplace, 3)
