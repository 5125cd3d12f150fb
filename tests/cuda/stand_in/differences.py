"""Where CuPy answers differently from NumPy, worked out on host arrays."""

import threading
from contextlib import contextmanager

import numpy as np

# The size of their result depends on the values, or they check the values, so the host waits for the GPU.
WAITING = {"argwhere", "bincount", "compress", "extract", "flatnonzero", "nonzero", "unique"}
# These make CuPy pick the layout from an argument. Every other new array is in row-major order.
KEEPING_LAYOUT = {"astype", "copy", "empty_like", "full_like", "ones_like", "zeros_like"}
_REDUCTIONS = {"all", "amax", "amin", "any", "argmax", "argmin", "cumprod", "cumsum", "max", "min", "prod", "sum"}
VERSION = (14, 3)
INT64_ADD_AT_SINCE = (14, 1)
_WIDE_INTEGERS = {"int32", "int64", "uint32", "uint64"}
# GPUs have atomic instructions for a few dtypes only.
SCATTER_DTYPES = {
    "add": {*_WIDE_INTEGERS, "float16", "float32", "float64"},
    "subtract": {"int32", "uint32"},
    **dict.fromkeys(("maximum", "minimum"), frozenset({*_WIDE_INTEGERS, "float32", "float64"})),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), _WIDE_INTEGERS),
}


class _Errors(threading.local):
    linalg = "ignore"


_errors = _Errors()


@contextmanager
def errstate(*, linalg):
    outer, _errors.linalg = _errors.linalg, linalg
    try:
        yield
    finally:
        _errors.linalg = outer


def checks_linalg():
    return _errors.linalg == "raise"


def _dimensions_used(entry):
    if entry is None or entry is ...:
        return 0
    return np.ndim(entry) if np.asarray(entry).dtype.kind == "b" else 1


def wrapped_key(shape, key):
    """Index arrays wrap around instead of raising. A key of integers gives a 0-d view instead of a number."""
    entries = [np.asarray(each, None if each else int) if isinstance(each, list | tuple) else each for each in key]
    if not any(entry is ... for entry in entries):
        entries.append(...)
    spare, axis = len(shape) - sum(map(_dimensions_used, entries)), 0
    for position, entry in enumerate(entries):
        if isinstance(entry, np.ndarray) and entry.dtype.kind in "iu" and spare >= 0 and shape[axis]:
            entries[position] = np.asarray(entry.astype(int) % shape[axis])
        axis += spare if entry is ... else _dimensions_used(entry)
    return tuple(entries)


def has_scatter(name, dtype):
    if (name, dtype.name) == ("add", "int64"):
        return VERSION >= INT64_ADD_AT_SINCE
    return dtype.name in SCATTER_DTYPES[name]


def check_copy(target, source):
    """Between like layouts CuPy calls `cudaMemcpyAsync`, whose result is undefined if the two overlap."""
    if not isinstance(source, np.ndarray) or not target.flags.forc:
        return
    is_alike = (target.shape, target.strides, target.dtype) == (source.shape, source.strides, source.dtype)
    if is_alike and target.ctypes.data != source.ctypes.data and np.may_share_memory(target, source):
        raise ValueError("a copy on a GPU is given overlapping memory")


def scatter(target, key, values):
    """Which of several writes to one element lands is undefined on a GPU. Here it is the first; in NumPy, the last."""
    positions = np.arange(target.size).reshape(target.shape)[key]
    spread = np.empty(positions.shape, target.dtype)
    spread[...] = values
    target.flat[positions.ravel()[::-1]] = spread.ravel()[::-1]


def call(name, function, args, kwargs):
    """`function(*args, **kwargs)`, where that is NumPy's function or unbound method of that name."""
    axis = kwargs.get("axis", args[1] if len(args) > 1 else None)
    if name in _REDUCTIONS and not args[0].ndim and axis not in (None, ()):
        raise np.exceptions.AxisError(f"CuPy's {name} takes no axis for a 0-d array")
    if name == "copyto":
        check_copy(*args[:2])
    if name in ("sort", "argsort") and kwargs.get("kind") not in (None, "stable"):
        raise ValueError("CuPy has only a stable sort")
    if name in ("take", "take_along_axis") and args[0].size:
        axis = kwargs.get("axis", args[2] if len(args) > 2 else None)
        args = [args[0], np.asarray(args[1]) % (args[0].size if axis is None else args[0].shape[axis]), *args[2:]]
    if name == "linalg.solve" and args[1].ndim > 1 and args[0].shape[:-1] != args[1].shape[:-1]:
        raise ValueError("CuPy's solve does not broadcast batches")
    try:
        return function(*args, **kwargs)
    except np.linalg.LinAlgError:
        if checks_linalg() or name not in ("linalg.cholesky", "linalg.inv", "linalg.solve"):
            raise
        return np.full_like(args[-1], np.nan)
