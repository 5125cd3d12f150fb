"""Checkpoints, and swapping tensors."""

from aiograd._tensor.swap import swap_tensors
from aiograd.utils import checkpoint

__all__ = ["checkpoint", "swap_tensors"]
