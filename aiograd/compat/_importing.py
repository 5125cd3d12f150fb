"""Serving the table's modules to `import`, and their version to `importlib.metadata`."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.metadata
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from aiograd.compat import _methods, _table

# Built against PyTorch's own binary. Libraries import them if they can find them.
_COMPANIONS = ("functorch", "torchao", "torchaudio", "torchcodec", "torchvision", "triton")


def install() -> None:
    """Make `import torch` give a facade over aiograd, in this process from now on. Calling it again does nothing."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if sys.modules.get("torch") is not None:
        raise RuntimeError(
            "aiograd.compat.install: PyTorch is already imported; call install() before anything imports it, or "
            "start the program with `python -m aiograd.compat`"
        )
    _methods.add_to_classes()
    sys.modules.pop("torch", None)
    sys.modules.update(dict.fromkeys(_COMPANIONS))  # type: ignore[arg-type]
    sys.meta_path.insert(0, _Finder(_table.MODULES, _table.VERSION))


class _Facade(ModuleType):
    """A module that looks a name up in its sources, in order, when it is first used."""

    _sources: Sequence[Any]
    _children: set[str]

    def _names(self) -> set[str]:
        names = set(self._children)
        for source in self._sources:
            names.update(source if isinstance(source, dict) else _public(source))
        return names

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return sorted(each for each in self._names() if not each.startswith("_"))
        if name in self._children:
            return importlib.import_module(f"{self.__name__}.{name}")
        for source in self._sources:
            if name in (source if isinstance(source, dict) else _public(source)):
                found = source[name] if isinstance(source, dict) else getattr(sys.modules[source], name)
                return vars(self).setdefault(name, found)
        raise AttributeError(f"aiograd, standing in for PyTorch, has no {self.__name__}.{name}", name=name, obj=self)

    def __dir__(self) -> list[str]:
        return sorted(self._names())


def _public(name: str) -> list[str]:
    module = importlib.import_module(name)
    return getattr(module, "__all__", None) or [each for each in dir(module) if not each.startswith("_")]


class _Distribution(importlib.metadata.Distribution):
    """What `importlib.metadata` knows of `torch`."""

    def __init__(self, version: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nSummary: aiograd in place of PyTorch\n"

    def read_text(self, filename: str) -> str | None:
        return {"METADATA": self._text, "top_level.txt": "torch\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """First on `sys.meta_path`. Every facade is a package with no folders, so nothing of PyTorch's can be found."""

    def __init__(self, modules: dict[str, tuple[Any, ...]], version: str) -> None:
        paths = {f"torch.{path}".rstrip("."): sources for path, sources in modules.items()}
        parents = {path.rsplit(".", depth)[0]: () for path in paths for depth in range(1, path.count(".") + 1)}
        self._modules, self._version = {**parents, **paths}, version

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        spec = ModuleSpec(name, self, origin=str(Path(__file__).with_name("_table.py")), is_package=True)
        spec.has_location = True  # so that Python's own errors name a file of aiograd's
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = _Facade(spec.name)
        module._sources = self._modules[spec.name]
        module._children = {
            name for path in self._modules if (name := path.removeprefix(f"{spec.name}.")).isidentifier()
        }
        module._children.discard("torch")
        if spec.name == "torch":
            vars(module)["torch"] = module  # as in PyTorch, and libraries do write `torch.torch.Tensor`
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        return [_Distribution(self._version)] if context is None or context.name in (None, "torch") else []
