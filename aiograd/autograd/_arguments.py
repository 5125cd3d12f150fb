"""Reading what users pass to this package, and what their functions return."""

from __future__ import annotations

import inspect
from typing import Any


def as_tuple(result: Any) -> tuple[Any, ...]:
    """A function's outputs: a tuple is several, and anything else, a list too, is one."""
    return result if isinstance(result, tuple) else (result,)


def checked_flag(value: bool, op: str, argument: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{op}: {argument} must be True or False, got {value!r}")
    return value


def bind(
    op: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{op}: {error}; its parameters are ({', '.join(signature.parameters)})") from None
