"""What a replica did to its buffers, as the updates themselves, so that those of concurrent calls each count once."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aiograd import Tensor, nn, no_grad
from aiograd._graph.base import submit
from aiograd._values.interpreters import Interpreter, Write
from aiograd.autograd._nested import leaves_of, replace_leaves


class _Update(NamedTuple):
    """A `Write`, with its targets by name."""

    op: str
    names: list[str]
    perform: Callable[..., object]
    args: tuple[Any, ...]


class BufferUpdates(NamedTuple):
    """Writes to make again, and then the last values of the buffers that changed in some other way."""

    writes: list[_Update]
    values: dict[str, Tensor]

    @no_grad()
    def apply(self, buffers: Mapping[str, Tensor]) -> None:
        for op, names, perform, args in self.writes:
            submit(Write(op, [buffers[name] for name in names], perform, *args))
        for name, value in self.values.items():
            buffers[name].copy_(value)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _goes_by_name(function: Any) -> bool:
    module = sys.modules.get(getattr(function, "__module__", ""))
    return getattr(module, getattr(function, "__qualname__", ""), None) is function


class BufferLog(Interpreter):
    """Notes the writes that go straight to a module's buffers."""

    sees_ops = False

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._names = {buffer: name for name, buffer in module.named_buffers()}
        self._before = {name: _copy(buffer) for buffer, name in self._names.items()}
        self._writes: list[_Update] = []

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        names = [self._names[target] for target in write.targets if target in self._names]
        functions = leaves_of((write.perform, *write.args), Callable)  # type: ignore[arg-type]
        if len(names) < len(write.targets) or not all(map(_goes_by_name, functions)):
            return proceed(write)
        args = replace_leaves(write.args, _copy)
        proceed(write)
        if write.counted:
            self._writes.append(_Update(write.op, names, write.perform, args))

    def updates(self) -> BufferUpdates:
        """Call it once, outside the log."""
        BufferUpdates(self._writes, {}).apply(self._before)
        now = {name: self._module.get_buffer(name).detach() for name in self._before}
        return BufferUpdates(self._writes, {name: now[name] for name in now if not now[name].equal(self._before[name])})
