"""The opt-in limit on BLAS's threads."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from typing import Any


def blas_threads(limit: int) -> AbstractContextManager[Any]:
    """Let NumPy's BLAS use at most so many threads, in the whole process: from now on, or for a `with` block.

    Its threads wait for each other, so where other processes keep the cores busy, one is much quicker than several.
    """
    if not isinstance(limit, int) or isinstance(limit, bool) or limit < 1:
        raise ValueError(f"blas_threads: limit must be an integer of at least 1, got {limit!r}")
    try:
        threadpoolctl = importlib.import_module("threadpoolctl")
    except ImportError as error:
        raise ImportError(
            f"blas_threads needs threadpoolctl ({error}); from aiograd's folder, run: pip install '.[threads]'"
        ) from error
    return threadpoolctl.threadpool_limits(limit, "blas")  # type: ignore[no-any-return]
