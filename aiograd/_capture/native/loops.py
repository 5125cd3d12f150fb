"""The kernel of a fused loop. It knows the operations and dtypes; sizes, steps and numbers are its arguments."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from aiograd._capture.native.arithmetic import OPERATIONS, cast
from aiograd._capture.native.fusion import Loop
from aiograd._capture.native.ir import KERNEL_PARAMETERS, Code, Vector, element_type
from aiograd._capture.native.jit import Launch, Place, host
from aiograd._capture.native.statements import INDEXED_WRITES, REDUCTIONS, Access, Scalar, steps_along
from aiograd._values.dtypes import DType, bool_, float64, int64, uint8

_FLAT_ROW = 2048  # a loop of one dimension goes in rows of so many, which threads can share out
_SAME, _NEXT, _APART = range(3)  # where an operand's element is in the next iteration of the inner loop
_COMBINING = {"sum": "add", "max": "maximum", "min": "minimum"}


class Line(NamedTuple):
    """One map. Each source is ("operand", n), ("number", n) or ("line", n)."""

    op: str
    dtype: DType
    sources: tuple[tuple[str, int], ...]
    target: int | None  # the operand that it is stored in


class LoopKernel(NamedTuple):
    """Its items are rows. Its arguments are the sizes, then each operand's place and steps, and then the numbers."""

    lanes: int
    outer: int  # how many dimensions there are beside the inner one
    operands: tuple[tuple[DType, int], ...]
    numbers: tuple[DType, ...]
    lines: tuple[Line, ...]

    def source(self, name: str) -> tuple[str, set[str]]:
        code = Code(self.lanes)
        _Writer(self, code).write()
        return code.function(name, "i32", KERNEL_PARAMETERS), code.declarations


@lru_cache(1024)
def _interned(kernel: LoopKernel) -> LoopKernel:
    """The loops of a long program are mostly alike, and then need not each keep a description."""
    return kernel


def launch_of(loop: Loop) -> Launch:
    sizes = loop.sizes()
    operands: dict[Access, int] = {}
    numbers: list[Scalar] = []
    computed: dict[Access, int] = {}
    lines: list[Line] = []
    for map, is_stored in zip(loop.maps, loop.stored):
        sources = []
        for arg in map.args:
            if type(arg) is not Access:
                sources.append(("number", len(numbers)))
                numbers.append(arg)  # type: ignore[arg-type]
            elif arg in computed:
                sources.append(("line", computed[arg]))
            else:
                sources.append(("operand", operands.setdefault(arg, len(operands))))
        if (out := map.out) is not None:
            computed[out] = len(lines)
        target = operands.setdefault(out, len(operands)) if is_stored and out else None
        lines.append(Line(map.op, out.dtype if out else bool_, tuple(sources), target))

    steps: list[Any] = [steps_along(access.dims, sizes) for access in operands]
    kinds = [_SAME if not each[-1] else _NEXT if each[-1] == 1 else _APART for each in steps]
    *outer, inner = sizes
    last = inner
    if not outer:
        row = inner if loop.row else min(inner, _FLAT_ROW)
        outer, inner, last = [-(-inner // row)], row, (inner - 1) % row + 1
        steps = [[step * row, step] for (step,) in steps]
    rows = math.prod(outer)
    words: list[Any] = [inner, rows - 1, last, *outer[1:]]
    for access, each in zip(operands, steps):
        size = access.dtype.itemsize
        words += [Place(access.buffer, access.offset * size), *[step * size for step in each]]
    words += [int(np.frombuffer(number.value.tobytes().ljust(8, b"\0"), int64)[0]) for number in numbers]

    dtypes = [access.dtype for access in operands]
    lanes = 1 if loop.is_scalar or loop.size == 1 else host().vector_bytes // (8 if float64 in dtypes else 4)
    kernel = _interned(
        LoopKernel(lanes, len(outer), (*zip(dtypes, kinds),), tuple([n.dtype for n in numbers]), tuple(lines))
    )
    moved = sum([0 if kind == _SAME else dtype.itemsize if kind == _NEXT else 20 for dtype, kind in kernel.operands])
    cost = loop.size * (0.05 * moved + 0.4 * loop.weight / lanes) + rows * (2 + len(operands) * len(outer)) + 20
    is_ordered = any([line.op in INDEXED_WRITES for line in lines])
    return Launch(kernel, words, rows, cost, is_ordered, f"loop {sizes}: {' '.join([line.op for line in lines])}")


class _Writer:
    """Writes a loop over rows, and in it the body twice: for whole vectors, and with a mask for the rest."""

    def __init__(self, kernel: LoopKernel, code: Code) -> None:
        self.kernel, self.code = kernel, code

    def write(self) -> None:
        kernel, code = self.kernel, self.code
        self.failed = code.let("alloca i1")
        code.do(f"store i1 false, ptr {self.failed}")
        inner, last_row, last = code.word(), code.word(), code.word()
        sizes = [code.word() for _ in range(kernel.outer - 1)]
        places = [(code.operand(), [code.word() for _ in range(kernel.outer + 1)]) for _ in kernel.operands]
        self.steps = [steps[-1] for _, steps in places]
        self.numbers = [cast(code.splat(code.word(_kept_as(dtype)), _held(dtype)), dtype) for dtype in kernel.numbers]
        with code.loop("%start", "%stop") as row:
            coordinates, rest = [], row
            for size in reversed(sizes):
                coordinates.append(code.math("urem", rest, size))
                rest = code.math("udiv", rest, size)
            self.rows = [code.moved(start, *zip([rest, *coordinates[::-1]], steps)) for start, steps in places]
            count = code.let(f"select i1 {code.math('icmp eq', row, last_row)}, i64 {last}, i64 {inner}")
            self._write_row(count)
        failed = code.let(f"load i1, ptr {self.failed}")
        code.do(f"ret i32 {code.let(f'zext i1 {failed} to i32')}")

    def _write_row(self, count: str) -> None:
        kernel, code = self.kernel, self.code
        reductions = [line for line in kernel.lines if line.op in REDUCTIONS]
        totals = [code.constant(*_start_of(line)) for line in reductions]
        # The table of a `take` is read only where its offsets point.
        sources = [each for line in kernel.lines for each in (line.sources[:1] if line.op == "take" else line.sources)]
        read = {n for kind, n in sources if kind == "operand"}
        self.uniform = {n: self._scalar(n) for n in sorted(read) if kernel.operands[n][1] == _SAME}
        whole = code.math("and", count, -code.lanes)
        with code.loop(0, whole, code.lanes, totals) as at:
            self._write_body(at, None, totals)
        if code.lanes > 1:
            with code.when(code.math("icmp slt", whole, count), totals):
                self._write_body(whole, code.first_lanes(code.math("sub", count, whole)), totals)
        for line, total in zip(reductions, totals):
            for half in [code.lanes >> level for level in range(1, code.lanes.bit_length())]:
                other = total.shuffled(total, [lane ^ half for lane in range(code.lanes)])
                total = OPERATIONS[_COMBINING[line.op]][1](total, other)
            self._store_first(cast(total, line.dtype), self.rows[line.target or 0])

    def _scalar(self, operand: int) -> tuple[str, Vector]:
        dtype = self.kernel.operands[operand][0]
        scalar = self.code.let(f"load {_kept_as(dtype)}, ptr {self.rows[operand]}, align 1")
        return scalar, cast(self.code.splat(scalar, _held(dtype)), dtype)

    def _store_first(self, value: Vector, pointer: str) -> None:
        first = self.code.let(f"extractelement {value}, i32 0")
        self.code.do(f"store {element_type(value.dtype)} {first}, ptr {pointer}, align 1")

    def _write_body(self, at: str, mask: Vector | None, totals: list[Vector]) -> None:
        code = self.code
        self.at, self.mask = at, mask
        values: dict[tuple[str, int], Vector] = {("number", n): number for n, number in enumerate(self.numbers)}
        values |= {("operand", n): vector for n, (_, vector) in self.uniform.items()}
        reductions = iter(range(len(totals)))

        def value_of(source: tuple[str, int]) -> Vector:
            if source not in values:
                values[source] = self._load(source[1])
            return values[source]

        for number, (op, dtype, sources, target) in enumerate(self.kernel.lines):
            if op == "take" or op in INDEXED_WRITES:
                kind, n = sources[0]
                shift = self.uniform[n][0] if kind == "operand" and n in self.uniform else value_of(sources[0])
                if op != "take":
                    value = value_of(sources[1])
                    self._store(self._load(target, shift) + value if op == "add_at" else value, target, shift)
                    continue
                result = self._load(sources[1][1], shift)
            elif op == "require":
                broken = value_of(sources[0]).binary("xor", 1)
                lanes = code.let(f"bitcast {broken if mask is None else broken.binary('and', mask)} to i{code.lanes}")
                with code.when(code.let(f"icmp ne i{code.lanes} {lanes}, 0")):
                    code.do(f"store i1 true, ptr {self.failed}")
                continue
            elif op in REDUCTIONS:
                total = totals[which := next(reductions)]
                combined = OPERATIONS[_COMBINING[op]][1](total, cast(value_of(sources[0]), total.dtype))
                totals[which] = combined if mask is None else mask.choose(combined, total)
                continue
            elif op == "copy":
                result = cast(value_of(sources[0]), dtype)
            else:
                result = OPERATIONS[op][1](*map(value_of, sources))
            values["line", number] = result
            if target is not None:
                self._store(result, target)

    def _address(self, operand: int, shift: str | Vector | None) -> tuple[str, Vector | None]:
        """A pointer, and unless the lanes are neighbours, each one's distance from it. `shift` counts elements."""
        code, (dtype, kind) = self.code, self.kernel.operands[operand]
        pointer = code.moved(self.rows[operand], (self.at, dtype.itemsize if kind == _NEXT else self.steps[operand]))
        if isinstance(shift, str):
            pointer, shift = code.moved(pointer, (shift, dtype.itemsize)), None
        if shift is None and (kind == _NEXT or code.lanes == 1):
            return pointer, None
        if code.lanes == 1:
            return code.moved(pointer, (code.let(f"extractelement {shift}, i32 0"), dtype.itemsize)), None
        offsets = code.counting() * code.splat(self.steps[operand], int64)
        return pointer, offsets if shift is None else offsets + shift * dtype.itemsize

    def _load(self, operand: Any, shift: str | Vector | None = None) -> Vector:
        (pointer, offsets), dtype = self._address(operand, shift), self.kernel.operands[operand][0]
        if offsets is None:
            return cast(self.code.load(pointer, _held(dtype), self.mask), dtype)
        return cast(self.code.gather(pointer, offsets, _held(dtype), self.mask), dtype)

    def _store(self, value: Vector, operand: Any, shift: str | Vector | None = None) -> None:
        (pointer, offsets), value = self._address(operand, shift), cast(value, _held(value.dtype))
        if offsets is None:
            self.code.store(value, pointer, self.mask)
        else:
            self.code.scatter(value, pointer, offsets, self.mask)


def _held(dtype: DType) -> DType:
    """In memory, a bool is a byte."""
    return uint8 if dtype.kind == "b" else dtype


def _kept_as(dtype: DType) -> str:
    return element_type(_held(dtype))


def _start_of(line: Line) -> tuple[Any, DType]:
    """Floats are summed in float64, which makes the order of the terms all but irrelevant."""
    if line.op == "sum":
        return 0, float64 if line.dtype.kind == "f" else line.dtype
    if line.dtype.kind == "f":
        return -math.inf if line.op == "max" else math.inf, line.dtype
    return np.iinfo(line.dtype).min if line.op == "max" else np.iinfo(line.dtype).max, line.dtype
