import importlib.util
import sys

import pytest

import aiograd as ag
from aiograd._capture import compiler

needs_llvmlite = pytest.mark.skipif(not importlib.util.find_spec("llvmlite"), reason="llvmlite is not installed")


def wait_for_the_compiler():
    if (thread := compiler._queue._thread) is not None:
        thread.join()


@pytest.fixture
def numpy_only(monkeypatch):
    """As if llvmlite were not installed."""
    wait_for_the_compiler()  # hiding a package that its thread is importing would leave that half made
    monkeypatch.setitem(sys.modules, "aiograd._capture.native", None)


@pytest.fixture(params=["numpy", pytest.param("native", marks=needs_llvmlite)])
def backend(request):
    if request.param == "numpy":
        request.getfixturevalue("numpy_only")
    return request.param


def ready(function, *args, **kwargs):
    """`warm_up`, for tests without a loop."""
    fast = ag.capture(function)
    fast._warm_up(args, kwargs)
    return fast
