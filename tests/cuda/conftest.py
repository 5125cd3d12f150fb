"""Tests that ask for `cupy` run on the stand-in, and on real CuPy too if it finds a GPU."""

import sys

import pytest

import aiograd.cuda
from tests.cuda import stand_in

LIBRARIES = ["stand-in", "real"] if aiograd.cuda.is_available() else ["stand-in"]


@pytest.fixture
def fake_cupy(monkeypatch):
    """For tests that need the stand-in's log."""
    for name, module in stand_in.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    return stand_in.MODULES["cupy"]


@pytest.fixture(params=LIBRARIES)
def cupy(request):
    return sys.modules["cupy"] if request.param == "real" else request.getfixturevalue("fake_cupy")


@pytest.fixture
def gpu(cupy):
    """The last GPU. With two, code that forgets to make it current fails."""
    return aiograd.device("cuda", aiograd.cuda.device_count() - 1)
