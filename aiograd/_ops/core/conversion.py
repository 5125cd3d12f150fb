"""From a user's data to an array. Every road into a tensor comes this way.

A missing value is NaN in a float tensor and an error in any other. What a mask hides is always an error.
"""

from __future__ import annotations

import datetime
import functools
import itertools
import math
import numbers
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from aiograd._graph.base import TensorBase, values_of
from aiograd._kernels.copying import copy_into, joined
from aiograd._kernels.tiles import LONG, blocks
from aiograd._values.dtypes import Array, DType, as_dtype, bool_, get_default_dtype, int64, promote_types, uint64
from aiograd._values.interrupt import check_cancelled, this_thread
from aiograd._values.memory import on_host
from aiograd._values.naming import comes_from, type_name
from aiograd._values.quiet import quiet

_LISTED = 1 << 15  # numbers in a piece of a list
_NUMBERS = frozenset({bool, int, float})
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_FILL = "fill or drop it first"


class _MissingValueError(ValueError):
    """Told apart from NumPy's own ValueError, which means ragged data."""


def is_column(value: object) -> bool:
    """Whether it is a column or a table of pandas, polars or pyarrow."""
    return hasattr(type(value), "__array__") and comes_from(value, "pandas", "polars", "pyarrow")


def unmasked(op: str, array: Array) -> Array:
    """The plain array on the memory of an array of any class."""
    if type(array) is np.ndarray:
        return array
    if isinstance(array, np.ma.MaskedArray) and array.dtype.names is None and (hidden := np.count_nonzero(array.mask)):
        raise _MissingValueError(
            f"{op}: {hidden} of the {array.size} values of a masked array are masked as missing, and a tensor has no "
            "mask; choose what stands for them with .filled(value)"
        )
    return np.asarray(array)


def check_castable(op: str, array: Array, dtype: DType | None) -> None:
    """Refuse the floats that NumPy would make into arbitrary integers, and NaN, which it would make True."""
    if dtype is None or dtype.kind == "f" or array.dtype.kind != "f" or not array.size:
        return
    low, high = float(array.min()), float(array.max())
    if math.isnan(low):
        raise _no_nan(op, dtype)
    if dtype.kind != "b" and not -(2**63) <= low <= high < 2 ** (64 if dtype == uint64 else 63):
        raise RuntimeError(f"{op}: {max(low, high, key=abs)} does not fit dtype {dtype}; use a float dtype")


def _no_nan(op: str, dtype: DType | None) -> ValueError:
    return _MissingValueError(
        f"{op}: the data has a missing value (NaN or null), which {dtype} cannot hold; {_FILL}, or use a float dtype"
    )


def to_array(op: str, data: Any, dtype: DType | None = None, floats: DType | None = None) -> Array:
    """A new row-major array on the host. Without `dtype`, Python's floats ask for `floats` or the default dtype."""
    reader = _Reader(op, dtype, get_default_dtype() if floats is None else floats)
    try:
        is_cut = this_thread.watch is not None and type(data) is list and _count_in(data) > _LISTED
        pieces = [reader.plain(piece) for piece in _in_pieces(data)] if is_cut else [reader.plain(data)]
        if dtype is None:
            dtype = functools.reduce(promote_types, reader.dtypes) if reader.dtypes else reader.floats
        return quiet().run(_as_array, pieces, dtype)
    except _MissingValueError:
        raise
    except (ValueError, RecursionError) as error:
        if "NaN" in str(error):
            raise _no_nan(op, dtype) from None
        raise ValueError(f"{op}: the data is ragged; give every row the same length") from None
    except OverflowError as error:
        raise RuntimeError(f"{op}: {error}; use a wider dtype") from None


class _Reader:
    """Reduces data to nested lists of numbers and plain arrays. `dtypes` collects those that they ask for."""

    __slots__ = ("dtype", "dtypes", "floats", "op")

    def __init__(self, op: str, dtype: DType | None, floats: DType) -> None:
        self.op, self.dtype, self.floats = op, dtype, floats
        self.dtypes: set[DType] = set()

    def plain(self, data: Any, in_column: bool = False) -> Any:
        if type(data) in _NUMBERS:
            return self._numbers(data, (type(data),))
        if isinstance(data, (list, tuple)):
            kinds = set(map(type, data))
            if kinds == {list}:  # a table, as from JSON, is checked in one sweep
                kinds = set(map(type, itertools.chain.from_iterable(data)))
            if kinds <= _NUMBERS:
                return self._numbers(data, kinds)
            return [self.plain(element, in_column) for element in data]
        if type(data) is not np.ndarray:
            if isinstance(data, TensorBase):
                data = np.asarray(on_host(values_of(data)))
            elif isinstance(data, np.generic):
                data = np.asarray(data)
            else:
                return self._other(data, in_column)
        if data.dtype.kind == "O":
            return self._objects(data)
        self.dtypes.add(as_dtype(data.dtype, self.op))
        if self.dtype is not None:
            check_castable(self.op, data, self.dtype)
        return data

    def _numbers(self, data: Any, kinds: Iterable[type]) -> Any:
        for kind in kinds:
            self.dtypes.add(self.floats if kind is float else int64 if kind is int else bool_)
            if kind is float and self.dtype is bool_:  # for integers, NumPy itself refuses a Python NaN
                check_castable(self.op, np.array(data, float), bool_)
        return data

    def _other(self, data: Any, in_column: bool) -> Any:
        kind = type(data)
        if is_column(data):
            columns = _columns_of(data)
            return self._table(columns) if columns else self.plain(_column_values(data))
        if isinstance(data, str | bytes):
            raise TypeError(
                f"{self.op}: a tensor cannot hold text, such as {data[:40]!r}; parse it, or use a category's code"
            )
        if isinstance(data, int | float | complex | bytearray | memoryview) or any(
            hasattr(data, protocol) for protocol in _ARRAY_PROTOCOLS
        ):
            return self.plain(unmasked(self.op, np.asanyarray(data)))
        if hasattr(kind, "as_py"):  # an element of a pyarrow column
            return self.plain(data.as_py(), True)
        if data is None or kind.__name__ in ("NAType", "NaTType"):
            return self._missing(data, in_column)
        if isinstance(data, numbers.Number):
            return self._exact_number(data)
        is_sequence = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
        if is_sequence and not isinstance(data, Mapping) and not hasattr(kind, "toarray"):
            return self.plain(list(data), in_column)
        raise TypeError(f"{self.op}: a tensor cannot hold a value of type {type_name(data)}; {_remedy(data)}")

    def _table(self, columns: list[Any]) -> Any:
        """Each column goes straight to the wanted dtype, so that a float beside an integer does not round it."""
        arrays = [_column_values(column) for column in columns]
        for array in arrays:
            if array.dtype.kind != "O":
                as_dtype(array.dtype, self.op)
        if self.dtype is not None:
            arrays = [quiet().run(np.asarray, self.plain(array), self.dtype) for array in arrays]
        elif comes_from(columns[0], "pandas") and len({array.dtype.kind == "b" for array in arrays}) > 1:
            raise self._needs_dtype("a frame that mixes bool columns with others")
        return self.plain(np.stack(arrays, 1))

    def _missing(self, data: Any, in_column: bool) -> float:
        if data is None and not in_column:
            raise TypeError(f"{self.op}: a tensor cannot hold None, a missing value; {_FILL}, or write float('nan')")
        if self.dtype is None:
            raise self._needs_dtype(f"dtype object with a missing value ({data}), which a float dtype makes NaN")
        if self.dtype.kind != "f":
            raise _no_nan(self.op, self.dtype)
        return math.nan

    def _exact_number(self, number: Any) -> Any:
        """A Decimal or a Fraction."""
        if self.dtype is None:
            raise self._needs_dtype(f"a {type_name(number)} exactly")
        rounded = float(number)
        return self.plain(int(number) if self.dtype.kind in "iu" and math.isfinite(rounded) else rounded)

    def _objects(self, array: Array) -> Any:
        """What a column of vectors, or a frame with columns of several kinds, gives to NumPy."""
        if not array.size:
            return np.empty(array.shape, bool_)
        kinds = set(map(type, array.flat))
        scalars = sorted(kind.__name__ for kind in kinds if not hasattr(kind, "__len__"))
        has_vectors = any(hasattr(kind, "__len__") and not issubclass(kind, str | bytes) for kind in kinds)
        if scalars and has_vectors:
            raise _MissingValueError(
                f"{self.op}: a column of vectors is ragged, or has a missing row: one is a {scalars[0]}; {_FILL}"
            )
        values = self.plain(array.tolist(), True)
        if scalars and self.dtype is None:
            raise self._needs_dtype(f"dtype object, here of {' and '.join(scalars)} values")
        return values

    def _needs_dtype(self, what: str) -> TypeError:
        return TypeError(
            f"{self.op}: a tensor cannot hold {what}; choose a dtype, as in aiograd.tensor(data, dtype=aiograd.float32)"
        )


def _columns_of(data: Any) -> list[Any] | None:
    """Of a table whose library, asked for one array, would make numbers of nulls and dates, or round integers."""
    if comes_from(data, "pyarrow"):
        return getattr(data, "columns", None)
    if comes_from(data, "polars"):
        table = data.struct.unnest() if hasattr(getattr(data, "dtype", None), "fields") else data
        return table.get_columns() if hasattr(table, "get_columns") and len(set(table.dtypes)) > 1 else None
    kinds = [*data.dtypes] if getattr(data, "ndim", 0) == 2 else []
    is_plain = all(isinstance(kind, np.dtype) and kind == kinds[0] for kind in kinds)
    return None if is_plain else [column for _, column in data.items()]


def _column_values(data: Any) -> Array:
    """`np.asarray`, except where pyarrow would make a null category into a number, or flatten a tensor."""
    kind = getattr(data, "type", None) if comes_from(data, "pyarrow") else None
    if getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor" and len(data) and not data.null_count:
        return (data.combine_chunks() if hasattr(data, "chunks") else data).to_numpy_ndarray()
    return np.asarray(data.cast(data.type.value_type) if hasattr(kind, "index_type") else data)


def _remedy(data: object) -> str:
    if isinstance(data, Awaitable):
        return "await it first"
    if isinstance(data, datetime.date | datetime.time | datetime.timedelta):
        return "convert dates and times to numbers in a unit of your choice"
    if hasattr(data, "toarray"):
        return "make it dense with .toarray()"
    if isinstance(data, Mapping):
        return "pass one of its entries, or list(data.values())"
    if isinstance(data, Iterable):
        return "collect its items with list(...) first"
    return "pass numbers, sequences of them, arrays or columns"


def _count_in(row: Any) -> int:
    return len(row) * _count_in(row[0]) if type(row) is list and row else 1


def _in_pieces(data: Any) -> Iterator[Any]:
    """Converting a list holds the GIL, so a long one goes a few rows at a time."""
    width = _count_in(data[0])
    for (rows,) in blocks((len(data),), max(1, _LISTED // width)):
        check_cancelled()
        yield data[rows]


def _as_array(pieces: list[Any], dtype: DType) -> Array:
    if len(pieces) > 1:
        arrays = []
        for piece in pieces:
            check_cancelled()
            arrays.append(np.array(piece, dtype))
        return joined(0, arrays)
    if type(pieces[0]) is np.ndarray and pieces[0].size > LONG:
        return copy_into(np.empty(pieces[0].shape, dtype), pieces[0])
    return np.array(pieces[0], dtype, order="C")
