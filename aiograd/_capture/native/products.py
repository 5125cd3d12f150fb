"""Matrix products. A panel of the right operand is packed into the cache, and tiles of the result stay in registers.

One kernel has the loops for all products. It is given the two functions that depend on the dtype and the tile.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from aiograd._capture.native.ir import KERNEL_PARAMETERS, Code, element_type
from aiograd._capture.native.jit import Launch, Place, host
from aiograd._capture.native.statements import Product
from aiograd._capture.native.trace import MOST_BATCH_DIMS
from aiograd._values.dtypes import DType

_PANEL_BYTES = 32 << 10  # it stays in the first level of the cache
_BLOCK_BYTES = 512 << 10  # the rows of the left operand that one panel meets stay in the second
_FEWEST_ROWS = 128  # with fewer, packing takes a share of the time that shows
_ITEMS_AT_ONCE = 8  # they go through the inner dimension together, and meet the same part of the left operand
_UNROLLED = 4
_AHEAD = 96  # bytes; in a transposed left operand, that is where later tiles will read
_WORTH_SHARING = 1 << 18  # multiply-adds

_PACK_PARAMETERS = "ptr %panel, ptr %b, i64 %step, i64 %depth, i64 %width"
_TILE_PARAMETERS = (
    "ptr %a, i64 %a_row, i64 %a_step, ptr %panel, i64 %depth, "
    "ptr %out, i64 %out_row, ptr %add, i64 %add_row, i64 %width"
)


def _lanes(dtype: DType) -> int:
    return host().vector_bytes // dtype.itemsize


class Pack(NamedTuple):
    """Copies `depth` rows of `width` columns to a panel that is `vectors` wide."""

    dtype: DType
    vectors: int
    by_columns: bool  # `step` leads to the next column, and not to the next row

    def source(self, name: str) -> tuple[str, set[str]]:
        code = Code(_lanes(self.dtype))
        (self._transposing if self.by_columns else self._copying)(code, host().vector_bytes)
        code.do("ret void")
        return code.function(name, "void", _PACK_PARAMETERS), code.declarations

    def _copying(self, code: Code, size: int) -> None:
        masks = [code.first_lanes(code.math("sub", "%width", at * code.lanes)) for at in range(self.vectors)]
        with code.loop(0, "%depth") as row:
            source, target = code.moved("%b", (row, "%step")), code.moved("%panel", (row, self.vectors * size))
            for at, mask in enumerate(masks):
                code.store(code.load(code.moved(source, (at, size)), self.dtype, mask), code.moved(target, (at, size)))

    def _transposing(self, code: Code, size: int) -> None:
        """A square at a time. Past the last column it reads that again, and past the last row it has zeros."""
        lanes, last = code.lanes, code.math("sub", "%width", 1)
        with code.loop(0, self.vectors) as vector, code.loop(0, "%depth", lanes) as row:
            first, mask = code.math("mul", vector, lanes), code.first_lanes(code.math("sub", "%depth", row))
            columns = [code.math("smin", code.math("add", first, at), last) for at in range(lanes)]
            start = code.moved("%b", (row, self.dtype.itemsize))
            square = [code.load(code.moved(start, (column, "%step")), self.dtype, mask) for column in columns]
            for bit in [1 << level for level in range(lanes.bit_length() - 1)]:
                for low in [at for at in range(lanes) if not at & bit]:
                    pair = square[low], square[low | bit]
                    for at, shift in (low, 0), (low | bit, bit):
                        picks = [(lanes + lane - bit if lane & bit else lane) + shift for lane in range(lanes)]
                        square[at] = pair[0].shuffled(pair[1], picks)
            target = code.moved("%panel", (row, self.vectors * size), (vector, size))
            for at, value in enumerate(square):
                code.store(value, code.moved(target, (at, self.vectors * size)))


class Tile(NamedTuple):
    """`out = a @ panel + add` for some rows. `add` may be null."""

    dtype: DType
    vectors: int
    rows: int

    def source(self, name: str) -> tuple[str, set[str]]:
        code, size, dtype = Code(_lanes(self.dtype)), host().vector_bytes, self.dtype
        places = [(row, at) for row in range(self.rows) for at in range(self.vectors)]
        sums = [code.constant(0, dtype)] * len(places)
        starts = [code.moved("%a", (row, "%a_row")) for row in range(self.rows)]

        def add_products(k: str) -> None:
            line = code.moved("%panel", (k, self.vectors * size))
            panel = [code.load(code.moved(line, (at, size)), dtype) for at in range(self.vectors)]
            for row, start in enumerate(starts):
                element = code.let(f"load {element_type(dtype)}, ptr {code.moved(start, (k, '%a_step'))}, align 1")
                for at, vector in enumerate(panel, row * self.vectors):
                    sums[at] = code.splat(element, dtype).intrinsic("fmuladd", vector, sums[at])

        for row, at in places:
            code.prefetch(code.moved("%out", (row, "%out_row"), (at, size)))
        whole = code.math("and", "%depth", -_UNROLLED)
        with code.loop(0, whole, _UNROLLED, sums) as first:
            for more in range(_UNROLLED):
                add_products(k := code.math("add", first, more))
                code.prefetch(code.moved("%a", (k, "%a_step"), (1, _AHEAD)), 2)
        with code.loop(whole, "%depth", 1, sums) as k:
            add_products(k)
        masks = [code.first_lanes(code.math("sub", "%width", at * code.lanes)) for at in range(self.vectors)]
        with code.when(code.let("icmp ne ptr %add, null"), sums):
            for number, (row, at) in enumerate(places):
                sums[number] += code.load(code.moved("%add", (row, "%add_row"), (at, size)), dtype, masks[at])
        # Some CPUs take many times as long over a masked store.
        for relation, chosen in ("sge", [None] * self.vectors), ("slt", masks):
            with code.when(code.math(f"icmp {relation}", "%width", self.vectors * code.lanes)):
                for (row, at), total in zip(places, sums):
                    code.store(total, code.moved("%out", (row, "%out_row"), (at, size)), chosen[at])
        code.do("ret void")
        return code.function(name, "void", _TILE_PARAMETERS), code.declarations


class ProductKernel(NamedTuple):
    """An item is one panel for one block of rows of one matrix."""

    def source(self, name: str) -> tuple[str, set[str]]:
        code = Code()
        panel = code.let(f"alloca [{_PANEL_BYTES} x i8], align 64")
        pack, tile, last_tile = (code.word("ptr") for _ in range(3))
        tile_rows, width, depth, block_rows, rows, inner, columns, has_addend = (code.word() for _ in range(8))
        counts = [code.word() for _ in range(MOST_BATCH_DIMS + 1)]  # all but the outermost, innermost first
        b_step = code.word()
        operands = [(code.operand(), [code.word() for _ in range(MOST_BATCH_DIMS + 2)]) for _ in range(4)]
        with (
            code.loop("%start", "%stop", _ITEMS_AT_ONCE) as first,
            code.loop(0, inner, depth) as k,
            code.loop(first, code.math("smin", code.math("add", first, _ITEMS_AT_ONCE), "%stop")) as item,
        ):
            coordinates = []
            for count in counts:
                coordinates.append(code.math("urem", item, count))
                item = code.math("udiv", item, count)
            *batch, block, column = [item, *coordinates[::-1]]
            first_row, column = code.math("mul", block, block_rows), code.math("mul", column, width)
            end = code.math("smin", code.math("add", first_row, block_rows), rows)
            own_width = code.math("smin", code.math("sub", columns, column), width)
            out, a, b, add = [code.moved(start, *zip(batch, steps)) for start, steps in operands]
            (out_row, size), (a_row, a_step), (b_row, b_column), (add_row, _) = [steps[-2:] for _, steps in operands]
            own_depth = code.math("smin", code.math("sub", inner, k), depth)
            source = code.moved(b, (k, b_row), (column, b_column))
            code.do(f"call void {pack}(ptr {panel}, ptr {source}, i64 {b_step}, i64 {own_depth}, i64 {own_width})")
            is_first = code.math("icmp eq", k, 0)
            earlier_row = code.let(f"select i1 {is_first}, i64 {add_row}, i64 {out_row}")
            earlier = code.let(f"select i1 {is_first}, ptr {add}, ptr {out}")
            adds = code.math("icmp ne", code.math("or", k, has_addend), 0)
            with code.loop(first_row, end, tile_rows) as row:
                is_whole = code.math("icmp sle", code.math("add", row, tile_rows), end)
                function = code.let(f"select i1 {is_whole}, ptr {tile}, ptr {last_tile}")
                addend = code.moved(earlier, (row, earlier_row), (column, size))
                addend = code.let(f"select i1 {adds}, ptr {addend}, ptr null")
                code.do(
                    f"call void {function}(ptr {code.moved(a, (row, a_row), (k, a_step))}, i64 {a_row}, "
                    f"i64 {a_step}, ptr {panel}, i64 {own_depth}, "
                    f"ptr {code.moved(out, (row, out_row), (column, size))}, i64 {out_row}, "
                    f"ptr {addend}, i64 {earlier_row}, i64 {own_width})"
                )
        code.do("ret i32 0")
        return code.function(name, "i32", KERNEL_PARAMETERS), code.declarations


def launch_of(product: Product) -> Launch:
    dtype, batch, rows, inner, columns = product[:5]
    size, lanes, matrices = dtype.itemsize, _lanes(dtype), math.prod(batch)
    vectors = min(host().registers // 8, 1 << (-(-columns // lanes) - 1).bit_length())
    tile_rows, width = 6 if vectors == host().registers // 8 else 8, vectors * lanes
    panels, work = -(-columns // width), matrices * rows * inner * columns
    blocks = -(-rows // max(_BLOCK_BYTES // (inner * size), 2 * _FEWEST_ROWS))
    if work > _WORTH_SHARING and matrices * panels * blocks < 8 and matrices * panels * blocks % 2:
        blocks *= 2
    block_rows = -(-rows // (blocks * tile_rows)) * tile_rows
    blocks = -(-rows // block_rows)
    by_columns = columns > 1 and product.b.steps[-1] != 1
    padding = MOST_BATCH_DIMS - len(batch)
    tiles = [Tile(dtype, vectors, count) for count in (min(tile_rows, rows), rows % tile_rows or tile_rows)]
    words: list[Any] = [Pack(dtype, vectors, by_columns), *tiles, tile_rows, width, _PANEL_BYTES // (width * size)]
    words += [block_rows, rows, inner, columns, product.addend is not None]
    words += [panels, blocks, *((1,) * padding + batch)[:0:-1], product.b.steps[-1 if by_columns else -2] * size]
    for operand in product.out, product.a, product.b, product.addend or product.out:
        steps = (0,) * padding + (operand.steps if operand is not product.out else (*operand.steps[:-1], 1))
        words += [Place(operand.buffer, operand.offset * size), *[step * size for step in steps]]
    cost = matrices * panels * width * (inner * (rows + 6 * blocks) + 8 * rows) / (3 * lanes) + 100
    label = f"product {[*batch, rows, inner]} @ {[*batch, inner, columns]}{' + addend' * bool(product.addend)}"
    return Launch(ProductKernel(), words, matrices * blocks * panels, cost, False, label)
