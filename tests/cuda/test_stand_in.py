"""What the stand-in claims about CuPy. With a GPU, the same claims are put to CuPy itself."""

import numpy as np
import pytest

import aiograd.cuda

REFUSED = {
    "conversion": lambda x: np.asarray(x),
    "host operand": lambda x: x + np.ones(2),
    "host part": lambda x: np.concatenate([x, np.ones(2)]),
    "missing function": lambda x: np.vecdot(x, x),
    "missing keyword": lambda x: np.sum(x, initial=0),
    "missing ufunc method": lambda x: np.maximum.accumulate(x),
    "missing flag": lambda x: x.flags.writeable,
    "tuple of indices": lambda x: np.add.at(x, (x.astype(int),), 1),
    "narrow atomics": lambda x: np.add.at(x.astype(np.int8), x.astype(int), 1),
    "axis of a number": lambda x: x[0].sum(0),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_refused(cupy, call):
    with pytest.raises((TypeError, AttributeError, NotImplementedError, np.exceptions.AxisError)):
        call(cupy.array([0.0, 1.0]))


def test_differences_from_numpy(cupy):
    x = cupy.array([1.0, 2.0])
    assert isinstance(x.sum(), cupy.ndarray)
    assert x[1].base is x
    assert cupy.lib.stride_tricks.as_strided(x[1:], (1,), (8,)).base is None
    assert x[cupy.array([2, 5])].tolist() == [1, 2]
    assert not np.isfinite(np.linalg.inv(cupy.array(np.zeros((2, 2))))).all()


def test_kernels_need_their_gpu_to_be_current(fake_cupy):
    with fake_cupy.cuda.Device(1):
        x = fake_cupy.array([1.0]) + 1
    with pytest.raises(ValueError, match="runs on GPU 0"):
        x + 1


@pytest.mark.skipif(not aiograd.cuda.is_available(), reason="no CuPy or no GPU: tests/cuda ran on the stand-in only")
def test_a_real_gpu_holds_the_memory():
    x = aiograd.ones(2, device="cuda")
    assert x._data.__cuda_array_interface__["data"][0] == x.data_ptr()
