"""Writing LLVM IR as text. Every value of a kernel is a vector, which LLVM maps onto the host's registers."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from aiograd._values.dtypes import DType, bool_, int64
from aiograd._values.interrupt import check_cancelled

# Where a NumPy array has the address of its elements, and a list that of its items. `jit` checks both.
DATA_OFFSET = object.__basicsize__
ITEMS_OFFSET = object.__basicsize__ + 8

KERNEL_PARAMETERS = "ptr %args, ptr %slots, i64 %start, i64 %stop"


def element_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def integer_like(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


class Vector(NamedTuple):
    """A value in a function that is being written. Its operators write the instructions."""

    code: Code
    name: str
    dtype: DType

    @property
    def type(self) -> str:
        return self.code.type_of(self.dtype)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, value: Any) -> Vector:
        return value if type(value) is Vector else self.code.constant(value, self.dtype)

    def binary(self, instruction: str, other: Any) -> Vector:
        prefix = "f" if self.dtype.kind == "f" else ""
        return self.code.vector(f"{prefix}{instruction} {self}, {self.like(other).name}", self.dtype)

    def compare(self, relation: str, other: Any) -> Vector:
        """With NaN, only "ne" holds."""
        if self.dtype.kind == "f":
            test = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            test = f"icmp {'' if relation in ('eq', 'ne') else 's' if self.dtype.kind == 'i' else 'u'}{relation}"
        return self.code.vector(f"{test} {self}, {self.like(other).name}", bool_)

    def intrinsic(self, name: str, *others: Any) -> Vector:
        operands = [self, *map(self.like, others)]
        call = self.code.call(self.type, f"llvm.{name}.{self.code.suffix(self.dtype)}", list(map(str, operands)))
        return Vector(self.code, call, self.dtype)

    def converted(self, instruction: str, dtype: DType) -> Vector:
        return self.code.vector(f"{instruction} {self} to {self.code.type_of(dtype)}", dtype)

    def choose(self, chosen: Any, otherwise: Any) -> Vector:
        """On a vector of bools. One of the two may be a number."""
        model = chosen if type(chosen) is Vector else otherwise
        return self.code.vector(f"select {self}, {model.like(chosen)}, {model.like(otherwise)}", model.dtype)

    def shuffled(self, other: Vector, lanes: Sequence[int]) -> Vector:
        picks = ", ".join([f"i32 {lane}" for lane in lanes])
        return self.code.vector(f"shufflevector {self}, {other}, <{len(lanes)} x i32> <{picks}>", self.dtype)

    def __add__(self, other: Any) -> Vector:
        return self.binary("add", other)

    def __sub__(self, other: Any) -> Vector:
        return self.binary("sub", other)

    def __mul__(self, other: Any) -> Vector:
        return self.binary("mul", other)

    def __truediv__(self, other: Any) -> Vector:
        return self.binary("div", other)


class Code:
    """One function, for vectors of so many lanes. Scalars are the names of i64 or pointer values."""

    def __init__(self, lanes: int = 1) -> None:
        self.lanes = lanes
        self.declarations: set[str] = set()
        self.block = "entry"
        self._lines = ["entry:"]
        self._numbers = itertools.count()
        self._words = itertools.count()

    def function(self, name: str, result: str, parameters: str) -> str:
        return "\n".join([f"define {result} @{name}({parameters}) nounwind {{", *self._lines, "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def let(self, instruction: str) -> str:
        check_cancelled()
        self._lines.append(f"{(name := self.fresh())} = {instruction}")
        return name

    def vector(self, instruction: str, dtype: DType) -> Vector:
        return Vector(self, self.let(instruction), dtype)

    def type_of(self, dtype: DType) -> str:
        return f"<{self.lanes} x {element_type(dtype)}>"

    def suffix(self, dtype: DType) -> str:
        return f"v{self.lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"

    def call(self, result: str, function: str, operands: Sequence[str]) -> str:
        types = [each[: each.index(">") + 1] if each[0] == "<" else each.split()[0] for each in operands]
        self.declarations.add(f"declare {result} @{function}({', '.join(types)})")
        instruction = f"call {result} @{function}({', '.join(operands)})"
        return self.let(instruction) if result != "void" else self.do(instruction) or ""  # type: ignore[func-returns-value]

    def constant(self, value: Any, dtype: DType) -> Vector:
        text = f"0x{struct.pack('>d', float(dtype.type(value))).hex()}" if dtype.kind == "f" else int(value)
        return Vector(self, f"splat ({element_type(dtype)} {text})", dtype)

    def splat(self, scalar: str, dtype: DType) -> Vector:
        first = self.vector(f"insertelement {self.type_of(dtype)} poison, {element_type(dtype)} {scalar}, i32 0", dtype)
        return self.vector(f"shufflevector {first}, {first.type} poison, <{self.lanes} x i32> zeroinitializer", dtype)

    def counting(self) -> Vector:
        return Vector(self, f"<{', '.join([f'i64 {lane}' for lane in range(self.lanes)])}>", int64)

    def first_lanes(self, count: str) -> Vector:
        """The mask of so many lanes; `count` may be negative, or more than there are."""
        narrow = np.dtype("i4")
        lanes = Vector(self, f"<{', '.join([f'i32 {lane}' for lane in range(self.lanes)])}>", narrow)
        return lanes.compare("lt", self.splat(self.let(f"trunc i64 {count} to i32"), narrow))

    def math(self, instruction: str, first: str | int, second: str | int) -> str:
        if instruction in ("smin", "smax"):
            return self.call("i64", f"llvm.{instruction}.i64", [f"i64 {first}", f"i64 {second}"])
        return self.let(f"{instruction} i64 {first}, {second}")

    def moved(self, pointer: str, *terms: tuple[str | int, str | int]) -> str:
        """Further on by a sum of products, in bytes."""
        for count, step in terms:
            pointer = self.let(f"getelementptr i8, ptr {pointer}, i64 {self.math('mul', count, step)}")
        return pointer

    def word(self, kind: str = "i64") -> str:
        """The next of a kernel's arguments."""
        return self.let(f"load {kind}, ptr {self.let(f'getelementptr i64, ptr %args, i64 {next(self._words)}')}")

    def operand(self) -> str:
        """The address that the next three arguments give: a slot, an alignment less one, and an offset."""
        slot, slack, offset = self.word(), self.word(), self.word()
        array = self.let(f"load ptr, ptr {self.moved('%slots', (slot, 8))}")
        data = self.let(f"load i64, ptr {self.moved(array, (1, DATA_OFFSET))}")
        aligned = self.math("and", self.math("add", data, slack), self.math("xor", slack, -1))
        return self.let(f"inttoptr i64 {self.math('add', aligned, offset)} to ptr")

    def load(self, pointer: str, dtype: DType, mask: Vector | None = None) -> Vector:
        """Neighbours in memory. Lanes outside the mask are 0."""
        kind = self.type_of(dtype)
        if mask is None:
            return self.vector(f"load {kind}, ptr {pointer}, align 1", dtype)
        operands = [f"ptr {pointer}", "i32 1", str(mask), f"{kind} zeroinitializer"]
        return Vector(self, self.call(kind, f"llvm.masked.load.{self.suffix(dtype)}.p0", operands), dtype)

    def store(self, value: Vector, pointer: str, mask: Vector | None = None) -> None:
        if mask is None:
            self.do(f"store {value}, ptr {pointer}, align 1")
        else:
            operands = [str(value), f"ptr {pointer}", "i32 1", str(mask)]
            self.call("void", f"llvm.masked.store.{self.suffix(value.dtype)}.p0", operands)

    def prefetch(self, pointer: str, nearness: int = 3) -> None:
        """Any address will do. 3 is the first level of the cache, 2 the second."""
        self.call("void", "llvm.prefetch.p0", [f"ptr {pointer}", "i32 0", f"i32 {nearness}", "i32 1"])

    def _spread(self, pointer: str, offsets: Vector, mask: Vector | None) -> list[str]:
        pointers = self.let(f"getelementptr i8, ptr {pointer}, {offsets}")
        return [f"<{self.lanes} x ptr> {pointers}", "i32 1", str(mask or self.constant(1, bool_))]

    def gather(self, pointer: str, offsets: Vector, dtype: DType, mask: Vector | None) -> Vector:
        kind, name = self.type_of(dtype), f"llvm.masked.gather.{self.suffix(dtype)}.v{self.lanes}p0"
        operands = [*self._spread(pointer, offsets, mask), f"{kind} zeroinitializer"]
        return Vector(self, self.call(kind, name, operands), dtype)

    def scatter(self, value: Vector, pointer: str, offsets: Vector, mask: Vector | None) -> None:
        """Of lanes with one address, the last stays."""
        name = f"llvm.masked.scatter.{self.suffix(value.dtype)}.v{self.lanes}p0"
        self.call("void", name, [str(value), *self._spread(pointer, offsets, mask)])

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        self.block = label
        self._lines.append(f"{label}:")

    @contextmanager
    def when(self, condition: str, carried: list[Vector] | None = None) -> Iterator[None]:
        """`carried` holds the values that the block replaces, before it and after."""
        carried = [] if carried is None else carried
        before, earlier, body, end = self.block, list(carried), self.label(), self.label()
        self.do(f"br i1 {condition}, label %{body}, label %{end}")
        self.begin(body)
        yield
        last = self.block
        self.do(f"br label %{end}")
        self.begin(end)
        for at, (old, new) in enumerate(zip(earlier, carried)):
            carried[at] = self.vector(f"phi {old.type} [{old.name}, %{before}], [{new.name}, %{last}]", old.dtype)

    @contextmanager
    def loop(
        self, start: str | int, stop: str | int, step: str | int = 1, carried: list[Vector] | None = None
    ) -> Iterator[str]:
        """Gives the counter. `carried` holds the values that go from one iteration to the next."""
        carried = [] if carried is None else carried
        with self.when(self.math("icmp slt", start, stop), carried):
            before, earlier, body, end, counter = self.block, list(carried), self.label(), self.label(), self.fresh()
            self.do(f"br label %{body}")
            self.begin(body)
            top = len(self._lines)
            carried[:] = inside = [Vector(self, self.fresh(), each.dtype) for each in earlier]
            yield counter
            following = self.math("add", counter, step)
            self.do(f"br i1 {self.math('icmp slt', following, stop)}, label %{body}, label %{end}")
            phis = [f"{counter} = phi i64 [{start}, %{before}], [{following}, %{self.block}]"]
            for own, old, new in zip(inside, earlier, carried):
                phis.append(f"{own.name} = phi {own.type} [{old.name}, %{before}], [{new.name}, %{self.block}]")
            self._lines[top:top] = phis
            self.begin(end)
