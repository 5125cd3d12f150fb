"""Modules as functions of their weights."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Mapping, MutableMapping, Sequence
from typing import Any

from aiograd._ops.copies import stack
from aiograd._tensor import Tensor
from aiograd._values.mode import changed_mode, current_mode
from aiograd._values.naming import type_name
from aiograd.nn import Module

_OP = "functional_call"
_TABLES = ("_parameters", "_buffers")


def _merged(given: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    tables = [given] if isinstance(given, Mapping) else given
    if not isinstance(tables, Sequence) or not all(isinstance(each, Mapping) for each in tables):
        raise ValueError(f"{_OP}: expected a dict of tensors by name, or several of them; got {type(given).__name__}")
    names = [name for table in tables for name in table]
    if len(set(names)) < len(names):
        raise ValueError(
            f"{_OP}: {sorted({x for x in names if names.count(x) > 1})} are in two dicts; leave each in one"
        )
    merged = {name: tensor for table in tables for name, tensor in table.items()}
    for name, tensor in merged.items():
        if not (tensor is None or isinstance(tensor, Tensor)):
            raise TypeError(f"{_OP}: {name!r} must be a Tensor, got {type_name(tensor)}")
    return merged


def _with_ties(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    first_names: dict[int, str] = {}
    for name in given.keys() & own.keys():
        if given[first := first_names.setdefault(id(own[name]), name)] is not given[name]:
            raise ValueError(f"{_OP}: {first!r} and {name!r} are tied, and got two tensors; or pass tie_weights=False")
    return given | {name: given[first_names[id(each)]] for name, each in own.items() if id(each) in first_names}


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a module with these tensors in place of its own of those names. Only this task sees them.

    Args:
        tie_weights: a tensor that is given under one of its names counts for all of them.
        strict: the names must be exactly the module's.
    """
    if not isinstance(module, Module):
        raise TypeError(f"{_OP}: module must be an nn.Module, got a {type(module).__name__}")
    given, owners, own = _merged(parameter_and_buffer_dicts), {}, {}
    for path, owner in module.named_modules(remove_duplicate=False):
        owners[path] = owner
        for table in _TABLES:
            own.update({f"{path}.{x}" if path else x: y for x, y in owner._table(table).items() if y is not None})
    given = _with_ties(own, given) if tie_weights and len(set(own.values())) < len(own) else given
    if strict and own.keys() != given.keys():
        missing, unexpected = sorted(own.keys() - given.keys()), sorted(given.keys() - own.keys())
        raise RuntimeError(f"{_OP}: with strict=True, the names {missing} are missing and {unexpected} are unexpected")
    tables, copied, places = {**(current_mode().module_tables or {})}, set(), {}
    for name, tensor in given.items():
        path, _, attribute = name.rpartition(".")
        if path not in owners or attribute in vars(owner := owners[path]):
            raise AttributeError(
                f"{_OP}: {name!r} is no parameter or buffer of a {type(module).__name__}; check the name against "
                "named_parameters(), or if it is a plain attribute, make it a buffer with register_buffer"
            )
        table = "_parameters" if attribute in owner._table("_parameters") else "_buffers"
        if (key := (id(owner), table)) not in copied:
            copied.add(key)
            tables[key] = {**owner._table(table)}
        tables[key][attribute], places[name] = tensor, (tables[key], attribute)

    def hand_back() -> None:
        """What the forward pass has assigned to a buffer goes to the caller's dict."""
        if isinstance(parameter_and_buffer_dicts, MutableMapping):
            for name, (entries, attribute) in places.items():
                if name in parameter_and_buffer_dicts and entries.get(attribute) is not given[name]:
                    parameter_and_buffer_dicts[name] = entries.get(attribute)

    async def once_awaited(pending: Awaitable[Any]) -> Any:
        with changed_mode(module_tables=tables):
            result = await pending
        hand_back()
        return result

    with changed_mode(module_tables=tables):
        result = module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    hand_back()
    return once_awaited(result) if inspect.isawaitable(result) else result


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, each stacked along a new dimension 0, as new leaves."""
    kinds = {(type(each).__name__, getattr(each, "training", None)) for each in models}
    if len(kinds) != 1 or not all(isinstance(each, Module) for each in models):
        raise RuntimeError(f"stack_module_state: expected modules of one class and training mode, got {sorted(kinds)}")

    def stacked(states: list[dict[str, Any]]) -> dict[str, Tensor]:
        results = {}
        for name in {name: None for state in states for name in state}:
            forms = {
                (tuple(x.shape), x.requires_grad) if (x := each.get(name)) is not None else None for each in states
            }
            if len(forms) != 1:
                raise RuntimeError(f"stack_module_state: {name!r} differs in shape or requires_grad: {list(forms)}")
            results[name] = stack([each[name].detach() for each in states]).requires_grad_(
                states[0][name].requires_grad
            )
        return results

    return stacked([dict(each.named_parameters()) for each in models]), stacked(
        [dict(each.named_buffers()) for each in models]
    )
