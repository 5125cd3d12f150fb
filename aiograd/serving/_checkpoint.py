"""A Learner's file: who may use it, what it holds, and how it is loaded whole or not at all."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from aiograd._graph.snapshot import Snapshot
from aiograd._ops.random import get_rng_state, set_rng_state
from aiograd._scheduler import offload
from aiograd._tensor import Tensor
from aiograd.autograd._nested import leaves_of, replace_leaves
from aiograd.nn import Module
from aiograd.optim import Optimizer
from aiograd.optim.lr_scheduler import LRScheduler
from aiograd.serialization import load_async, save_async
from aiograd.serialization._writing import remove_drafts

try:
    import filelock
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "a Learner's checkpoint needs filelock; in aiograd's source directory, run: pip install '.[serving]'",
        name="filelock",
    ) from missing

FORMAT_VERSION = 1
_VERSION_KEY = "aiograd.learner"


class Checkpoint:
    """Between `open` and `close`, no other Learner in any process can use the file."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Module,
        optimizers: Sequence[Optimizer],
        schedules: Sequence[LRScheduler],
    ) -> None:
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self._model, self._optimizers, self._schedules = model, optimizers, schedules
        self._lock = filelock.FileLock(f"{self._path}.lock", timeout=0, thread_local=False)

    async def open(self) -> Mapping[str, Any] | None:
        """Take the lock, and load the file if there is one. Returns the Learner's own part of it."""
        if not self._path.parent.is_dir():
            raise FileNotFoundError(
                f"Learner: the checkpoint's folder {str(self._path.parent)!r} is missing; make it first"
            )
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(
                f"Learner: another Learner is using the checkpoint {str(self._path)!r}; give this one its own, "
                "or share one Learner between processes with aiograd.distributed.remote_learner"
            ) from None
        await offload(remove_drafts, self._path)
        return await self._load() if self._path.exists() else None

    def close(self) -> None:
        self._lock.release()

    async def _load(self) -> Mapping[str, Any]:
        saved, subject = await load_async(self._path), f"Learner: the checkpoint {str(self._path)!r}"
        if not isinstance(saved, dict) or _VERSION_KEY not in saved:
            raise RuntimeError(f"{subject} is not a Learner's; load it into the model yourself, and give another path")
        if saved[_VERSION_KEY] != FORMAT_VERSION:
            raise RuntimeError(
                f"{subject} is in format {saved[_VERSION_KEY]!r}, and this aiograd reads format {FORMAT_VERSION}; "
                "upgrade aiograd"
            )
        parts: list[Optimizer | LRScheduler] = [*self._optimizers, *self._schedules]
        states = [*saved["optimizers"], *saved["schedules"]]
        found, own = (len(saved["optimizers"]), len(saved["schedules"])), (len(self._optimizers), len(self._schedules))
        if found != own:
            raise RuntimeError(
                f"{subject} has {found} optimizers and schedules, and this Learner {own}; pass the same ones"
            )
        earlier = [part.state_dict() for part in parts]
        try:
            for part, state in zip(parts, states):
                await offload(part.load_state_dict, state)
            await self._model.load_state_dict_async(saved["model"])
        except BaseException as error:
            for part, state in zip(parts, earlier):
                part.load_state_dict(state)
            error.add_note(f"{subject} was not loaded")
            raise
        set_rng_state(saved["random"])
        return saved["learner"]  # type: ignore[no-any-return]

    def take(self, learner: Mapping[str, Any]) -> Taken:
        """Call it between two steps. It copies no tensor, and the steps go on while the result is saved."""
        model = self._model.state_dict(keep_vars=True)
        state = {
            _VERSION_KEY: FORMAT_VERSION,
            "model": {key: each if isinstance(each, Tensor) else _frozen(each) for key, each in model.items()},
            "optimizers": list(map(_live_state, self._optimizers)),
            "schedules": [schedule.state_dict() for schedule in self._schedules],
            "random": get_rng_state(),
        }
        return Taken(self._path, state, learner)


def _frozen(extra_state: Any) -> Any:
    """A module may go on changing what it gave. Tensors in it are left to the snapshot."""
    return copy.deepcopy(extra_state, {id(tensor): tensor for tensor in leaves_of(extra_state)})


def _live_state(optimizer: Optimizer) -> dict[str, Any]:
    """A `state_dict` would make the next step copy the tables of a sparse optimizer."""
    return (
        optimizer._live_state_dict() if type(optimizer).state_dict is Optimizer.state_dict else optimizer.state_dict()
    )


class Taken:
    """The state of one step. It has the live tensors, and a snapshot that knows what they held. `close` must follow."""

    def __init__(self, path: Path, state: dict[str, Any], learner: Mapping[str, Any]) -> None:
        self._path, self._state, self._learner = path, state, learner
        self._snapshot = Snapshot().open()
        self.close = self._snapshot.close

    async def save(self) -> None:
        def copied() -> Any:
            copies: dict[Tensor, Tensor] = {
                each: self._snapshot.copy_of(each) for each in dict.fromkeys(leaves_of(self._state))
            }
            return replace_leaves(self._state, copies.__getitem__)

        state = await offload(copied, priority=-1)
        self.close()
        await save_async({**state, "learner": self._learner}, self._path, priority=-1)
