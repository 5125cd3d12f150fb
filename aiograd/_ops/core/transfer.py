"""Moving a tensor to another device."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from aiograd._graph.base import TensorBase
from aiograd._kernels.copying import copied_to
from aiograd._ops.core.declare import Op
from aiograd._values.blanks import refuse_values
from aiograd._values.devices import META, Device
from aiograd._values.memory import place

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _move_back(g: Any, source: Device) -> Any:
    return move(g, source) if isinstance(g, TensorBase) else place(g, source)  # type: ignore[arg-type]


_move = Op(
    "to",
    lambda x, source, target: copied_to(x, target),
    node="ToCopyBackward0",
    x=_move_back,
    linear=True,
    # A copy to or from a GPU waits for it, however small it is.
    cost=lambda x, source, target: math.inf if source.is_cuda or target.is_cuda else x.size,
)


def move(input: Tensor, device: Device) -> Tensor:
    if input._device is META and device is not META:
        refuse_values(f"to({str(device)!r})", input._data.shape, NotImplementedError)
    return input if input._device is device else _move.apply((input, input._device, device), device)
