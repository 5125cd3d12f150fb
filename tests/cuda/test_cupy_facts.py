"""Where CuPy needs more than NumPy does: a toolkit, a version, and care with shared memory."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import aiograd as ag
from tests.cuda.stand_in import differences, gpus


def test_without_the_toolkit_no_gpu_is_available_and_the_error_says_why(fake_cupy, monkeypatch):
    monkeypatch.setattr(gpus, "HAS_TOOLKIT", False)
    assert (ag.cuda.is_available(), ag.cuda.device_count()) == (False, 0)
    with pytest.raises(RuntimeError, match=r"cannot run a kernel.*libnvrtc.*toolkit.*cuda13"):
        ag.ones(2).to("cuda")
    monkeypatch.setattr(gpus, "HAS_TOOLKIT", True)
    assert ag.cuda.is_available()


@pytest.mark.parametrize(("extra", "wheel"), [("cuda", "cupy-cuda12x"), ("cuda13", "cupy-cuda13x")])
def test_each_extra_brings_the_toolkit_and_a_cupy_that_adds_int64_by_index(fake_cupy, monkeypatch, extra, wheel):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, oldest),) = (each.split(">=") for each in project["optional-dependencies"][extra])
    assert name == f"{wheel}[ctk]"

    def counts():
        index = ag.tensor([1, 1], device="cuda")
        return ag.zeros_like(index).index_add(0, index, index).tolist()

    monkeypatch.setattr(differences, "VERSION", tuple(map(int, oldest.split("."))))
    assert counts() == [0, 2]
    monkeypatch.setattr(differences, "VERSION", (14, 0))
    with pytest.raises(TypeError, match="int64"):
        counts()


def test_the_stand_in_refuses_an_overlapping_copy(fake_cupy):
    x = fake_cupy.array([0.0, 1.0, 2.0])
    with pytest.raises(ValueError, match="overlapping"):
        x[1:] = x[:-1]
    with pytest.raises(ValueError, match="overlapping"):
        np.copyto(x[1:], x[:-1])


def load_shifted(x):
    module = ag.nn.Module()
    module.register_buffer("tail", x[1:])
    module.load_state_dict({"tail": x[:-1]})


SHIFTS = {
    "setitem": lambda x: x.__setitem__(slice(1, None), x[:-1]),
    "copy_": lambda x: x[1:].copy_(x[:-1]),
    "copyto": lambda x: np.copyto(x[1:], x[:-1]),
    "cat": lambda x: ag.cat([x[:-1]], out=x[1:]),
    "load_state_dict": load_shifted,
}


@pytest.mark.parametrize("shift", SHIFTS.values(), ids=SHIFTS)
def test_a_write_may_overlap_its_source(gpu, shift):
    x = ag.arange(4.0, device=gpu)
    shift(x)
    assert x.tolist() == [0, 0, 1, 2]


WINDOWS = {
    "slice": lambda flat: flat[2:4],
    "as_strided": lambda flat: flat.as_strided((2,), (1,), 2),
    "unfold": lambda flat: flat.unfold(0, 2, 2)[1],
}


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_a_grad_that_views_a_flat_buffer_stays_in_it(gpu, window):
    flat, x = ag.zeros(4, device=gpu), ag.ones(2, device=gpu, requires_grad=True)
    x.grad = window(flat)
    for _ in range(2):
        (3 * x).sum().backward()
    assert flat.tolist() == [0, 0, 6, 6]


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_a_view_of_a_grad_sees_later_passes(gpu, window):
    x = ag.ones(4, device=gpu, requires_grad=True)
    (3 * x).sum().backward()
    seen = window(x.grad).detach()
    (3 * x).sum().backward()
    assert seen.tolist() == [6, 6]


def test_a_weight_whose_views_have_gone_takes_a_step(gpu):
    weight = ag.nn.Parameter(ag.ones(2, device=gpu))
    weight.data[0].item()
    weight.grad = ag.ones(2, device=gpu)
    ag.optim.SGD([weight], lr=1).step()
    assert weight.tolist() == [0, 0]
