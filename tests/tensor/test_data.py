"""Data as people bring it, on every road into a tensor."""

import array
import asyncio
import collections
import io
import math
import operator
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import aiograd as ag
from aiograd.serving._rows import stacked


def polars():
    return pytest.importorskip("polars")


def arrow():
    return pytest.importorskip("pyarrow")


def saved(value):
    ag.save({"x": value}, file := io.BytesIO())
    file.seek(0)
    return ag.load(file)["x"]


def assigned(data, dtype):
    target = ag.zeros(2, dtype=dtype)
    target[:] = data
    return target


COLUMNS = {
    "pandas": lambda values: pd.Series(values),
    "polars": lambda values: polars().Series(values),
    "arrow": lambda values: arrow().array(values),
    "chunked": lambda values: arrow().chunked_array([values]),
}
WITH_A_GAP = {
    "list": lambda: [1, math.nan],
    "array": lambda: np.array([1, np.nan]),
    "objects": lambda: np.array([1, None]),
    "scalars": lambda: list(np.array([1, np.nan], "f4")),
    "deque": lambda: collections.deque([1, math.nan]),
    "Int64": lambda: pd.Series([1, None], dtype="Int64"),
    "boolean": lambda: pd.Series([True, None], dtype="boolean"),
    "category": lambda: pd.Series([1, None], dtype="category"),
    "decimals": lambda: [Decimal(1), Decimal("nan")],
    "polars": lambda: polars().Series([1, None]),
    "polars bools": lambda: polars().Series([True, None]),
    "arrow": lambda: arrow().array([1, None]),
    "arrow scalars": lambda: list(arrow().array([1, None])),
}


@pytest.mark.parametrize("source", WITH_A_GAP)
@pytest.mark.parametrize("convert", [ag.tensor, ag.as_tensor, ag.asarray])
def test_a_missing_value_is_nan_or_an_error(source, convert):
    data = WITH_A_GAP[source]()
    np.testing.assert_array_equal(convert(data, dtype=ag.float32).numpy(), [1, np.nan])
    for dtype in ag.int64, ag.uint8, ag.bool:
        with pytest.raises(ValueError, match="missing value"):
            convert(data, dtype=dtype)


@pytest.mark.parametrize("source", ["list", "array", "Int64", "polars", "arrow"])
def test_a_missing_value_is_not_assigned_to_integers_or_used_as_an_index(source):
    with pytest.raises(ValueError, match="missing value"):
        assigned(WITH_A_GAP[source](), ag.int64)
    with pytest.raises(IndexError):
        ag.ones(3)[WITH_A_GAP[source]()]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame({"a": pd.Categorical([1, None]), "b": [1, 2]}),
        lambda: arrow().chunked_array([arrow().array([1, None]).dictionary_encode()]),
        lambda: arrow().table({"a": arrow().array([1, None]).dictionary_encode(), "b": [1, 2]}),
        lambda: pd.Series(pd.arrays.ArrowExtensionArray(arrow().array([1, None]).dictionary_encode())),
    ],
)
def test_a_missing_category_stays_missing(make):
    assert ag.tensor(make(), dtype=ag.float32).isnan().sum().item() == 1
    with pytest.raises(ValueError, match="missing value"):
        ag.tensor(make(), dtype=ag.int64)


@pytest.mark.parametrize("value", [math.inf, -1e30])
def test_a_float_beyond_every_integer_is_refused(value):
    with pytest.raises(RuntimeError, match="does not fit"):
        ag.tensor(np.array([0, value]), dtype=ag.int64)


@pytest.mark.parametrize(
    "road",
    [
        ag.tensor,
        ag.as_tensor,
        ag.from_numpy,
        ag.from_dlpack,
        saved,
        lambda x: ag.tensor([x, x]),
        lambda x: ag.tensor([1, np.ma.masked]),
        lambda x: x * ag.ones(2),
        lambda x: ag.ones(2) - x,
        lambda x: ag.ones(2).add_(x),
        lambda x: ag.ones(2)[x],
        lambda x: ag.ones(2)[:, None][[x], 0],
        lambda x: assigned(x, ag.float32),
        lambda x: assigned([x], ag.float32),
        lambda x: np.add(x, ag.ones(2)),
        lambda x: np.concatenate([ag.ones(2), x]),
        lambda x: np.take(ag.ones(2), x),
        lambda x: stacked([x, x], ag.device("cpu"), "inputs"),
    ],
)
def test_what_a_mask_hides_never_shows(road):
    with pytest.raises((ValueError, TypeError, IndexError), match="masked"):
        road(np.ma.masked_equal([0, 1], 1))


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow])
@pytest.mark.parametrize("kind", [np.ma.array, pd.Series])
def test_a_masked_array_or_a_column_on_either_side_keeps_the_graph(op, kind):
    x, data = ag.tensor([1.5, 2.0], requires_grad=True), np.array([2.0, 3.0])
    for order in 1, -1:
        got, want = (ag.autograd.grad(op(*(each, x)[::order]).sum(), x)[0] for each in (kind(data), data))
        assert got.tolist() == want.tolist()


def test_numpy_ma_refuses_to_drop_a_gradient():
    x, masked = ag.ones(2, requires_grad=True), np.ma.array([2.0, 3.0])
    for op in np.ma.multiply, operator.imul:
        with pytest.raises(TypeError, match="gradient"):
            op(masked, x)
    assert np.ma.multiply(masked, x.detach()).tolist() == [2, 3]
    assert (masked > x).tolist() == [True, True]
    assert not hasattr(x, "_mask")
    x._mask = "mine"
    assert x._mask == "mine"


def test_a_subclass_can_extend_array_ufunc():
    class Doubling(ag.Tensor):
        def __array_ufunc__(self, *args, **kwargs):
            return super().__array_ufunc__(*args, **kwargs) * 2

    assert np.negative(Doubling([1.0])).tolist() == [-2]


class Pair:
    def __len__(self):
        return 2

    def __getitem__(self, at):
        return (1.5, 2.5)[at]


@pytest.mark.parametrize(
    "data", [collections.deque([1.5, 2.5]), collections.UserList([1.5, 2.5]), array.array("d", [1.5, 2.5]), Pair()]
)
def test_any_sequence_has_the_default_dtype(data):
    for made in ag.tensor(data), ag.as_tensor([data])[0], stacked([data, data], ag.device("cpu"), "inputs")[1]:
        assert (made.tolist(), made.dtype) == ([1.5, 2.5], ag.float32)


@pytest.mark.parametrize("kind", COLUMNS)
def test_columns_are_matrices_indices_operands_and_state(kind):
    column, x = COLUMNS[kind], ag.tensor([10, 20, 30])
    assert ag.tensor(column([[1.0, 2.0], [3.0, 4.0]])).tolist() == [[1, 2], [3, 4]]
    assert x[column([2, 0])].tolist() == [30, 10]
    assert x[column([True, False, True])].tolist() == [10, 30]
    assert (x * column([1, 2, 3])).tolist() == [10, 40, 90]
    assert saved(column([1, 2])).tolist() == [1, 2]
    with pytest.raises(ValueError, match="missing row"):
        ag.tensor(column([[1.0], None]), dtype=ag.float32)
    with pytest.raises(ValueError, match="ragged"):
        ag.tensor(column([[1.0], [2.0, 3.0]]))


@pytest.mark.parametrize(
    "data, want",
    [
        (pd.DataFrame({"a": [1.5], "b": [True], "c": pd.array([3], "Int64")}), [[1.5, 1, 3]]),
        ([Decimal("1.5"), Fraction(1, 4)], [1.5, 0.25]),
        (pd.Series([Decimal("1.5")]), [1.5]),
        (np.array([1.5, 2], object), [1.5, 2]),
    ],
)
def test_mixed_and_exact_numbers_need_a_dtype(data, want):
    assert ag.tensor(data, dtype=ag.float32).tolist() == ag.as_tensor(data, ag.float64).tolist() == want
    with pytest.raises(TypeError, match="dtype="):
        ag.tensor(data)


TABLES = {
    "pandas": pd.DataFrame,
    "polars": lambda columns: polars().DataFrame(columns),
    "struct": lambda columns: polars().DataFrame(columns).to_struct(),
    "arrow": lambda columns: arrow().table(columns),
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("moment", [date(2020, 1, 1), datetime(2020, 1, 1), timedelta(1)])
def test_a_date_beside_numbers_does_not_become_one(kind, moment):
    for dtype in None, ag.float32, ag.int64:
        with pytest.raises(TypeError, match=r"date|time"):
            ag.tensor(TABLES[kind]({"a": [1], "b": [moment]}), dtype=dtype)


@pytest.mark.parametrize("kind", TABLES)
def test_a_float_column_does_not_round_the_integers_beside_it(kind):
    table = TABLES[kind]({"id": [2**60 + 1, 2], "count": [3.0, 4.0]})
    assert ag.tensor(table, dtype=ag.int64).tolist() == [[2**60 + 1, 3], [2, 4]]
    assert ag.tensor(table).dtype == ag.float64


def test_a_frame_of_nullable_columns_converts_as_they_do():
    frame = pd.DataFrame({"a": [1], "b": [2]}, dtype="Int64")
    assert (ag.tensor(frame).tolist(), ag.tensor(frame).dtype) == ([[1, 2]], ag.int64)


def test_a_column_of_tensors_keeps_their_shape():
    values = np.arange(12).reshape(2, 2, 3)
    column = arrow().FixedShapeTensorArray.from_numpy_ndarray(values)
    assert ag.tensor(column).tolist() == ag.tensor(arrow().chunked_array([column])).tolist() == values.tolist()


@pytest.mark.parametrize("kind", COLUMNS)
def test_rows_of_a_frame_are_collated(kind):
    assert ag.utils.data.default_collate([COLUMNS[kind]([1, 2]), COLUMNS[kind]([3, 4])]).tolist() == [[1, 2], [3, 4]]


def test_a_whole_decimal_is_not_rounded():
    assert ag.tensor(Decimal(2**60 + 1), dtype=ag.int64).item() == 2**60 + 1


@pytest.mark.parametrize(
    "data, words",
    [
        ((x for x in "a"), r"generator.*list\("),
        (map(int, "1"), r"map.*list\("),
        (pd.Series([1, "n/a"]), "text, such as 'n/a'"),
        ({1}, r"set.*list\("),
        ({"a": 1}, "dict.*values"),
        ([1, None], "None, a missing value"),
        (asyncio.Future.__new__(asyncio.Future), "await"),
    ],
    ids=range(7),
)
def test_errors_name_the_cause(data, words):
    with pytest.raises(TypeError, match=words):
        ag.tensor(data)


@pytest.mark.parametrize(
    "use",
    [
        ag.nn.Linear(1, 1),
        saved,
        lambda x: ag.ones(1) + x,
        lambda x: ag.cat([x]),
        lambda x: ag.ones(1, requires_grad=True).backward(x),
        lambda x: ag.nn.Linear(1, 1).load_state_dict({"weight": x}),
    ],
)
def test_a_pytorch_tensor_is_called_one(use):
    theirs = type("Tensor", (), {"__module__": "torch", "__array__": lambda *_: np.ones(1)})()
    with pytest.raises((TypeError, RuntimeError), match="PyTorch"):
        use(theirs)


def test_matplotlib_plots_the_columns_of_a_matrix():
    lines = pytest.importorskip("matplotlib.figure").Figure().subplots().plot(ag.arange(6.0).reshape(3, 2))
    assert [line.get_ydata().tolist() for line in lines] == [[0, 2, 4], [1, 3, 5]]
