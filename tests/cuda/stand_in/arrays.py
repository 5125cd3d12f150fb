"""The array type, and the path that every call on one takes."""

import operator
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.cuda.stand_in import differences, gpus, listing

_NUMBERS = (bool, int, float, complex, np.generic)
# These answer on the host, from an array's description.
_DESCRIBING = {"can_cast", "iscomplexobj", "isrealobj", "may_share_memory", "ndim", "result_type", "shape", "size"}
_DOWNLOADING = {"array2string", "array_repr", "array_str", "item", "shares_memory", "tobytes", "tolist"}
_JOINING = {"column_stack", "concatenate", "dstack", "hstack", "stack", "vstack"}
_WRITING = {"copyto", "fill", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
# Their first argument is not an array.
_CREATING = {"arange", "array", "asarray", "einsum", "empty", "eye", "full", "identity", "ones", "tri", "zeros"}


class ndarray(NDArrayOperatorsMixin):
    __slots__ = ("__weakref__", "_gpu", "_host", "base")

    def __init__(self, host, gpu, base=None):
        self._host, self._gpu, self.base = host, gpu, base

    shape, strides, ndim, size, dtype, itemsize, nbytes = (
        property(operator.attrgetter(f"_host.{name}"))
        for name in ("shape", "strides", "ndim", "size", "dtype", "itemsize", "nbytes")
    )
    T, mT, real = (
        property(lambda self, name=name: _run(name, getattr, (self, name), {})) for name in ("T", "mT", "real")
    )

    @property
    def device(self):
        return gpus.Device(self._gpu)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._host.__array_interface__["data"][0])

    @property
    def flags(self):
        fields = {name: getattr(self._host.flags, name) for name in listing.FLAGS}
        return SimpleNamespace(**fields | {"owndata": self.base is None})

    def get(self, *, order="C"):
        gpus.note("wait", self._gpu, "get")
        return self._host.copy(order)

    def __array__(self, *args, **kwargs):
        raise TypeError("a GPU array does not turn into a NumPy array by itself")

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __repr__(self):
        return repr(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __reduce__(self):
        return array, (self.get(order="A"),)

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key, has_arrays = _host_key(self, key)
        if has_arrays:
            return ndarray(np.array(self._host[key], order="C"), self._gpu)
        return ndarray(self._host[key], self._gpu, _owner(self))

    def __setitem__(self, key, values):
        key, has_arrays = _host_key(self, key)
        values = _operand("a write", values)
        _launch("setitem", [self, values])
        if not has_arrays:
            differences.check_copy(self._host[key], _unwrapped(values, []))
        with np.errstate(all="ignore"):
            (differences.scatter if has_arrays else operator.setitem)(self._host, key, _unwrapped(values, []))

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        # CuPy looks at every input, so it declines `ufunc.at` with a tuple of indices too.
        if not all(isinstance(each, (ndarray, np.ndarray, *_NUMBERS)) for each in (*inputs, *kwargs.get("out", ()))):
            return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        name = ufunc.__name__
        if name in listing.FUNCTIONS:  # matmul
            return _checked(name, listing.FUNCTIONS[name], ufunc, inputs, kwargs)
        return getattr(Ufunc(ufunc), method)(*inputs, **kwargs) if name in listing.UFUNCS else NotImplemented

    def __array_function__(self, function, types, args, kwargs):
        name = ".".join([*function.__module__.split(".")[1:], function.__name__])
        if name not in listing.FUNCTIONS or not all(issubclass(each, ndarray | np.ndarray) for each in types):
            return NotImplemented
        if args and name not in _CREATING | _DESCRIBING:
            needed = args[0] if name in _JOINING else args[:1]
            if not all(isinstance(each, ndarray) for each in needed):
                raise TypeError(f"CuPy's {name} needs GPU arrays, got {[type(each).__name__ for each in needed]}")
        if name in ("array", "asarray") and not isinstance(args[0], ndarray):
            listing.check_call(name, listing.FUNCTIONS[name], args, kwargs)
            return array(function(*args, **kwargs))
        if name == "where":
            args = [_operand(name, each) for each in args]
        return _checked(name, listing.FUNCTIONS[name], function, args, kwargs)


def _method(name, parameters):
    function = getattr(np.ndarray, name)
    return lambda *args, **kwargs: _checked(name, ["self", *parameters], function, args, kwargs)


for _name, _parameters in listing.METHODS.items():
    setattr(ndarray, _name, _method(_name, _parameters))


class Ufunc:
    def __init__(self, ufunc):
        self._ufunc, self._name = ufunc, ufunc.__name__

    def __call__(self, *inputs, **kwargs):
        listing.check_call(self._name, listing.KEYWORDS["ufunc"], (), kwargs)
        return _run(self._name, self._ufunc, [_operand(self._name, each) for each in inputs], kwargs)

    def __getattr__(self, method):
        if method not in listing.UFUNCS[self._name]:
            raise NotImplementedError(f"CuPy has no {self._name}.{method}")
        if method == "at":
            return self._at
        parameters = listing.KEYWORDS.get(f"ufunc.{method}", ["*args", *listing.KEYWORDS["ufunc"]])
        return lambda *args, **kwargs: _checked(method, parameters, getattr(self._ufunc, method), args, kwargs)

    def _at(self, target, key, values):
        if not differences.has_scatter(self._name, target.dtype):
            raise TypeError(f"CuPy has no {self._name}.at for {target.dtype}")
        key, _ = _host_key(target, key)
        _launch(f"{self._name}.at", [target, _operand("at", values)])
        with np.errstate(all="ignore"):
            self._ufunc.at(target._host, key, np.asarray(_unwrapped(values, [])).astype(target.dtype))


def array(source, dtype=None, *, order="K"):
    """A copy on the current GPU, of an array that may be anywhere."""
    gpus.note("launch", gpus.current(), "array")
    return ndarray(
        np.array(source._host if isinstance(source, ndarray) else source, dtype, order=order), gpus.current()
    )


def as_strided(x, shape=None, strides=None):
    return ndarray(np.lib.stride_tricks.as_strided(x._host, shape, strides), x._gpu)  # CuPy gives it no `base`


def _owner(view):
    return view if view.base is None else view.base


def _operand(name, value):
    if not isinstance(value, (ndarray, *_NUMBERS)):
        raise TypeError(f"{name} on a GPU takes GPU arrays and numbers, not {type(value).__name__}")
    return value


def _launch(name, operands):
    if not gpus.HAS_TOOLKIT:
        raise RuntimeError("libnvrtc is not found")
    for operand in operands:
        if isinstance(operand, ndarray) and operand._gpu != gpus.current():
            raise ValueError(f"{name} runs on GPU {gpus.current()}, but is given an array on GPU {operand._gpu}")
    gpus.note("launch", gpus.current(), name)


def _host_key(indexed, key):
    """The key for the host array, and whether it has index arrays. CuPy uploads those that are on the host."""
    entries = key if isinstance(key, tuple) else (key,)
    host = [each._host if isinstance(each, ndarray) else each for each in entries]
    indices = [each for each in host if isinstance(each, np.ndarray | list | tuple | bool | np.bool_)]
    if indices:
        _launch("indexing", [indexed, *entries])
        if any(np.asarray(each).dtype.kind == "b" for each in indices):
            gpus.note("wait", indexed._gpu, "a mask's count")
    return differences.wrapped_key(indexed.shape, host), bool(indices)


def _unwrapped(value, found):
    if isinstance(value, ndarray):
        found.append(value)
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError("a host array cannot be used together with GPU arrays")
    return type(value)([_unwrapped(each, found) for each in value]) if type(value) in (list, tuple) else value


def _checked(name, parameters, function, args, kwargs):
    listing.check_call(name, parameters, args, kwargs)
    if name == "take" and isinstance(args[1], np.ndarray):
        args = [args[0], array(args[1]), *args[2:]]
    return _run(name, function, args, kwargs)


def _run(name, function, args, kwargs):
    given = []
    host_args, host_kwargs = _unwrapped(list(args), given), {key: _unwrapped(v, given) for key, v in kwargs.items()}
    with np.errstate(all="ignore"):  # a GPU reports no floating-point errors
        result = differences.call(name, function, host_args, host_kwargs)
    if name in _DESCRIBING:
        return result
    if name in _DOWNLOADING:
        gpus.note("wait", given[0]._gpu, name)
        return result
    parts = result if isinstance(result, tuple | list) else [] if result is None else [result]
    parts = [_wrapped(name, part, given) for part in parts]
    writes = result is None or name in _WRITING or isinstance(function, np.ufunc) or kwargs.get("out") is not None
    if writes or any(part.base is None and all(part is not each for each in given) for part in parts):
        _launch(name, given)
    if name in differences.WAITING or (name.startswith("linalg.") and differences.checks_linalg()):
        gpus.note("wait", gpus.current(), name)
    if isinstance(result, tuple | list):
        return parts if isinstance(result, list) else tuple(parts)  # never a named tuple
    return parts[0] if parts else None


def _wrapped(name, result, given):
    result = np.asarray(result)  # a number stays on the GPU, as a 0-d array
    result.flags.writeable = True  # CuPy has no read-only arrays, not even broadcasts and diagonals
    for source in given:
        if result is source._host:
            return source
        if result.base is not None and (np.may_share_memory(result, source._host) or not (result.size or source.size)):
            return ndarray(result, source._gpu, _owner(source))
    keeps_layout = name in differences.KEEPING_LAYOUT or name.startswith("linalg.")
    return ndarray(result if keeps_layout or result.flags.c_contiguous else result.copy(), gpus.current())
