"""The Learner: its life, its keys and its counts."""

from __future__ import annotations

import asyncio
import importlib
import logging
import math
import numbers
import os
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from aiograd._capture import CaptureStatistics
from aiograd._scheduler import outlast_cancels, run_to_end, running_loop
from aiograd._values.mode import announce
from aiograd.nn import Module
from aiograd.optim import Optimizer
from aiograd.optim._optimizer import check_max_norm
from aiograd.optim._transaction import checked_schedules
from aiograd.optim.lr_scheduler import LRScheduler
from aiograd.serving._calls import Call, Waiting, start_server
from aiograd.serving._predictor import Predictor
from aiograd.serving._rows import Collate
from aiograd.serving._teacher import Teacher

if TYPE_CHECKING:
    from aiograd.serving._checkpoint import Checkpoint, Taken

MOST_KEYS = 100_000
_RECENT = 1_000  # examples, about, over which the recent loss is averaged


class LearnerStatistics(NamedTuple):
    """What has been learned and rejected, also before a restart from the checkpoint, and what waits now."""

    steps: int
    examples: int
    rejected: int
    waiting: int
    loss: float | None  # the mean over about the last thousand examples, each before its step; None before the first


def checked_key(key: object) -> Hashable:
    """In a form that a checkpoint can hold."""
    if key is None or type(key) in (str, int):
        return key
    if isinstance(key, tuple):
        return tuple(map(checked_key, key))
    if isinstance(key, uuid.UUID | str):
        return str(key)
    if isinstance(key, numbers.Integral):
        return int(key)
    if isinstance(key, bytes):
        return "bytes", key.hex()
    raise TypeError(f"Learner.learn: key must be a string, integer, UUID, bytes or a tuple of those; got {key!r}")


class Learner:
    """Learns from single examples, and predicts for single inputs, that many tasks bring at once.

    One transaction runs at a time, on the mean loss of what has arrived since the last. Use it with `async with`.

    Args:
        optimizers: one, or several that step together.
        loss: `loss(output, target)` gives one value for each row.
        max_batch: the most examples in one step, and the most inputs in one batch of predictions.
        min_batch: a step waits for so many examples, as batch norm needs.
        max_waiting: how many examples may wait, and as many inputs, beyond which a call raises `Overloaded`.
        collate: makes the model's input of a list of `inputs`, as by padding them. By default they are stacked.
        max_norm: clip each step's gradients to this joint norm.
        schedules: stepped with each step.
        checkpoint: a file that is loaded on entry, and saved every `checkpoint_seconds` and on exit.
        capture: run the model and the loss through `aiograd.capture`, and the update as with `fused=True`.
    """

    def __init__(
        self,
        model: Module,
        optimizers: Optimizer | Iterable[Optimizer],
        loss: Callable[[Any, Any], Any],
        max_batch: int = 256,
        min_batch: int = 1,
        max_waiting: int = 4096,
        collate: Collate | None = None,
        max_norm: float | None = None,
        schedules: Iterable[LRScheduler] = (),
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 60,
        capture: bool = False,
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"Learner: model must be an nn.Module, got a {type(model).__name__}")
        if not callable(loss) or not (collate is None or callable(collate)):
            raise TypeError(f"Learner: loss and collate must be functions, got {loss!r} and {collate!r}")
        are_integers = all(type(each) is int for each in (min_batch, max_batch, max_waiting))
        if not (are_integers and 1 <= min_batch <= min(max_batch, max_waiting)):
            raise ValueError(
                f"Learner: min_batch={min_batch!r} must be from 1 up to max_batch={max_batch!r} "
                f"and max_waiting={max_waiting!r}, and all three integers"
            )
        if not isinstance(checkpoint_seconds, int | float) or not checkpoint_seconds > 0:
            raise ValueError(f"Learner: checkpoint_seconds must be above 0, got {checkpoint_seconds!r}")
        given = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
        schedules, max_norm = checked_schedules("Learner", given, schedules), check_max_norm("Learner", max_norm)
        self.model, self.collate = model, collate
        self.max_batch, self.min_batch, self.max_waiting = max_batch, min_batch, max_waiting
        self._teacher = Teacher(
            model,
            given,
            loss,
            collate,
            max_norm,
            schedules,
            max_batch if capture else 0,
            self._on_learned,
            self._on_rejected,
        )
        self._checkpoint: Checkpoint | None = None
        if checkpoint is not None:  # its module needs an extra
            files = importlib.import_module("aiograd.serving._checkpoint")
            self._checkpoint = files.Checkpoint(checkpoint, model, given, schedules)
        self._checkpoint_seconds = checkpoint_seconds
        self._steps = self._examples = self._rejected = 0
        self._recent_loss: float | None = None
        self._answers: OrderedDict[Hashable, float] = OrderedDict()  # by key, the oldest first
        self._unanswered: dict[Hashable, Call] = {}
        self._waiting = Waiting("Learner.learn", max_waiting)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_entered = False

    async def learn(self, inputs: Any, target: Any, key: Hashable = None) -> float:
        """Learn one example, and return its loss before the step. If it raises an error, nothing was learned.

        Args:
            inputs: whatever `as_tensor` takes; a tuple is the model's arguments, and a dict its keywords.
            key: names the example. Of the last 100,000 keys, a repeat is not learned again, and gets the first answer.
        """
        self._check_running("learn")
        if key is None:
            return await self._waiting.wait_for(Call(inputs, target))  # type: ignore[no-any-return]
        if (key := checked_key(key)) in self._answers:
            return self._answers[key]
        call = self._unanswered.get(key)
        if call is None or not call.is_wanted():
            call = self._unanswered[key] = Call(inputs, target, key)
        try:
            return await self._waiting.wait_for(call)  # type: ignore[no-any-return]
        finally:
            if self._unanswered.get(key) is call and not call.is_wanted():
                del self._unanswered[key]
            del call  # or an error's traceback would hold a cycle

    async def predict(self, inputs: Any) -> Any:
        """The model's output for one input, from the weights of one step, in eval mode and with no graph."""
        self._check_running("predict")
        return await self._predictor.waiting.wait_for(Call(inputs))

    def statistics(self) -> LearnerStatistics:
        """The counts so far."""
        announce("reads a Learner's statistics")  # a loss may anneal by them
        return LearnerStatistics(self._steps, self._examples, self._rejected, len(self._waiting), self._recent_loss)

    def capture_statistics(self) -> CaptureStatistics | None:
        """How the forward passes of its steps have run; None without `capture`."""
        captured = self._teacher.caller.captured
        return None if captured is None else captured.statistics()

    def _check_running(self, method: str) -> None:
        if self._loop is None:
            raise RuntimeError(f"Learner.{method}: this Learner is not running; call it inside `async with learner:`")
        if asyncio._get_running_loop() is not self._loop:
            raise RuntimeError(
                f"Learner.{method}: this Learner runs on another event loop; use asyncio.run_coroutine_threadsafe"
            )

    def _on_learned(self, batch: list[Call], losses: list[float]) -> None:
        self._steps += 1
        self._examples += len(batch)
        # A plain mean at first, and a fading one once that gives the batch more weight.
        share = max(len(batch) / self._examples, 1 - (1 - 1 / _RECENT) ** len(batch))
        mean = math.fsum(losses) / len(batch)
        self._recent_loss = (self._recent_loss or 0.0) * (1 - share) + mean * share
        for call, loss in zip(batch, losses):
            call.answer(loss)
            if call.key is not None:
                self._answers[call.key] = loss
        while len(self._answers) > MOST_KEYS:
            self._answers.popitem(last=False)

    def _on_rejected(self, call: Call, error: Exception) -> None:
        self._rejected += 1
        call.fail(error)

    async def __aenter__(self) -> Self:
        loop = running_loop("Learner")
        if self._is_entered:
            raise RuntimeError("Learner: this one is already running; enter it once, and share it between tasks")
        self._is_entered = True
        try:
            if self._checkpoint is not None and (saved := await self._checkpoint.open()) is not None:
                self._resume(saved)
        except BaseException:
            self._release()
            raise
        self._waiting = Waiting("Learner.learn", self.max_waiting)
        captures = self._teacher.caller.captured is not None
        self._predictor = Predictor(
            "Learner.predict", self.model, self.collate, self.max_batch, self.max_waiting, captures
        )
        self._saving: asyncio.Task[None] | None = None
        self._is_save_due = False
        self._saved_counts = self._steps, self._rejected
        self._timer: asyncio.TimerHandle | None = None
        self._set_timer(loop)
        self._servers = (
            start_server(self._serve(), "aiograd learner"),
            start_server(self._predictor.serve(), "aiograd predictor"),
        )
        self._loop = loop
        return self

    async def __aexit__(self, error_type: object, *details: object) -> None:
        """Finish what waits; or cancel it if the block raised, or this is cancelled. Then save."""
        self._loop, servers = None, self._servers
        self._waiting.close()
        self._predictor.waiting.close()
        cancel = None
        try:
            if error_type is None:
                await asyncio.wait(servers)
        except asyncio.CancelledError as arrived:
            cancel = arrived
        try:
            for server in servers:
                server.cancel()
            cancel = await outlast_cancels(
                lambda: all(each.done() for each in servers), lambda: asyncio.wait(servers), cancel
            )
            await run_to_end(self._wind_up(), cancel)
        finally:
            self._release()

    async def _wind_up(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for waiting in self._waiting, self._predictor.waiting:  # of a server that was cancelled before it began
            waiting.fail_all(asyncio.CancelledError())
        if self._saving is not None:
            await asyncio.wait([self._saving])
        if self._checkpoint is not None:
            await self._save(self._checkpoint.take(self._own_state()))
        for server in self._servers:
            if not server.cancelled():
                server.result()

    def _release(self) -> None:
        self._is_entered = False
        if self._checkpoint is not None:
            self._checkpoint.close()

    async def _serve(self) -> None:
        waiting, batch = self._waiting, list[Call]()
        try:
            while waiting or not waiting.is_closing:
                if self._is_save_due:
                    self._start_saving()
                least = 1 if waiting.is_closing else self.min_batch
                if len(waiting) < least:
                    await waiting.next_change()
                    continue
                batch = waiting.take(self.max_batch)
                waiting.put_back(await self._teacher.teach(batch, least))
                batch = []
                await asyncio.sleep(0)  # so that those who have just been answered can join the next batch
        except BaseException as error:
            self._loop = None
            waiting.fail_all(error, batch)
            raise

    def _set_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        def ring() -> None:
            self._is_save_due = True
            self._waiting.changed.set()
            self._set_timer(loop)

        if self._checkpoint is not None and self._checkpoint_seconds < math.inf:
            self._timer = loop.call_later(self._checkpoint_seconds, ring)

    def _start_saving(self) -> None:
        """Between two steps, so that the random state too is that which the next step starts from."""
        self._is_save_due = False
        is_busy = self._saving is not None and not self._saving.done()
        if self._checkpoint is None or is_busy or self._saved_counts == (self._steps, self._rejected):
            return
        taken, counts = self._checkpoint.take(self._own_state()), (self._steps, self._rejected)

        def report(saving: asyncio.Task[None]) -> None:
            taken.close()
            if not saving.cancelled() and saving.exception() is None:
                self._saved_counts = counts
            elif not saving.cancelled():
                logging.getLogger("aiograd").error("a Learner's checkpoint was not saved", exc_info=saving.exception())

        self._saving = start_server(taken.save(), "aiograd checkpoint")
        self._saving.add_done_callback(report)

    @staticmethod
    async def _save(taken: Taken) -> None:
        try:
            await taken.save()
        finally:
            taken.close()

    def _own_state(self) -> dict[str, Any]:
        counts = {
            "steps": self._steps,
            "examples": self._examples,
            "rejected": self._rejected,
            "loss": self._recent_loss,
        }
        return {**counts, "keys": list(self._answers), "answers": list(self._answers.values())}

    def _resume(self, saved: Mapping[str, Any]) -> None:
        self._steps, self._examples, self._rejected = saved["steps"], saved["examples"], saved["rejected"]
        self._recent_loss, self._answers = saved["loss"], OrderedDict(zip(saved["keys"], saved["answers"]))
