"""A model in this process that is kept as a remote Learner's is."""

from __future__ import annotations

import asyncio
from typing import Any, Self

from aiograd import Tensor, nn, offload
from aiograd._scheduler import outlast_cancels, raise_as_it_is
from aiograd._tensor.new_values import set_async
from aiograd.distributed._change_log import Changes
from aiograd.distributed._learner_host import Limits
from aiograd.distributed._link import Link
from aiograd.distributed._pickling import loads
from aiograd.distributed._wire import unpack
from aiograd.serving._calls import Call, start_server
from aiograd.serving._predictor import Predictor
from aiograd.serving._rows import Collate


def _unpacked(changes: Changes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the extra states."""
    tensors = {name: unpack(each) for name, each in changes.items() if not isinstance(each, bytes)}
    return tensors, {name: loads(each) for name, each in changes.items() if isinstance(each, bytes)}


class LocalCopy:
    """What `RemoteLearner.follow` returns. Each update lands as a step does, and gives the weights of one step.

    Attributes:
        steps: how many steps the Learner had made when the model was as it is here.
    """

    steps = 0

    def __init__(self, link: Link, model: nn.Module, seconds: float, collate: Collate | None, limits: Limits) -> None:
        self._link, self._model, self._seconds = link, model, seconds
        self._predictor = Predictor("LocalCopy.predict", model, collate, limits.max_batch, limits.max_waiting)
        self._updated_at = 0  # by the clock of the host's log
        self._updating = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def update(self) -> None:
        """Catch up now, with every step that has been answered so far."""
        async with self._updating:
            steps, now, changes = await self._link.work("changes", self._updated_at)
            if changes or not self._updated_at:
                await self._load(*await offload(_unpacked, changes))
            self.steps, self._updated_at = steps, now

    async def _load(self, tensors: dict[str, Tensor], extra_states: dict[str, Any]) -> None:
        own, state = self._model.state_dict(keep_vars=True), tensors | extra_states
        if self._updated_at and state.keys() <= own.keys():
            await set_async("LocalCopy.update", {own[name]: tensors[name] for name in tensors}, 0)
            for name, extra_state in extra_states.items():
                self._model.get_submodule(name.rpartition(".")[0]).set_extra_state(extra_state)
        else:
            await self._model.load_state_dict_async(state)  # which says what does not fit

    async def predict(self, inputs: Any) -> Any:
        """As `Learner.predict`, in this process. Once the updates have failed, it raises their error."""
        if not self._tasks:
            raise RuntimeError("LocalCopy.predict: call it inside `async with learner.follow(model) as local:`")
        if self._tasks[0].done():
            self._tasks[0].result()
        return await self._predictor.waiting.wait_for(Call(inputs))

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(self._seconds)
            await self.update()

    async def __aenter__(self) -> Self:
        if self._tasks:
            raise RuntimeError("follow: this copy is already following; enter it once, and share it between tasks")
        await self.update()
        self._tasks = [start_server(each, "aiograd local copy") for each in (self._keep_up(), self._predictor.serve())]
        return self

    async def __aexit__(self, *exception: object) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        cancel = await outlast_cancels(lambda: all(task.done() for task in tasks), lambda: asyncio.wait(tasks))
        self._predictor.waiting.fail_all(asyncio.CancelledError())
        for task in tasks:
            if not task.cancelled():
                task.exception()  # so that asyncio does not log it: `predict` has told whoever cared
        if cancel is not None:
            raise_as_it_is(cancel)
