"""Nested state as flat named tensors and a JSON outline in the file's metadata, and back.

In the outline, None, bools, numbers, strings and lists stand for themselves. The rest are objects of one key:
`{"tensor": name}`, `{"tuple": [...]}` and `{"dict": [[key, value], ...]}`. Format 2 adds
`{"rows": [shape, indices' name, values' name]}` for a sparse tensor, and is written only if there is one.
"""

from __future__ import annotations

import inspect
import itertools
import json
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from aiograd._atomic import Seen
from aiograd._graph.base import wrap
from aiograd._kernels.row_sparse import RowSparse
from aiograd._ops.core.arguments import got_instead
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU, Device
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import check_cancelled
from aiograd._values.naming import is_pytorch_tensor
from aiograd.serialization._frozen import FrozenState, Held, HeldRows, Unfit
from aiograd.serialization._library import check_shape, too_deep

FORMAT_VERSIONS = ("1", "2")
_VERSION_KEY, _OUTLINE_KEY = "aiograd.version", "aiograd.outline"
_OWN_KEYS = ("format", _VERSION_KEY, _OUTLINE_KEY)
_RESERVED_NAME = "__metadata__"
_CHUNKS_PER_CHECK = 256
_PLAIN = (type(None), bool, int, float, str)
# The parser keeps the GIL, but for its calls of Python code.
_IN_PYTHON: dict[str, Any] = {"parse_int": lambda text: int(text), "parse_float": lambda text: float(text)}


class Contents:
    """What the file of some state holds. Making it takes time in proportion to the state, and can be cancelled."""

    def __init__(self, frozen: FrozenState) -> None:
        self._op, self._version = frozen.op, "1"
        self._tensors: dict[str, Seen] = {}
        self._first_names: dict[tuple[Any, ...], str] = {}
        try:
            # In chunks, since `json.dumps` would keep the GIL from start to end.
            chunks, parts = json.JSONEncoder().iterencode(self._outline_of(frozen.state, ())), []
            while part := "".join(itertools.islice(chunks, _CHUNKS_PER_CHECK)):
                parts.append(part)
                check_cancelled()
        except RecursionError:
            raise frozen.too_deep() from None
        # "pt" tells other libraries that the layouts are PyTorch's.
        self.metadata = {"format": "pt", _VERSION_KEY: self._version, _OUTLINE_KEY: "".join(parts)}

    def _outline_of(self, value: Any, path: tuple[Any, ...]) -> Any:
        check_cancelled()
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.ndarray):
            raise self._refusal(path, f"is an array of {value.dtype}, which no tensor can hold; save its .tolist()")
        if isinstance(value, Unfit):
            cause = str(value.error).partition(": ")[2]
            raise self._refusal(path, f"cannot be saved: {cause}")
        if is_pytorch_tensor(value):
            raise self._refusal(path, f"must be an aiograd Tensor, {got_instead(value)}")
        if isinstance(value, Held):
            return {"tensor": self._add(value, path)}
        if isinstance(value, HeldRows):
            self._version = "2"
            names = self._add(value.indices, (*path, "indices")), self._add(value.values, (*path, "values"))
            return {"rows": [list(value.shape), *names]}
        value = _without_numpy(value)
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Mapping):
            pairs = [(self._key(key, path), item) for key, item in value.items()]
            return {"dict": [[key, self._outline_of(item, (*path, key))] for key, item in pairs]}
        if isinstance(value, list | tuple):
            items = [self._outline_of(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Iterator | Sequence | Set) and not isinstance(value, bytes):
            raise self._refusal(path, f"is a {type(value).__name__}, which only pickle could store; make it a list")
        if inspect.isawaitable(value):
            raise self._refusal(path, f"is a {type(value).__name__}; await it, and save its result")
        kinds = "tensors, numbers, strings and None, in dicts, lists and tuples"
        remedy = "its .state_dict()" if hasattr(value, "state_dict") else kinds
        raise self._refusal(path, f"is a {type(value).__name__}, which only pickle could store; save {remedy}")

    def _key(self, key: Any, path: tuple[Any, ...]) -> Any:
        key = _without_numpy(key)
        if not isinstance(key, _PLAIN):
            raise self._refusal(path, f"has a key that is a {type(key).__name__}; key it by strings or numbers")
        return key

    def _refusal(self, path: tuple[Any, ...], problem: str) -> TypeError:
        return TypeError(f"{self._op}: obj{''.join(f'[{key!r}]' for key in path)} {problem}")

    def _add(self, held: Held, path: tuple[Any, ...]) -> str:
        """Tied tensors are each written, for other readers; the outline names the first, which ties them again."""
        name = _name_at(path, self._tensors)
        self._tensors[name] = held.seen
        return self._first_names.setdefault(held.memory, name)

    def arrays(self) -> dict[str, Array]:
        """Each tensor as a row-major array on the host, which is what safetensors takes any array for."""
        arrays = {}
        for name, seen in self._tensors.items():
            check_cancelled()
            arrays[name] = wrap(seen.array, seen.tensor.device).cpu().contiguous()._data
        return arrays

    def check_unwritten(self) -> None:
        for name, seen in self._tensors.items():
            if not seen.is_unwritten():
                raise RuntimeError(
                    f"{self._op}: {name!r} was modified in place while it was being saved, so nothing was saved; "
                    "update weights with step_async, or wait for the save before calling step()"
                )


def _name_at(path: tuple[Any, ...], taken: Container[str]) -> str:
    name = ".".join(map(str, path)) or "tensor"
    while name in taken or name == _RESERVED_NAME:
        name += "#"
    return name


def _without_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def dropped_ties(arrays: dict[str, Array], metadata: dict[str, str]) -> dict[str, str]:
    """safetensors' `save_model` stores a tied weight once, and notes `{dropped name: kept name}` in the metadata."""
    return {
        dropped: kept
        for dropped, kept in metadata.items()
        if kept in arrays and dropped not in arrays and dropped not in _OWN_KEYS and ("." in dropped or "." not in kept)
    }


def rebuild(subject: str, arrays: dict[str, Array], metadata: dict[str, str], device: Device) -> Any:
    tensors = {name: wrap(array, CPU).to(device) for name, array in arrays.items()}
    if _VERSION_KEY not in metadata:
        return tensors | {dropped: tensors[kept] for dropped, kept in dropped_ties(arrays, metadata).items()}
    if metadata[_VERSION_KEY] not in FORMAT_VERSIONS:
        raise RuntimeError(
            f"{subject} is in format {metadata[_VERSION_KEY]!r}, and this aiograd reads up to format "
            f"{FORMAT_VERSIONS[-1]}; upgrade aiograd"
        )
    try:
        return _Rebuilder(subject, arrays, tensors).whole(json.loads(metadata[_OUTLINE_KEY], **_IN_PYTHON))
    except RecursionError:
        raise RuntimeError(
            f"{subject} has metadata that is {too_deep()}; read the bare tensors with safetensors.numpy.load_file"
        ) from None
    except (KeyError, TypeError, ValueError) as error:
        raise RuntimeError(
            f"{subject} has metadata that does not describe its tensors ({error!r}); "
            "save it again, or read the bare tensors with safetensors.numpy.load_file"
        ) from None


def _sparse(subject: str, name: str, shape: tuple[int, ...], indices: Tensor, values: Tensor) -> Tensor:
    rows, array = indices.cpu()._data.reshape(-1), values.cpu()._data
    fits = (
        bool(shape)
        and all(type(size) is int and size >= 0 for size in shape)
        and array.shape == (len(rows), *shape[1:])
    )
    if not fits or rows.dtype != np.int64 or not ((rows >= 0) & (rows < shape[0])).all():
        raise ValueError(f"the rows of a sparse tensor do not fit its shape {shape}")
    check_shape(subject, name, shape, array.itemsize)
    return wrap(RowSparse(shape, rows, array).coalesced(), CPU).to(CPU if values.is_cuda else values.device)


def _are_same(first: Array, second: Array) -> bool:
    bits = f"u{first.itemsize}"  # so that NaN equals NaN
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))


class _Rebuilder:
    """Follows an outline. Another tool may have added or changed tensors since, and kept the outline as it was."""

    def __init__(self, subject: str, arrays: dict[str, Array], tensors: dict[str, Tensor]) -> None:
        self._subject, self._arrays, self._tensors = subject, arrays, tensors
        self._used: set[str] = set()
        self._copied_elsewhere: set[str] = set()  # tied, with a copy that is not under the name of its path

    def whole(self, outline: Any) -> Any:
        state = self._part(outline, ())
        for name, array in self._arrays.items():
            if name not in self._used and not any(_are_same(array, self._arrays[x]) for x in self._copied_elsewhere):
                self._insert(state, name)
        return state

    def _part(self, outline: Any, path: tuple[Any, ...]) -> Any:
        match outline:
            case {"tensor": name}:
                return self._tensor(name, path)
            case {"rows": [shape, indices, values]}:
                parts = self._tensor(indices, (*path, "indices")), self._tensor(values, (*path, "values"))
                return _sparse(self._subject, values, tuple(shape), *parts)
            case {"tuple": items}:
                return tuple(self._part(item, (*path, at)) for at, item in enumerate(items))
            case {"dict": pairs}:
                return {key: self._part(item, (*path, key)) for key, item in pairs}
            case dict():
                raise ValueError(f"unknown kind of entry {list(outline)}")
            case list():
                return [self._part(item, (*path, at)) for at, item in enumerate(outline)]
        return outline

    def _tensor(self, name: str, path: tuple[Any, ...]) -> Tensor:
        """A name that comes again is a tie, which holds if the copy that was stored for this path is still equal."""
        check_cancelled()
        if name not in self._used:
            self._used.add(name)
        elif (copy := _name_at(path, self._used)) in self._arrays:
            self._used.add(copy)
            name = name if _are_same(self._arrays[name], self._arrays[copy]) else copy
        else:
            self._copied_elsewhere.add(name)
        return self._tensors[name]

    def _insert(self, state: Any, name: str) -> None:
        """Into the innermost dict that its name leads to."""
        key = name
        while isinstance(state, dict):
            inner = next((x for x in state if isinstance(state[x], dict) and key.startswith(f"{x}.")), state)
            if inner is state:
                break
            state, key = state[inner], key.removeprefix(f"{inner}.")
        if not isinstance(state, dict) or key in state:
            raise RuntimeError(
                f"{self._subject} has a tensor {name!r} that was added after it was saved, and has no place in what "
                "was saved; read the bare tensors with safetensors.numpy.load_file"
            )
        state[key] = self._tensors[name]
