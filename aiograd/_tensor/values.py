"""The part of `Tensor` that is about its values: sizes, conversions, printing and copying."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeVar, overload

import numpy as np

from aiograd._graph.base import TensorBase, alias, history_of, new, requires_grad, state_of, values_of, wrap
from aiograd._graph.node import name_of
from aiograd._kernels.row_sparse import RowSparse
from aiograd._ops import copies, views
from aiograd._ops.core.arguments import as_dim, data_of
from aiograd._ops.core.promotion import cast
from aiograd._ops.core.transfer import move
from aiograd._ops.core.view_link import ViewOp, retyped
from aiograd._tensor.history import Differentiable
from aiograd._tensor.ties import note_parameter
from aiograd._values import dtypes
from aiograd._values import memory_formats as formats
from aiograd._values.blanks import blank
from aiograd._values.devices import CPU, META, Device, DeviceLike, as_device
from aiograd._values.dtypes import Array, DType, DTypeLike, Shape, as_dtype, get_default_dtype
from aiograd._values.memory import address, on_host, owner_of
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

T = TypeVar("T", bound="Tensor")
_PICKLE_FORMAT = 1

same_values = ViewOp("alias", lambda x: x[...], x=lambda g: g)
same_values.node_class._takes_rows = property(lambda node: node._edges[0]._takes_rows)  # type: ignore[assignment]


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        """The product of the sizes."""
        return math.prod(self)

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> Size: ...
    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return Size(item) if isinstance(key, slice) else item

    def __add__(self, other: tuple[int, ...]) -> Size:  # type: ignore[override]
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: tuple[int, ...]) -> Size:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, times: SupportsIndex) -> Size:
        return Size(tuple(self) * times) if isinstance(times, int) else NotImplemented

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"aiograd.Size({list(self)})"


def as_gpu(op: str, device: DeviceLike | int | None) -> Device:
    """The CUDA device of that name or number; the first for None."""
    chosen = Device("cuda", device or 0) if device is None or isinstance(device, int) else Device(device)
    if not chosen.is_cuda:
        raise ValueError(f"{op}: {chosen} is not a CUDA device; pass 'cuda' or 'cuda:N'")
    return chosen


class Values(Differentiable):
    """Sizes, conversions, printing and copying."""

    __slots__ = ()

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return Size(self._data.shape)

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._data.dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> Device:
        """Where the memory is, and which executor runs this tensor's nodes."""
        return self._device

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._data.ndim  # type: ignore[no-any-return]

    def dim(self) -> int:
        """The number of dimensions."""
        return self.ndim

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        """The shape, or the size of one dimension."""
        return self.shape if dim is None else self._data.shape[self._existing_dim(dim, "size")]

    @overload
    def stride(self, dim: None = None) -> tuple[int, ...]: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> tuple[int, ...] | int:
        """How many elements apart neighbours are, in every dimension or in one."""
        strides = tuple(step // self._data.itemsize for step in self._data.strides)
        return strides if dim is None else strides[self._existing_dim(dim, "stride")]

    def _existing_dim(self, dim: int, op: str) -> int:
        if not self.ndim:
            raise IndexError(f"{op}: a 0-d tensor has no dimension {dim}; call it without one")
        return as_dim(dim, self.ndim, op)

    def numel(self) -> int:
        """The number of elements."""
        return self._data.size  # type: ignore[no-any-return]

    def element_size(self) -> int:
        """The bytes that one element takes."""
        return self._data.itemsize  # type: ignore[no-any-return]

    def data_ptr(self) -> int:
        """The address of the first element."""
        return 0 if self._device is META else address(self._data)

    def is_contiguous(self, memory_format: formats.memory_format = formats.contiguous_format) -> bool:
        """Whether the memory is in that order, by default row-major, without gaps."""
        return formats.has_format(self._data, memory_format)

    def is_floating_point(self) -> bool:
        """Whether the dtype is a float dtype."""
        return self.dtype.kind == "f"

    def to(
        self: Any,
        *targets: DeviceLike | DTypeLike | Tensor | int | None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: formats.memory_format = formats.preserve_format,
    ) -> Tensor:
        """The tensor on a device, with a dtype, or like another tensor; itself if nothing has to change."""
        flags: list[bool] = []  # `non_blocking`, then `copy`
        for target in targets:
            if isinstance(target, bool):
                flags.append(target)
            elif isinstance(target, int):
                device = as_gpu("to", target)
            elif isinstance(target, TensorBase):
                device, dtype = target._device, target._data.dtype
            elif isinstance(target, str | Device):
                device = target
            elif target is not None:
                dtype = target
        where = self._device if device is None else as_device(device)
        result = move(self if dtype is None else cast(self, as_dtype(dtype, "to")), where)
        if memory_format is not formats.preserve_format:
            result = copies.contiguous(result, memory_format)
        return copies.clone(self) if result is self and (copy or any(flags[1:])) else result

    def cpu(self: Any) -> Tensor:
        """`to("cpu")`."""
        return move(self, CPU)

    def cuda(self: Any, device: DeviceLike | int | None = None, non_blocking: bool = False) -> Tensor:
        """`to("cuda:N")`. As there, `non_blocking` is accepted and changes nothing."""
        return move(self, as_gpu("cuda", device))

    @property
    def is_cuda(self) -> bool:
        """Whether the memory is on a GPU."""
        return self._device.is_cuda

    @property
    def is_meta(self) -> bool:
        """Whether it is on the `meta` device, with a shape and a dtype but no values."""
        return self._device is META

    def type_as(self, other: Tensor) -> Tensor:
        """The tensor with the dtype of `other`."""
        return cast(self, data_of(other, "type_as", "other").dtype)

    def as_subclass(self: Any, cls: type[T]) -> T:
        """A view of this tensor, still attached to the graph, whose class is `cls`."""
        if not (isinstance(cls, type) and issubclass(cls, TensorBase._result_class)):
            raise TypeError(f"as_subclass: expected a subclass of Tensor, got {cls!r}")
        return retyped(same_values(self), cls)

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        """An array on the same memory. Writes made through it are not noticed by nodes that saved the tensor."""
        mode = current_mode()
        if not force and mode.records and (requires_grad(self) or mode.differentiates(self, in_reverse=False)):
            raise RuntimeError("numpy: this tensor requires grad, which an array would lose; use .detach().numpy()")
        if self._device.is_cuda:
            if not force:
                raise TypeError(f"numpy: this tensor is on {self._device}, not in host memory; use .cpu().numpy()")
            return on_host(values_of(self))  # type: ignore[no-any-return]
        return values_of(copies.detach(self)).view()  # type: ignore[arg-type, no-any-return]

    def to_numpy(self) -> np.ndarray[Any, Any]:
        """`numpy()`, under the name that matplotlib looks for."""
        return self.numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        was_replaced, values = _is_replaced(self), values_of(self).tolist()
        return values if was_replaced == _is_replaced(self) else values_of(self).tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self._data.size != 1:
            raise RuntimeError(
                f"a tensor of shape {self._data.shape} is not one scalar, so its value as a number or a truth is "
                "ambiguous; index it, or reduce it with .sum(), .any() or .all()"
            )
        value = values_of(self).item()
        return values_of(self).item() if _is_replaced(self) else value

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.is_floating_point() or self._data.size != 1:
            raise TypeError(f"only one integer can be an index, not {self.dtype} of shape {self._data.shape}")
        return int(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len: a 0-d tensor has no length; use .item() for its value")
        return len(self._data)

    def __iter__(self: Any) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iter: a 0-d tensor cannot be iterated over; use .item() for its value")
        return iter(views.unbind(self))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.ndim else object.__format__(self, spec)

    def __repr__(self) -> str:
        if hider := current_mode().hider_of(self):
            return hider.shown(self)  # type: ignore[arg-type]
        if self._device is META:
            learns = ", requires_grad=True" if requires_grad(self) else ""
            return f"tensor(..., size={self._data.shape}, device='meta', dtype={self._data.dtype}{learns})"
        data, prefix = on_host(values_of(self)), "tensor("
        show = partial(np.array2string, separator=", ", precision=4, prefix=prefix)
        is_sparse = type(data) is RowSparse
        parts = [f"indices={show(data.rows[None])}", f"values={show(data.values)}"] if is_sparse else [show(data)]
        if is_sparse or (not data.size and data.ndim != 1):
            parts.append(f"size={data.shape}")
        if self._device is not CPU:
            parts.append(f"device='{self._device}'")
        if data.dtype not in (get_default_dtype(), dtypes.int64, dtypes.bool_):
            parts.append(f"dtype={data.dtype}")
        try:
            edge = history_of(self)
        except RuntimeError:  # a view whose history cannot be rebuilt
            parts.append("grad_fn=<Invalid>")
        else:
            if edge is not None or requires_grad(self):
                parts.append("requires_grad=True" if edge is None else f"grad_fn=<{name_of(edge)}>")
        return f"{prefix}{', '.join(parts)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickles the values, `requires_grad` and attributes; not the history, hooks or `.grad`."""
        return self._reduced(alias(self))

    def _reduced(self, values: Tensor) -> tuple[Any, ...]:
        state = object.__getstate__(self)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        slots = {name: value for name, value in slots.items() if name not in TensorBase.__slots__}
        data = _Blank(self._data.shape, self._data.dtype) if self._device is META else on_host(values_of(values))
        arguments = (_PICKLE_FORMAT, type(self), data, str(self._device), requires_grad(self))
        return _rebuild, arguments, (attributes, slots)

    def __copy__(self) -> Any:
        _, arguments, (attributes, slots) = self._reduced(values := alias(self))
        duplicate = _rebuild(*arguments)
        duplicate._data, duplicate._writes = values._data, values._writes
        note_parameter(duplicate)
        return _with_attributes(duplicate, attributes, slots)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if history_of(self) is not None:
            raise RuntimeError("deepcopy: only a leaf tensor can be copied, as its graph cannot; use .detach() first")
        _, (version, cls, data, *rest), attributes = self._reduced(values := alias(self))
        duplicate = memo[id(self)] = _rebuild(version, cls, _copy_keeping_aliases(data, memo), *rest)
        if not self.is_inference():
            duplicate._writes = memo.setdefault(id(values._writes), duplicate._writes)
            duplicate._writes.aliased = True
            memo.setdefault(id(memo), []).append(values)  # which keeps that id taken
            note_parameter(duplicate)
        if self._state is not None:
            state = state_of(duplicate)
            state.has_grad_dtype, state.grad_dtype = self._state.has_grad_dtype, self._state.grad_dtype
            state.grad = copy.deepcopy(self._state.grad, memo)
        return _with_attributes(duplicate, *copy.deepcopy(attributes, memo))


class _Blank(NamedTuple):
    """What a pickle has for the array of a meta tensor. Pickles name this class."""

    shape: Shape
    dtype: DType


def _is_replaced(tensor: TensorBase) -> bool:
    """Whether a snapshot has other memory for it, as after a write in place that came during a read."""
    return id(tensor) in (current_mode().replaced or ())


def _copy_keeping_aliases(data: Array, memo: dict[int, Any]) -> Array:
    """Within one `deepcopy`, arrays that shared memory get copies that do too."""
    if type(data) in (RowSparse, _Blank):
        return copy.copy(data) if type(data) is _Blank else data.copy()
    owner = owner_of(data)
    if not (owner.flags.forc and data.size):
        return data.copy(order="K")
    memory = copy.deepcopy(owner, memo).ravel(order="K")
    return np.ndarray(data.shape, data.dtype, memory, address(data) - address(owner), data.strides)


def _with_attributes(tensor: Tensor, attributes: dict[str, Any] | None, slots: dict[str, Any]) -> Tensor:
    vars(tensor).update(attributes or {})
    for name, value in slots.items():
        setattr(tensor, name, value)
    return tensor


def _rebuild(format_version: int, cls: type[Tensor], data: Array, device: str, needs_grad: bool) -> Tensor:
    """Pickles name this function, so its module, name and parameters must stay."""
    if format_version > _PICKLE_FORMAT:
        raise RuntimeError(f"this tensor was pickled in format {format_version}, by a newer aiograd; upgrade aiograd")
    dtype = as_dtype(data.dtype, "unpickle")
    data = blank(data.shape, dtype) if type(data) is _Blank else data
    plain = wrap(data.astype(dtype) if type(data) is RowSparse else data.view(dtype), as_device(device))
    tensor = new(cls)
    tensor._data, tensor._device, tensor._writes = plain._data, plain._device, plain._writes
    tensor._edge = tensor._state = None
    state_of(tensor).requires_grad = needs_grad
    note_parameter(tensor)
    return tensor
