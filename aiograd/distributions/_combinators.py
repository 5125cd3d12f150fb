"""The transforms that are made of others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from aiograd._ops.copies import cat, stack
from aiograd._ops.factories import zeros_like
from aiograd._tensor import Tensor
from aiograd._tensor.values import Size
from aiograd.distributions import constraints
from aiograd.distributions._transform import Described, Transform, check_rank
from aiograd.distributions.constraints import Constraint
from aiograd.distributions.utils import _sum_rightmost


def _widened(constraint: Constraint, event_dim: int) -> Constraint:
    """With at least that many dimensions in an event."""
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


def _parts(owner: str, parts: Sequence[Transform], cache_size: int) -> list[Transform]:
    if not isinstance(parts, Sequence) or not all(isinstance(part, Transform) for part in parts):
        raise ValueError(f"{owner}: expected a list of transforms, got {parts!r}")
    return [part.with_cache(cache_size) if cache_size else part for part in parts]


def _last_set(steps: list[tuple[Constraint, Constraint]]) -> Constraint:
    """Where a chain of maps ends, with events as wide as any of them needs."""
    event_dim = 0
    for source, target in steps:
        event_dim = max(event_dim, source.event_dim) + target.event_dim - source.event_dim
    return _widened(steps[-1][1], event_dim) if steps else constraints.real


class ComposeTransform(Described):
    """The parts, one after the other."""

    _fields = ("parts",)

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = _parts("ComposeTransform", parts, cache_size)

    domain = property(lambda self: _last_set([(x.codomain, x.domain) for x in self.parts[::-1]]))
    codomain = property(lambda self: _last_set([(x.domain, x.codomain) for x in self.parts]))
    bijective = property(lambda self: all(part.bijective for part in self.parts))

    @property
    def sign(self) -> Tensor | int:
        signs: list[Any] = [part.sign for part in self.parts]
        return math.prod(signs)

    def _inverted(self) -> Transform:
        inverse = ComposeTransform([part.inv for part in self.parts[::-1]])
        inverse._inv = lambda: self
        return inverse

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        return ComposeTransform([part.with_cache(cache_size) for part in self.parts], cache_size)

    def __call__(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.parts:
            return zeros_like(x)
        terms, event_dim = [], self.domain.event_dim
        for at, part in enumerate(self.parts, 1):
            image = y if at == len(self.parts) else part(x)
            terms.append(_sum_rightmost(part.log_abs_det_jacobian(x, image), event_dim - part.domain.event_dim))
            x, event_dim = image, event_dim + part.codomain.event_dim - part.domain.event_dim
        return sum(terms[1:], terms[0])

    def forward_shape(self, shape: Sequence[int]) -> Size:
        for part in self.parts:
            shape = part.forward_shape(Size(shape))
        return Size(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        for part in self.parts[::-1]:
            shape = part.inverse_shape(Size(shape))
        return Size(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"


identity_transform = ComposeTransform([])


class IndependentTransform(Described):
    """Another transform, with further dimensions counted as part of the event, and summed in the Jacobian."""

    _fields = ("base_transform", "reinterpreted_batch_ndims")

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.base_transform,) = _parts("IndependentTransform", [base_transform], cache_size)
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.domain = constraints.independent(base_transform.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base_transform.codomain, reinterpreted_batch_ndims)
        self.bijective = base_transform.bijective

    @property
    def sign(self) -> Tensor | int:
        return self.base_transform.sign

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        return IndependentTransform(
            self.base_transform.with_cache(cache_size), self.reinterpreted_batch_ndims, cache_size
        )

    def __call__(self, x: Tensor) -> Tensor:
        check_rank(self, x.shape, self.domain.event_dim)
        return self.base_transform(x)

    def _inv_call(self, y: Tensor) -> Tensor:
        check_rank(self, y.shape, self.codomain.event_dim)
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _sum_rightmost(self.base_transform.log_abs_det_jacobian(x, y), self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self.base_transform.inverse_shape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_transform}, {self.reinterpreted_batch_ndims})"


class _SideBySide(Described):
    """A transform for each piece along `dim`."""

    def __init__(self, tseq: Sequence[Transform], dim: int, cache_size: int) -> None:
        super().__init__(cache_size)  # the pieces are new at each call, so no part's cache would know them
        self.transforms, self.dim = _parts(type(self).__name__, tseq, 0), dim
        self.bijective = all(each.bijective for each in self.transforms)

    def _cut(self, value: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        return self._joined([each(piece) for each, piece in zip(self.transforms, self._cut(x))], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._joined([each.inv(piece) for each, piece in zip(self.transforms, self._cut(y))], self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        event_dim = max(each.event_dim for each in self.transforms)
        terms = [
            _sum_rightmost(each.log_abs_det_jacobian(*pair), event_dim - each.event_dim)
            for each, *pair in zip(self.transforms, self._cut(x), self._cut(y))
        ]
        dim = self.dim % x.ndim - x.ndim + event_dim
        return self._joined(terms, dim) if dim < 0 else sum(terms[1:], terms[0])


class CatTransform(_SideBySide):
    """A transform for each stretch along `dim`. The stretches have `lengths`, by default 1."""

    _fields = ("transforms", "dim", "lengths")

    def __init__(
        self, tseq: Sequence[Transform], dim: int = 0, lengths: Sequence[int] | None = None, cache_size: int = 0
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.domain = domain = constraints.cat([each.domain for each in tseq], dim, lengths)
        self.codomain = constraints.cat([each.codomain for each in tseq], dim, lengths)
        self.lengths = domain.lengths

    def _cut(self, value: Tensor) -> Sequence[Tensor]:
        return value.split(self.lengths, self.dim)

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        return cat(pieces, dim)


class StackTransform(_SideBySide):
    """A transform for each index along `dim`."""

    _fields = ("transforms", "dim")

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(tseq, dim, cache_size)
        self.domain = constraints.stack([each.domain for each in tseq], dim)
        self.codomain = constraints.stack([each.codomain for each in tseq], dim)

    def _cut(self, value: Tensor) -> Sequence[Tensor]:
        if value.size(self.dim) != len(self.transforms):
            raise ValueError(
                f"StackTransform: dimension {self.dim} of shape {tuple(value.shape)} must have an index for each of "
                f"the {len(self.transforms)} transforms"
            )
        return value.unbind(self.dim)

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        return stack(pieces, dim)
