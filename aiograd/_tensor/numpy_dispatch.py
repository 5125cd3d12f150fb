"""NumPy's protocols. A function with an adapter records history, which is also how rules reach higher orders.

Any other runs on the bare arrays, unless that would lose a gradient. The adapters are in the `numpy_*` modules
beside this one. One that meets an option it cannot differentiate returns `NotImplemented`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from aiograd._graph.base import TensorBase, requires_grad, values_of, wrap
from aiograd._ops import copies, factories
from aiograd._ops.core.arguments import common_device
from aiograd._ops.core.conversion import to_array
from aiograd._ops.core.promotion import NUMPY_OPERAND_TYPES, cast
from aiograd._values.devices import Device
from aiograd._values.dtypes import as_dtype, float64, get_default_dtype
from aiograd._values.memory import as_array, current
from aiograd._values.mode import current_mode

F = TypeVar("F", bound=Callable[..., Any])

# By NumPy function, or by ufunc and method.
ADAPTERS: dict[Any, Callable[..., Any]] = {}
# Functions whose results do not vary smoothly with the values, so that there is no gradient to lose.
WITHOUT_GRADIENT: set[Any] = set()


def implements(*functions: Any) -> Callable[[F], F]:
    def register(adapter: F) -> F:
        ADAPTERS.update(dict.fromkeys(functions, adapter))
        return adapter

    return register


def as_tensors(*values: Any) -> list[Any]:
    """Arrays, numbers and lists as Tensors, on the device of the Tensors beside them."""
    device = common_device("NumPy", values)
    return [value if isinstance(value, TensorBase) else _converted(value, device) for value in values]


def _converted(value: Any, device: Device) -> Any:
    if isinstance(value, list | tuple) and next(_tensors_in(value), None) is not None:
        return copies.stack(as_tensors(*value))
    return factories.finish("NumPy", to_array("NumPy", value, floats=float64), {"device": device})


def as_operands(*values: Any) -> list[Any]:
    """`as_tensors`, except that numbers and None stay, so that a number does not widen the dtype."""
    return [
        each
        if each is None or isinstance(each, NUMPY_OPERAND_TYPES)
        else _converted(each, common_device("NumPy", values))
        for each in values
    ]


def as_floats(tensor: Any, dtype: Any = None) -> Any:
    """The tensor with `dtype`; without one, integers and bools get the default float dtype."""
    if dtype is not None:
        return cast(tensor, as_dtype(dtype, "NumPy"))
    return tensor if tensor.dtype.kind == "f" else cast(tensor, get_default_dtype())


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, TensorBase):
        yield value
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _tensors_in(element)


def _bare(value: Any) -> Any:
    if isinstance(value, TensorBase):
        array = values_of(copies.detach(value)).view()  # type: ignore[arg-type]
        if type(array) is np.ndarray:
            array.flags.writeable = False  # a write through NumPy would go unnoticed by nodes that saved the tensor
        return array
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_bare, value))
    return value


def _wrapped(result: Any, like: Any) -> Any:
    if isinstance(result, list | tuple):
        parts = [_wrapped(part, like) for part in result]
        return getattr(type(result), "_make", type(result))(parts)
    if type(result) not in (np.ndarray, type(like._data)) and not isinstance(result, np.generic):
        return result
    try:
        dtype = as_dtype(result.dtype, "NumPy")
    except TypeError:  # such as the complex result of an FFT
        return result
    return wrap(as_array(result).astype(dtype, copy=not result.flags.owndata), like._device)


def _function_and_method(key: Any) -> tuple[Any, str]:
    return key if isinstance(key, tuple) else (key, "__call__")


def _name_of(key: Any) -> str:
    function, method = _function_and_method(key)
    is_numpys = getattr(np, function.__name__, None) is function  # SciPy's ufuncs come this way too
    module = "np" if is_numpys else getattr(function, "__module__", "").replace("numpy", "np", 1)
    return f"{module}.{function.__name__}.{method}".removesuffix(".__call__").lstrip(".")


def has_derivative(tensor: Any) -> bool:
    mode = current_mode()
    return (mode.records and requires_grad(tensor)) or any(each.carries(tensor) for each in mode.interpreters)


def _on_arrays(self: Any, key: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    function, method = _function_and_method(key)
    if function not in WITHOUT_GRADIENT:
        for tensor in filter(has_derivative, _tensors_in([*args, *kwargs.values()])):
            form = " with these options" if key in ADAPTERS else ""
            raise TypeError(
                f"{_name_of(key)} has no derivative{form}, so the gradient of a tensor of shape {tensor._data.shape} "
                "would be lost; use an aiograd op, or pass tensor.detach()"
            )
    with current(self._device):
        result = getattr(function, method)(*_bare(args), **{keyword: _bare(value) for keyword, value in kwargs.items()})
        return result if kwargs.get("out") is not None else _wrapped(result, self)


def _adapted(key: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    adapter = ADAPTERS.get(key)
    if adapter is None:
        return NotImplemented
    try:
        return adapter(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(adapter).bind(*args, **kwargs)
        except TypeError:  # an option that the adapter does not have
            return NotImplemented
        raise


def _stored(key: Any, result: Any, out: Any) -> Any:
    name, (result, _) = _name_of(key), as_tensors(result, out)
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"{name}: a result of {result.dtype} does not go into out of {out.dtype}; convert it first")
    return copies.overwrite(name, out, result)


def _casts_operands(ufunc: np.ufunc, dtype: Any) -> bool:
    """`dtype` is the result's, so it is the operands' only in arithmetic. NumPy itself judges the other cases."""
    return dtype is not None and np.dtype(dtype).kind == "f" and ufunc not in WITHOUT_GRADIENT


def array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    key, options = (ufunc, method), kwargs
    if len(out := kwargs.get("out", ())) == 1 and isinstance(out[0], TensorBase) and "where" not in kwargs:
        del kwargs["out"]
        return _stored(key, getattr(ufunc, method)(*inputs, **kwargs), out[0])
    if method == "at" and isinstance(inputs[0], TensorBase):
        raise TypeError(f"{_name_of(key)} would write to a tensor unnoticed; use index_put_(..., accumulate=True)")
    operands = as_operands(*inputs) if key in ADAPTERS else []
    if kwargs and method == "__call__" and kwargs.keys() == {"dtype"} and _casts_operands(ufunc, kwargs["dtype"]):
        dtype = as_dtype(kwargs["dtype"], _name_of(key))
        operands, options = [cast(each, dtype) for each in as_tensors(*operands)], {}
    result = _adapted(key, operands, options)
    return _on_arrays(self, key, inputs, kwargs) if result is NotImplemented else result


def array_function(self: Any, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "out" in kwargs and not isinstance(kwargs["out"], np.ndarray) and (out := kwargs.pop("out")) is not None:
        return _stored(function, function(*args, **kwargs), out)
    result = _adapted(function, args, kwargs)
    return _on_arrays(self, function, args, kwargs) if result is NotImplemented else result
