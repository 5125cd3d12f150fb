import pytest

pytest.importorskip("llvmlite")

from aiograd._capture.native import jit, loops, products


@pytest.fixture(params=["host", "narrow"])
def vectors(request, monkeypatch):
    """The host's own, and those of a CPU with no extension at all."""
    if request.param == "narrow":
        narrow = jit.host()._replace(cpu="generic", features="", vector_bytes=16, registers=16)
        for module in jit, loops, products:
            monkeypatch.setattr(module, "host", lambda: narrow)
