"""What anomaly mode does with the gradients that a node has computed."""

from __future__ import annotations

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._graph.node import Edges, Gradients, Node, name_of
from aiograd._kernels.row_sparse import stored
from aiograd._values.dtypes import Array
from aiograd._values.memory import current_for


def note_cause(node: Node, grads: Gradients, started: int) -> None:
    """The nodes that a recorded backward of `node` made show the forward call behind `node` too."""
    site = None if node._extras is None else node._extras.call_site
    unvisited = [grad._edge for grad in grads if isinstance(grad, TensorBase)] if site else []
    seen = set()
    while unvisited:
        made = unvisited.pop()
        if made is not None and made._order < started and made not in seen:
            seen.add(made)
            unvisited += made._edges
            if made._extras is not None and made._extras.call_site is not None:
                made._extras.call_site += f"in the backward step of {name_of(node)}, made by this call:\n{site}"


def _has_nan(array: Array) -> bool:
    with current_for(array):
        return bool(np.isnan(stored(array)).any())


def check_for_nan(node: Node, needs: Edges, grads: Gradients) -> None:
    for index, (edge, grad) in enumerate(zip(needs, grads)):
        array = grad._data if isinstance(grad, TensorBase) else grad
        if edge is not None and array is not None and array.shape is not None and _has_nan(array):
            raise RuntimeError(
                f"detect_anomaly: {name_of(node)} returned nan values in its gradient at index {index}; "
                "check the inputs of the forward call in the note below"
            )
