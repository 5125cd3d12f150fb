"""The exceptions that aiograd adds to Python's."""


class Cancelled(BaseException):
    """Stops `def` code whose pass or `offload` was cancelled. Let it propagate."""


class Overloaded(RuntimeError):
    """The engine already has `max_passes` running and `max_waiting` waiting."""
