"""The user's handle: data, history, methods and NumPy's protocols."""

from aiograd._tensor.tensor import Tensor

__all__ = ["Tensor"]
