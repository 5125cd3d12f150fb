"""Names of a package that are imported on first use, which keeps `import aiograd` quick."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def loading_on_use(
    namespace: dict[str, Any], submodules: Iterable[str], members: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for the package with these globals. `members` gives the submodule of each name."""
    package, homes = namespace["__name__"], {**{name: name for name in submodules}, **members}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        namespace[name] = getattr(module, name) if name in members else module
        return namespace[name]

    def listing() -> list[str]:
        return sorted({*namespace["__all__"], *homes, *(name for name in namespace if name.startswith("__"))})

    return load, listing
