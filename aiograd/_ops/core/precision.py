"""float16 ops that sum many terms work in float32, where NumPy is also many times faster."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiograd._graph.base import TensorBase
from aiograd._ops.core.declare import Op
from aiograd._ops.core.promotion import cast
from aiograd._values.dtypes import float16, float32

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def widened(value: Any) -> Any:
    """A float16 Tensor or array as float32; anything else as it is."""
    return cast(value, float32) if hasattr(value, "dtype") and value.dtype == float16 else value


def in_float32(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """`function(*args)`. If it would give float16, it works in float32 and only its result is rounded."""
    dtypes = [each._data.dtype for each in args if isinstance(each, TensorBase)]
    if float16 not in dtypes or any(dtype.kind == "f" and dtype != float16 for dtype in dtypes):
        return function(*args)
    return cast(function(*map(widened, args)), float16)


class WideOp(Op):
    """An op whose kernel and rules never see float16. The result has the dtype of the first argument."""

    def __call__(self, *args: Any) -> Tensor:
        if isinstance(args[0], TensorBase) and args[0]._data.itemsize != 2:
            return self._recorder(*args)  # type: ignore[no-any-return]
        if args[0].dtype != float16:
            return super().__call__(*args)
        return cast(self.apply([widened(arg) for arg in args]), float16)
