"""The one seam: whatever must see or change what a task computes is an interpreter on its mode's stack.

Each kind of event is a method. It gets `proceed`, which hands the event to the interpreters beneath and at last
carries it out; the newest interpreter comes first. With an empty stack no event is made at all.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    import inspect

    import numpy as np

    from aiograd._atomic import Version
    from aiograd._graph.base import GradHolder
    from aiograd._ops.core.declare import OpCall
    from aiograd._tensor import Tensor
    from aiograd.autograd._function_call import FunctionCall
    from aiograd.library import CustomOp

T = TypeVar("T")
Memory: TypeAlias = "tuple[Array, Version]"
Sampler: TypeAlias = "Callable[[np.random.Generator], T]"


class Write:
    """A change of some tensors in place. `perform(write)` makes it, to whichever tensors are `targets` by then."""

    __slots__ = ("args", "counted", "op", "perform", "result", "targets")

    def __init__(self, op: str, targets: Sequence[Tensor], perform: Callable[..., object], *args: Any) -> None:
        self.op = op
        self.targets = targets
        self.perform = perform
        self.args = args  # for `perform`, after the write itself
        self.counted: list[Version] = []  # afterwards: the memory written to; none if the targets got other memory
        self.result: Tensor | None = None  # afterwards: the new values, if ops computed them

    def carry_out(self) -> None:
        self.perform(self, *self.args)


class Interpreter:
    """Lets every event pass. A subclass overrides those that it cares about."""

    # It attaches something to tensors that ops must carry along, so writes and gradients are computed by ops too.
    transforms = False
    sees_ops = True  # if none on the stack does, ops keep their fast path
    replaced: Container[int] | None = None  # at the bottom: it sees only the ops on tensors that have these ids
    follows_passes = False  # it stays on the stack inside a backward pass that is started under it

    def operand(self, proceed: Callable[[Tensor], Memory], tensor: Tensor) -> Memory:
        """Which memory a tensor stands for. Any other event that uses the tensor asks this, once."""
        return proceed(tensor)

    def op(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        """A built-in op. Proceeding fills in the call's outputs."""
        proceed(call)

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        proceed(write)

    def draw(self, proceed: Callable[..., T], source: np.random.Generator, sample: Sampler[T]) -> T:
        """Random numbers. No other draw from `source` comes in between."""
        return proceed(source, sample)

    def function(self, proceed: Callable[[FunctionCall], None], call: FunctionCall) -> None:
        """A custom Function is about to run. The call says in what mode, and who is to see its outputs."""
        proceed(call)

    def custom_op(self, proceed: Callable[..., T], op: CustomOp, arguments: inspect.BoundArguments) -> T:
        return proceed(op, arguments)

    def read(self, proceed: Callable[[Tensor], Array], tensor: Tensor) -> Array:
        """Values leave for Python or NumPy."""
        return proceed(tensor)

    def accumulation(self, proceed: Callable[[], GradHolder]) -> GradHolder:
        """A pass starts, and asks where to add each leaf's gradient."""
        return proceed()

    def grads(self, proceed: Callable[[], GradHolder]) -> GradHolder:
        """The task is about to read, assign or clear `.grad`s, and asks where they are."""
        return proceed()

    def made(self, tensor: Tensor, array: Array) -> None:
        """A tensor has been made from values that no op computed, such as a list's or a draw's."""

    def module(self, module: object) -> None:
        """A module is about to be called."""

    def effect(self, what: str) -> None:
        """The task is about to use or change state that no other event shows. `what` starts with a verb."""

    def carries(self, tensor: Tensor) -> bool:
        """Whether it has attached something to the tensor."""
        return False

    def hides(self, value: object) -> bool:
        """Whether the value is a stand-in of its own, for which it has another tensor with the values and history."""
        return False

    def differentiates(self, tensor: Tensor, *, in_reverse: bool) -> bool:
        """Whether it follows the derivative of a stand-in; with `in_reverse`, only by reverse mode."""
        return False

    def shown(self, tensor: Tensor) -> str:
        """The `repr` of a tensor that it hides."""
        raise NotImplementedError

    def function_on_stand_ins(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Apply a custom Function to arguments of which it hides some."""
        raise NotImplementedError

    def copied(self, source: Tensor, stand_in: Tensor) -> None:
        """A new tensor takes the place of `source`, and needs what is attached to that."""
