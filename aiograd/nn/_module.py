"""`Module`: a tree of parameters, buffers and other modules."""

from __future__ import annotations

import builtins
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Self

from aiograd._atomic import LOCK
from aiograd._graph.hooks import Hooks, RemovableHandle
from aiograd._ops.factories import empty, empty_like
from aiograd._tensor import Tensor
from aiograd._tensor.grads import clear_grads
from aiograd._values import memory_formats as formats
from aiograd._values.devices import CPU, DeviceLike
from aiograd._values.dtypes import DTypeLike, float16, float32, float64
from aiograd._values.interrupt import uninterrupted
from aiograd._values.mode import announce, current_mode
from aiograd.nn._all_tensors import convert_tensors, copy_tensors
from aiograd.nn._extending import EXTRA_STATE, HOOK_TABLES, add_state_hook, hooks_of, overridable, overrides
from aiograd.nn._hooks import ForwardHook, add_hook, add_in_order, call_with_hooks, renumbered
from aiograd.nn._loading import IncompatibleKeys, Load, dotted, load_own_part, load_state, load_state_async
from aiograd.nn.parameter import Buffer, Parameter

_TABLES = ("_parameters", "_buffers", "_modules")


def _without_first(function: Callable[..., Any], _: object, *args: Any) -> Any:
    return function(*args)


class Module:
    """The base of all layers and models. Assign parameters and modules in `__init__`, and define `forward`.

    `forward` may be an `async def`; then await the call of the module.
    """

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Module | None]
    _non_persistent_buffers_set: set[str]
    _forward_pre_hooks: Hooks
    _forward_hooks: Hooks
    _has_had_backward_hooks = False
    _version = 1  # of what the class saves; `_load_from_state_dict` is told that of the state
    call_super_init = False  # set it where a later base class needs its `__init__` called
    _shown: ClassVar[tuple[str, ...]] = ()  # the attributes in the repr
    _optional_keys: ClassVar[tuple[str, ...]] = ()  # what a state dict may lack, even when loading is strict

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (args or kwargs) and not self.call_super_init:
            raise TypeError(
                f"{type(self).__name__}: Module.__init__ takes no arguments, got {(*args, *kwargs)}; "
                "set call_super_init = True to pass them to the next base class"
            )
        vars(self).update({table: {} for table in _TABLES}, training=True, _non_persistent_buffers_set=set())
        vars(self).update(_forward_pre_hooks=Hooks(), _forward_hooks=Hooks())
        if self.call_super_init:
            super().__init__(*args, **kwargs)

    @property
    def training(self) -> bool:
        """What `train` and `eval` have set, except that it reads False inside `aiograd.eval_mode()`."""
        try:
            return self.__dict__["training"] and not current_mode().evaluating
        except KeyError:
            raise AttributeError("training") from None

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = mode

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output. Call the module and not this, so that its hooks run."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method; define one")

    # An attribute, so that type checkers let each subclass choose its own parameters.
    forward: Callable[..., Any] = _no_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for interpreter in current_mode().interpreters:
            interpreter.module(self)
        if self._forward_hooks.by_key or self._forward_pre_hooks.by_key or self._has_had_backward_hooks:
            announce("calls a module that has hooks")
            return call_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return arguments to use instead."""
        entry = ForwardHook(hook, with_kwargs)
        return add_hook("register_forward_pre_hook", self, self._forward_pre_hooks, entry, prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return an output to use instead."""
        entry = ForwardHook(hook, with_kwargs, always_call)
        return add_hook("register_forward_hook", self, self._forward_hooks, entry, prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)`, a def or async def, before a pass enters. It may return a new tuple."""
        return self._add_backward_hook("register_full_backward_pre_hook", "_backward_pre_hooks", hook, prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)`, a def or async def. It may return a new `grad_input`."""
        return self._add_backward_hook("register_full_backward_hook", "_backward_hooks", hook, prepend)

    def _add_backward_hook(self, op: str, table: str, hook: Callable[..., Any], prepend: bool) -> RemovableHandle:
        self._has_had_backward_hooks = True
        return add_in_order(op, vars(self).setdefault(table, Hooks()), hook, prepend)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before `state_dict` reads this module."""
        return add_state_hook("register_state_dict_pre_hook", self, "_state_dict_pre_hooks", hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` after that. It may edit the dict."""
        return add_state_hook("register_state_dict_post_hook", self, "_state_dict_hooks", hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, ...)`, with the arguments of `_load_from_state_dict`, before this module is loaded."""
        return add_state_hook("register_load_state_dict_pre_hook", self, "_load_state_dict_pre_hooks", hook)

    def _register_load_state_dict_pre_hook(self, hook: Any, with_module: bool = False) -> RemovableHandle:
        return self.register_load_state_dict_pre_hook(hook if with_module else partial(_without_first, hook))

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` once it and its children are loaded. It may edit the two lists."""
        return add_state_hook("register_load_state_dict_post_hook", self, "_load_state_dict_post_hooks", hook)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter. None keeps the name free of one, as for a layer without a bias."""
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that is state but is not trained. Unless `persistent`, state dicts leave it out."""
        self._register("_buffers", name, tensor, Tensor)
        names = self._non_persistent_buffers_set
        (names.discard if persistent else names.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child."""
        self._register("_modules", name, module, Module)

    register_module = add_module

    def _register(self, table: str, name: str, value: object, kind: builtins.type, replace: bool = False) -> None:
        owner = type(self).__name__
        if table not in vars(self):
            raise AttributeError(f"{owner}: {name!r} is assigned too early; call super().__init__() first")
        if not isinstance(name, str):
            raise TypeError(f"{owner}: a name must be a string, got {name!r}")
        if not name or "." in name:
            raise KeyError(f"{owner}: a name cannot be empty or have a dot in it, got {name!r}")
        if value is not None and not isinstance(value, kind):
            remedy = "; wrap it in nn.Parameter, or assign to its .data" if kind is Parameter else ""
            raise TypeError(f"{owner}: {name!r} must be a {kind.__name__} or None, got {type(value).__name__}{remedy}")
        if isinstance(value, Parameter) and not value.is_leaf:
            raise ValueError(f"{owner}: parameter {name!r} has a history; assign nn.Parameter(it.detach())")
        # Not `hasattr(self, name)`: a wrapper's `__getattr__` asks the very child that is being assigned.
        is_taken = name in vars(self) or any(name in vars(self)[each] for each in _TABLES)
        if name not in vars(self)[table] and (is_taken or hasattr(type(self), name)):
            # A method of the same name would hide the entry from every read.
            if not replace or hasattr(type(self), name):
                raise KeyError(f"{owner} already has an attribute {name!r}; choose another name")
            Module.__delattr__(self, name)
        self._table(table)[name] = value

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter) or name in vars(self).get("_parameters", ()):
            self._register("_parameters", name, value, Parameter, replace=True)
        elif isinstance(value, Module) or name in vars(self).get("_modules", ()):
            self._register("_modules", name, value, Module, replace=True)
        elif isinstance(value, Buffer) and name not in vars(self).get("_buffers", ()):
            self._register("_buffers", name, value, Tensor, replace=True)
            self.register_buffer(name, value, vars(value)["persistent"])
        elif name in vars(self).get("_buffers", ()):
            self._register("_buffers", name, value, Tensor)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        attributes, is_replaced = self.__dict__, current_mode().module_tables is not None
        for table in _TABLES:
            if name in (entries := self._table(table) if is_replaced else attributes.get(table, ())):
                return entries[name]
        if name in HOOK_TABLES:
            return attributes.setdefault(name, Hooks())
        remedy = "" if "_modules" in attributes else "; call super().__init__() first"
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{remedy}", name=name, obj=self)

    def _table(self, table: str) -> dict[str, Any]:
        """One of its tables as this task sees it, which differs inside `functional_call`."""
        own: dict[str, Any] = self.__dict__.get(table, {})
        replaced = current_mode().module_tables
        return own if replaced is None else replaced.get((id(self), table), own)

    def __delattr__(self, name: str) -> None:
        for table in _TABLES:
            if name in vars(self).get(table, ()):
                del vars(self)[table][name]
                self._non_persistent_buffers_set.discard(name)
                return
        super().__delattr__(name)

    def __dir__(self) -> list[str]:
        registered = (name for table in _TABLES for name in vars(self)[table] if name.isidentifier())
        return sorted({*super().__dir__(), *registered})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update({name: renumbered(each) for name, each in state.items() if isinstance(each, Hooks)})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The usual copy, with all weights from between the same two steps."""
        copy_tensors(self, memo)
        if id(self) in memo:  # an attribute of a tensor has led back here
            return memo[id(self)]  # type: ignore[no-any-return]
        return copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined, no-any-return]

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first, with their dotted paths."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, dotted(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        """This module and all below it, each once."""
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, with their names."""
        return self._named("_modules", "", recurse=False, remove_duplicate=True)

    def children(self) -> Iterator[Module]:
        """The modules directly below this one."""
        return (child for _, child in self.named_children())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, with their dotted paths."""
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once however often it is shared."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, with their dotted paths."""
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _named(self, table: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]:
            for name, member in list(module._table(table).items()):
                if member is not None and not (remove_duplicate and id(member) in seen):
                    seen.add(id(member))
                    yield dotted(path, name), member

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path."""
        return self._find(target, Module)  # type: ignore[no-any-return]

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, one must be there already."""
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            self.get_submodule(target)
        parent._register("_modules", name, module, Module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return self._find(target, Parameter)  # type: ignore[no-any-return]

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        found: Tensor = self._find(target, Tensor)
        path, _, name = target.rpartition(".")
        if name not in self.get_submodule(path)._buffers:
            raise AttributeError(
                f"{type(self).__name__}: {target!r} is a {type(found).__name__} that is not registered as a buffer; "
                "use get_parameter, or read it as an attribute"
            )
        return found

    def _find(self, path: str, kind: builtins.type) -> Any:
        found = self
        for name in path.split(".") if path else ():
            found = getattr(found, name)
        if not isinstance(found, kind):
            raise AttributeError(f"{type(self).__name__}: {path!r} is a {type(found).__name__}, not a {kind.__name__}")
        return found

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training` on every module. It holds for all tasks; `aiograd.eval_mode()` is for one."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`: no dropout, and batch norm uses its running statistics."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every parameter's `.grad`."""
        clear_grads(self.parameters(), set_to_none)

    def to(
        self,
        *targets: DeviceLike | DTypeLike | Tensor | None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        non_blocking: bool = False,
        memory_format: formats.memory_format = formats.preserve_format,
    ) -> Self:
        """Move all parameters and buffers, and convert the float ones. Parameters stay the same objects."""
        probe = empty(0, device=CPU).to(*targets, device=device, dtype=dtype)
        if not probe.is_floating_point():
            raise TypeError(f"{type(self).__name__}.to: dtype must be a float dtype, got {probe.dtype}")

        def converted(tensor: Tensor) -> Tensor:
            if tensor.ndim == formats.DIMENSIONS.get(memory_format, tensor.ndim):
                tensor = tensor.to(memory_format=memory_format)
            if tensor.is_floating_point():
                return tensor.to(*targets, device=device, dtype=dtype)
            return tensor.to(empty(0, device=tensor.device).to(*targets, device=device).device)

        return self._apply(converted)

    def to_empty(self, *, device: DeviceLike | None, recurse: bool = True) -> Self:
        """Give all parameters and buffers new memory on a device, with unset values: the way off `meta`."""
        return self._apply(partial(empty_like, device=device), **({} if recurse else {"recurse": False}))

    @overridable
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor, as `to` does. Override it, and call it, to convert tensors that are not registered."""
        plain: list[Module] = [self]
        extended: dict[Module, None] = {}
        for module in plain if recurse else ():
            for child in module.children():
                if overrides(child, "_apply"):
                    extended[child] = None
                else:
                    plain.append(child)
        with uninterrupted():
            convert_tensors(plain, fn)
            for child in extended:
                child._apply(fn)
        return self

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return self.to(CPU)

    def cuda(self, device: int | None = None) -> Self:
        """`to("cuda:N")`."""
        return self.to(empty(0, device=CPU).cuda(device).device)

    def _saved_entries(self) -> Iterator[tuple[dict[str, Any], str]]:
        """This module's own part of a state dict: each name, with the table that holds it."""
        tables: list[dict[str, Any]] = [self._parameters, self._buffers]
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and name not in self._non_persistent_buffers_set:
                    yield table, name

    def _former_keys(self) -> dict[str, str]:
        """Keys that older state dicts have, each with the one that it is loaded as."""
        return {}

    @overridable
    def get_extra_state(self) -> Any:
        """Override it, with `set_extra_state`, to have something that is no tensor in the state dict."""
        raise NotImplementedError(f"{type(self).__name__} has no extra state; define get_extra_state")

    @overridable
    def set_extra_state(self, state: Any) -> None:
        """Override it to take back what `get_extra_state` gave."""
        raise NotImplementedError(f"{type(self).__name__} has no extra state; define set_extra_state")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Add this module's own part."""
        for table, name in self._saved_entries():
            destination[prefix + name] = table[name] if keep_vars else table[name].detach()
        if overrides(self, "get_extra_state"):
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Parameters and persistent buffers by dotted path, sharing their memory, from between two steps."""
        state: Any = OrderedDict() if destination is None else destination
        metadata = {"version": self._version}
        if destination is None:
            state._metadata = {}
        getattr(state, "_metadata", {})[prefix[:-1]] = metadata
        for hook in hooks_of(self, "_state_dict_pre_hooks"):
            hook(self, prefix, keep_vars)
        with LOCK:
            self._save_to_state_dict(state, prefix, keep_vars)
            for name, child in self._modules.items():
                if child is not None:
                    child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in hooks_of(self, "_state_dict_hooks"):
            state = state if (changed := hook(self, state, prefix, metadata)) is None else changed
        return state  # type: ignore[no-any-return]

    @overridable
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own part, and add to the three lists. Override it, and call it, to read older states."""
        load = Load(f"{type(self).__name__}.load_state_dict", missing_keys, unexpected_keys, error_msgs)
        load_own_part(self, state_dict, prefix, local_metadata, strict, load)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy in the values of a state dict. If any of it does not fit, nothing changes.

        Args:
            strict: refuse missing and unexpected keys, instead of returning them.
            assign: take over the tensors, with their dtype and device, as new parameters. Make optimizers afterwards.
        """
        return load_state(self, state_dict, strict, assign)

    async def load_state_dict_async(
        self, state_dict: Mapping[str, Any], strict: bool = True, *, priority: float = 0
    ) -> IncompatibleKeys:
        """`load_state_dict`, off the loop. Like a step it gives the tensors new memory, so nothing in flight fails."""
        return await load_state_async(self, state_dict, strict, priority)

    def extra_repr(self) -> str:
        """The settings that `repr` shows. Override it to show your own."""
        values = {name: getattr(self, name) for name in self._shown}
        if "bias" in values and ("bias" in self._parameters or isinstance(values["bias"], Tensor)):
            values["bias"] = values["bias"] is not None
        return ", ".join(f"{name}={value!r}" for name, value in values.items())

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        for name, child in self._modules.items():
            lines += f"({name}): {child!r}".splitlines()
        if len(lines) > 1 or self._modules:
            lines = ["\n", *(f"  {line}\n" for line in lines)]
        return f"{type(self).__name__}({''.join(lines)})"

    def type(self, dst_type: Any) -> Self:
        """Convert every parameter and buffer, also those of integers, as `Tensor.type` does."""
        return self._apply(lambda tensor: tensor.type(dst_type))

    def half(self) -> Self:
        """`to(float16)`."""
        return self.to(float16)

    def double(self) -> Self:
        """`to(float64)`."""
        return self.to(float64)

    def float(self) -> Self:
        """`to(float32)`."""
        return self.to(float32)
