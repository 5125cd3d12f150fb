"""`load_state_dict`: check everything, then change everything in one step.

Where a module has code of its own for loading, that sees each change at once, and a failure undoes them all.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from aiograd._atomic import LOCK, publish
from aiograd._graph.base import alias
from aiograd._ops.core.arguments import got_instead
from aiograd._ops.core.inplace import check_writable, overwrite_together
from aiograd._tensor import Tensor
from aiograd._tensor.arguments import check_awaited
from aiograd._tensor.new_values import set_async
from aiograd._values.devices import META
from aiograd._values.interrupt import uninterrupted
from aiograd.autograd.grad_mode import no_grad
from aiograd.nn._extending import EXTRA_STATE, hooks_of, overrides
from aiograd.nn.parameter import Parameter

if TYPE_CHECKING:
    from aiograd.nn._module import Module

_MOST_KEYS_SHOWN = 12
_ASSIGN = "assign_to_params_buffers"  # PyTorch's key in a module's metadata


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


class Load:
    """What loading has found so far, and the changes that it has still to make."""

    def __init__(self, op: str, missing: list[str], unexpected: list[str], problems: list[str]) -> None:
        self.op, self.incompatible, self.problems = op, IncompatibleKeys(missing, unexpected), problems
        self.pairs: list[tuple[_Slot, Tensor]] = []
        self.extra_states: dict[Module, Any] = {}

    def match(self, module: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool) -> None:
        """The module's own part."""
        missing, unexpected = self.incompatible if strict else ([], [])
        for hook in hooks_of(module, "_load_state_dict_pre_hooks"):
            hook(module, state, prefix, metadata, strict, *self.incompatible, self.problems)
        for old, new in module._former_keys().items():
            if prefix + old in state and prefix + new not in state:
                state[prefix + new] = state.pop(prefix + old)
        own = {name: _Slot(table, name, table[name]) for table, name in module._saved_entries()}
        for name, slot in own.items():
            if (key := prefix + name) not in state:
                if name not in module._optional_keys:
                    missing.append(key)
            elif misfit := _misfit(key, slot, value := _as_scalar_for(slot, state[key]), metadata.get(_ASSIGN, False)):
                self.problems.append(misfit)
            else:
                self.pairs.append((slot, value))
        known = {*own}
        if overrides(module, "set_extra_state"):
            known.add(EXTRA_STATE)
            if prefix + EXTRA_STATE in state:
                self.extra_states[module] = state[prefix + EXTRA_STATE]
            else:
                missing.append(prefix + EXTRA_STATE)
        for key in state:
            if key.startswith(prefix) and (name := key[len(prefix) :]) not in known:
                child, dot, _ = name.partition(".")
                if not dot or module._modules.get(child) is None:
                    unexpected.append(key)

    def carry_out(self, assign: bool) -> None:
        pairs, self.pairs = self.pairs, []
        with uninterrupted():
            if assign:
                _assign(pairs)
            else:
                _copy(self.op, {slot.tensor: value for slot, value in pairs})
        self.set_extra_states()

    def set_extra_states(self) -> None:
        while self.extra_states:
            module = next(iter(self.extra_states))
            module.set_extra_state(self.extra_states.pop(module))

    def walk(self, root: Module, state: Mapping[str, Any], strict: bool, assign: bool, at_once: bool) -> None:
        check_awaited(self.op, "state_dict", state)
        if not isinstance(state, Mapping):
            raise TypeError(
                f"{self.op}: expected a dict of tensors, got {type(state).__name__}; read a file with aiograd.load"
            )
        versions = getattr(state, "_metadata", {})

        def visit(module: Module, part: dict[str, Any], prefix: str) -> None:
            metadata = {**versions.get(prefix[:-1], {}), **({_ASSIGN: True} if assign else {})}
            if at_once:
                module._load_from_state_dict(part, prefix, metadata, True, *self.incompatible, self.problems)
            else:
                self.match(module, part, prefix, metadata, True)
            parts: dict[str, dict[str, Any]] = {}
            for key, value in part.items():
                child, dot, _ = key[len(prefix) :].partition(".")
                if dot and key.startswith(prefix):
                    parts.setdefault(child, {})[key] = value
            for name, below in list(module._modules.items()):
                if below is not None:
                    visit(below, parts.get(name, {}), f"{prefix}{name}.")
            for hook in hooks_of(module, "_load_state_dict_post_hooks"):
                if hook(module, self.incompatible) is not None:
                    raise RuntimeError(f"{self.op}: hook {hook!r} returned something; let it edit the keys in place")

        self.incompatible.unexpected_keys.extend(key for key in state if not isinstance(key, str))
        named = {key: value for key, value in state.items() if isinstance(key, str)}
        visit(root, _with_ties(root, named) if strict else named, "")  # those who pass strict=False look for such keys
        self._raise_unless_fit(strict, state)

    def _raise_unless_fit(self, strict: bool, state: Mapping[str, Any]) -> None:
        problems = self.problems
        if len(problems) > _MOST_KEYS_SHOWN:
            problems[_MOST_KEYS_SHOWN:] = [f"and {len(problems) - _MOST_KEYS_SHOWN} more such keys"]
        if strict and any(self.incompatible):
            kinds = zip(("Missing", "Unexpected"), self.incompatible)
            problems += [f"{kind} keys: {_listed(keys)}" for kind, keys in kinds if keys]
            problems.append(_advice(*self.incompatible, state))
        if problems:
            raise RuntimeError("\n  ".join([f"{self.op}: the state does not fit, so nothing was loaded.", *problems]))


def dotted(path: str, name: str) -> str:
    """The key of `name` in the module at `path`."""
    return f"{path}.{name}" if path else name


def load_own_part(
    module: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, load: Load
) -> None:
    load.match(module, state, prefix, metadata, strict)
    load.carry_out(metadata.get(_ASSIGN, False))


def _loads_by_itself(module: Module) -> bool:
    return overrides(module, "_load_from_state_dict") or bool(hooks_of(module, "_load_state_dict_post_hooks"))


def _takes_part(module: Module) -> bool:
    has_hooks = bool(hooks_of(module, "_load_state_dict_pre_hooks"))
    return has_hooks or _loads_by_itself(module) or overrides(module, "set_extra_state")


def load_state(module: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    load, modules = Load(f"{type(module).__name__}.load_state_dict", [], [], []), [*module.modules()]
    is_extended = any(map(_takes_part, modules))
    with _undone_on_error(load.op, modules, with_values=True) if is_extended else nullcontext(), no_grad():
        load.walk(module, state, strict, assign, at_once=any(map(_loads_by_itself, modules)))
        load.carry_out(assign)
    return load.incompatible


async def load_state_async(module: Module, state: Mapping[str, Any], strict: bool, priority: float) -> IncompatibleKeys:
    load, modules = Load(f"{type(module).__name__}.load_state_dict_async", [], [], []), [*module.modules()]
    for each in filter(_loads_by_itself, modules):
        raise NotImplementedError(
            f"{load.op}: a {type(each).__name__} in it has a _load_from_state_dict or a post-hook of its own, which "
            "expects values to be written as it goes; use load_state_dict"
        )
    with _undone_on_error(load.op, [*filter(_takes_part, modules)], with_values=False):
        load.walk(module, state, strict, False, at_once=False)
        load.set_extra_states()
        with LOCK:
            sources = {slot.tensor: alias(value) for slot, value in load.pairs}
        await set_async(load.op, sources, priority)
    return load.incompatible


@contextmanager
def _undone_on_error(op: str, modules: list[Module], with_values: bool) -> Iterator[None]:
    """Puts back their attributes, members and extra states."""
    members = ("_parameters", "_buffers", "_modules")
    tables = [(table, {**table}) for each in modules for table in (vars(each), *[vars(each)[x] for x in members])]
    has_extra = [each for each in modules if overrides(each, "get_extra_state") and overrides(each, "set_extra_state")]
    extra_states = {each: copy.deepcopy(each.get_extra_state()) for each in has_extra}
    tensors = {x for each in modules for x in (*each.parameters(False), *each.buffers(False)) if with_values}
    with LOCK:
        values = {tensor: tensor.detach().clone() for tensor in tensors}
    try:
        yield
    except BaseException:
        for each, extra_state in extra_states.items():
            each.set_extra_state(extra_state)
        for table, entries in tables:
            for name in table.keys() - entries.keys():
                del table[name]
            table.update(entries)
        for tensor, old in values.items():
            if (tensor.shape, tensor.dtype, tensor.device) != (old.shape, old.dtype, old.device):
                tensor.data = old
        with uninterrupted():
            _copy(op, {x: old for x, old in values.items() if x.device is not META and not x.equal(old)})
        raise


def _listed(keys: list[str]) -> str:
    rest = len(keys) - _MOST_KEYS_SHOWN
    return ", ".join(map(repr, keys[:_MOST_KEYS_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


def _advice(missing: list[str], unexpected: list[str], state: Mapping[str, Any]) -> str:
    """Where the keys are nested or differ by a prefix, strict=False would load nothing and say nothing."""
    nested = [key for key in unexpected if isinstance(state.get(key), Mapping)]
    if missing and nested:
        key = max(nested, key=lambda key: (sum(name in state[key] for name in missing), len(state[key])))
        return f"The state holds further dicts; pass the one with the weights, such as state[{key!r}]."
    for verb, short, long in ("remove", missing, unexpected), ("add", unexpected, missing):
        names, prefixed = {*map(str, short)}, {*map(str, long)}
        for key in sorted(prefixed)[:_MOST_KEYS_SHOWN]:
            for prefix in [key[: at + 1] for at, letter in enumerate(key) if letter == "."]:
                if 2 * sum(prefix + name in prefixed for name in names) > min(len(names), len(prefixed)) > 0:
                    key_form = f"key.removeprefix({prefix!r})" if verb == "remove" else f"{prefix!r} + key"
                    return f"The keys differ by the prefix {prefix!r}; {verb} it: {{{key_form}: value for key, ...}}."
    if renaming := _renaming(missing, [*map(str, unexpected)]):
        return f"The keys differ in one part; rename them: {{key.replace{renaming!r}: value for key, ...}}."
    return "To load only the keys that match, pass strict=False."


def _renaming(missing: list[str], unexpected: list[str]) -> tuple[str, str] | None:
    """A part to drop or replace, such as a wrapper's name inside the keys, that makes most of them match."""
    wanted = {*missing}
    replacements = dict.fromkeys(["", *(key.partition(".")[0] + "." for key in missing[:_MOST_KEYS_SHOWN])])
    parts = dict.fromkeys(part + "." for key in unexpected[:_MOST_KEYS_SHOWN] for part in key.split(".")[:-1])
    for old, new in itertools.product(parts, replacements):
        matches = len(wanted.intersection(key.replace(old, new) for key in unexpected))
        if not old[0].isdigit() and 2 * matches > max(len(wanted), len(unexpected)):
            return old, new
    return None


def _with_ties(root: Module, state: dict[str, Any]) -> dict[str, Any]:
    """Other libraries store a tied weight under only one of its keys."""
    tensors = {
        dotted(path, name): table[name]
        for path, module in root.named_modules(remove_duplicate=False)
        for table, name in module._saved_entries()
    }
    given = {tensor: state[key] for key, tensor in tensors.items() if key in state}
    return state | {key: given[tensor] for key, tensor in tensors.items() if key not in state and tensor in given}


def _as_scalar_for(slot: _Slot, value: Any) -> Any:
    """Some writers store a scalar with shape (1,)."""
    is_padded = not slot.tensor.ndim and isinstance(value, Tensor) and value.shape == (1,) and not value.is_sparse
    return value.detach().reshape(()) if is_padded else value


def _misfit(key: str, slot: _Slot, value: object, assign: bool) -> str | None:
    if not isinstance(value, Tensor):
        return f"{key!r} must be a Tensor, {got_instead(value)}"
    if value.is_sparse:
        return f"{key!r} is sparse; convert it with .to_dense()"
    if value.shape != slot.tensor.shape:
        theirs, own = tuple(value.shape), tuple(slot.tensor.shape)
        return f"size mismatch for {key!r}: the state has shape {theirs}, and the module {own}"
    if assign and slot.tensor.requires_grad and not value.is_floating_point():
        return f"{key!r} is {value.dtype}, which cannot require grad; convert it, or leave out assign=True"
    if not assign and (value.device is META) != (slot.tensor.device is META):
        return f"{key!r} is on the meta device on one side only, so values cannot be copied; pass assign=True"
    return None


def _copy(op: str, values: dict[Tensor, Tensor]) -> None:
    values = {target: value for target, value in values.items() if target.device is not META}
    written = {target._writes for target in values}
    arrays = []
    for target, value in values.items():
        check_writable(op, target, records=False)
        # A value on the module's own memory could be overwritten before its turn.
        fitted = value.detach().to(target.device, target.dtype, copy=value._writes in written)
        arrays.append(fitted._data)
    if values:
        overwrite_together(op, list(values), arrays)


def _assign(pairs: list[tuple[_Slot, Tensor]]) -> None:
    # By the tensor replaced, so that tied weights stay tied.
    replacements = {
        slot.tensor: Parameter(value, slot.tensor.requires_grad) if isinstance(slot.tensor, Parameter) else value
        for slot, value in pairs
    }
    with LOCK:
        publish([(operator.setitem, slot.table, slot.name, replacements[slot.tensor]) for slot, _ in pairs])
