"""The GPUs: which one is current in each thread, and a log of what they are asked to do."""

import threading
from contextlib import contextmanager
from typing import NamedTuple

COUNT = 2
HAS_TOOLKIT = True  # without it, CuPy finds GPUs and copies to them, but compiles no kernel


class Event(NamedTuple):
    kind: str  # "launch", which includes a copy from the host, or "wait"
    gpu: int
    thread: threading.Thread
    what: str


class _Thread(threading.local):
    gpu = 0


_this_thread = _Thread()
_listeners = []


class Device:
    def __init__(self, device=None):
        self.id = _this_thread.gpu if device is None else device
        self._outer = []

    def __enter__(self):
        if not 0 <= self.id < COUNT:
            raise RuntimeError(f"there is no GPU {self.id}")
        self._outer.append(_this_thread.gpu)
        _this_thread.gpu = self.id
        return self

    def __exit__(self, *exception):
        _this_thread.gpu = self._outer.pop()

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def synchronize(self):
        note("wait", self.id, "synchronize")


def current():
    return _this_thread.gpu


def note(kind, gpu, what):
    for listener in _listeners:
        listener(Event(kind, gpu, threading.current_thread(), what))


@contextmanager
def listening(listener):
    """Calls `listener` with each event, on the thread that causes it."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def recording():
    events = []
    with listening(events.append):
        yield events
