"""A strict stand-in for CuPy with two GPUs, whose arrays are NumPy arrays in disguise.

It refuses what CuPy refuses, and copies the behaviour in which CuPy differs from NumPy. Where CuPy is lenient only on
some machines or in some calls (reading another GPU's memory, taking a 0-d host array as a number), it refuses.
"""

from types import ModuleType, SimpleNamespace

import numpy as np

from tests.cuda.stand_in import arrays, differences, gpus, listing


def _modules():
    cupy, cupyx = ModuleType("cupy"), ModuleType("cupyx")
    vars(cupy).update({name: arrays.Ufunc(getattr(np, name)) for name in listing.UFUNCS})
    cupy.ndarray, cupy.array = arrays.ndarray, arrays.array
    cupy.cuda = SimpleNamespace(Device=gpus.Device, runtime=SimpleNamespace(getDeviceCount=lambda: gpus.COUNT))
    cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=arrays.as_strided))
    cupyx.errstate = differences.errstate
    return {"cupy": cupy, "cupyx": cupyx}


MODULES = _modules()  # for `sys.modules`
