"""The Gaussian over vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from aiograd._ops.core.operands import broadcast_shape, promoted_tensors
from aiograd._ops.linalg.factoring import cholesky
from aiograd._ops.linalg.matrices import identity
from aiograd._ops.linalg.solving import solve_triangular
from aiograd._tensor import Tensor
from aiograd.distributions import constraints
from aiograd.distributions._distribution import Family, parameter
from aiograd.distributions._location_scale import LOG_ROOT_TWO_PI
from aiograd.distributions._operands import as_floats, expanded
from aiograd.distributions.utils import _standard_normal


def divided(factor: Tensor, columns: Tensor) -> Tensor:
    """`inv(factor) @ columns`, for a lower triangle."""
    factor, columns = promoted_tensors("MultivariateNormal", factor, columns)
    return solve_triangular(factor, columns, upper=False)


def _inverted(factor: Tensor) -> Tensor:
    return divided(factor, expanded(identity(factor, factor.shape[-1]), factor.shape))


def _gram(matrix: Tensor) -> Tensor:
    return matrix @ matrix.mT


def squared_distance(factor: Tensor, offset: Tensor) -> Tensor:
    """Mahalanobis's. The dimensions that only `offset` has become columns, so that each factor is solved for once."""
    extra = offset.ndim + 1 - factor.ndim
    columns = offset.reshape(math.prod(offset.shape[:extra]), *offset.shape[extra:]).movedim(0, -1)
    return divided(factor, columns).square().sum(-2).movedim(-1, 0).reshape(offset.shape[:-1])


def log_determinant(factor: Tensor) -> Tensor:
    return factor.diagonal(0, -2, -1).log().sum(-1)


class MultivariateNormal(Family):
    """The Gaussian with mean `loc`, and one of a covariance, its inverse, or its lower Cholesky factor."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    has_rsample = True
    loc = parameter(event_dim=1)
    scale_tril = parameter(lambda self: self._unbroadcasted_scale_tril, event_dim=2)
    covariance_matrix = parameter(lambda self: _gram(self._unbroadcasted_scale_tril), event_dim=2)
    precision_matrix = parameter(lambda self: _gram(_inverted(self._unbroadcasted_scale_tril).mT), event_dim=2)

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        owner = type(self).__name__
        forms = {"covariance_matrix": covariance_matrix, "precision_matrix": precision_matrix, "scale_tril": scale_tril}
        given = [name for name, value in forms.items() if value is not None]
        if len(given) != 1:
            raise ValueError(f"{owner}: pass exactly one of {', '.join(forms)}; got {' and '.join(given) or 'none'}")
        (name,) = given
        loc, matrix = as_floats(owner, loc, forms[name])
        if not loc.ndim or matrix.shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError(
                f"{owner}: loc must end in a size n, and {name} in (n, n); got shapes {tuple(loc.shape)} and "
                f"{tuple(matrix.shape)}"
            )
        # The matrix that is shown must stay the one that was factored.
        matrix = matrix if name == "scale_tril" else matrix.clone()
        self._held = {"loc": loc, name: matrix}
        batch_shape = broadcast_shape(owner, loc._data.shape[:-1], matrix._data.shape[:-2])
        super().__init__(batch_shape, loc.shape[-1:], validate_args)
        if name == "precision_matrix":
            # With rows and columns reversed, a lower factor of the precision is an upper one, whose inverse we want.
            matrix = _inverted(cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT)
        self._unbroadcasted_scale_tril = cholesky(matrix) if name == "covariance_matrix" else matrix

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        result = super().expand(batch_shape, _instance)
        result._unbroadcasted_scale_tril = self._unbroadcasted_scale_tril
        return result

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return expanded(self._unbroadcasted_scale_tril.square().sum(-1), self._extended_shape())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        factor = self._unbroadcasted_scale_tril
        noise = _standard_normal(self._extended_shape(sample_shape), factor.dtype, factor.device)
        return self.loc + (noise.unsqueeze(-2) @ factor.mT).squeeze(-2)

    def log_prob(self, value: Tensor) -> Tensor:
        factor = self._unbroadcasted_scale_tril
        distance = squared_distance(factor, self._checked(value) - self.loc)
        return -0.5 * distance - log_determinant(factor) - self._event_shape[0] * LOG_ROOT_TWO_PI

    def entropy(self) -> Tensor:
        entropy = log_determinant(self._unbroadcasted_scale_tril) + self._event_shape[0] * (0.5 + LOG_ROOT_TWO_PI)
        return expanded(entropy, self._batch_shape)
