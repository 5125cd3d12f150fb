"""The few functions of the facade that are more than another name."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import aiograd
from aiograd import Tensor
from aiograd._ops.inspecting import FloatInfo
from aiograd._transforms import trees
from aiograd.compat._dtypes import NarrowFloat
from aiograd.nn.init import _fans


def _rank(version: object) -> tuple[int, ...] | None:
    """Three numbers, and then 0 for a pre-release and 1 for any other. None if it is no version."""
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    found = re.match(r"v?(\d+)(?:\.(\d+))?(?:\.(\d+))?([._-]?(?:a|b|rc|dev))?", text)
    if found is None:
        return None
    *numbers, pre_release = found.groups()
    return (*(int(number or 0) for number in numbers), int(pre_release is None))


def _comparing(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def method(self: str, other: Any) -> bool:
        rank = _rank(other)
        return compare(str(self), other) if rank is None else compare(_rank(self), rank)

    return method


class Version(str):
    """Compares as a version, with strings and tuples, so that 2.13 is above 2.9 and equal to 2.13.0."""

    __slots__ = ()
    __hash__ = str.__hash__
    __eq__, __ne__ = _comparing(operator.eq), _comparing(operator.ne)
    __lt__, __le__ = _comparing(operator.lt), _comparing(operator.le)
    __gt__, __ge__ = _comparing(operator.gt), _comparing(operator.ge)


def load(f: Any, map_location: Any = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """`aiograd.load`, which reads safetensors and never unpickles, whatever `weights_only` says."""
    return aiograd.load(f, map_location=None if callable(map_location) else map_location)


def scalar_tensor(value: float, *, dtype: Any = None, **options: Any) -> Tensor:
    return aiograd.tensor(value, dtype=dtype or aiograd.get_default_dtype(), **options)


def finfo(type: Any = None) -> FloatInfo:
    return type.limits() if isinstance(type, NarrowFloat) else aiograd.finfo(type)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    span = None if min == max else (min, max)
    return aiograd.tensor(np.histogram(input.numpy(force=True), bins, span)[0], dtype=input.dtype, device=input.device)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    rows = input.flatten() if dim is None else input.movedim(dim, 0)
    is_first = rows.new_ones(len(rows), dtype=aiograd.bool)
    is_first[1:] = (rows[1:] != rows[:-1])[..., None].flatten(1).any(1)
    runs, values = is_first.cumsum(0) - 1, rows[is_first].movedim(0, dim or 0)
    extras = []
    if return_inverse:
        extras.append(runs.reshape(input.shape) if dim is None else runs)
    if return_counts:
        extras.append(runs.bincount())
    return (values, *extras) if extras else values


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor) -> Tensor:
    """The form that mixtures of experts use: each run of rows, up to its offset, times a matrix of its own."""
    if (mat_a.ndim, mat_b.ndim) != (2, 3):
        raise NotImplementedError(f"aiograd's grouped_mm takes a matrix and a stack, got {mat_a.shape}, {mat_b.shape}")
    *runs, rest = mat_a.tensor_split(offs.tolist())
    products = [rows @ matrix for rows, matrix in zip(runs, mat_b.unbind(), strict=True)]
    return aiograd.cat([*products, rest.new_zeros(len(rest), mat_b.shape[2])])


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    soft = ((logits - aiograd.empty_like(logits).exponential_().log()) / tau).softmax(dim)
    if not hard:
        return soft
    return aiograd.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1) + (soft - soft.detach())


def get_num_threads() -> int:
    return os.cpu_count() or 1


def set_num_threads(count: int) -> None:
    aiograd.blas_threads(count).__enter__()


@contextmanager
def fork_rng(devices: Any = None, enabled: bool = True, **options: Any) -> Iterator[None]:
    state = aiograd.get_rng_state()
    try:
        yield
    finally:
        if enabled:
            aiograd.set_rng_state(state)


def register_pytree_node(*args: Any, **kwargs: Any) -> None:
    """The registry serves PyTorch's tracers. aiograd's transforms look inside tuples, lists and dicts by themselves."""


tree_flatten = trees.flattened


def tree_unflatten(leaves: Iterable[Any], structure: Any) -> Any:
    return trees.unflattened(structure, [*leaves])


def tree_leaves(tree: Any) -> list[Any]:
    return tree_flatten(tree)[0]


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    leaves, structure = tree_flatten(tree)
    return tree_unflatten([function(*row) for row in zip(leaves, *map(tree_leaves, others), strict=True)], structure)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, ...]:
    return tuple(_fans(tensor, "_calculate_fan_in_and_fan_out").values())


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    return _fans(tensor, "_calculate_correct_fan")[mode]


def _ntuple(count: int, name: str = "") -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * count


TUPLES = {
    "_ntuple": _ntuple,
    **{name: _ntuple(at) for at, name in enumerate(["_single", "_pair", "_triple", "_quadruple"], 1)},
}
