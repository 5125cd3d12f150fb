"""Run an elementwise update rule on pieces of a large parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from aiograd._kernels.tiles import BLOCK, blocks
from aiograd._values.dtypes import Array
from aiograd.optim._fused import Factors, State

Rule: TypeAlias = Callable[[Array, Array, State, Factors], tuple[Array, State]]


def in_pieces(rule: Rule, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
    """`rule`'s result. A piece's temporaries stay in the cache, and a cancel can land between two pieces."""
    if type(parameter) is not np.ndarray or parameter.size <= 4 * BLOCK:
        return rule(parameter, grad, state, factors)
    new_parameter, new_state = np.empty_like(parameter), State()
    for block in blocks(parameter.shape, 2 * BLOCK):
        part = {name: array[block] for name, array in state.items()}
        new_parameter[block], new_part = rule(parameter[block], grad[block], part, factors)
        for name, array in new_part.items():
            if name not in new_state:
                new_state[name] = np.empty_like(parameter, array.dtype)
            new_state[name][block] = array
    return new_parameter, new_state
