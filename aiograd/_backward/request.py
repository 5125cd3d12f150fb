"""What a pass is asked to do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from aiograd._atomic import INFERENCE, Version
from aiograd._backward.ledger import Ledger

if TYPE_CHECKING:
    from aiograd._graph.node import Node
    from aiograd._tensor import Tensor


class Request:
    """A checked call of `backward` or `grad`.

    Args:
        make_result: for `grad`. It turns the gradients of `inputs` into the call's result, and may refuse.
    """

    # If set, the pass does not commit but leaves that to this ledger's owner. Its result is then the gradients of
    # the `withheld` leaves, which are not handed over.
    hand_over_to: Ledger | None = None
    withheld: Sequence[Tensor] = ()
    prepared: Ledger | None = None  # if set, only the commit of this is left, which nothing may refuse

    def __init__(
        self,
        op: str,
        roots: list[Node],
        grads: list[Tensor | None],
        inputs: Sequence[Node] | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
        priority: float = 0,
        make_result: Callable[[list[Tensor | None]], Any] | None = None,
    ) -> None:
        self.op = op
        self.roots = roots
        self.grads = grads
        self.given: dict[Version, int] = {}  # for each of `grads`, how many writes to it had ended at the call
        for grad in grads:
            if grad is not None and grad._writes is not INFERENCE:
                self.given[grad._writes] = grad._writes.ended
        self.inputs = inputs
        self.retain_graph = retain_graph
        self.create_graph = create_graph
        self.priority = priority
        self.make_result = make_result
        self.accumulates = make_result is None  # into `.grad`, as opposed to returning the gradients
