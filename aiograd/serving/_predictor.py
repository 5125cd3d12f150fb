"""Predictions in batches, beside whatever changes the model."""

from __future__ import annotations

import asyncio
from functools import partial

from aiograd._graph.snapshot import snapshot
from aiograd._values.errors import Overloaded
from aiograd.autograd.grad_mode import eval_mode, no_grad
from aiograd.nn import Module
from aiograd.serving._batch_caller import BatchCaller
from aiograd.serving._calls import Call, Waiting, as_users_error
from aiograd.serving._rows import Collate, arguments_for, device_of, rows_of


class Predictor:
    """One batch runs at a time, and what arrives meanwhile makes the next. It never waits for a step."""

    def __init__(
        self, op: str, model: Module, collate: Collate | None, max_batch: int, max_waiting: int, capture: bool = False
    ) -> None:
        self._caller = BatchCaller("predict", model, max_batch if capture else 0, collate is not None)
        self._model, self._collate, self._max_batch = model, collate, max_batch
        self.waiting = Waiting(op, max_waiting)

    async def serve(self) -> None:
        """Until `waiting` is closed and empty. If it is cancelled, so are the calls."""
        batch: list[Call] = []
        try:
            while self.waiting or not self.waiting.is_closing:
                if batch := self.waiting.take(self._max_batch):
                    await self._answer(batch)
                    await asyncio.sleep(0)  # a captured batch may not have left the loop
                elif not self.waiting.is_closing:
                    await self.waiting.next_change()
        except BaseException as error:
            self.waiting.fail_all(error, batch)
            raise

    async def _answer(self, batch: list[Call]) -> None:
        """A batch that fails is halved, until a bad input is alone."""
        try:
            with snapshot(), eval_mode(), no_grad():
                device = device_of(self._model)
                gather = partial(arguments_for, [call.inputs for call in batch], self._collate, device)
                rows = await self._caller(gather, partial(rows_of, count=len(batch)), device)
        except BaseException as raised:
            error = as_users_error(raised)
            if len(batch) == 1 or isinstance(error, Overloaded):
                for call in batch:
                    call.fail(error)
                return
        else:
            for call, row in zip(batch, rows):
                call.answer(row)
            return
        for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
            if wanted := [call for call in half if call.is_wanted()]:
                await self._answer(wanted)
