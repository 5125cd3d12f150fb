"""In-place writes by index or mask, with no graph to record."""

import contextlib
import threading
import tracemalloc

import numpy as np
import pytest

import aiograd
from aiograd import tensor
from aiograd.autograd import forward_ad
from tests.ops.test_pieces import stopped_at

WIDTH = 16


def by_element(rows):
    return rows[:, None].expand(-1, WIDTH)


def reducing(how, include_self):
    return lambda rows, values: (0, by_element(rows), values, how), {"include_self": include_self}


# The method, its arguments from some rows and values for them, and its keywords.
WRITES = {
    "index_add": ("index_add", lambda rows, values: (0, rows, values), {"alpha": 2}),
    "index_copy": ("index_copy", lambda rows, values: (0, rows, values), {}),
    "index_fill": ("index_fill", lambda rows, values: (0, rows, values[0, 0]), {}),
    "index_put": ("index_put", lambda rows, values: ((rows,), values), {"accumulate": True}),
    "scatter": ("scatter", lambda rows, values: (0, by_element(rows), values), {}),
    "scatter a number": ("scatter", lambda rows, values: (0, by_element(rows)), {"value": 3, "reduce": "add"}),
    "scatter a factor": ("scatter", lambda rows, values: (0, by_element(rows), 3), {"reduce": "multiply"}),
    "scatter_add": ("scatter_add", lambda rows, values: (0, by_element(rows), values), {}),
    **{
        f"{how} {include_self}": ("scatter_reduce", *reducing(how, include_self))
        for how in ("sum", "prod", "mean", "amax", "amin")
        for include_self in (True, False)
    },
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def apply(write, table, rows, values, suffix="_"):
    name, arguments, keywords = write
    return getattr(table, name + suffix)(*arguments(rows, values), **keywords)


def numbers(length, dtype=np.float32):
    return (np.arange(length * WIDTH).reshape(length, WIDTH) % 23 - 9).astype(dtype)


LARGE = numbers(20_000)
TABLES = {
    "plain": (contextlib.nullcontext, lambda: tensor(LARGE)),
    "parameter": (aiograd.no_grad, lambda: aiograd.nn.Parameter(tensor(LARGE))),
    "inference": (aiograd.inference_mode, lambda: tensor(LARGE)),
    "transposed": (contextlib.nullcontext, lambda: tensor(LARGE.T).T),
    "with gaps": (contextlib.nullcontext, lambda: tensor(LARGE)[::2]),
}


def peak_memory(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@each_write
@pytest.mark.parametrize(("mode", "make"), TABLES.values(), ids=TABLES)
def test_a_few_rows_cost_the_rows(write, mode, make):
    with mode():
        table, rows, values = make(), tensor([7, 2, 7]), tensor(numbers(3))
        expected = apply(write, table, rows, values, "")
        assert peak_memory(lambda: apply(write, table, rows, values)) < LARGE.nbytes / 10
    assert np.array_equal(table.detach().numpy(), expected.numpy())
    assert table.is_inference() or table._version == 1


@each_write
@pytest.mark.parametrize("dtype", [np.float16, np.int16])
def test_other_dtypes(write, dtype):
    table, rows, values = tensor(numbers(200, dtype)), tensor([7, 2, 7]), tensor(numbers(3, dtype))
    assert apply(write, table, rows, values, "").equal(apply(write, table, rows, values))


@each_write
def test_a_bad_index_changes_nothing(write):
    table = tensor(numbers(200))
    with pytest.raises((IndexError, RuntimeError), match="index 200 is out of bounds"):
        apply(write, table, tensor([7, 200]), tensor(numbers(2)))
    assert table.equal(tensor(numbers(200))) and table._version == 0


@each_write
@pytest.mark.parametrize("count", [3, 9000])
def test_the_values_and_the_index_may_be_part_of_the_table(write, count):
    table = tensor(np.random.default_rng(0).integers(0, count, (count + 200, WIDTH)))
    rows, values = table[:count, 0], table[1 : count + 1]
    assert apply(write, table, rows, values, "").equal(apply(write, table, rows, values))


@pytest.mark.parametrize("name", ["index_add", "scatter_add"])
def test_a_cancel_never_leaves_half_a_write(name):
    rows, values = aiograd.arange(20_000).flip(0), tensor(LARGE)
    for check in range(1, 30):
        table = aiograd.zeros(WIDTH, 20_000).T
        with stopped_at(check), contextlib.suppress(aiograd.Cancelled):
            apply(WRITES[name], table, rows, values)
        assert table.equal(apply(WRITES[name], table * 0, rows, values, "") if table._version else table * 0)
        if table._version:
            return
    pytest.fail("the write never happened")


@pytest.mark.parametrize("name", ["index_add", "scatter_add", "sum True"])
def test_concurrent_writes_each_count_once(name):
    table, rows, values = aiograd.zeros(20_000, WIDTH), aiograd.arange(500), aiograd.ones(500, WIDTH)
    once = apply(WRITES[name], table, rows, values, "")

    def add():
        for _ in range(10):
            apply(WRITES[name], table, rows, values)

    threads = [threading.Thread(target=add) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert table.equal(40 * once) and table._version == 40


def test_masked_scatter():
    table, mask = tensor(LARGE), aiograd.zeros(len(LARGE), 1, dtype=bool).index_fill(0, tensor([0, 9]), True)
    with pytest.raises(RuntimeError, match="names 32 places, but source has only 16"):
        table.masked_scatter_(mask, table[5])
    expected = table.masked_scatter(mask, table[8:10])
    assert peak_memory(lambda: table.masked_scatter_(mask, table[8:10])) < LARGE.nbytes / 10
    assert table.equal(expected) and table._version == 1
    with pytest.raises(RuntimeError, match="does not fit the tensor's shape"):
        table[0].masked_scatter_(mask, table)


def test_a_tensor_without_dimensions():
    x, at = tensor(1.0), tensor([0])
    assert x.index_add_(0, at, tensor([2.0])).scatter_add_(0, at, tensor([4.0])).tolist() == 7


def test_a_node_that_saved_the_table_notices():
    table = aiograd.ones(3, 2)
    product = aiograd.ones(3, 2, requires_grad=True) * table
    table.index_fill_(axis=0, index=tensor([-1]), value=5)
    with pytest.raises(RuntimeError, match="modified"):
        product.sum().backward()


def test_tangents_are_written_too():
    with forward_ad.dual_level():
        table = aiograd.zeros(3).index_copy_(0, tensor([1]), forward_ad.make_dual(tensor([2.0]), tensor([5.0])))
        assert [each.tolist() for each in forward_ad.unpack_dual(table)] == [[0, 2, 0], [0, 5, 0]]
