"""Rewrites of a list of statements that make it do less."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from aiograd._capture.native.statements import (
    Access,
    Buffer,
    Call,
    Map,
    Matrices,
    Product,
    Statement,
    dense_steps,
    merged,
    steps_along,
)
from aiograd._values.interrupt import check_cancelled

_USES_WORTH_A_COPY = 3


class Simplifier:
    """For the windows of one program, in order."""

    def __init__(self) -> None:
        self._copies: dict[object, Matrices] = {}

    def simplified(self, statements: list[Statement], needed: set[Buffer]) -> list[Statement]:
        """It adds to `needed` what it has made for later windows too."""
        statements = _transposed_once(_with_addends(_without_unused(statements, needed), needed), self._copies)
        needed.update(copy.buffer for copy in self._copies.values())
        return statements


def _without_unused(statements: list[Statement], results: Collection[Buffer]) -> list[Statement]:
    needed, kept = set(results), []
    for statement in reversed(statements):
        check_cancelled()
        writes = statement.writes()
        may_fail = not statement.is_total if type(statement) is Call else not writes
        if may_fail or not needed.isdisjoint(writes):
            kept.append(statement)
            if statement.fills():
                needed.difference_update(writes)
            needed.update(statement.reads())
    return kept[::-1]


def _with_addends(statements: list[Statement], results: Collection[Buffer]) -> list[Statement]:
    """A product that is only added to something, such as a bias or a running total, adds while it has the sums."""
    if Product not in map(type, statements):
        return statements
    last_read = {buffer: at for at, statement in enumerate(statements) for buffer in statement.reads()}
    last_written: dict[Buffer, int] = {}
    untouched: dict[Buffer, int] = {}  # the results of products that nothing has used so far
    changed: list[Statement | None] = [*statements]
    for at, statement in enumerate(statements):
        check_cancelled()
        is_sum = type(statement) is Map and statement.op == "add"
        for term, other in (statement.args, statement.args[::-1]) if is_sum else ():  # type: ignore[union-attr]
            if type(term) is Access and type(other) is Access and (made := untouched.get(term.buffer)) is not None:
                product, out = changed[made], statement.out  # type: ignore[union-attr]
                assert type(product) is Product and type(out) is Access
                is_last_use = out == term or (last_read[term.buffer] == at and term.buffer not in results)
                is_unchanged = all([last_written.get(buffer, -1) < made for buffer in product.reads()])
                if is_last_use and is_unchanged and (joined := _joined(product, term, other, out)):
                    changed[made], changed[at] = None, joined
                    break
        for buffer in (*statement.reads(), *statement.writes()):
            untouched.pop(buffer, None)
        last_written.update(dict.fromkeys(statement.writes(), at))
        if type(statement) is Product:
            untouched[statement.out.buffer] = at
    return [statement for statement in changed if statement is not None]


def _joined(product: Product, term: Access, other: Access, out: Access) -> Product | None:
    whole = ((term.buffer.size, 1),)
    if (term.offset, term.dims, out.offset, out.dims) != (0, whole, 0, whole) or out.buffer.size != term.buffer.size:
        return None
    steps = steps_along(other.dims, (*product.batch, product.rows, product.columns))
    if steps is None or steps[-1] != 1 or other.buffer is term.buffer or out.buffer in product.reads():
        return None
    addend = Matrices(other.buffer, other.offset, tuple(steps))
    return product._replace(out=product.out._replace(buffer=out.buffer), addend=addend)


def _transposed_once(statements: list[Statement], copies: dict[object, Matrices]) -> list[Statement]:
    """A weight that many products read by columns, as in a recurrent net, is put in row order first."""

    def key_of(statement: Statement) -> tuple[Matrices, int, int] | None:
        if type(statement) is not Product or statement.batch or statement.b.steps[1] in (0, 1):
            return None
        return (statement.b, statement.inner, statement.columns) if statement.b.buffer.given else None

    uses = Counter(filter(None, map(key_of, statements)))
    changed: list[Statement] = []
    for statement in statements:
        if (key := key_of(statement)) is not None and (key in copies or uses[key] >= _USES_WORTH_A_COPY):
            assert type(statement) is Product
            if key not in copies:
                b, shape, dtype = statement.b, key[1:], statement.dtype
                copy = copies[key] = Matrices(Buffer(shape[0] * shape[1], dtype.itemsize), 0, dense_steps(shape))
                out, source = (Access(x.buffer, x.offset, merged(shape, x.steps, (0, 1)), dtype) for x in (copy, b))
                changed.append(Map("copy", copy.buffer.size, out, (source,)))
            statement = statement._replace(b=copies[key])
        changed.append(statement)
    return changed
