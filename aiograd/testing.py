"""Comparing tensors in tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from aiograd._ops.factories import as_tensor
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU, META
from aiograd._values.dtypes import float16, float32, float64

__all__ = ["assert_close"]

# Relative and absolute, as in PyTorch.
_TOLERANCES = {float16: (1e-3, 1e-5), float32: (1.3e-6, 1e-5), float64: (1e-7, 1e-7)}
_NUMBERS = (bool, int, float, np.generic)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    Both may be tensors, arrays or numbers, or sequences and mappings of them. The default tolerances go by dtype.
    """
    if (rtol is None) != (atol is None):
        raise ValueError(f"assert_close: pass both rtol and atol or neither, got rtol={rtol} and atol={atol}")
    asked = {"device": check_device, "dtype": check_dtype, "is_sparse": check_layout, "stride": check_stride}
    try:
        for where, one, other in _pairs("", actual, expected, allow_subclasses):
            for name in ("shape", *filter(asked.get, asked)):
                _check_attribute(where, name, one, other)
            _check_values(where, one, other, None if rtol is None or atol is None else (rtol, atol), equal_nan)
    except AssertionError as error:
        raise AssertionError(str(error) if msg is None else msg(str(error)) if callable(msg) else msg) from None


def _placed(preposition: str, where: str) -> str:
    """For a message: where in the containers a pair is, or nothing if it is in none."""
    return f" {preposition} {where}" if where else ""


def _pairs(where: str, actual: Any, expected: Any, allow_subclasses: bool) -> Iterator[tuple[str, Tensor, Tensor]]:
    both, kinds = (actual, expected), (type(actual), type(expected))
    if all(isinstance(each, Mapping | Sequence) and not isinstance(each, str) for each in both):
        keys = [set(each) if isinstance(each, Mapping) else range(len(each)) for each in both]
        if keys[0] != keys[1]:
            raise AssertionError(f"the items{_placed('of', where)} differ: {keys[0]} against {keys[1]}")
        for key in keys[0]:
            yield from _pairs(f"{where}[{key!r}]", actual[key], expected[key], allow_subclasses)
    elif all(isinstance(each, _NUMBERS) for each in both):
        yield where, *(as_tensor(np.asarray(each)) for each in both)  # type: ignore[misc]
    elif actual is not None or expected is not None:
        is_related = issubclass(*kinds) or issubclass(*kinds[::-1]) if allow_subclasses else kinds[0] is kinds[1]
        if not (is_related and isinstance(actual, Tensor | np.ndarray)):
            raise TypeError(
                f"assert_close: cannot compare {kinds[0].__name__} with {kinds[1].__name__}{_placed('at', where)}; "
                "pass two tensors, two arrays or two numbers"
            )
        yield where, as_tensor(actual), as_tensor(expected)


def _check_attribute(where: str, name: str, *tensors: Tensor) -> None:
    one, other = (each.stride() if name == "stride" else getattr(each, name) for each in tensors)
    if one != other:
        raise AssertionError(f"{name} differs{_placed('at', where)}: {one} against {other}")


def _check_values(where: str, one: Tensor, other: Tensor, given: tuple[float, float] | None, equal_nan: bool) -> None:
    if META in (one.device, other.device):
        return
    actual, expected = (each.detach().to_dense().to(CPU).numpy() for each in (one, other))
    rtol, atol = given or max(_TOLERANCES.get(each.dtype, (0.0, 0.0)) for each in (actual, expected))
    wide = [each.astype(float64) for each in (actual, expected)]
    is_close = np.isclose(*wide, rtol, atol, equal_nan)  # type: ignore[call-overload]
    if not (rtol or atol):  # float64 would round large integers
        is_close &= (actual == expected) | np.isnan(wide[0])
    if not is_close.all():
        with np.errstate(all="ignore"):
            distances = np.where(is_close, -1, np.abs(wide[0] - wide[1]))
        worst = tuple(map(int, np.unravel_index(distances.argmax(), distances.shape)))
        raise AssertionError(
            f"{is_close.size - is_close.sum()} of {is_close.size} elements{_placed('of', where)} are not close "
            f"(rtol={rtol}, atol={atol}); the furthest, at {worst}, is {actual[worst]} against {expected[worst]}"
        )
