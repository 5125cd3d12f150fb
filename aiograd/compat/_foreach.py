"""`_foreach_add` and its kin: a Tensor method, for each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from aiograd import Tensor

_METHODS = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac
lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "maximum_": "clamp_min_", "minimum_": "clamp_max_"}


def _for_each(name: str, method: str) -> Callable[..., Any]:
    def function(first: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...] | None:
        if method == "pow" and not isinstance(first, Sequence):
            return tuple(first**each for each in args[0])
        args += tuple(kwargs.pop(keyword) for keyword in ("scalars", "ord") if keyword in kwargs)
        if method.startswith("addc") and len(args) == 3 and isinstance(args[-1], Tensor):
            args = (*args[:-1], args[-1].tolist())
        columns = [each if isinstance(each, Sequence) else [each] * len(first) for each in (first, *args)]
        if len({*map(len, columns)}) > 1:
            raise RuntimeError(f"{name}: the lists must be equally long, got lengths {[*map(len, columns)]}")
        results = tuple(_call(method, *row, **kwargs) for row in zip(*columns))
        return None if method.endswith("_") else results

    function.__name__ = function.__qualname__ = name
    return function


def _call(method: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if method.startswith("addc") and len(args) == 3:
        args, kwargs = args[:-1], {"value": args[-1]}
    return getattr(tensor, method)(*args, **kwargs)  # type: ignore[no-any-return]


def _group_tensors_by_device_and_dtype(lists: Sequence[Sequence[Any]], with_indices: bool = False) -> dict[Any, Any]:
    positions: dict[Any, list[int]] = {}
    for position, tensor in enumerate(lists[0]):
        positions.setdefault((tensor.device, tensor.dtype), []).append(position)
    return {
        key: ([[each[at] for at in chosen] if each else [] for each in lists], chosen if with_indices else [])
        for key, chosen in positions.items()
    }


_ALL = {name + end: name + end for name in _METHODS.split() for end in ("", "_")}
_ALL |= _RENAMED | {name: name for name in ("copy_", "max", "norm", "zero_")}
FUNCTIONS = {f"_foreach_{name}": _for_each(f"_foreach_{name}", method) for name, method in _ALL.items()}
