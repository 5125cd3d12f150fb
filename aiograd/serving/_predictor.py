"""Predictions in batches, beside whatever changes the model."""

from __future__ import annotations

import inspect
from typing import Any

from aiograd._graph.snapshot import snapshot
from aiograd._scheduler import offload
from aiograd._values.errors import Overloaded
from aiograd.autograd.grad_mode import eval_mode, no_grad
from aiograd.nn import Module
from aiograd.serving._calls import Call, Waiting, as_users_error
from aiograd.serving._rows import Collate, call_on_batch, device_of, rows_of


class Predictor:
    """One batch runs at a time, and what arrives meanwhile makes the next. It never waits for a step."""

    def __init__(self, op: str, model: Module, collate: Collate | None, max_batch: int, max_waiting: int) -> None:
        self._model, self._collate, self._max_batch = model, collate, max_batch
        self.waiting = Waiting(op, max_waiting)

    async def serve(self) -> None:
        """Until `waiting` is closed and empty. If it is cancelled, so are the calls."""
        batch: list[Call] = []
        try:
            while self.waiting or not self.waiting.is_closing:
                if batch := self.waiting.take(self._max_batch):
                    await self._answer(batch)
                elif not self.waiting.is_closing:
                    await self.waiting.next_change()
        except BaseException as error:
            self.waiting.fail_all(error, batch)
            raise

    async def _answer(self, batch: list[Call]) -> None:
        """A batch that fails is halved, until a bad input is alone."""
        try:
            with snapshot(), eval_mode(), no_grad():
                rows = await offload(self._predict, [call.inputs for call in batch], device=device_of(self._model))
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

    def _predict(self, inputs: list[Any]) -> Any:
        async def once_awaited() -> list[Any]:
            return rows_of(await output, len(inputs))

        output = call_on_batch(self._model, inputs, self._collate)
        return once_awaited() if inspect.isawaitable(output) else rows_of(output, len(inputs))
