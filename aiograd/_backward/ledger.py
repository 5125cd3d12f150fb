"""What a pass has put off until it is known to have succeeded."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from aiograd._backward.commit import Commit
from aiograd._backward.participants import Participant
from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.base import GradHolder, state_of
from aiograd._graph.gradients import for_user
from aiograd._values.dtypes import Array
from aiograd._values.routines import Routine, UserCall


class Ledger:
    """Gradients for the commit, and the hooks, callbacks and participants that are to hear of it."""

    def __init__(self, create_graph: bool = False, holder_of: GradHolder = state_of) -> None:
        self.commit = Commit(create_graph, holder_of)
        self.callbacks: list[Callable[[], Any]] = []
        self.participants: dict[Hashable, Participant] = {}
        self._hooked_leaves: list[tuple[AccumulateGrad, Array | None]] = []

    def accumulate(self, node: AccumulateGrad, grad: Array | None) -> None:
        leaf = node.variable if node._variable is None else node._variable  # the property is only for its error
        if leaf._state is None or not leaf._state.requires_grad:  # frozen since the forward pass
            return
        if grad is not None:
            self.commit.stage(leaf, grad)
        if node._extras is not None:
            # The gradient is kept only if a hook will want it, since the commit can take over one that is not.
            self._hooked_leaves.append((node, grad if node._extras.post_hooks else None))

    def hand_over(self, other: Ledger) -> None:
        self.commit.hand_over(other.commit)
        other._hooked_leaves.extend(self._hooked_leaves)
        other.callbacks.extend(self.callbacks)
        for key, participant in self.participants.items():
            if other.participants.setdefault(key, participant) is not participant:
                other.participants[key, id(participant)] = participant
        self._hooked_leaves, self.callbacks, self.participants = [], [], {}

    def has_user_code(self) -> bool:
        """Whether `after_commit` would run any. If not, the caller must not suspend between commit and return."""
        if self.callbacks or not self._hooked_leaves:
            return bool(self.callbacks)
        return any(
            state_of(node.variable).post_accumulate_hooks or node._ensure_extras().post_hooks
            for node, _ in self._hooked_leaves
        )

    def after_commit(self) -> Routine[None]:
        called = set()  # a checkpoint can report a leaf that the outer pass reaches too
        for node, grad in self._hooked_leaves:
            leaf = node.variable
            if id(leaf) not in called:
                called.add(id(leaf))
                for hook in state_of(leaf).post_accumulate_hooks or ():
                    result = yield UserCall(hook, leaf)
                    if result is not None and result is not leaf:  # as `lambda p: p.sub_(p.grad)` returns
                        raise RuntimeError(f"post-accumulate hook {hook!r} returned a value; it must return None")
            for hook in node._ensure_extras().post_hooks:
                yield UserCall(hook, (), (for_user(grad, node._out_device),))
        for callback in self.callbacks:  # which may grow meanwhile
            yield UserCall(callback)
