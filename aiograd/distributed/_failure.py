"""Carrying an exception from a worker to the caller, as its own type wherever that can be rebuilt."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from aiograd.distributed._errors import RemoteTraceback


@dataclass(slots=True)
class Failure:
    """An exception on its way to the caller."""

    pickles: list[bytes]  # to try in turn
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        kind, pickles = type(error), []
        # The plain pickle calls `__init__` with `args`, which fails or garbles the message if it takes others.
        ways = [error, _Rebuilt(kind, error.args, vars(error)), _Rebuilt(kind, (str(error),), {})]
        # Anything else, such as a cancel or SystemExit, would pass for the caller's own.
        for way in ways if isinstance(error, Exception) else ():
            with contextlib.suppress(Exception):
                data = cloudpickle.dumps(way)
                if str(pickle.loads(data)) == str(error) or way is ways[-1]:
                    pickles.append(data)
        return cls(pickles, repr(error), "".join(traceback.format_exception(error)))

    def exception(self, origin: object) -> Exception:
        error: Exception = RuntimeError(f"remote code raised {self.summary}")
        for data in self.pickles:
            with contextlib.suppress(Exception):
                error = pickle.loads(data)
                break
        error.__cause__ = RemoteTraceback(f"in {origin}:\n{self.traceback.rstrip()}")
        error.add_note(f"raised in {origin}")
        return error


@dataclass
class _Rebuilt:
    """Unpickles as an exception made without its `__init__`."""

    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_exception, (self.kind, self.args), self.attributes


def _bare_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error
