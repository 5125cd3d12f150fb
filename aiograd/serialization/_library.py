"""What reading and writing share: the optional library, and the path argument."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def safetensors(op: str) -> Any:
    """The `safetensors` package with its NumPy side, imported on first use."""
    try:
        importlib.import_module("safetensors.numpy")
    except ImportError as error:
        raise ImportError(
            f"{op} needs the safetensors package; in aiograd's source folder, run: pip install '.[safetensors]'"
        ) from error
    return importlib.import_module("safetensors")


def as_path(op: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{op}: f must be the path of a file, got a {type(path).__name__}")
    return Path(path)
