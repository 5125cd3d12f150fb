"""The Kullback-Leibler divergence between two distributions, by a formula for their classes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from aiograd._tensor import Tensor
from aiograd.distributions._distribution import Distribution

__all__ = ["kl_divergence", "register_kl"]

_Formula: TypeAlias = Callable[[Any, Any], Tensor]
F = TypeVar("F", bound=_Formula)
_formulas: dict[tuple[type, type], _Formula] = {}


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[F], F]:
    """A decorator for the function that gives `kl_divergence(p, q)` for these classes and their subclasses."""
    for kind in (type_p, type_q):
        if not isinstance(kind, type) or not issubclass(kind, Distribution):
            raise TypeError(f"register_kl: expected subclasses of Distribution, got {kind!r}")

    def register(formula: F) -> F:
        _formulas[type_p, type_q] = formula
        return formula

    return register


def _formula_for(p: type, q: type) -> _Formula:
    matches = [(a, b) for a in p.__mro__ for b in q.__mro__ if (a, b) in _formulas]
    if not matches:
        raise NotImplementedError(
            f"kl_divergence: no formula from {p.__name__} to {q.__name__}; add one with register_kl, or average "
            "p.log_prob(x) - q.log_prob(x) over draws of p"
        )
    nearest_p, nearest_q = matches[0], min(matches, key=lambda pair: q.__mro__.index(pair[1]))
    if _formulas[nearest_p] is not _formulas[nearest_q]:
        warnings.warn(
            f"kl_divergence: two formulas fit {p.__name__} and {q.__name__} equally well; settle it with "
            f"register_kl({nearest_p[0].__name__}, {nearest_q[1].__name__})",
            RuntimeWarning,
            stacklevel=3,
        )
    return _formulas[nearest_p]


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over `p`, for each pair of the broadcast batches."""
    return _formula_for(type(p), type(q))(p, q)
