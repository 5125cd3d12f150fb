"""`load_state_dict`: check everything, then change everything in one step."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from aiograd._atomic import LOCK, publish
from aiograd._graph.base import alias
from aiograd._ops.core.inplace import check_writable, overwrite_together
from aiograd._tensor import Tensor
from aiograd._tensor.arguments import check_awaited
from aiograd._tensor.new_values import set_async
from aiograd._values.interrupt import uninterrupted
from aiograd.nn.parameter import Parameter

if TYPE_CHECKING:
    from aiograd.nn._module import Module

_MOST_KEYS_SHOWN = 12


class IncompatibleKeys(NamedTuple):
    """The keys that the module has and the state dict lacks, and the other way round."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<all keys match>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class _Slot(NamedTuple):
    """Where a module keeps one tensor."""

    table: dict[str, Any]
    name: str
    tensor: Tensor
    optional: bool


def dotted(path: str, name: str) -> str:
    """The key of `name` in the module at `path`."""
    return f"{path}.{name}" if path else name


def load_state(module: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    op = f"{type(module).__name__}.load_state_dict"
    pairs, incompatible = _matched(op, module, state, strict, assign)
    with uninterrupted():
        if assign:
            _assign(pairs)
        else:
            _copy(op, {slot.tensor: value for slot, value in pairs})
    return incompatible


async def load_state_async(module: Module, state: Mapping[str, Any], strict: bool, priority: float) -> IncompatibleKeys:
    op = f"{type(module).__name__}.load_state_dict_async"
    pairs, incompatible = _matched(op, module, state, strict, False)
    with LOCK:
        sources = {slot.tensor: alias(value) for slot, value in pairs}
    await set_async(op, sources, priority)
    return incompatible


def _matched(
    op: str, module: Module, state: Mapping[str, Any], strict: bool, assign: bool
) -> tuple[list[tuple[_Slot, Tensor]], IncompatibleKeys]:
    check_awaited(op, "state_dict", state)
    if not isinstance(state, Mapping):
        raise TypeError(f"{op}: expected a dict of tensors, got {type(state).__name__}; read a file with aiograd.load")
    owners = list(module.named_modules(remove_duplicate=False))
    former = {dotted(path, old): dotted(path, new) for path, each in owners for old, new in each._former_keys().items()}
    if renamed := {old: new for old, new in former.items() if old in state and new not in state}:
        state = {renamed.get(key, key): value for key, value in state.items()}
    slots = {
        dotted(path, name): _Slot(table, name, table[name], name in owner._optional_keys)
        for path, owner in owners
        for table, name in owner._saved_entries()
    }
    missing = [key for key, slot in slots.items() if key not in state and not slot.optional]
    unexpected = [key for key in state if key not in slots]
    problems = [misfit for key in slots if key in state and (misfit := _misfit(key, slots[key], state[key], assign))]
    if len(problems) > _MOST_KEYS_SHOWN:
        problems[_MOST_KEYS_SHOWN:] = [f"and {len(problems) - _MOST_KEYS_SHOWN} more such keys"]
    if strict and (missing or unexpected):
        problems += [
            f"{kind} keys: {_listed(keys)}" for kind, keys in (("Missing", missing), ("Unexpected", unexpected)) if keys
        ]
        problems.append("To load only the keys that match, pass strict=False.")
    if problems:
        raise RuntimeError("\n  ".join([f"{op}: the state does not fit, so nothing was loaded.", *problems]))
    return [(slot, state[key]) for key, slot in slots.items() if key in state], IncompatibleKeys(missing, unexpected)


def _listed(keys: list[str]) -> str:
    rest = len(keys) - _MOST_KEYS_SHOWN
    return ", ".join(map(repr, keys[:_MOST_KEYS_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


def _misfit(key: str, slot: _Slot, value: object, assign: bool) -> str | None:
    if not isinstance(value, Tensor):
        return f"{key!r} must be a Tensor, got {type(value).__name__}; convert it with aiograd.tensor(...)"
    if value.is_sparse:
        return f"{key!r} is sparse; convert it with .to_dense()"
    if value.shape != slot.tensor.shape:
        theirs, own = tuple(value.shape), tuple(slot.tensor.shape)
        return f"size mismatch for {key!r}: the state has shape {theirs}, and the module {own}"
    if assign and slot.tensor.requires_grad and not value.is_floating_point():
        return f"{key!r} is {value.dtype}, which cannot require grad; convert it, or leave out assign=True"
    return None


def _copy(op: str, values: dict[Tensor, Tensor]) -> None:
    written = {target._writes for target in values}
    arrays = []
    for target, value in values.items():
        check_writable(op, target, records=False)
        # A value on the module's own memory could be overwritten before its turn.
        fitted = value.detach().to(target.device, target.dtype, copy=value._writes in written)
        arrays.append(fitted._data)
    overwrite_together(op, list(values), arrays)


def _assign(pairs: list[tuple[_Slot, Tensor]]) -> None:
    # By the tensor replaced, so that tied weights stay tied.
    replacements = {
        slot.tensor: Parameter(value, slot.tensor.requires_grad) if isinstance(slot.tensor, Parameter) else value
        for slot, value in pairs
    }
    with LOCK:
        publish([(operator.setitem, slot.table, slot.name, replacements[slot.tensor]) for slot, _ in pairs])
