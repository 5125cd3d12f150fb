"""Works out, from the parameter names of an op's rules, what its nodes save and where they keep it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from aiograd._ops.core.declare import Op

Rule: TypeAlias = Callable[..., Any]
Getter: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
_VARARGS_FLAG = 0x04
_MOST_SAVINGS_CACHED = 64


def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    code = function.__code__  # `inspect.signature` would add much to the time that importing takes
    names = code.co_varnames[: code.co_argcount]
    variadic = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :][:1]
    return (*names, f"*{variadic[0]}") if code.co_flags & _VARARGS_FLAG else names


class Saving(NamedTuple):
    """The positions of the arguments that a node keeps, and whether it keeps its output."""

    arguments: frozenset[int]
    output: bool
    frees: bool  # whether a pass uses the node up even if no tensor is among these


class Layout:
    """A node's `_kept` holds the call's `count` arguments, their shapes if wanted, by-products, then outputs."""

    def __init__(self, op: Op, count: int) -> None:
        self._op = op
        self._count = count
        arguments: dict[str, int | slice] = {}
        shapes: dict[str, int | slice] = {}
        for position, parameter in enumerate(op.parameters):
            variadic, name = parameter.startswith("*"), parameter.lstrip("*")
            arguments[name] = slice(position, count) if variadic else position
            shapes[f"{name}_shape"] = slice(count + position, 2 * count) if variadic else count + position
        self._arguments = arguments
        self._uses = {rule: parameters_of(rule)[1:] for rule in op.rules.values()}
        self._uses |= {rule: parameters_of(rule)[2:] for rule in (op.backward, op.fused) if rule is not None}
        self.used_on_tensors = {name for rule in self._uses if rule is not op.fused for name in self._uses[rule]}
        self.has_shapes = any(name in shapes and name not in arguments for used in self._uses.values() for name in used)
        first_keep = 2 * count if self.has_shapes else count
        self.first_output = first_keep + len(op.keeps)
        self.places = shapes | arguments | {name: first_keep + offset for offset, name in enumerate(op.keeps)}
        self.places["out"] = slice(self.first_output, None) if op.several else self.first_output
        self.inputs = [position for name in op.inputs for position in self._positions(name)]
        self.getters = {rule: self._getter(names) for rule, names in self._uses.items()}
        self.rules = [(rule, self.getters[rule], isinstance(arguments[name], slice)) for name, rule in op.rules.items()]
        self._savings: dict[int, Saving] = {}

    def _positions(self, argument: str) -> range:
        place = self._arguments[argument]
        return range(self._count)[place] if isinstance(place, slice) else range(place, place + 1)

    def _getter(self, names: Sequence[str]) -> Getter:
        places = [self.places[name] for name in names]
        if len(places) > 1:
            return itemgetter(*places)
        if not places:
            return itemgetter(slice(0))
        (place,) = places
        return (lambda kept: (kept[place],)) if isinstance(place, slice) else itemgetter(slice(place, place + 1))

    def saving(self, required: int) -> Saving:
        """What must be kept when just the inputs whose bits are set require grad."""
        if (saving := self._savings.get(required)) is None:
            saving = self._work_out_saving(required)
            if len(self._savings) < _MOST_SAVINGS_CACHED:
                self._savings[required] = saving
        return saving

    def _work_out_saving(self, required: int) -> Saving:
        op = self._op
        wanted = {position for position, bit in zip(self.inputs, reversed(f"{required:b}")) if bit == "1"}
        rules = [rule for name, rule in op.rules.items() if wanted.intersection(self._positions(name))]
        names = {name for rule in (*rules, op.backward, op.fused) if rule is not None for name in self._uses[rule]}
        arguments = frozenset(position for name in names & set(self._arguments) for position in self._positions(name))
        return Saving(arguments, "out" in names, bool(names.intersection((*op.inputs, *op.keeps))))
