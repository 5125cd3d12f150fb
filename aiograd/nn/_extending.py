"""Finding what a module adds to `Module`'s own saving, loading and converting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from aiograd._graph.hooks import Hooks, RemovableHandle
from aiograd._values.routines import is_async

F = TypeVar("F", bound=Callable[..., Any])
EXTRA_STATE = "_extra_state"  # the key, after the module's path
# Each is made when it is first needed: most modules have no such hooks, and older pickles lack the tables.
HOOK_TABLES = frozenset(
    f"_{kind}_{when}hooks" for kind in ("backward", "state_dict", "load_state_dict") for when in ("", "pre_", "post_")
)
_DEFAULTS: dict[str, Callable[..., Any]] = {}


def overridable(method: F) -> F:
    _DEFAULTS[method.__name__] = method
    return method


def overrides(module: object, name: str) -> bool:
    return getattr(getattr(module, name), "__func__", None) is not _DEFAULTS[name]


def hooks_of(module: object, table: str) -> list[Callable[..., Any]]:
    return [*vars(module).get(table, ())]


def add_state_hook(op: str, module: object, table: str, hook: Callable[..., Any]) -> RemovableHandle:
    if is_async(hook):
        raise TypeError(f"{op}: nothing would await this hook; use a def")
    hooks: Hooks = vars(module).setdefault(table, Hooks())
    return hooks.add(hook, op)
