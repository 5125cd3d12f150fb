"""What reading and writing share: the optional library, and facts of the format."""

from __future__ import annotations

import importlib
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
LENGTH_BYTES = 8  # a file starts with the length of its header
CHUNK_BYTES = 1 << 22  # read or written between two checks for a cancel
LONGEST_HEADER = 100_000_000  # the library refuses a longer one
_MOST_DIMENSIONS = 64  # NumPy's limit
SIZE_LIMIT = f"the limit for a tensor is {sys.maxsize} bytes"


def too_deep() -> str:
    return f"nested too deeply for Python's recursion limit of {sys.getrecursionlimit()}"


def check_shape(subject: str, name: str, shape: Sequence[int], itemsize: int) -> None:
    """A tensor that is empty or sparse can claim any shape, whatever the size of its file."""
    if len(shape) > _MOST_DIMENSIONS:
        problem = f"{len(shape)} dimensions, and the limit is {_MOST_DIMENSIONS}"
    elif math.prod(filter(None, shape)) * itemsize > sys.maxsize:
        problem = f"shape {tuple(shape)}, and {SIZE_LIMIT}, with sizes of 0 counted as 1"
    else:
        return
    raise RuntimeError(f"{subject} gives {name!r} {problem}; the file is damaged, so download or copy it again")


def safetensors(op: str) -> Any:
    """The `safetensors` package with its NumPy side, imported on first use."""
    try:
        importlib.import_module("safetensors.numpy")
    except ImportError as error:
        raise ImportError(
            f"{op} needs the safetensors package; in aiograd's source folder, run: pip install '.[safetensors]'"
        ) from error
    return importlib.import_module("safetensors")
