"""Making tensors from data, and from nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from aiograd._graph.base import TensorBase, requires_grad, wrap
from aiograd._kernels.copying import converted, copy_into, counting
from aiograd._kernels.masking import triangle
from aiograd._kernels.row_sparse import RowSparse
from aiograd._kernels.selecting import positions
from aiograd._kernels.tiles import LONG, blocks, blockwise
from aiograd._ops.copies import clone, contiguous
from aiograd._ops.core.arguments import as_int, as_ints, data_of
from aiograd._ops.core.conversion import check_castable, to_array, unmasked
from aiograd._ops.core.declare import Op
from aiograd._ops.core.promotion import cast
from aiograd._ops.core.transfer import move
from aiograd._values.blanks import blank
from aiograd._values.devices import CPU, META, Device, DeviceLike, as_device, get_default_device
from aiograd._values.dtypes import (
    Array,
    DType,
    DTypeLike,
    Number,
    Shape,
    as_dtype,
    get_default_dtype,
    int64,
)
from aiograd._values.memory_formats import format_of, memory_format, preserve_format
from aiograd._values.mode import current_mode
from aiograd._values.naming import type_name
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class Options(TypedDict, total=False):
    """The keywords of every factory."""

    dtype: DTypeLike | None
    device: DeviceLike | None
    requires_grad: bool
    memory_format: memory_format
    pin_memory: bool  # accepted, and without effect


def dtype_option(op: str, options: Options, default: DType | None = None) -> DType:
    dtype = options.get("dtype")
    return as_dtype(dtype, op) if dtype is not None else get_default_dtype() if default is None else default


def _check_keywords(op: str, options: Options) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{op}: unexpected keyword {min(unknown)!r}; it takes dtype, device and requires_grad")


def finish(op: str, array: Array, options: Options) -> Tensor:
    """A new leaf on a fresh array."""
    _check_keywords(op, options)
    return _as_asked(wrap(array, device_option(options)), options)


def _as_asked(leaf: Tensor, options: Options) -> Tensor:
    if "memory_format" in options:
        leaf = contiguous(leaf, options["memory_format"]).detach()
    return leaf.requires_grad_() if options.get("requires_grad") else leaf


def device_option(options: Options) -> Device:
    return get_default_device() if (device := options.get("device")) is None else as_device(device)


def filled(op: str, shape: Shape, dtype: DType, options: Options, make: Callable[[Shape, DType], Array]) -> Tensor:
    """`finish`, for values that the meta device need not make."""
    return finish(op, (blank if device_option(options) is META else make)(shape, dtype), options)


def _copied_as(x: Array, dtype: DType) -> Array:
    return x.astype(dtype) if type(x) is RowSparse else copy_into(np.empty_like(x, dtype, order="C"), x)


_copy = Op("tensor", _copied_as)


def _leaf_copy(op: str, source: Tensor, device: Device, options: Options) -> Tensor:
    """`finish` for values that come from a Tensor, and so through ops."""
    _check_keywords(op, options)
    device = device if options.get("device") is None else as_device(options["device"])
    return _as_asked(move(_copy(source, dtype_option(op, options, source.dtype)), device), options)


def like(op: str, input: Tensor, options: Options) -> Options:
    """Options that default to the dtype and device of `input`."""
    _check_keywords(op, options)
    dtype = dtype_option(op, options, data_of(input, op).dtype)
    if options.get("memory_format") is preserve_format:
        options = {**options, "memory_format": format_of(input._data)}
    return {**options, "dtype": dtype, "device": options.get("device") or input._device}


def shape_option(op: str, sizes: tuple[Any, ...], size: Sequence[int] | None = None) -> Shape:
    if sizes and size is not None:
        raise TypeError(f"{op}: got both the sizes {sizes} and size={size}; pass one")
    shape = as_ints(sizes if size is None else (size,), op)
    if min(shape, default=0) < 0:
        raise RuntimeError(f"{op}: sizes cannot be negative, got {shape}")
    return shape


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A new leaf holding a copy of `data`: a number, nested sequences, an array, a column, a frame or a Tensor."""
    if isinstance(data, TensorBase):
        return _leaf_copy("tensor", data, data._device, options)  # type: ignore[arg-type]
    dtype = options.get("dtype")
    return finish("tensor", to_array("tensor", data, None if dtype is None else as_dtype(dtype, "tensor")), options)


def _is_shareable(array: Array) -> bool:
    dtype = array.dtype
    return dtype.isnative and dtype.kind != "O" and not any(step % array.itemsize for step in array.strides)


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor on the array's own memory. Writes made through NumPy are not noticed by nodes that saved it."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type_name(array)}; use aiograd.tensor(...)")
    dtype = as_dtype(array.dtype, "from_numpy")
    if not _is_shareable(array):
        raise ValueError(
            f"from_numpy: memory of dtype {array.dtype.str} with strides {array.strides} cannot be shared; "
            "use aiograd.tensor(array), which copies"
        )
    shared = wrap(unmasked("from_numpy", array).view(dtype), CPU)
    shared._writes.aliased = True
    return shared


def as_tensor(data: Any, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """`data` as a tensor, sharing its memory and keeping its history where that is possible."""
    if isinstance(data, np.ndarray) and _is_shareable(data):
        data = unmasked("as_tensor", data)
        if dtype is not None:
            check_castable("as_tensor", data, as_dtype(dtype, "as_tensor"))
        data = from_numpy(data)
    if not isinstance(data, TensorBase):
        return tensor(data, dtype=dtype, device=device)
    result = cast(data, data._data.dtype if dtype is None else as_dtype(dtype, "as_tensor"))
    return result if device is None else move(result, as_device(device))


def asarray(
    obj: Any, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """`as_tensor`, where `copy` True always copies and False refuses to."""
    if isinstance(obj, np.ndarray) and dtype is not None:
        check_castable("asarray", unmasked("asarray", obj), as_dtype(dtype, "asarray"))
    can_share = isinstance(obj, TensorBase) or (isinstance(obj, np.ndarray) and _is_shareable(obj))
    shared = as_tensor(obj, None if can_share else dtype)
    result = as_tensor(shared, dtype, device)
    is_shared = result is shared and (shared is obj or shared._writes.aliased)
    if copy is False and not is_shared:
        raise ValueError(
            f"asarray: this {type(obj).__name__} cannot become that tensor without a copy; drop copy=False"
        )
    return clone(result) if copy and is_shared else result


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor on the memory of any object that has `__dlpack__`, such as another library's tensor."""
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(ext_tensor).__name__} has no __dlpack__; pass the array itself")
    source = unmasked("from_dlpack", ext_tensor) if isinstance(ext_tensor, np.ndarray) else ext_tensor
    return from_numpy(np.from_dlpack(source))


def zeros(*sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros."""
    return filled("zeros", shape_option("zeros", sizes, size), dtype_option("zeros", options), options, np.zeros)


def ones(*sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones."""
    return filled("ones", shape_option("ones", sizes, size), dtype_option("ones", options), options, _everywhere(1))


def _everywhere(value: Array | Number) -> Callable[[Shape, DType], Array]:
    return lambda shape, dtype: copy_into(np.empty(shape, dtype), np.asarray(value, dtype))


def empty(*sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor whose values have not been set."""
    make = np.empty if current_mode().plain else np.zeros  # two recordings of a captured call must agree
    return filled("empty", shape_option("empty", sizes, size), dtype_option("empty", options), options, make)


def full(size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor with every element `fill_value`."""
    value = tensor(fill_value, dtype=options.get("dtype"), device=CPU)
    if value._data.ndim:
        raise TypeError(f"full: fill_value must be a number, got shape {value.shape}; use expand(...).clone()")
    shape = shape_option("full", (size,))
    if isinstance(fill_value, TensorBase):
        return _leaf_copy("full", value.expand(shape), get_default_device(), options)
    return filled("full", shape, value._data.dtype, options, _everywhere(value._data))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Zeros with the shape, dtype and device of `input`."""
    return zeros(data_of(input, "zeros_like").shape, **like("zeros_like", input, options))


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Ones with the shape, dtype and device of `input`."""
    return ones(data_of(input, "ones_like").shape, **like("ones_like", input, options))


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Unset values with the shape, dtype and device of `input`."""
    return empty(data_of(input, "empty_like").shape, **like("empty_like", input, options))


def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """`fill_value` with the shape, dtype and device of `input`."""
    return full(data_of(input, "full_like").shape, fill_value, **like("full_like", input, options))


def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`tensor`, with this tensor's dtype and device."""
    return tensor(data, **like("new_tensor", input, options))


def new_full(input: Tensor, size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """`full`, with this tensor's dtype and device."""
    return full(size, fill_value, **like("new_full", input, options))


def new_zeros(
    input: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """`zeros`, with this tensor's dtype and device."""
    return zeros(*sizes, size=size, **like("new_zeros", input, options))


def new_ones(
    input: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """`ones`, with this tensor's dtype and device."""
    return ones(*sizes, size=size, **like("new_ones", input, options))


def new_empty(
    input: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """`empty`, with this tensor's dtype and device."""
    return empty(*sizes, size=size, **like("new_empty", input, options))


def _number(value: Any, op: str, argument: str) -> Number:
    if isinstance(value, TensorBase) and requires_grad(value):
        raise RuntimeError(f"{op}: {argument} requires grad, which would be lost; use .detach(), or scale the result")
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, int | float):
        raise TypeError(f"{op}: {argument} must be a real number, got {value!r}")
    return number


def arange(
    start: Number | Tensor = 0,
    end: Number | Tensor | None = None,
    step: Number | Tensor = 1,
    **options: Unpack[Options],
) -> Tensor:
    """`start`, `start + step`... up to but without `end`. Given one number, it is the end."""
    first, last = (0, start) if end is None else (start, end)
    first, last, stride = (
        _number(first, "arange", "start"),
        _number(last, "arange", "end"),
        _number(step, "arange", "step"),
    )
    first, last, stride = _for_dtype("arange", options, first, last, stride)
    if not stride or not math.isfinite(last - first) or not (last - first) * stride >= 0:
        raise RuntimeError(f"arange: steps of {stride} do not lead from {first} to {last}; check the sign and the ends")
    whole = all(isinstance(each, int) for each in (first, last, stride))
    count = -((first - last) // stride) if whole else math.ceil((last - first) / stride)
    values = blockwise(lambda at: first + stride * at, counting(int(count)))
    return _converted("arange", values, options, int64 if whole else None)


def _for_dtype(op: str, options: Options, *numbers: Number) -> list[Number]:
    """For an integer dtype, the ends are truncated before the values between them are worked out."""
    whole = dtype_option(op, options).kind != "f"
    return [int(number) if whole and math.isfinite(number) else number for number in numbers]


def _converted(op: str, values: Array, options: Options, default: DType | None = None) -> Tensor:
    dtype = dtype_option(op, options, default)
    return finish(op, values if values.dtype == dtype else quiet().run(converted, values, dtype), options)


def _spaced(op: str, start: Any, end: Any, steps: int, options: Options) -> Array:
    (count,) = shape_option(op, (as_int(steps, op, "steps"),))
    first, last = _for_dtype(op, options, _number(start, op, "start"), _number(end, op, "end"))
    if count <= LONG or not (step := (float(last) - float(first)) / (count - 1)):
        return quiet().run(np.linspace, first, last, count)
    values = quiet().run(blockwise, lambda at: at * step + float(first), counting(count))
    values[-1] = last
    return values


def linspace(start: Number | Tensor, end: Number | Tensor, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included."""
    return _converted("linspace", _spaced("linspace", start, end, steps, options), options)


def logspace(
    start: Number | Tensor, end: Number | Tensor, steps: int, base: float = 10.0, **options: Unpack[Options]
) -> Tensor:
    """`base ** linspace(start, end, steps)`."""
    exponents = _spaced("logspace", start, end, steps, options)
    return _converted("logspace", quiet().run(blockwise, lambda each: np.power(base, each), exponents), options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """A matrix of `n` rows and `m` columns (by default `n`), with ones on the diagonal and zeros elsewhere."""
    rows, columns = shape_option("eye", (n, n if m is None else m))
    if rows * columns <= LONG:
        return finish("eye", np.eye(rows, columns, dtype=dtype_option("eye", options)), options)
    array = np.zeros((rows, columns), dtype_option("eye", options))
    diagonal = array.reshape(-1)[:: columns + 1][: min(rows, columns)]
    for part in blocks(diagonal.shape, LONG // (columns + 1) + 1):  # each element may be the first on its page
        diagonal[part] = 1
    return finish("eye", array, options)


def _triangle_indices(op: str, lower: bool, row: int, col: int, offset: int, options: Options) -> Tensor:
    rows, columns = shape_option(op, (row, col))
    return _converted(op, positions(triangle(rows, columns, offset, lower)), options, int64)


def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The row indices and the column indices of what `tril` keeps, as two rows."""
    return _triangle_indices("tril_indices", True, row, col, offset, options)


def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The row indices and the column indices of what `triu` keeps, as two rows."""
    return _triangle_indices("triu_indices", False, row, col, offset, options)
