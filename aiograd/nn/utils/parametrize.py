"""Weights that are computed from other tensors each time they are read."""

from __future__ import annotations

from typing import TypeVar

from aiograd._atomic import LOCK
from aiograd._tensor import Tensor
from aiograd._values.interrupt import uninterrupted
from aiograd._values.mode import announce, changed_mode
from aiograd.nn._containers import ModuleDict, ParameterDict, ParameterList
from aiograd.nn._module import Module
from aiograd.nn.parameter import Parameter
from aiograd.nn.utils._cache import cached, forget
from aiograd.nn.utils._chain import (
    ParametrizationList,
    check_keeps_form,
    inverse_if_any,
    leaf_like,
    rewrite,
    set_values,
)
from aiograd.nn.utils._parametrized import Parametrized, chains_of, parametrized_class

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "type_before_parametrizations",
]

M = TypeVar("M", bound=Module)


def register_parametrization(module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> M:
    """From now on, reading the module's parameter or buffer gives `parametrization(original)`.

    The original moves to `module.parametrizations[tensor_name]`. A further parametrization gets the result of the one
    before. If this raises, nothing has changed.

    Args:
        parametrization: if it has `right_inverse(value)`, that gives the original its values, now and on assignment.
            The first one's may return several tensors, which are new parameters: make optimizers afterwards.
        unsafe: do not check that the tensor keeps its shape and dtype.
    """
    for argument, value in (("module", module), ("parametrization", parametrization)):
        if not isinstance(value, Module):
            raise TypeError(f"register_parametrization: {argument} must be an nn.Module, got {type(value).__name__}")
    announce("registers a parametrization")
    flags = {each: vars(each)["training"] for each in parametrization.modules()}
    try:
        parametrization.train(vars(module)["training"])
        add = _extend_chain if is_parametrized(module, tensor_name) else _start_chain
        add(module, tensor_name, parametrization, unsafe)
    except BaseException:
        for each, training in flags.items():
            each.training = training
        raise
    return module


def _start_chain(module: Module, name: str, parametrization: Module, unsafe: bool) -> None:
    op, owner = "register_parametrization", type(module).__name__
    table = module._parameters if name in module._parameters else module._buffers
    if (original := table.get(name)) is None:
        known = [key for key, value in (module._parameters | module._buffers).items() if value is not None]
        raise ValueError(f"{op}: {owner} has no parameter or buffer {name!r}; it has {known}")
    if isinstance(module, ParameterList | ParameterDict):
        raise TypeError(f"{op}: the items of a {owner} cannot be parametrized; put {name!r} in a module of its own")
    if not is_parametrized(module) and hasattr(module, "parametrizations"):
        raise KeyError(f"{op}: {owner} already has an attribute 'parametrizations'; rename it")
    holder = module.parametrizations if is_parametrized(module) else ModuleDict().train(vars(module)["training"])
    if hasattr(holder, name):
        raise KeyError(f"{op}: a ModuleDict is to hold {name!r}, and has an attribute of that name; rename the tensor")
    new_class = parametrized_class(type(module))

    def attach(chain: ParametrizationList) -> None:
        chain.training = vars(module)["training"]
        # In this order, a reader on another thread always finds the name.
        holder._modules[name] = chain
        module._modules["parametrizations"] = holder
        module.__class__ = new_class
        del table[name]
        module._non_persistent_buffers_set.discard(name)

    ParametrizationList([parametrization], original, unsafe, _attach=attach)


def _extend_chain(module: Module, name: str, parametrization: Module, unsafe: bool) -> None:
    chain = chains_of(module)[name]
    if not unsafe:
        with changed_mode(grad=False):
            value = chain()
            result = parametrization(value.clone())
            check_keeps_form(parametrization, "forward", result, value)
            check_keeps_form(parametrization, "right_inverse", inverse_if_any(parametrization, result), value)
    chain.append(parametrization)
    chain.unsafe |= unsafe
    forget(chain)


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make the tensor a plain parameter or buffer again, with its current value or else with the original's.

    A single original stays the same object. Several give way to a new one, so make optimizers afterwards.
    """
    op = "remove_parametrizations"
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{op}: {tensor_name!r} is not among the parametrized tensors, {list(chains_of(module))}")
    chain = chains_of(module)[tensor_name]
    if not (chain.is_tensor or leave_parametrized):
        raise ValueError(f"{op}: {tensor_name!r} has {chain.ntensors} originals, not one; pass leave_parametrized=True")
    announce("removes a parametrization")
    originals = chain._originals()

    def current_value(*copies: Tensor) -> Tensor:
        value: Tensor = chain._applied(*copies).detach().clone()
        if chain.is_tensor and value.dtype != originals[0].dtype:
            raise RuntimeError(
                f"{op}: the original of {tensor_name!r} is {originals[0].dtype}, and cannot take a value of "
                f"{value.dtype}; pass leave_parametrized=False"
            )
        return value

    def detach(value: Tensor | None) -> None:
        tensor = originals[0]
        if value is not None and chain.is_tensor:
            set_values(tensor, value)
        elif value is not None:
            tensor = leaf_like(originals, value)
        (module._parameters if isinstance(tensor, Parameter) else module._buffers)[tensor_name] = tensor
        del chains_of(module)[tensor_name]
        if not chains_of(module):
            module.__class__ = type_before_parametrizations(module)  # type: ignore[assignment]
            del module._modules["parametrizations"]

    if leave_parametrized:
        rewrite(originals, current_value, detach)
    else:
        with uninterrupted(), LOCK:
            detach(None)
    return module


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of the module is parametrized, or without a name, whether any of its own is."""
    return isinstance(module, Parametrized) and (
        bool(chains_of(module)) if tensor_name is None else tensor_name in chains_of(module)
    )


def type_before_parametrizations(module: Module) -> type[Module]:
    """The class that the module was made with."""
    return module._plain_class if isinstance(module, Parametrized) else type(module)
