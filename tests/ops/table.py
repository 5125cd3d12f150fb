"""The op table. Each `rows_*.py` beside this file has a list `ROWS`; `test_table.py` says what a row is tested for.

    call("sum", normal(2, 3), 1, keepdim=True).gives(lambda x, dim: np.sum(x, dim, keepdims=True), numpy=True)

The name is a path under `aiograd`, such as "nn.functional.gelu" or "Tensor.view". Arrays among the arguments become
tensors, also inside lists and keywords. Float ones are float64 and require grad, unless wrapped in `constant`.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

_source = np.random.default_rng(0)


def normal(*shape):
    return np.asarray(_source.standard_normal(shape))


def uniform(low, high, *shape):
    return np.asarray(_source.uniform(low, high, shape))


def positive(*shape):
    return uniform(0.5, 2, *shape)


def integers(low, high, *shape):
    return np.asarray(_source.integers(low, high, shape))


def mask(*shape):
    return np.asarray(_source.random(shape) < 0.5)


class Constant(np.ndarray):
    """A float argument that does not require grad."""


def constant(values):
    return np.asarray(values, float).view(Constant)


@dataclass(frozen=True)
class Row:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reference: Any = None
    numpy: bool = False
    view: bool = False
    gradient: Callable[..., Any] | None = None
    then: Callable[..., Any] | None = None
    any_layout: bool = True
    keeps_dtype: bool = True
    rescales_gradient: bool = False
    differs_from_torch: str = ""
    tolerance: float = 1e-9

    def gives(self, reference, **options):
        """
        Args:
            reference: the expected result, as a literal or as a function of the positional arguments with arrays for
                tensors. Several results come as a tuple. None: the op draws random numbers, and is seeded.
            numpy: the reference is made of NumPy functions that, given tensors, must keep the graph.
            view: the result shares memory with the first argument.
            gradient: for a point where finite differences fail, such as a tie: a function of the upstream gradient
                and the positional arguments that returns the gradient, or a tuple with one for each leaf.
            then: applied to the op's result, to make an answer unique. It may use only methods of tensors.
            any_layout: False if the op needs contiguous arguments.
            keeps_dtype: False if the row converts between float dtypes.
            rescales_gradient: the gradient is not the derivative, on purpose; a tangent still is.
            differs_from_torch: why PyTorch is no oracle for this row.
            tolerance: for the values.
        """
        return replace(self, reference=reference, **options)


def call(name, /, *args, **kwargs):
    return Row(name, args, kwargs)


def resolve(library, name):
    """The function of that dotted name. A property of `Tensor` comes as a function too."""
    if name.partition(".")[0] in ("nn", "linalg", "special"):
        importlib.import_module(f"{library.__name__}.{name.rpartition('.')[0]}")
    found = functools.reduce(getattr, name.split("."), library)
    return found if callable(found) else found.__get__


@functools.cache
def all_rows():
    """Every row, by a test id."""
    global _source
    rows, seen = {}, Counter()
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith("rows_"):
            _source = np.random.default_rng(zlib.crc32(module.name.encode()))  # one family's edits leave the others
            for row in importlib.import_module(f"{__package__}.{module.name}").ROWS:
                rows[f"{row.name}-{seen[row.name]}"] = row
                seen[row.name] += 1
    return rows
