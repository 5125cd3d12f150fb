"""The two ways to try the points of a search: on the weights themselves, or where only the closure sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from threading import get_ident
from typing import Any

from aiograd._atomic import LOCK, Before, attempts, publish, witnesses
from aiograd._backward import Commit
from aiograd._graph.base import TensorState, own_memory, wrap
from aiograd._graph.snapshot import Snapshot, current_snapshot
from aiograd._ops.core.inplace import check_writable, is_statistic, overwrite_together
from aiograd._scheduler import LoopDriver, Phases, Work
from aiograd._tensor import Tensor
from aiograd._tensor.grads import current_grads
from aiograd._tensor.new_values import NewValues
from aiograd._values.interpreters import Write
from aiograd._values.interrupt import uninterrupted
from aiograd._values.mode import change_mode, current_mode
from aiograd._values.quiet import quiet
from aiograd._values.routines import HEAVY, Routine, UserCall, abandon, place_for, run_here
from aiograd.autograd.grad_mode import enable_grad
from aiograd.optim._points import Point, are_equal, copy_for
from aiograd.optim._search import Outcome, Search
from aiograd.optim._staging import Staging, apply_statistic
from aiograd.optim._update import Algorithm

Closure = Callable[[], Any]


class InPlaceSearch:
    """It writes each point into the parameters. As a witness, it learns of the steps of other threads."""

    def __init__(self, op: str, optimizer: Algorithm, closure: Closure) -> None:
        if current_snapshot() is not None:
            raise RuntimeError(
                f"{op}: inside a snapshot or a transaction the closure would not see the points that are tried; "
                "call it outside the block, or use step_async"
            )
        self._search, self._closure = Search(op, optimizer), closure
        self._thread, self._is_overtaken, self._has_landed = get_ident(), False, False
        for parameter in self._search.parameters:
            check_writable(op, parameter, records=False)

    def note(self, changes: Mapping[int, Before]) -> None:
        if get_ident() != self._thread:
            self._is_overtaken |= any(id(each) in changes for each in self._search.parameters)

    def needs_whole(self, tensor: Tensor) -> bool:
        return False

    def run(self) -> Any:
        """What the closure first returned."""
        search = self._search
        try:
            witnesses.add(self)
            self._try(Point.now(search.parameters))
        finally:
            witnesses.discard(self)
        return search.first_loss

    def _try(self, start: Point) -> None:
        try:
            end = self._drive(self._search.run(start, self._evaluating))
            with uninterrupted(), LOCK:
                actions = self._search.actions()
                self._write(end)
                publish([*actions, (setattr, self, "_has_landed", True)])
        except BaseException:
            with LOCK:
                if not (self._is_overtaken or self._has_landed):
                    self._write(start)
            raise

    def _drive(self, routine: Routine[Point]) -> Point:
        """The search's own ops run apart from this task's modes, and the closure in them."""
        result = None
        while True:
            try:
                wish = quiet().run(routine.send, result)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            result = wish.function(*wish.args) if isinstance(wish, UserCall) else None

    def _evaluating(self, point: Point) -> Routine[Outcome]:
        returned, grads = yield UserCall(self._call_at, point)
        return Outcome(returned, grads, Point.now(point.parameters))

    def _call_at(self, point: Point) -> tuple[Any, dict[Tensor, Tensor]]:
        if self._search.first_loss is not None:  # the first point is where the weights are
            self._write(point)
        with enable_grad():
            returned = self._closure()
        if hasattr(returned, "__await__"):
            abandon(returned)
            raise TypeError(f"{self._search.op}: the closure is async; use `await optimizer.step_async(closure)`")
        return returned, current_grads(point.parameters)

    def _write(self, point: Point) -> None:
        op, parameters = self._search.op, point.parameters
        with LOCK:
            if self._is_overtaken:
                raise RuntimeError(
                    f"{op}: another thread stepped or loaded the parameters while a point was being tried on them, "
                    "and they are as it left them; beside other writers use step_async, which tries points in private"
                )
            overwrite_together(op, parameters, [point.values[each]._data for each in parameters])


class _Private:
    """What the closure has in place of shared state, from its first call to its last.

    Attributes:
        values: for the parameters, and for the buffers of the modules that it has called.
        originals: what those were at first.
        holders: of the gradients of tensors that are not the optimizer's.
    """

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.values: dict[Tensor, Tensor] = {}
        self.originals: dict[Tensor, Tensor] = {}
        self.holders: dict[Tensor, TensorState] = {}
        self.statistics: list[Write] = []
        self.modules: dict[int, object] = {}

    def stand_in(self, tensor: Tensor, value: Tensor) -> None:
        self.values[tensor] = value
        self.snapshot.show(tensor, own_memory(value))

    def clear(self) -> None:
        """A task that the closure has started may keep this for long."""
        self.snapshot.close()
        for each in self.values, self.originals, self.holders, self.statistics, self.modules:
            each.clear()


class _Trial(Staging):
    """One call of the closure. It has `.grad`s of its own, and its writes go to the private values."""

    shows_grads = True
    block = "call of the closure"

    def __init__(self, parameters: list[Tensor], private: _Private) -> None:
        super().__init__(parameters)
        self._private = private

    def holder_of(self, tensor: Tensor) -> TensorState | None:
        if not self.is_open:
            return TensorState()  # which makes a late pass raise
        return self.holders.get(tensor) or self._private.holders.setdefault(tensor, TensorState())

    def module(self, module: Any) -> None:
        private = self._private
        if self.is_open and id(module) not in private.modules:
            private.modules.update({id(each): each for each in module.modules()})
            for buffer in module.buffers():
                if buffer not in private.values:
                    array = private.snapshot.operand(own_memory, buffer)[0]
                    original, value = copy_for(buffer, array), copy_for(buffer, array)
                    with LOCK:  # two threads of the closure may both be here
                        if self.is_open and private.originals.setdefault(buffer, original) is original:
                            private.stand_in(buffer, value)

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        if not self.is_open or is_statistic(write):
            return super().write(proceed, write)
        private, targets = self._private, write.targets
        write.targets = [private.values.get(each, each) for each in targets]
        proceed(write)
        for target in targets:
            if (value := private.values.get(target)) is not None:
                private.stand_in(target, value)  # which may have other memory now
            else:
                private.snapshot.catch_up(target)  # the closure's own writes are not to be hidden from it


class AwaitedSearch(Work):
    """It shows each point to the closure through a snapshot, and publishes once, at its end."""

    def __init__(self, op: str, optimizer: Algorithm, closure: Closure, priority: float) -> None:
        first = optimizer.param_groups[0]["params"][0]
        super().__init__(op, first._device, priority)
        if any(isinstance(each, _Trial) and each.is_open and first in each.holders for each in self.mode.interpreters):
            raise RuntimeError(f"{op}: it was called from a closure that tries points on the same parameters")
        self._optimizer, self._closure, self._private = optimizer, closure, _Private()
        self._outer = current_snapshot()
        self._trial: _Trial | None = None

    def enter(self) -> None:
        self.engine._enter_step(self, self.op)
        super().enter()

    async def run(self) -> Any:
        """What the closure first returned."""
        losses: list[Any] = []
        await LoopDriver(self).drive(self._phases(losses))
        return losses.pop()

    def _phases(self, losses: list[Any]) -> Phases:
        with self.one_at_a_time(self._optimizer.state):
            yield self._searching()
            for _ in attempts(self._try_publish, lambda: quiet().run(run_here, self._gathering(), self.op)):
                yield self._gathering()
        losses.append(self._search.first_loss)

    def _searching(self) -> Routine[None]:
        private = self._private
        search = self._search = Search(self.op, self._optimizer)
        yield search.place
        private.snapshot.open(self._outer if self._outer in witnesses else None)
        start = Point.now(search.parameters)
        private.originals |= start.values
        end = yield from search.run(start, self._evaluating)
        private.values |= end.values
        private.snapshot.close()
        self._other_grads = Commit(create_graph=False)
        for tensor, holder in private.holders.items():
            if holder.grad is not None:
                self._other_grads.stage(tensor, holder.grad._data)

    def _evaluating(self, point: Point) -> Routine[Outcome]:
        private = self._private
        for tensor, value in point.values.items():
            private.stand_in(tensor, value)
        trial = self._trial = _Trial(self._search.parameters, private)
        returned = yield UserCall(self._closure, prepare=partial(self._enter_trial, trial))
        grads, statistics = trial.close()
        private.statistics += statistics
        yield self._search.place
        for tensor in point.values:  # now, to spare the calls of a search that cannot be applied
            self._check_unchanged(tensor, wrap(tensor._data, tensor._device))
        return Outcome(returned, grads, point)

    def _enter_trial(self, trial: _Trial) -> None:
        # As in a pass, the caller's pins stay behind: they would keep the closure on the first point.
        kept = [each for each in current_mode().interpreters if each.follows_passes and not isinstance(each, Snapshot)]
        change_mode(grad=True, inference=False, interpreters=(self._private.snapshot, *kept, trial))

    def _check_unchanged(self, tensor: Tensor, now: Tensor) -> None:
        """By value, which also finds a write through `.data`."""
        if not are_equal(now, self._private.originals[tensor]):
            raise RuntimeError(
                f"{self.op}: a parameter or buffer of shape {tuple(tensor.shape)} was changed from outside while the "
                "step was searching. That change stands, and nothing of this step was applied; call it again"
            )

    def _gathering(self) -> Routine[None]:
        private, searched = self._private, set(self._search.parameters)
        yield max(self._search.place, place_for(sum(map(Tensor.numel, private.values))))
        values, new = NewValues(private.values), dict[Tensor, Tensor]()
        for tensor, value in private.values.items():
            if not (is_same := are_equal(value, private.originals[tensor])) or tensor in searched:
                self._check_unchanged(tensor, wrap(values.read(tensor), tensor._device))
            if not is_same:
                new[tensor] = value.clone()  # the closure may still have the other
            yield self._search.place
        for write in private.statistics:
            apply_statistic(write, new, values)
            yield self._search.place
        for tensor, value in new.items():
            values.set(tensor, value._data)
        self._values = values
        yield from self._other_grads.prepare()

    def _try_publish(self) -> bool:
        with LOCK:
            self.raise_if_stopped()
            actions, sums = self._search.actions(), quiet().run(self._other_grads.actions, HEAVY)
            if sums is None or not self._values.confirm():
                return False
            self._values.publish(self.op, actions + sums)
        return True

    def finish(self, error: BaseException | None) -> None:
        if self._trial is not None:
            self._trial.close()
        self._private.clear()
        for name in "_optimizer", "_closure", "_search", "_values", "_other_grads":
            vars(self).pop(name, None)
        self.engine._leave_step(self)
        super().finish(error)
