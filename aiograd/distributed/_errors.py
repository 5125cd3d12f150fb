"""What a caller can be told about a worker."""

from __future__ import annotations


class WorkerLost(RuntimeError):
    """The worker at the address `worker`, or the connection to it, has gone. The call is not run again."""

    def __init__(self, message: str, worker: str = "") -> None:
        super().__init__(message)
        self.worker = worker


class PartialCommit(RuntimeError):
    """The pass has committed here, but not on every worker. Running it again would count some gradients twice.

    Attributes:
        committed: the addresses of the workers that have committed.
        failed: those that have answered that they have not.
        unknown: those that gave no answer, and may or may not have.
    """

    def __init__(
        self, message: str, committed: tuple[str, ...] = (), failed: tuple[str, ...] = (), unknown: tuple[str, ...] = ()
    ) -> None:
        super().__init__(message)
        self.committed, self.failed, self.unknown = committed, failed, unknown


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker: its traceback there, as text."""


def closed_error(what: object, remedy: str = "make another with `remote`") -> RuntimeError:
    return RuntimeError(f"{what} has been closed; {remedy}")
