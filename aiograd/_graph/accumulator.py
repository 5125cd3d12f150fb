"""The node at which a leaf's gradient arrives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiograd._graph.node import Node

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class AccumulateGrad(Node):
    """Stands for a leaf in the graph. What reaches it is added to `variable.grad` when the pass commits."""

    __slots__ = ("_variable",)
    _takes_rows = True
    _variable: Tensor | None  # None once `swap_tensors` has given the leaf's identity to other data

    @property
    def variable(self) -> Tensor:
        """The leaf."""
        if self._variable is None:
            raise RuntimeError(
                "AccumulateGrad: this graph was built before swap_tensors exchanged its leaf with another tensor; "
                "run the forward pass again"
            )
        return self._variable

    def __call__(self, *grad_outputs: Tensor | None) -> Any:
        self._check_call(grad_outputs)
        if grad_outputs[0] is not None:
            self.variable.backward(grad_outputs[0])
        return ()

    def _user_code(self) -> Iterator[object]:
        yield from super()._user_code()
        state = self.variable._state
        if state is not None and state.post_accumulate_hooks is not None:
            yield from state.post_accumulate_hooks
