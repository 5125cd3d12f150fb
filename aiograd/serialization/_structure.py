"""Nested state as flat named tensors and a JSON outline in the file's metadata, and back.

In the outline, None, bools, numbers, strings and lists stand for themselves. The rest are objects of one key:
`{"tensor": name}`, `{"tuple": [...]}` and `{"dict": [[key, value], ...]}`. Format 2 adds
`{"rows": [shape, indices' name, values' name]}` for a sparse tensor, and is written only if there is one.
"""

from __future__ import annotations

import inspect
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiograd._atomic import Seen
from aiograd._graph.base import wrap
from aiograd._kernels.row_sparse import RowSparse
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU, Device
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import check_cancelled
from aiograd.serialization._snapshot import Held, HeldRows, Snapshot

FORMAT_VERSIONS = ("1", "2")
_VERSION_KEY, _OUTLINE_KEY = "aiograd.version", "aiograd.outline"
_RESERVED_NAME = "__metadata__"
_CHUNKS_PER_CHECK = 256
_PLAIN = (type(None), bool, int, float, str)
# The parser keeps the GIL, but for its calls of Python code.
_IN_PYTHON: dict[str, Any] = {"parse_int": lambda text: int(text), "parse_float": lambda text: float(text)}


class Contents:
    """What the file of a snapshot holds. Making it takes time in proportion to the state, and can be cancelled."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._op, self._version = snapshot.op, "1"
        self._tensors: dict[str, Seen] = {}
        self._first_names: dict[tuple[Any, ...], str] = {}
        try:
            # In chunks, since `json.dumps` would keep the GIL from start to end.
            chunks, parts = json.JSONEncoder().iterencode(self._outline_of(snapshot.state, ())), []
            while part := "".join(itertools.islice(chunks, _CHUNKS_PER_CHECK)):
                parts.append(part)
                check_cancelled()
        except RecursionError:
            raise snapshot.too_deep() from None
        # "pt" tells other libraries that the layouts are PyTorch's.
        self.metadata = {"format": "pt", _VERSION_KEY: self._version, _OUTLINE_KEY: "".join(parts)}

    def _outline_of(self, value: Any, path: tuple[Any, ...]) -> Any:
        check_cancelled()
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.ndarray):
            raise self._refusal(path, f"is an array of {value.dtype}, which no tensor can hold; save its .tolist()")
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
        name = ".".join(map(str, path)) or "tensor"
        while name in self._tensors or name == _RESERVED_NAME:
            name += "#"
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


def _without_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def rebuild(subject: str, arrays: dict[str, Array], metadata: dict[str, str], device: Device) -> Any:
    tensors = {name: wrap(array, CPU).to(device) for name, array in arrays.items()}
    if _VERSION_KEY not in metadata:
        return tensors
    if metadata[_VERSION_KEY] not in FORMAT_VERSIONS:
        raise RuntimeError(
            f"{subject} is in format {metadata[_VERSION_KEY]!r}, and this aiograd reads up to format "
            f"{FORMAT_VERSIONS[-1]}; upgrade aiograd"
        )
    try:
        return _from_outline(json.loads(metadata[_OUTLINE_KEY], **_IN_PYTHON), tensors)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise RuntimeError(
            f"{subject} has metadata that does not describe its tensors ({error!r}); "
            "save it again, or read the bare tensors with safetensors.numpy.load_file"
        ) from None


def _sparse(shape: tuple[int, ...], indices: Tensor, values: Tensor) -> Tensor:
    rows, array = indices.cpu()._data.reshape(-1), values.cpu()._data
    fits = bool(shape) and all(type(size) is int for size in shape) and array.shape == (len(rows), *shape[1:])
    if not fits or rows.dtype != np.int64 or not ((rows >= 0) & (rows < shape[0])).all():
        raise ValueError(f"the rows of a sparse tensor do not fit its shape {shape}")
    return wrap(RowSparse(shape, rows, array).coalesced(), CPU).to(CPU if values.is_cuda else values.device)


def _from_outline(outline: Any, tensors: dict[str, Tensor]) -> Any:
    match outline:
        case {"tensor": name}:
            return tensors[name]
        case {"rows": [shape, indices, values]}:
            return _sparse(tuple(shape), tensors[indices], tensors[values])
        case {"tuple": items}:
            return tuple(_from_outline(item, tensors) for item in items)
        case {"dict": pairs}:
            return {key: _from_outline(item, tensors) for key, item in pairs}
        case dict():
            raise ValueError(f"unknown kind of entry {list(outline)}")
        case list():
            return [_from_outline(item, tensors) for item in outline]
    return outline
