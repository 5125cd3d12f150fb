"""`grad(..., is_grads_batched=True)`: a pass for each row of the given gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiograd._engine.backward_pass import Request
from aiograd._mode import changed_mode
from aiograd._ops.copies import stack
from aiograd._tensor import Tensor
from aiograd._tensor.requests import Endpoints, GivenGradients, grad_request, listed


@dataclass
class Batch:
    op: str
    outputs: Endpoints
    inputs: Endpoints
    gradients: GivenGradients
    create_graph: bool
    allow_unused: bool | None
    materialize_grads: bool

    def requests(self, retain_graph: bool | None, priority: float = 0) -> Iterator[Request]:
        given: list[Any] = list(self.gradients) if isinstance(self.gradients, Sequence) else [self.gradients]
        sizes = {len(each) if isinstance(each, Tensor) and each.ndim else 0 for each in given}
        if len(sizes) != 1 or 0 in sizes:
            raise RuntimeError(
                f"{self.op}: with is_grads_batched, each of grad_outputs must be a tensor of shape (rows, *its "
                "output's shape), with the same number of rows, at least one"
            )
        (rows,), outputs = sizes, listed(self.op, "outputs", self.outputs)
        inputs: Any = self.inputs if isinstance(self.inputs, Mapping) else listed(self.op, "inputs", self.inputs)
        for row in range(rows):
            retain = retain_graph if row == rows - 1 else True
            options = (retain, self.create_graph, self.allow_unused, self.materialize_grads, priority)
            yield grad_request(self.op, outputs, inputs, [each[row] for each in given], *options)

    def stacked(self, rows: list[Any]) -> tuple[Tensor, ...]:
        names = rows[0] if isinstance(rows[0], dict) else None
        columns = zip(*(row if names is None else row.values() for row in rows))
        with changed_mode(grad=bool(self.create_graph)):
            results: Any = tuple(None if column[0] is None else stack(column) for column in columns)
        return results if names is None else dict(zip(names, results))  # type: ignore[return-value]
