"""The exceptions that aiograd adds to Python's."""


class Cancelled(BaseException):
    """Stops `def` code whose pass or `offload` was cancelled. Let it propagate."""


class Overloaded(RuntimeError):
    """An engine or a Learner is at one of its limits, and the call has changed nothing."""


class NonFiniteError(RuntimeError):
    """A gradient, a batch's statistics or a loss is NaN or infinite, so the step has changed nothing."""
