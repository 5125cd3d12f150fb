"""The few functions of the facade that are more than another name."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import operator
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import aiograd
from aiograd import Tensor
from aiograd._ops.inspecting import FloatInfo
from aiograd._transforms import trees
from aiograd._values.mode import current_mode
from aiograd.compat._dtypes import NarrowFloat
from aiograd.nn import Module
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


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, argparse.Namespace):
        return {name: _plain(each) for name, each in vars(value).items()}
    if _is_settings(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [*map(_plain, value)] if type(value) is list else value


def _is_settings(value: Any) -> bool:
    return isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value))


def _settings_as_dict(value: Any) -> Any:
    if not _is_settings(value):
        return value
    warnings.warn(f"aiograd never pickles, so save writes this {type(value).__name__} as a dict", stacklevel=1)
    return _plain(value)


def save(obj: Any, f: Any) -> None:
    """`aiograd.save`, also for the settings that trainers save, alone or in a checkpoint's dict."""
    if type(obj) is dict:
        obj = {key: _settings_as_dict(value) for key, value in obj.items()}
    aiograd.save(_settings_as_dict(obj), f)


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


_threads: int | None = None


def get_num_threads() -> int:
    return _threads or os.cpu_count() or 1


def set_num_threads(count: int) -> None:
    global _threads
    aiograd.blas_threads(count).__enter__()
    _threads = count


def is_transforming(tensor: Any = None) -> bool:
    """Libraries ask so as to avoid shortcuts under `vmap` and its kin. Inside those, any tensor may be taking part."""
    return current_mode().transforms


def skip_init(module_cls: Callable[..., Module], *args: Any, device: Any = "cpu", **kwargs: Any) -> Module:
    return module_cls(*args, device="meta", **kwargs).to_empty(device=device)


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)


def get_dir() -> str:
    """Where PyTorch's hub keeps its downloads."""
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    return os.path.join(os.path.expanduser(os.environ.get("TORCH_HOME", cache)), "hub")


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
