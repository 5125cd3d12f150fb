"""What a traced kernel leaves behind: loops, products and calls, on buffers that they may write to more than once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from aiograd._values.dtypes import Array, DType, Shape

# The size and the step, in elements, of each dimension of a loop, outermost first. Neighbours that can be one are one.
Dims: TypeAlias = tuple[tuple[int, int], ...]

REDUCTIONS = frozenset({"sum", "max", "min"})
INDEXED_WRITES = frozenset({"put", "add_at"})


class Untraceable(Exception):
    """The kernel does something that native code does not, so it will be called as it is."""


class Buffer:
    """A piece of memory. Unless it is `given`, the memory plan finds it a place."""

    __slots__ = ("constant", "given", "is_own", "is_saved", "itemsize", "offset", "size", "slot")
    slot: int

    def __init__(self, size: int, itemsize: int) -> None:
        self.size, self.itemsize = size, itemsize
        # The shape, steps and dtype of the array that a slot will hold; empty if it may hold any object.
        self.given: tuple[Any, ...] | None = None
        self.constant: Array = None
        self.is_own = False  # it has an array to itself, as Python gets to see it
        self.is_saved = False
        self.offset: int | None = None  # in an arena, in bytes


class Access(NamedTuple):
    """Which element a loop touches in each of its iterations. Equal accesses touch the same ones."""

    buffer: Buffer
    offset: int
    dims: Dims
    dtype: DType


class Scalar(NamedTuple):
    """A number, which the kernel gets as an argument."""

    value: Any
    dtype: DType


class Map(NamedTuple):
    """`out = op(*args)` in each of `size` iterations.

    A reduction combines each `row` iterations into one element. `take` reads its second argument, and the indexed
    writes their `out`, further on by as many elements as the first argument says. `require` has no `out`.
    """

    op: str
    size: int
    out: Access | None
    args: tuple[Access | Scalar, ...]
    row: int = 0

    def reads(self) -> list[Buffer]:
        buffers = [arg.buffer for arg in self.args if type(arg) is Access]
        return [*buffers, self.out.buffer] if self.out is not None and self.op in INDEXED_WRITES else buffers

    def writes(self) -> list[Buffer]:
        return [] if self.out is None else [self.out.buffer]

    def fills(self) -> bool:
        """Whether it writes all of its buffer. Indices may repeat, so an indexed write is not known to."""
        if self.out is None or self.op in INDEXED_WRITES:
            return False
        return self.size == self.out.buffer.size * (self.row or 1)


class Matrices(NamedTuple):
    """An operand of a product, with a step for each dimension of the batch and then for rows and columns."""

    buffer: Buffer
    offset: int
    steps: Shape


class Product(NamedTuple):
    """`out = a @ b + addend`. `out` is in row order and fills its buffer."""

    dtype: DType
    batch: Shape
    rows: int
    inner: int
    columns: int
    out: Matrices
    a: Matrices
    b: Matrices
    addend: Matrices | None = None

    def reads(self) -> list[Buffer]:
        return [each.buffer for each in (self.a, self.b, self.addend) if each is not None]

    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    def fills(self) -> bool:
        return True


class Call(NamedTuple):
    """A kernel or rule that runs in Python. Each result goes to the slot of a buffer, through a function."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    used: list[Buffer]
    results: Sequence[tuple[Buffer, Callable[[Any], Any]] | None]
    several: bool
    cost: float
    is_total: bool
    filled: Buffer | None = None  # one among `args` that it writes its result to

    def buffers(self) -> list[Buffer]:
        return [*self.used, *self.writes()]

    def reads(self) -> list[Buffer]:
        return self.used

    def writes(self) -> list[Buffer]:
        return [self.filled] if self.filled else [result[0] for result in self.results if result is not None]

    def fills(self) -> bool:
        return True


Statement: TypeAlias = Map | Product | Call


@lru_cache(4096)
def merged(shape: Shape, steps: Shape, order: Shape) -> Dims:
    """The dims of an array that is gone through with its axes in that order."""
    dims: list[tuple[int, int]] = []
    for axis in order:
        size, step = shape[axis], steps[axis]
        if size != 1 and dims and dims[-1][1] == size * step:
            dims[-1] = dims[-1][0] * size, step
        elif size != 1:
            dims.append((size, step))
    return tuple(dims)


@lru_cache(4096)
def memory_order(steps: Shape) -> Shape:
    """The axes from outermost to innermost."""
    return tuple(sorted(range(len(steps)), key=lambda axis: -abs(steps[axis])))


@lru_cache(4096)
def dense_steps(shape: Shape, order: Shape | None = None) -> Shape:
    """Of an array without gaps, whose axes lie in that order; by default, in row order."""
    steps, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        steps[axis], step = step, step * shape[axis]
    return tuple(steps)


def steps_along(dims: Dims, sizes: Sequence[int]) -> list[int] | None:
    """The step for each dimension of a loop of these sizes; None if one of them spans two of `dims`."""
    steps, remaining = [], list(dims)
    left = step = 1
    for size in reversed(sizes):
        if size != 1 and left == 1:
            left, step = remaining.pop()
        if left % size:
            return None
        steps.append(step if size != 1 else 0)
        left, step = left // size, step * size
    return steps[::-1]
