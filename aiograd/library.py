"""Wrap any NumPy function as an op. It needs no derivative until a backward pass reaches it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, SupportsIndex, overload

import numpy as np

from aiograd._atomic import keep_trying, try_write
from aiograd._graph.base import memory_of, own_memory, requires_grad, submit, wrap
from aiograd._ops.core.arguments import common_device
from aiograd._ops.core.inplace import check_writable, count_write
from aiograd._ops.core.view_link import link_view
from aiograd._tensor import Tensor
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array, as_dtype
from aiograd._values.interpreters import Memory, Write
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import current
from aiograd._values.mode import current_mode
from aiograd._values.mode_switch import holding
from aiograd._values.routines import is_async
from aiograd.autograd._arguments import bind
from aiograd.autograd._nested import leaves_of, replace_leaves
from aiograd.autograd._opaque_call import Derivative, record_opaque

__all__ = ["CustomOp", "custom_op", "debug_mode", "register_autograd"]

_debug: ContextVar[bool] = ContextVar("aiograd.library.debug", default=False)


def debug_mode(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside, every custom op is checked to mutate and alias only what it declared. This copies its inputs."""
    return holding(_debug, enabled)


class CustomOp:
    """What `custom_op` returns. Call it like the function, with Tensors where the function takes arrays."""

    def __init__(self, name: str, function: Callable[..., Any], mutates_args: Iterable[str], view_of: str | None):
        if is_async(function) or not callable(function):
            raise TypeError(
                f"custom_op {name!r}: expected a plain def, got {function!r}; for async code use a Function"
            )
        if isinstance(mutates_args, str):
            raise TypeError(f"custom_op {name!r}: mutates_args is a collection of names; pass ({mutates_args!r},)")
        self.name = name
        self._function = function
        self._mutates = tuple(mutates_args)
        self._returns_view = view_of is not None
        self._derivative: Derivative | None = None
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # a function written in C
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = list(self._signature.parameters)
        if unknown := [each for each in self._mutates if each not in parameters]:
            raise ValueError(f"custom_op {name!r}: mutates_args names {unknown}, but the parameters are {parameters}")
        if view_of is not None and (parameters[:1] != [view_of] or view_of in self._mutates):
            raise ValueError(
                f"custom_op {name!r}: the only aliasing supported is a first output that is a view of a first "
                f"argument which is not mutated, not of {view_of!r}; reorder the parameters, or return a copy"
            )
        functools.update_wrapper(self, function)

    def __repr__(self) -> str:
        return f"<CustomOp {self.name}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """By name where a worker can import it, as a function is."""
        module, name = vars(self).get("__module__", "__main__"), vars(self).get("__qualname__", "")
        importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is self
        return name if importable else super().__reduce_ex__(protocol)

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """Add a derivative: `backward(ctx, *grad_outputs)`, a def or async def, as in a Function.

        It returns a gradient for each argument (a list for a list). `setup_context(ctx, inputs, output)` saves
        what it needs; for a function with keyword-only parameters, it is `(ctx, inputs, keyword_only_inputs, output)`.
        """
        if not callable(backward):
            raise TypeError(f"register_autograd: backward must be a function (def or async def), got {backward!r}")
        self._derivative = Derivative(self.name, backward, setup_context)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = bind(self.name, self._signature, args, kwargs)
        given = list(bound.arguments)  # a function written in C may refuse the defaults that it advertises
        bound.apply_defaults()
        return current_mode().interpret("custom_op", functools.partial(CustomOp._record, given=given), self, bound)

    def _record(self, bound: inspect.BoundArguments, given: list[str]) -> Any:
        inputs = leaves_of(bound.arguments)
        mutated = leaves_of([bound.arguments[name] for name in self._mutates])
        records = current_mode().records and any(map(requires_grad, inputs))
        for tensor in mutated:
            check_writable(self.name, tensor, records)
        run = functools.partial(self._run, {name: bound.arguments[name] for name in given}, inputs, mutated)
        return record_opaque(self.name, run, bound, mutated, self._derivative)

    def _run(self, given: dict[str, Any], inputs: list[Tensor], mutated: list[Tensor]) -> Any:
        device, memory = common_device(self.name, inputs), {each: memory_of(each) for each in inputs}
        with current(device):
            return self._as_tensors(self._call_on_arrays(given, memory, mutated), device, memory, mutated)

    def _call_on_arrays(self, given: dict[str, Any], memory: dict[Tensor, Memory], mutated: list[Tensor]) -> Any:
        watched = [each for each in memory if _debug.get() and not any(each._writes is m._writes for m in mutated)]
        copies, results = [memory[each][0].copy() for each in watched], []

        def call() -> None:
            arrays = inspect.BoundArguments(self._signature, replace_leaves(given, lambda each: memory[each][0]))
            results.append(self._function(*arrays.args, **arrays.kwargs))

        def mutate(write: Write) -> None:
            def action(*_: Array) -> None:
                memory.update(zip(mutated, map(own_memory, write.targets)))
                call()

            keep_trying(lambda: try_write(write.targets, action, write.counted), check_cancelled)

        if mutated:
            submit(Write(self.name, mutated, mutate))
        else:
            call()
        for tensor, before in zip(watched, copies):
            if memory[tensor][0].tobytes() != before.tobytes():
                count_write(tensor)  # so that nodes which saved it refuse to run
                raise RuntimeError(f"{self.name} mutated an argument that it did not declare; add it to mutates_args")
        return results.pop()

    def _as_tensors(self, result: Any, device: Device, memory: dict[Tensor, Memory], mutated: list[Tensor]) -> Any:
        arrays = [array for array, _ in memory.values()]  # the inputs', and then the outputs' too
        kinds = (np.ndarray, np.generic, *map(type, arrays[:1]))
        first = result[0] if isinstance(result, tuple) and result else result
        view_count = len(leaves_of(first, kinds)) if self._returns_view and memory else 0

        def as_output(array: Array) -> Tensor:
            output = next((tensor for tensor in mutated if array is memory[tensor][0]), None)
            if output is None:
                array = np.asarray(array) if isinstance(array, np.generic) else array
                output = wrap(array.astype(as_dtype(array.dtype, self.name), copy=False), device)
                is_view = len(arrays) - len(memory) < view_count
                if not (is_view and self._link_view(output, *next(iter(memory.items())))):
                    self._separate(output, arrays)
            arrays.append(output._data)
            return output

        return replace_leaves(result, as_output, kinds)

    def _link_view(self, output: Tensor, source: Tensor, memory: Memory) -> bool:
        if output.dtype == source.dtype and np.may_share_memory(output._data, memory[0]):
            output._data = output._data.view()
            link_view(output, source, memory[1], None)
            return True
        if _debug.get() and output._data.size:
            raise RuntimeError(f"{self.name} declares a view, but its first output is none; remove view_of")
        return False

    def _separate(self, output: Tensor, others: list[Array]) -> None:
        """An alias that no version counter knows of could give a wrong gradient, so it becomes a copy."""
        shared = [array for array in others if np.may_share_memory(output._data, array)]
        if _debug.get() and any(np.shares_memory(output._data, array) for array in shared):
            raise RuntimeError(f"{self.name} returned an alias that it did not declare; return a copy, or use view_of")
        if shared:
            output._data = output._data.copy()


@overload
def custom_op(
    name: str | None = ..., fn: None = ..., /, *, mutates_args: Iterable[str] = ..., view_of: str | None = ...
) -> Callable[[Callable[..., Any]], CustomOp]: ...
@overload
def custom_op(
    name: str, fn: Callable[..., Any], /, *, mutates_args: Iterable[str] = ..., view_of: str | None = ...
) -> CustomOp: ...
@overload
def custom_op(
    name: Callable[..., Any], /, *, mutates_args: Iterable[str] = ..., view_of: str | None = ...
) -> CustomOp: ...
def custom_op(
    name: Any = None, fn: Any = None, /, *, mutates_args: Iterable[str] = (), view_of: str | None = None
) -> Any:
    """Make an op of a function on NumPy arrays, as a decorator or by a call. Tensors in lists count too.

    Args:
        name: for errors; by default the function's.
        mutates_args: the parameters whose arrays the function writes to.
        view_of: the first parameter's name, if the first output is a view of it, or a list of such views.
    """
    if callable(name):
        name, fn = None, name

    def declare(function: Callable[..., Any]) -> CustomOp:
        return CustomOp(name or getattr(function, "__name__", "custom_op"), function, mutates_args, view_of)

    return declare if fn is None else declare(fn)


def register_autograd(
    op: CustomOp, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
) -> None:
    """`op.register_autograd(backward, setup_context=...)`."""
    if not isinstance(op, CustomOp):
        raise TypeError(f"register_autograd: expected what custom_op returned, got {op!r}")
    op.register_autograd(backward, setup_context=setup_context)
