"""The base class of transforms, with its cache and its inverse."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aiograd._atomic import Seen
from aiograd._tensor import Tensor
from aiograd._tensor.values import Size
from aiograd._values.mode import current_mode
from aiograd.distributions._distribution import Distribution
from aiograd.distributions.constraints import Constraint
from aiograd.nn import Module


class _Pair(NamedTuple):
    """The last input and output, and the state that they are right for."""

    x: Tensor
    y: Tensor
    seen: list[Seen]
    has_history: bool


def _tensors_in(holder: Any) -> Iterator[Tensor]:
    """Those among its attributes, and in the modules, transforms, distributions and containers there."""
    unvisited, visited = [holder], set()
    while unvisited:
        if id(value := unvisited.pop()) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple, dict):
            unvisited += value.values() if isinstance(value, dict) else value
        elif isinstance(value, Transform | Distribution | Module):
            unvisited += vars(value).values()


class Transform:
    """A map between two sets. Define `_call`, `_inverse`, `log_abs_det_jacobian`, `domain` and `codomain`.

    With `cache_size=1` it keeps its last input and output, so that the inverse of that output is exact and free.
    """

    bijective = False
    domain: Constraint
    codomain: Constraint
    _cache_size = 0
    _last: _Pair | None = None
    _inv: Callable[[], Transform | None] | None = None  # weak, or the two would form a cycle

    def __init__(self, cache_size: int = 0) -> None:
        self._start_cache(cache_size)
        super().__init__()

    def _start_cache(self, cache_size: int) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"{type(self).__name__}: cache_size must be 0 or 1, got {cache_size!r}")
        self._cache_size = cache_size

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_inv", "_last")}

    @property
    def event_dim(self) -> int:
        """How many of the last dimensions it maps together."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError(f"{self} changes the number of dimensions; use domain.event_dim or codomain.event_dim")
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        """The inverse, which shares the cache."""
        inverse = None if self._inv is None else self._inv()
        if inverse is None:
            inverse = self._inverted()
            self._inv = weakref.ref(inverse)
        return inverse

    def _inverted(self) -> Transform:
        return _InverseTransform(self)

    @property
    def sign(self) -> Tensor | int:
        """1 where a map of numbers rises, and -1 where it falls."""
        raise NotImplementedError(f"{type(self).__name__} has no sign")

    def with_cache(self, cache_size: int = 1) -> Transform:
        """The same map with that cache size."""
        if cache_size == self._cache_size:
            return self
        result = copy.copy(self)
        result._start_cache(cache_size)
        return result

    def _remembered(self, given: Tensor, side: int) -> _Pair | None:
        """Not after a write or a step, nor if it lacks a history that is now needed."""
        pair = self._last
        if pair is None or pair[side] is not given or not all(map(Seen.is_current, pair.seen)):
            return None
        if (
            current_mode().records
            and not pair.has_history
            and any(x.requires_grad for x in (given, *_tensors_in(self)))
        ):
            return None
        return pair

    def _through_cache(self, function: Callable[[Tensor], Tensor], given: Tensor, side: int) -> Tensor:
        if not self._cache_size:
            return function(given)
        if (pair := self._remembered(given, side)) is not None:
            return pair.x if side else pair.y
        seen = [*map(Seen.now, (given, *_tensors_in(self)))]
        result = function(given)
        x, y = (result, given) if side else (given, result)
        self._last = _Pair(x, y, [*seen, Seen.now(result)], current_mode().records)
        return result

    def __call__(self, x: Tensor) -> Tensor:
        return self._through_cache(self._call, x, 0)

    def _inv_call(self, y: Tensor) -> Tensor:
        return self._through_cache(self._inverse, y, 1)

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} does not define _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} does not define _inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """`log(abs(det(dy / dx)))` for each event, where `y` is the image of `x`."""
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    def forward_shape(self, shape: Sequence[int]) -> Size:
        """The shape of the output, for an input of this shape."""
        return Size(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        """The shape of the input, for an output of this shape."""
        return Size(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one is other or (one.shape == other.shape and bool((one == other).all()))
    return not isinstance(one, Tensor) and not isinstance(other, Tensor) and bool(one == other)


class Described(Transform):
    """A transform that equals another of its class if the attributes named in `_fields` are equal."""

    _fields: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and all(_same(getattr(self, x), getattr(other, x)) for x in self._fields)

    def __hash__(self) -> int:
        return hash(type(self))


class _InverseTransform(Described):
    """A transform run backward."""

    _fields = ("inv",)

    def __init__(self, transform: Transform) -> None:
        super().__init__(transform._cache_size)
        self._forward = transform

    domain = property(lambda self: self._forward.codomain)
    codomain = property(lambda self: self._forward.domain)
    bijective = property(lambda self: self._forward.bijective)

    @property
    def inv(self) -> Transform:
        return self._forward

    @property
    def sign(self) -> Tensor | int:
        return self._forward.sign

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self._forward.with_cache(cache_size).inv

    def __call__(self, x: Tensor) -> Tensor:
        return self._forward._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._forward.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self._forward.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self._forward.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{self._forward}.inv"


def check_rank(transform: Transform, shape: Sequence[int], rank: int) -> Size:
    if len(shape) < rank:
        raise ValueError(f"{type(transform).__name__}: expected {rank} or more dimensions, got shape {tuple(shape)}")
    return Size(shape)
