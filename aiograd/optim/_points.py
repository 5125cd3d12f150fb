"""Values for a list of parameters, as one point among all that they could have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from aiograd._atomic import LOCK, Version
from aiograd._graph.base import wrap
from aiograd._kernels.copying import copied
from aiograd._ops.copies import cat
from aiograd._ops.core.precision import widened
from aiograd._ops.factories import zeros_like
from aiograd._tensor import Tensor
from aiograd._tensor.ties import copied_together, tied_sets
from aiograd._values.dtypes import Array
from aiograd._values.memory import compute, current


def copy_for(tensor: Tensor, array: Array) -> Tensor:
    """Made without an op, so that no interpreter hears of it."""
    return wrap(compute(copied, array, "K"), tensor._device, None, Version())


def are_equal(a: Tensor, b: Tensor) -> bool:
    """NaN equals itself here."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class Point:
    """It has copies on memory of its own. Those of tied Parameters are tied alike, also if only one is in the list."""

    def __init__(self, parameters: Sequence[Tensor], arrays: Mapping[Tensor, Array], ties: list[list[Tensor]]) -> None:
        self.parameters, self._ties = parameters, ties
        self.values: dict[Tensor, Tensor] = {}
        for tied in ties:
            with current(tied[0]._device):
                copies, version = copied_together([arrays[each] for each in tied]), Version()
            self.values |= {each: wrap(copy, each._device, None, version) for each, copy in zip(tied, copies)}
        self.values |= {each: copy_for(each, arrays[each]) for each in parameters if each not in self.values}

    @classmethod
    def now(cls, parameters: Sequence[Tensor]) -> Point:
        with LOCK:
            ties = list(tied_sets(parameters))
            arrays = {each: each._data for tensors in (parameters, *ties) for each in tensors}
        return cls(parameters, arrays, ties)

    def copy(self) -> Point:
        return Point(self.parameters, {each: value._data for each, value in self.values.items()}, self._ties)

    def moved(self, direction: Tensor, distance: float) -> Point:
        """`direction` is a vector like that of `flat`."""
        point = self.copy()
        for each, piece in zip(self.parameters, direction.split([each.numel() for each in self.parameters])):
            value = point.values[each]
            value.add_((piece.reshape(value.shape) * distance).to(value.device, value.dtype))
        return point

    def is_finite(self) -> bool:
        return all(value.isfinite().all() for value in self.values.values())

    def flat(self, grads: Mapping[Tensor, Tensor]) -> Tensor:
        """One vector, with zeros for a parameter that has no gradient, and float32 for float16."""
        device, pieces = self.parameters[0].device, []
        for each in self.parameters:
            grad = wrap(grads[each]._data, each._device).to_dense() if each in grads else zeros_like(self.values[each])
            pieces.append(widened(grad.reshape(-1).to(device)))
        return cat(pieces)
