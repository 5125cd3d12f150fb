"""Ready-made parametrizations."""

from __future__ import annotations

from typing import TypeVar

from aiograd._ops.core.arguments import as_dim, float_data_of
from aiograd._ops.nn.directions import normalize
from aiograd._tensor import Tensor
from aiograd.nn._module import Module
from aiograd.nn.utils.parametrize import is_parametrized, register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)
_FIRST_STEPS = 15  # of power iteration, so that a model that is never trained has a fair estimate too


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


class _SpectralNorm(Module):
    """A weight over its largest singular value, which power iteration tracks in `_u` and `_v`."""

    def __init__(self, weight: Tensor, steps: int, dim: int, eps: float) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = steps, dim, eps
        if weight.ndim > 1:
            matrix = self._as_matrix(weight.detach())
            u, v = self._iterated(matrix, matrix.new_empty(matrix.shape[1]).normal_(), _FIRST_STEPS)
            self.register_buffer("_u", u)
            self.register_buffer("_v", v)

    def _as_matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).flatten(1)

    def _iterated(self, matrix: Tensor, v: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        for _ in range(steps):
            u = normalize(matrix @ v, dim=0, eps=self.eps)
            v = normalize(u @ matrix, dim=0, eps=self.eps)
        return u, v

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.eps)
        matrix = self._as_matrix(weight)
        u, v = self._u.clone(), self._v.clone()  # a later call writes to the buffers, maybe before this one's backward
        if self.training:
            u, v = self._iterated(matrix.detach(), v, self.n_power_iterations)
            self._u.copy_(u)
            self._v.copy_(v)
        return weight / (u @ matrix @ v)  # type: ignore[no-any-return]

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide a weight by its largest singular value (Miyato et al.). Each use while training refines the estimate.

    The rows of the matrix run along `dim`, by default that of the layer's outputs.
    """
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor):
        raise ValueError(f"spectral_norm: {type(module).__name__} has no tensor {name!r}; pass a parameter's name")
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm: n_power_iterations must be at least 1, got {n_power_iterations}")
    ndim = float_data_of(weight, "spectral_norm", "the weight").ndim
    dim = as_dim(int(getattr(module, "transposed", False) and ndim > 1) if dim is None else dim, ndim, "spectral_norm")
    return register_parametrization(module, name, _SpectralNorm(weight, n_power_iterations, dim, eps))
