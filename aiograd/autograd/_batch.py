"""`grad(..., is_grads_batched=True)`: a pass for each row of the given gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aiograd._backward import Request
from aiograd._ops.copies import stack
from aiograd._tensor import Tensor
from aiograd._tensor.requests import Endpoints, GivenGradients, grad_request, listed
from aiograd._values.mode import changed_mode


def row_requests(
    op: str, outputs: Endpoints, inputs: Endpoints, gradients: GivenGradients, retain_graph: bool | None, *options: Any
) -> Iterator[Request]:
    """`grad_request`, once for each row."""
    given: list[Any] = list(gradients) if isinstance(gradients, Sequence) else [gradients]
    sizes = {len(each) if isinstance(each, Tensor) and each.ndim else 0 for each in given}
    if len(sizes) != 1 or 0 in sizes:
        found = [tuple(each.shape) if isinstance(each, Tensor) else each for each in given]
        raise RuntimeError(
            f"{op}: with is_grads_batched, each of grad_outputs must be a tensor of shape (rows, *its output's shape), "
            f"with the same number of rows, at least one; got {found}"
        )
    (rows,) = sizes
    # Listed now, because an iterator would be spent by the first row.
    roots: Any = listed(op, "outputs", outputs)
    wanted: Any = inputs if isinstance(inputs, Mapping) else listed(op, "inputs", inputs)
    for row in range(rows):
        retain = retain_graph if row == rows - 1 else True
        yield grad_request(op, roots, wanted, [each[row] for each in given], retain, *options)


def stacked(rows: list[Any], create_graph: bool) -> tuple[Tensor, ...]:
    """The results of those passes as one; a dict if each is one."""
    names = rows[0] if isinstance(rows[0], dict) else None
    columns = zip(*(row if names is None else row.values() for row in rows))
    with changed_mode(grad=bool(create_graph)):
        results: Any = tuple(
            None if column[0] is None else stack([each.to_dense() for each in column]) for column in columns
        )
    return results if names is None else dict(zip(names, results))  # type: ignore[return-value]
