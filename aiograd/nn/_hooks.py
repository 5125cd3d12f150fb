"""Calling a module with its forward hooks, whether or not `forward` has to be awaited."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from aiograd._graph.hooks import Hooks, RemovableHandle
from aiograd._values.routines import is_async
from aiograd.nn._backward_hooks import HookedCall
from aiograd.nn._extending import hooks_of

if TYPE_CHECKING:
    from aiograd.nn._module import Module

# Yields what each call of user code returned, and is sent that back, awaited if need be.
Calls: TypeAlias = Generator[Any, Any, Any]


@dataclass(frozen=True, slots=True)
class ForwardHook:
    """A hook with the options that it was registered with."""

    function: Callable[..., Any]
    with_kwargs: bool
    always_call: bool = False

    def __call__(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any) -> Any:
        return self.function(module, args, *([kwargs] if self.with_kwargs else []), *output)


def add_hook(op: str, module: Module, hooks: Hooks, hook: ForwardHook, prepend: bool) -> RemovableHandle:
    if not callable(hook.function):
        raise TypeError(f"{op}: the hook must be a function, got {hook.function!r}")
    if is_async(hook.function) and not is_async(module.forward):
        raise TypeError(f"{op}: nothing would await this hook, as {type(module).__name__}.forward is a def; use a def")
    return add_in_order(op, hooks, hook, prepend)


def add_in_order(op: str, hooks: Hooks, hook: Callable[..., Any], prepend: bool) -> RemovableHandle:
    handle = hooks.add(hook, op)
    if prepend:
        hooks.by_key = dict([hooks.by_key.popitem(), *hooks.by_key.items()])
    return handle


def renumbered(hooks: Hooks) -> Hooks:
    """Unpickled hooks have another process's keys, which a hook registered here could take again."""
    fresh = Hooks()
    for hook in hooks:
        fresh.add(hook, "unpickle")
    return fresh


def call_with_hooks(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    calls = _calls(module, args, kwargs)
    if is_async(module.forward):
        return _finish(calls, None)
    result = None
    while not inspect.isawaitable(result):
        try:
            result = calls.send(result)
        except StopIteration as end:
            return end.value
    return _finish(calls, result)


async def _finish(calls: Calls, result: Awaitable[Any] | None) -> Any:
    while True:
        resume: Callable[[Any], Any] = calls.send
        try:
            outcome = await result if inspect.isawaitable(result) else result
        except Exception as error:
            resume, outcome = calls.throw, error
        try:
            result = resume(outcome)
        except StopIteration as end:
            return end.value
        finally:
            del outcome  # or an error's traceback would hold a cycle


def _calls(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Calls:
    output = None
    after: list[Any] = list(module._forward_hooks)
    try:
        hook: Any
        for hook in module._forward_pre_hooks:
            changed = yield hook(module, args, kwargs)
            if changed is not None:
                args, kwargs = _arguments(hook, changed, kwargs)
        backward_hooks = hooks_of(module, "_backward_pre_hooks"), hooks_of(module, "_backward_hooks")
        hooked = HookedCall(module, *backward_hooks) if any(backward_hooks) else None
        if hooked is not None:
            args = hooked.entered(args)
        output = yield module.forward(*args, **kwargs)
        while after:
            changed = yield after.pop(0)(module, args, kwargs, output)
            output = output if changed is None else changed
    except Exception:
        for hook in after:
            if hook.always_call:
                yield hook(module, args, kwargs, output)
        raise
    return output if hooked is None else hooked.left(output)


def _arguments(hook: ForwardHook, changed: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not hook.with_kwargs:
        return changed if isinstance(changed, tuple) else (changed,), kwargs
    if not (isinstance(changed, tuple) and len(changed) == 2 and isinstance(changed[1], dict)):
        raise RuntimeError(f"pre-hook {hook.function!r} has with_kwargs=True, so it must return None or (args, kwargs)")
    return changed
