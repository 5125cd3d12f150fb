"""Custom differentiable functions, whose `forward` and `backward` may each be `def` or `async def`."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, TypeVar, cast

from aiograd._graph.base import requires_grad
from aiograd._scheduler import offload
from aiograd._tensor import Tensor
from aiograd._values.mode import changed_mode, current_mode
from aiograd._values.routines import abandon, is_async
from aiograd.autograd._arguments import as_tuple, bind
from aiograd.autograd._error_nodes import delay_error, edges_of
from aiograd.autograd._function_call import FunctionCall
from aiograd.autograd._function_node import FunctionCtx

__all__ = ["BackwardCFunction", "Function", "FunctionCtx", "once_differentiable"]

BackwardCFunction = FunctionCtx  # PyTorch's name for the base of a Function's node, which here is also its ctx

F = TypeVar("F", bound=Callable[..., Any])


# Working a signature out takes longer than all the rest of a call.
_signatures: weakref.WeakKeyDictionary[Callable[..., Any], inspect.Signature] = weakref.WeakKeyDictionary()


def _signature_of(forward: Callable[..., Any]) -> inspect.Signature:
    if not inspect.isfunction(forward):
        return inspect.signature(forward)
    if forward not in _signatures:
        _signatures[forward] = inspect.signature(forward)
    return _signatures[forward]


class Function:
    """Subclass this with static methods `forward(ctx, *args)` and `backward(ctx, *grad_outputs)`.

    Call it with `apply`, or with `await apply_async` (which an `async def forward` needs). If the subclass defines
    `setup_context(ctx, inputs, output)`, its `forward` takes no `ctx`. `jvp(ctx, *tangents)` adds forward mode.
    """

    _backward_cls: ClassVar[type[FunctionCtx]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        namespace = {"_forward_cls": cls, "__module__": cls.__module__}
        cls._backward_cls = type(f"{cls.__name__}Backward", (FunctionCtx,), namespace)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = type(self).__name__
        raise RuntimeError(f"{name} is used through its class and is not instantiated; call {name}.apply(...)")

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. Ops in here record nothing."""
        raise NotImplementedError("this Function has no forward; define it as a static method")

    @staticmethod
    def setup_context(*args: Any, **kwargs: Any) -> Any:
        """`(ctx, inputs, output)`: fill in `ctx` after a `forward` that takes none."""

    @staticmethod
    def backward(*args: Any, **kwargs: Any) -> Any:
        """`(ctx, *grad_outputs)`: return a gradient, or None, for each argument of `forward`."""
        raise NotImplementedError(f"{args[0]._forward_cls.__name__} has no backward; define it as a static method")

    vjp = backward

    @staticmethod
    def jvp(*args: Any, **kwargs: Any) -> Any:
        """`(ctx, *tangents)`: return a tangent for each output, given one for each argument of `forward`."""
        raise NotImplementedError(f"{args[0]._forward_cls.__name__} has no jvp, which forward mode needs; define one")

    @classmethod
    def _backward_function(cls) -> Callable[..., Any]:
        if cls.vjp is Function.vjp:
            return cls.backward
        if cls.backward is not Function.backward:
            raise RuntimeError(f"{cls.__name__} defines both backward and vjp, which mean the same; keep one")
        return cls.vjp

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` here and now, and record the call."""
        for interpreter in reversed(current_mode().interpreters):
            if any(map(interpreter.hides, (*args, *kwargs.values()))):
                return interpreter.function_on_stand_ins(cls, *cls._bound(args, kwargs))
        call, forward = cls._prepare(args, kwargs)
        with call:
            result = forward()
            if not isinstance(result, Tensor) and inspect.isawaitable(result):
                abandon(result)
                name = cls.__name__
                raise RuntimeError(f"{name}.forward is async; call it as `await {name}.apply_async(...)`")
            cls.setup_context(call.ctx, tuple(call.args), result)
        return call.finish(result)

    @classmethod
    async def apply_async(cls, *args: Any, **kwargs: Any) -> Any:
        """Await `forward` and record the call. An `async def` runs on this loop, a plain `def` off it."""
        call, forward = cls._prepare(args, kwargs)
        with call:
            result = forward() if is_async(cls.forward) else await offload(forward, device=call.ctx._out_device)
            if inspect.isawaitable(result):
                result = await result
            cls.setup_context(call.ctx, tuple(call.args), result)
        return call.finish(result)

    @classmethod
    def _has_setup_context(cls) -> bool:
        return cls.setup_context is not Function.setup_context

    @classmethod
    def _bound(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        takes_ctx = not cls._has_setup_context()
        if kwargs or not takes_ctx:
            no_ctx_yet = (None,) if takes_ctx else ()
            bound = bind(f"{cls.__name__}.forward", _signature_of(cls.forward), no_ctx_yet + args, kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[len(no_ctx_yet) :], bound.kwargs
            for name, value in kwargs.items():
                if isinstance(value, Tensor) and requires_grad(value):
                    raise TypeError(f"{cls.__name__}: keyword-only {name!r} can get no gradient; make it positional")
        return args, kwargs

    @classmethod
    def _prepare(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[FunctionCall, Callable[[], Any]]:
        args, kwargs = cls._bound(args, kwargs)
        call = FunctionCall(cls._backward_cls, args)
        ctx = () if cls._has_setup_context() else (call.ctx,)
        return call, functools.partial(cls.forward, *ctx, *call.args, **kwargs)


def once_differentiable(backward: F) -> F:
    """Mark a `backward` (def or async def) as not differentiable itself, so that a second order is an error."""

    def guarded(ctx: Any, result: Any, grad_outputs: tuple[Any, ...]) -> Any:
        if not current_mode().records:
            return result
        message = f"{type(ctx).__name__} is marked @once_differentiable, so it cannot be differentiated twice"
        # The error leads to all that the result may depend on, so that no pass can miss it and lose a gradient.
        edges = (*edges_of(grad_outputs), *ctx._edges)
        grads = delay_error(message, as_tuple(result), edges)
        return grads if isinstance(result, tuple) else grads[0]

    async def guarded_later(ctx: Any, pending: Awaitable[Any], grad_outputs: tuple[Any, ...]) -> Any:
        with changed_mode(grad=False):
            result = await pending
        return guarded(ctx, result, grad_outputs)

    def wrapper(ctx: Any, *grad_outputs: Any) -> Any:
        with changed_mode(grad=False):
            result = backward(ctx, *grad_outputs)
        return (guarded_later if inspect.isawaitable(result) else guarded)(ctx, result, grad_outputs)

    async def async_wrapper(ctx: Any, *grad_outputs: Any) -> Any:
        return await wrapper(ctx, *grad_outputs)

    return cast(F, functools.wraps(backward)(async_wrapper if is_async(backward) else wrapper))
