"""`grad(..., is_grads_batched=True)`: one pass under `vmap`, or where the graph has user code, a pass for each row."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from aiograd._backward import Request, run_pass, run_pass_async
from aiograd._graph.node import Node
from aiograd._ops.copies import stack
from aiograd._scheduler import current_engine
from aiograd._tensor import Tensor
from aiograd._tensor.requests import Endpoints, GivenGradients, grad_request, listed
from aiograd._transforms.batch import Batch
from aiograd._values.mode import changed_mode
from aiograd._values.routines import is_async

_MOST_NODES = 5_000  # that are looked at on the caller's thread; a larger graph gets its passes in turn
_MOST_ROWS_IN_FLIGHT = 64


class Rows:
    """A checked call. `options` are those of `grad_request` after `create_graph`.

    Args:
        vectorizes: whether it may use `vmap`, which takes as many times more memory as there are rows.
    """

    def __init__(
        self,
        op: str,
        outputs: Endpoints,
        inputs: Endpoints,
        gradients: GivenGradients,
        retain_graph: bool | None,
        create_graph: bool,
        *options: Any,
        vectorizes: bool = True,
    ) -> None:
        self._given: list[Any] = list(gradients) if isinstance(gradients, Sequence) else [gradients]
        sizes = {len(each) if isinstance(each, Tensor) and each.ndim else 0 for each in self._given}
        if len(sizes) != 1 or 0 in sizes:
            found = [tuple(each.shape) if isinstance(each, Tensor) else each for each in self._given]
            raise RuntimeError(
                f"{op}: with is_grads_batched, each of grad_outputs must be a tensor of shape (rows, *its output's "
                f"shape), with the same number of rows, at least one; got {found}"
            )
        (self._count,), self._op = sizes, op
        # Listed now, because an iterator would be spent by the first row.
        self._roots: Any = listed(op, "outputs", outputs)
        self._wanted: Any = inputs if isinstance(inputs, Mapping) else listed(op, "inputs", inputs)
        self._retain_graph, self._create_graph, self._options = retain_graph, create_graph, options
        is_built_in, self._async_nodes = _survey(self._row(0, True).roots)
        self._is_vectorized = vectorizes and is_built_in and self._count > 1

    def _request(self, gradients: list[Tensor], retain_graph: bool | None) -> Request:
        arguments = self._roots, self._wanted, gradients, retain_graph, self._create_graph
        return grad_request(self._op, *arguments, *self._options)

    def _row(self, row: int, retains: bool = False) -> Request:
        retain_graph = self._retain_graph if row == self._count - 1 and not retains else True
        return self._request([each[row] for each in self._given], retain_graph)

    @contextmanager
    def _all_rows(self) -> Iterator[tuple[Request, Batch]]:
        level = Batch(self._op, self._count)
        with level.opened():
            yield self._request([*map(level.stand_in, self._given)], self._retain_graph), level

    def _joined(self, rows: list[Any], join: Any) -> Any:
        """The results of some passes as one; a dict if each is one."""
        names = rows[0] if isinstance(rows[0], dict) else None
        columns = zip(*(row if names is None else row.values() for row in rows))
        with changed_mode(grad=bool(self._create_graph)):
            results = tuple(None if column[0] is None else join([x.to_dense() for x in column]) for column in columns)
        return results if names is None else dict(zip(names, results))

    def _unbatched(self, result: Any, level: Batch) -> Any:
        return self._joined([result], lambda column: level.beneath(Tensor.clone, level.unwrapped(column[0])))

    def run(self) -> Any:
        if not self._is_vectorized:
            return self._joined([run_pass(self._row(row)) for row in range(self._count)], stack)
        with self._all_rows() as (request, level):
            return self._unbatched(run_pass(request), level)

    async def run_async(self) -> Any:
        return (await run_together([self]))[0]

    async def _run_in_turn(self) -> Any:
        if not self._is_vectorized:
            return self._joined([await run_pass_async(self._row(row)) for row in range(self._count)], stack)
        with self._all_rows() as (request, level):
            return self._unbatched(await run_pass_async(request), level)


async def run_together(calls: Sequence[Rows]) -> list[Any]:
    """The result of each call. The rows that wait on async nodes overlap, whichever calls they belong to."""
    results = {call: await call._run_in_turn() for call in calls if not call._async_nodes}
    if waiting := [call for call in calls if call._async_nodes]:
        found = await _overlapped(waiting)
        results |= {call: call._joined([found[call, row] for row in range(call._count)], stack) for call in waiting}
    return [results[call] for call in calls]


async def _overlapped(calls: Sequence[Rows]) -> dict[tuple[Rows, int], Any]:
    rows = [(call, row) for call in calls for row in range(call._count)]
    engine, results, untaken = current_engine(), dict[tuple[Rows, int], Any](), iter(rows)
    async_nodes = max([call._async_nodes for call in calls])
    room = (engine.max_async_nodes or _MOST_ROWS_IN_FLIGHT * async_nodes) // async_nodes

    async def take_rows() -> None:
        for call, row in untaken:
            results[call, row] = await run_pass_async(call._row(row, retains=True))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(max(1, min(room, len(rows), engine.max_passes or room))):
                group.create_task(take_rows())
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return results
    try:
        raise first
    finally:
        del first  # or the traceback would hold a cycle


def _survey(roots: Sequence[Node]) -> tuple[bool, int]:
    """Whether a graph is small and runs none of the user's code, and how many of its nodes have async code."""
    seen: set[Node | None] = {None, *roots}
    unvisited, is_built_in, async_nodes = [*roots], True, 0
    while unvisited and len(seen) < _MOST_NODES:
        node = unvisited.pop()
        if node._extras is not None:
            is_built_in &= node._is_built_in and node._extras.retained is None and not [*node._user_code()]
            async_nodes += any(map(is_async, node._user_code()))
        fresh: Any = [edge for edge in dict.fromkeys(node._edges) if edge not in seen]
        seen.update(fresh)
        unvisited += fresh
    return is_built_in and not unvisited, async_nodes
