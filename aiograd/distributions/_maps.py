"""The transforms that compute something themselves."""

from __future__ import annotations

import math
from collections.abc import Sequence

from aiograd._ops.copies import cat
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.factories import arange
from aiograd._ops.inspecting import finfo
from aiograd._ops.linalg.factoring import cholesky
from aiograd._ops.nn.activations import logsigmoid, softplus
from aiograd._tensor import Tensor
from aiograd._tensor.values import Size
from aiograd.distributions import constraints
from aiograd.distributions._distribution import Distribution
from aiograd.distributions._operands import as_tensors, expanded
from aiograd.distributions._transform import Described, Transform, check_rank
from aiograd.distributions.utils import _sum_rightmost


class _Rising(Described):
    """A rising map of the real line."""

    domain = constraints.real
    bijective = True
    sign = 1


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


def _inside_unit_interval(y: Tensor) -> Tensor:
    limits = finfo(y.dtype)
    return y.clamp(limits.tiny, 1 - limits.eps)


class SigmoidTransform(_Rising):
    """`sigmoid(x)`, kept off 0 and 1 so that the inverse is finite."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _inside_unit_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        y = _inside_unit_interval(y)
        return y.log() - (-y).log1p()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class TanhTransform(_Rising):
    """`tanh(x)`. That rounds to 1 early, so use `cache_size=1` for the `log_prob` of a draw."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return math.log(4) + logsigmoid(2 * x) + logsigmoid(-2 * x)


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class AbsTransform(Described):
    """`abs(x)`, which has no true inverse."""

    domain = constraints.real
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class _Broadcasting(Described):
    """A bijection whose `_fields` broadcast with its input."""

    bijective = True

    def forward_shape(self, shape: Sequence[int]) -> Size:
        shapes = [tuple(getattr(getattr(self, name), "shape", ())) for name in self._fields]
        return Size(broadcast_shape(type(self).__name__, tuple(shape), *shapes))

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self.forward_shape(shape)


def _sign_of(value: Tensor | float) -> Tensor | int:
    return value.sign() if isinstance(value, Tensor) else int(value > 0) - int(value < 0)


class PowerTransform(_Broadcasting):
    """`x ** exponent`, on positive numbers."""

    domain = codomain = constraints.positive
    _fields = ("exponent",)

    def __init__(self, exponent: Tensor | float, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = as_tensors("PowerTransform", [exponent])

    @property
    def sign(self) -> Tensor | int:
        return self.exponent.sign()

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent.to(y.dtype) if y.is_floating_point() else 1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()


class AffineTransform(_Broadcasting):
    """`loc + scale * x`. The last `event_dim` dimensions count as one event."""

    _fields = ("loc", "scale", "event_dim")

    def __init__(self, loc: Tensor | float, scale: Tensor | float, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = (
            constraints.independent(constraints.real, event_dim) if event_dim else constraints.real
        )

    @property
    def sign(self) -> Tensor | int:
        return _sign_of(self.scale)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        _, scale = as_tensors("AffineTransform", [x, self.scale])
        return _sum_rightmost(expanded(scale.abs().log(), self.forward_shape(x.shape)), self.event_dim)


class SoftmaxTransform(Described):
    """`softmax(x, -1)`. It is not one to one; for a density use `StickBreakingTransform`."""

    domain = constraints.real_vector
    codomain = constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return check_rank(self, shape, 1)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return check_rank(self, shape, 1)


def _log_pieces_left(like: Tensor) -> Tensor:
    """The shift of each break that makes zeros give equal shares."""
    return arange(like.shape[-1], 0, -1, dtype=like.dtype, device=like.device).log()


class StickBreakingTransform(Described):
    """From n numbers to n + 1 shares of 1: each number breaks its share off what the earlier ones have left."""

    domain = constraints.real_vector
    codomain = constraints.simplex
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        breaks, whole = x - _log_pieces_left(x), x.new_zeros((*x.shape[:-1], 1))
        log_shares = cat([logsigmoid(breaks), whole], -1) + cat([whole, logsigmoid(-breaks).cumsum(-1)], -1)
        return log_shares.exp().clamp_min(finfo(x.dtype).tiny)

    def _inverse(self, y: Tensor) -> Tensor:
        broken = y[..., :-1]
        left = (1 - broken.cumsum(-1)).clamp_min(finfo(y.dtype).tiny)
        return broken.log() - left.log() + _log_pieces_left(broken)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (y[..., :-1].log() + logsigmoid(_log_pieces_left(x) - x)).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return Size((*check_rank(self, shape, 1)[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return Size((*check_rank(self, shape, 1)[:-1], shape[-1] - 1))


class LowerCholeskyTransform(Described):
    """The lower triangle of a matrix, with `exp` of its diagonal."""

    domain = constraints.independent(constraints.real, 2)
    codomain = constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class PositiveDefiniteTransform(Described):
    """`L @ L.mT`, where `L` is what `LowerCholeskyTransform` gives."""

    domain = constraints.independent(constraints.real, 2)
    codomain = constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(cholesky(y))


class ReshapeTransform(Described):
    """Gives the last dimensions, which are `in_shape`, the shape `out_shape`."""

    bijective = True
    _fields = ("in_shape", "out_shape")

    def __init__(self, in_shape: Sequence[int], out_shape: Sequence[int], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ValueError(f"ReshapeTransform: {tuple(in_shape)} and {tuple(out_shape)} differ in their elements")
        self.domain = constraints.independent(constraints.real, len(in_shape))
        self.codomain = constraints.independent(constraints.real, len(out_shape))

    def _batch_of(self, shape: Sequence[int], event: Size) -> Size:
        cut = len(check_rank(self, shape, len(event))) - len(event)
        if tuple(shape[cut:]) != event:
            raise ValueError(f"ReshapeTransform: shape {tuple(shape)} must end in {tuple(event)}")
        return Size(shape[:cut])

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(self._batch_of(x.shape, self.in_shape))

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self._batch_of(shape, self.in_shape) + self.out_shape

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self._batch_of(shape, self.out_shape) + self.in_shape


class CumulativeDistributionTransform(Transform):
    """The `cdf` of a distribution, as for a copula."""

    codomain = constraints.unit_interval
    bijective = True
    sign = 1

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution = distribution

    domain = property(lambda self: self.distribution.support)

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)
