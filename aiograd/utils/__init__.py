"""Datasets and their loader, checkpoints, hook handles, and swapping tensors."""

from typing import TYPE_CHECKING

from aiograd._tensor.swap import swap_tensors
from aiograd._values import lazy as _lazy
from aiograd.utils import checkpoint, hooks

if TYPE_CHECKING:
    from aiograd.utils import data as data
else:
    __getattr__, __dir__ = _lazy.loading_on_use(globals(), submodules=["data"], members={})

__all__ = ["checkpoint", "hooks", "swap_tensors"]
