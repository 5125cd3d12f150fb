"""What reading and writing share: the optional library, and facts of the format."""

from __future__ import annotations

import importlib
import os
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
LENGTH_BYTES = 8  # a file starts with the length of its header
CHUNK_BYTES = 1 << 22  # read or written between two checks for a cancel


def safetensors(op: str) -> Any:
    """The `safetensors` package with its NumPy side, imported on first use."""
    try:
        importlib.import_module("safetensors.numpy")
    except ImportError as error:
        raise ImportError(
            f"{op} needs the safetensors package; in aiograd's source folder, run: pip install '.[safetensors]'"
        ) from error
    return importlib.import_module("safetensors")
