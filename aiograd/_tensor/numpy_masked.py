"""Keeping tensors from `numpy.ma`, which ignores NumPy's protocols and would compute on `_data`, outside the graph."""

from __future__ import annotations

import sys
from typing import Any

from aiograd._tensor.numpy_dispatch import array_ufunc, has_derivative


class ArrayUfunc:
    """`Tensor.__array_ufunc__`. NumPy reads it from the class.

    A masked array reads it from the instance, and leaves an operator to the tensor only if it finds None.
    """

    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        if tensor is None:
            return array_ufunc
        is_inherited = type(tensor).__array_ufunc__ is array_ufunc  # if not, this is a call through `super()`
        return None if is_inherited else array_ufunc.__get__(tensor)


class NoMask:
    """`Tensor._mask`, which the functions and in-place operators of `numpy.ma` look for. To others it is absent."""

    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        if tensor is None:
            return self
        is_numpy_ma = sys._getframe(1).f_globals.get("__name__") == "numpy.ma.core"
        if is_numpy_ma and has_derivative(tensor) and sys._getframe(2).f_code.co_name != "_comparison":
            raise TypeError(
                f"numpy.ma: the gradient of a tensor of shape {tensor._data.shape} would be lost; "
                "use .filled(value) on the masked array, or pass tensor.detach()"
            )
        raise AttributeError(f"{type(tensor).__name__!r} object has no attribute '_mask'")
