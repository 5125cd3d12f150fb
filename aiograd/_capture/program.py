"""A program as plain data: calls of kernels and rules on numbered values, each of which is assigned once."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from aiograd._scheduler import Engine
from aiograd._values.dtypes import Array, DType, Shape

Slots: TypeAlias = list[Any]


class Value:
    """An array of a known shape and dtype, or with neither, whatever else a kernel hands to its rule."""

    __slots__ = ("dtype", "is_sparse", "number", "shape", "strides")

    def __init__(self, number: int, shape: Any = None, dtype: Any = None, strides: Shape | None = None) -> None:
        self.number = number
        self.shape: Shape = shape
        self.dtype: DType = dtype
        self.strides = strides  # in bytes; None where any will do
        self.is_sparse = False  # it may be a `RowSparse`

    def __repr__(self) -> str:
        return f"v{self.number}"

    def declared(self) -> str:
        return repr(self) if self.shape is None else f"{self!r}: {self.dtype}{list(self.shape)}"


class Instruction(NamedTuple):
    """`function(*args)`, with an array for each `Value`. It writes to none of them."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    results: tuple[Value | None, ...]
    cost: float  # in elements
    several: bool = False  # it returns a sequence, even of one
    fits: bool = False  # it gives gradients that may still be broadcast, or have a wider dtype
    is_total: bool = False  # no values make it raise, or give another shape

    def __str__(self) -> str:
        results = ", ".join("_" if result is None else result.declared() for result in self.results)
        return f"{results} = {self.name}({', '.join(map(_shown, self.args))})"


def _shown(arg: object) -> str:
    return getattr(arg, "__name__", type(arg).__name__) if callable(arg) else reprlib.repr(arg)


class Program:
    """It is built by `value` and `add`, and never changes once `outputs` and `saved` are set."""

    def __init__(self) -> None:
        self.size = 0  # how many values there are
        self.inputs: list[Value] = []
        self.constants: list[tuple[Value, Array]] = []
        self.instructions: list[Instruction] = []
        self.outputs: list[Value | None] = []
        self.saved: list[Value] = []  # for a backward program, whose inputs start with them

    def value(self, shape: Shape | None = None, dtype: DType | None = None, strides: Shape | None = None) -> Value:
        self.size += 1
        return Value(self.size - 1, shape, dtype, strides)

    def value_like(self, array: Array) -> Value:
        return self.value(array.shape, array.dtype, array.strides)

    def add(self, instruction: Instruction) -> Any:
        """Returns its first result."""
        self.instructions.append(instruction)
        return instruction.results[0] if instruction.results else None

    def drop_unused(self) -> None:
        """An instruction that may raise stays, for its error."""
        used, kept = {*self.outputs, *self.saved}, []
        for instruction in reversed(self.instructions):
            if not instruction.is_total or not used.isdisjoint(instruction.results):
                kept.append(instruction)
                used.update([arg for arg in instruction.args if type(arg) is Value])
        self.instructions = kept[::-1]

    def lines(self) -> Iterator[str]:
        yield from (f"{value.declared()} = input {number}" for number, value in enumerate(self.inputs))
        yield from (f"{value.declared()} = constant" for value, _ in self.constants)
        yield from map(str, self.instructions)
        if self.saved:
            yield f"save {', '.join(map(repr, self.saved))}"
        yield f"return {', '.join(map(repr, self.outputs))}"


class Deviation(Exception):
    """The program cannot stand for its function after all. The message says what that does."""


class Detour(Exception):
    """Native code has met values that it leaves to NumPy, such as an index out of range."""


class Executable(Protocol):
    """A program that can be run: `start`, each of `runs` in turn, and then `outputs` and `kept`.

    All that a call changes is in its slots. Between two runs it may pause, move to another thread, or be dropped.
    """

    cost: float  # about nanoseconds

    @property
    def runs(self) -> Sequence[Callable[[Slots], None]]: ...

    def start(self, inputs: list[Any], engine: Engine) -> Slots:
        """The engine lends its threads."""

    def outputs(self, slots: Slots) -> list[Array]: ...

    def kept(self, slots: Slots) -> list[Any]:
        """What the inputs of its own kind of backward executable start with."""

    def saved(self, kept: list[Any]) -> list[Any]:
        """The program's saved values."""
