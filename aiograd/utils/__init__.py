"""Checkpoints, hook handles, and swapping tensors."""

from aiograd._tensor.swap import swap_tensors
from aiograd.utils import checkpoint, hooks

__all__ = ["checkpoint", "hooks", "swap_tensors"]
