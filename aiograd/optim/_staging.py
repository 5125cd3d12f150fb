"""What a block of user code would add to `.grad`s and running statistics, held back until its step is published."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from aiograd._atomic import LOCK
from aiograd._graph.base import GradHolder, TensorState, wrap
from aiograd._ops.core.inplace import is_statistic
from aiograd._tensor import Tensor
from aiograd._tensor.new_values import NewValues
from aiograd._values.interpreters import Interpreter, Write

_NOWHERE = TensorState()


class Staging(Interpreter):
    """While open, it takes some parameters' gradients in place of their `.grad`, and all updates of statistics."""

    sees_ops = False
    follows_passes = True
    shows_grads = False  # `.grad` stands for what it has taken
    block = "transaction"

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.is_open = True
        self.holders = {parameter: TensorState() for parameter in parameters}
        self.statistics: list[Write] = []

    def holder_of(self, tensor: Tensor) -> TensorState | None:
        return self.holders.get(tensor)

    def accumulation(self, proceed: Callable[[], GradHolder]) -> GradHolder:
        outer = proceed()

        def holder_of(tensor: Tensor) -> TensorState:
            if (holder := self.holder_of(tensor)) is None:
                return outer(tensor)
            if not self.is_open:
                raise RuntimeError(
                    f"backward: the {self.block} in which this pass started has ended, so its gradients have nowhere "
                    "to go; await the pass inside the block"
                )
            return holder

        return holder_of if self.is_open else outer

    def grads(self, proceed: Callable[[], GradHolder]) -> GradHolder:
        outer = proceed()
        if not self.shows_grads:
            return outer
        return lambda tensor: (self.is_open and self.holder_of(tensor)) or outer(tensor)

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        with LOCK:
            if self.is_open and is_statistic(write):
                return self.statistics.append(write)
        proceed(write)

    def close(self) -> tuple[dict[Tensor, Tensor], list[Write]]:
        with LOCK:
            self.is_open = False
            grads = {parameter: holder.grad for parameter, holder in self.holders.items() if holder.grad is not None}
            statistics, self.statistics, self.holders = self.statistics, [], dict.fromkeys(self.holders, _NOWHERE)
        return grads, statistics


def apply_statistic(write: Write, new: dict[Tensor, Tensor], values: NewValues) -> None:
    """To what `new` has for its targets, or else to their present values."""
    function, *args = write.args
    for target in write.targets:
        if target not in new:
            new[target] = wrap(values.read(target), target._device)
    new.update(zip(write.targets, function(*map(new.__getitem__, write.targets), *args)))
