"""Runs one call up to a chosen line, and a second call on another thread while the first stands there."""

import contextvars
import itertools
import sys
import threading
from types import SimpleNamespace
from unittest import mock

from aiograd._atomic import LOCK, publishing
from tests.helpers import PATIENCE


def interleave(first, second, line):
    """The results of both; None if `first` has no such line.

    Lines at which `first` holds the lock are not counted, since `second` could only wait there. Where `second` finds
    that it has to wait for a write, `first` goes on.
    """
    lines, results, may_go_on, real_time = itertools.count(), {}, threading.Event(), publishing.time

    def run_second():
        try:
            results["second"] = second()
        finally:
            may_go_on.set()

    def sleep(seconds):
        may_go_on.set()
        real_time.sleep(seconds)

    other = threading.Thread(target=contextvars.Context().run, args=[run_second])

    def trace(frame, event, argument):
        if event == "call" and not frame.f_globals.get("__name__", "").startswith(("aiograd", "tests.atomic.test")):
            return None
        if event == "line" and not LOCK._is_owned() and next(lines) == line:
            sys.settrace(None)
            other.start()
            assert may_go_on.wait(PATIENCE)
        return trace

    previous = sys.gettrace()
    with mock.patch.object(publishing, "time", SimpleNamespace(sleep=sleep)):
        sys.settrace(trace)
        try:
            results["first"] = first()
        finally:
            sys.settrace(previous)
        if other.ident is None:
            return None
        other.join(PATIENCE)
    return results["first"], results["second"]
