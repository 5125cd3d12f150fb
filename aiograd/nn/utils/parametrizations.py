"""Ready-made parametrizations."""

from __future__ import annotations

from typing import TypeVar

from aiograd._ops.core.arguments import as_dim, float_data_of
from aiograd._tensor import Tensor
from aiograd.nn._module import Module
from aiograd.nn.utils.parametrize import is_parametrized, register_parametrization

__all__ = ["weight_norm"]

M = TypeVar("M", bound=Module)


class _WeightNorm(Module):
    """A weight from its lengths and its directions."""

    _former_suffixes = ("_g", "_v")  # of the two originals, in files that PyTorch's older weight_norm wrote

    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def _lengths(self, weight: Tensor) -> Tensor:
        ndim = float_data_of(weight, "weight_norm", "the weight").ndim
        if self.dim == -1:
            return weight.norm()
        kept = as_dim(self.dim, ndim, "weight_norm")
        others = [dim for dim in range(ndim) if dim != kept]
        return weight.norm(2, others, keepdim=True) if others else weight.abs()

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_v * (weight_g / self._lengths(weight_v))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return self._lengths(weight), weight


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train a weight as lengths, `original0`, and directions, `original1` (Salimans and Kingma).

    Each slice along `dim` has a length of its own. With None, or as in PyTorch with -1, the whole weight has one.
    """
    if is_parametrized(module, name):
        raise ValueError(
            f"weight_norm: {name!r} is parametrized already; apply weight_norm first, as it has two inputs"
        )
    return register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
