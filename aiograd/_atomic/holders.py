"""How many others refer to an object, which tells whether its memory may be taken over.

Reference counts are a detail of the interpreter, so what a lone holder looks like is measured at import. Where the
counts make no sense, every object seems to have countless holders, and callers copy.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

_count: Callable[[object], int] = getattr(sys, "getrefcount", lambda _: 0)
_lone_item = _lone_attribute = 0.0


def other_holders(container: Any, key: object) -> float:
    """Of `container[key]`. It is named only through its holder, since a variable may or may not count as one."""
    return _count(container[key]) - _lone_item


def other_holders_of(owner: object, attribute: str) -> float:
    """The same, of an attribute."""
    return _count(getattr(owner, attribute)) - _lone_attribute


def _lone_count(measure: Callable[[], float], holder: dict[str, object]) -> float:
    alone = measure()
    holder["again"] = holder["probe"]
    shared = measure()
    del holder["again"]
    return alone if shared == alone + 1 and measure() == alone else -math.inf


_probe = SimpleNamespace(probe=object())
_lone_item = _lone_count(lambda: other_holders(vars(_probe), "probe"), vars(_probe))
_lone_attribute = _lone_count(lambda: other_holders_of(_probe, "probe"), vars(_probe))
