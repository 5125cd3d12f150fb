"""Checks whose values only kernels see, so that they also hold under `vmap` and in a captured call."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aiograd._ops.checks import CheckingOp
from aiograd._ops.core.declare import Op
from aiograd._ops.linalg.matrices import LinAlgError, call_lapack
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Array
from aiograd._values.memory import on_host

if TYPE_CHECKING:
    from aiograd.distributions.constraints import Constraint

_MOST_SHOWN = 4


def _all_valid(valid: Array, values: Array, event_dim: int) -> Array:
    """`valid` has a dimension of size 1 for each of the event's."""
    if not valid.all():
        valid, values = np.broadcast_arrays(on_host(valid), on_host(values))
        wrong = values[~valid.all(tuple(range(-event_dim, 0)))]
        first = np.array2string(wrong[:_MOST_SHOWN], separator=", ", threshold=40).replace("\n", "")
        raise ValueError(first + (f" and {len(wrong) - _MOST_SHOWN} more" if len(wrong) > _MOST_SHOWN else ""))
    return valid.copy()


_check = CheckingOp("check", _all_valid)


def require(owner: object, name: str, value: Tensor, constraint: Constraint) -> None:
    """Raise a ValueError with the values that break the constraint, if there are any."""
    if not isinstance(value, Tensor):
        value = Tensor([value]).squeeze(0)
    value = value.detach()
    valid = constraint.check(value)
    valid = valid if isinstance(valid, Tensor) else value.new_full((), bool(valid), dtype=bool)
    event_dim = 0 if valid.shape == value.shape else max(constraint.event_dim, value.ndim - valid.ndim)
    try:
        _check(valid.reshape(*valid.shape, *(1,) * event_dim) if event_dim else valid, value, event_dim)
    except ValueError as wrong:
        raise ValueError(
            f"{type(owner).__name__}: {name} (shape {tuple(value.shape)}) must satisfy {constraint}, but holds {wrong}"
        ) from None


def _have_factors(matrices: Array) -> Array:
    try:
        factors = call_lapack("positive_definite", "has no factor", np.linalg.cholesky, matrices)
    except LinAlgError:
        if matrices.ndim == 2:
            return np.zeros_like(matrices, bool, shape=())
        return np.stack([_have_factors(each) for each in matrices])
    return (factors.diagonal(0, -2, -1) > 0).all(-1)


have_cholesky_factors = Op("positive_definite", _have_factors)
