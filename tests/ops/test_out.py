"""`out=`."""

import inspect
import pickle

import numpy as np
import pytest

import aiograd as ag
from aiograd._values.interpreters import Interpreter
from aiograd._values.mode import interpreting
from tests.ops.table import all_rows, resolve
from tests.ops.test_table import without_out
from tests.ops.trial import Trial, assert_all_close, flatten, to_array


def takes_out(function):
    return without_out(function) is not function


ROWS = {
    name: row
    for name, row in all_rows().items()
    if row.reference is not None and not row.name.startswith("nn.") and takes_out(resolve(ag, row.name))
}


def test_every_function_that_takes_it_fills_and_returns_it():
    one_each = {row.name: row for row in reversed(ROWS.values())}
    assert len(one_each) > 190
    for row in one_each.values():
        function = resolve(ag, row.name)

        def into_empty_tensors(*args, function=function, **kwargs):
            expected = function(*args, **kwargs)
            targets = [each.new_empty(0) for each in flatten(expected)]
            with ag.no_grad():
                found = function(*args, **kwargs, out=targets if isinstance(expected, tuple) else targets[0])
            assert type(found) is type(expected)
            assert all(a is b and a._version == 1 for a, b in zip(flatten(found), targets, strict=True))
            assert_all_close([*map(to_array, targets)], [*map(to_array, flatten(expected))], 0, same_dtype=True)
            return found

        Trial(row, function=into_empty_tensors)


@pytest.mark.parametrize("module", [ag, ag.linalg, ag.special])
def test_the_functions_show_it_and_pickle(module):
    functions = [*filter(takes_out, [getattr(module, name) for name in module.__all__])]
    assert pickle.loads(pickle.dumps(functions)) == functions != []
    for function in functions:
        shown = inspect.signature(function).parameters
        assert shown["out"].kind is inspect.Parameter.KEYWORD_ONLY
        assert [name for name in shown if name != "out"] == [*inspect.signature(without_out(function)).parameters]


def test_methods_do_not_go_through_it():
    assert not [name for name, member in vars(ag.Tensor).items() if takes_out(member)]
    assert ag.add(ag.ones(1), 1, out=None).item() == 2


def test_it_may_be_an_input_or_a_view():
    x, table = ag.tensor([[1.0, 2], [3, 4]]), ag.zeros(2, 3)
    assert ag.mm(x, x, out=x).tolist() == [[7, 10], [15, 22]]
    ag.sum(x, axis=0, out=table[:, 1])
    assert table.tolist() == [[0, 22, 0], [0, 32, 0]] and table._version == 1


def test_a_write_that_lands_while_it_is_read_is_not_lost():
    x, pending = ag.zeros(2), [10]

    class Intruder(Interpreter):
        def op(self, proceed, call):
            proceed(call)
            if pending:
                x.add_(pending.pop())

    with interpreting(Intruder()):
        ag.add(x, 1, out=x)
    assert x.tolist() == [11, 11] and x._version == 2


def test_it_has_no_derivative():
    x, out = ag.ones(2, requires_grad=True), ag.zeros(2)
    for refused in (
        lambda: ag.exp(x, out=out),
        lambda: ag.cat([x], out=out),
        lambda: ag.exp(out, out=x),
        lambda: ag.add(out, x, out=out),
    ):
        with pytest.raises(RuntimeError, match=r"out=.*requires grad"):
            refused()
    assert not out._version and not x._version
    assert ag.eq(x, 1, out=out).tolist() == [1, 1]
    with ag.no_grad():
        assert ag.mul(x, 3, out=x).tolist() == [3, 3] and x.requires_grad and x.is_leaf


def test_a_node_that_saved_it_notices():
    x, saved = ag.ones(2, requires_grad=True), ag.ones(2)
    loss = (x * saved).sum()
    ag.neg(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def test_dtypes():
    x, whole = ag.tensor([1.5, 2.5]), ag.zeros(2, dtype=ag.int64)
    assert ag.add(whole, 1, out=ag.zeros(2, dtype=ag.float64)).tolist() == [1, 1]
    assert ag.sum(ag.tensor([2.0**24, 1]), 0, out=ag.empty(0, dtype=ag.float64)).item() == 2**24 + 1
    for refused in (
        lambda: ag.add(x, 1, out=whole),
        lambda: ag.dot(x, x, out=ag.empty(0, dtype=ag.float64)),
        lambda: ag.ones(2, dtype=ag.float32, out=whole),
    ):
        with pytest.raises(RuntimeError, match="cannot be cast"):
            refused()


def test_a_factory_takes_its_dtype_and_device():
    out = ag.empty(0, dtype=ag.float64, device="cpu:1")
    assert ag.linspace(0, 0.2, 3, out=out).tolist() == [0, 0.1, 0.2]
    assert ag.zeros(3, out=out, requires_grad=True) is out and out.requires_grad
    assert sorted(ag.randperm(3, out=ag.empty(3, dtype=ag.int32)).tolist()) == [0, 1, 2]


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (lambda: [ag.zeros(3, dtype=ag.int64)], RuntimeError, r"shape \(2,\) and out has \(3,\)"),
        (lambda: [ag.zeros(2)], RuntimeError, "cannot be cast"),
        (lambda: [ag.zeros(2, dtype=ag.int64, device="cpu:1")], RuntimeError, "out on cpu:1"),
        (lambda: [ag.zeros(1, dtype=ag.int64).expand(2)], RuntimeError, "share one memory location"),
        (lambda: [np.zeros(2, int)], TypeError, "out must be a Tensor"),
        (lambda: [], TypeError, "a tuple of 2"),
    ],
)
def test_a_refusal_changes_none_of_several(second, error, message):
    first = ag.empty(0)
    with pytest.raises(error, match=message):
        ag.sort(ag.ones(2), out=(first, *second()))
    assert first.shape == (0,) and not first._version


def test_one_and_several_are_not_confused():
    with pytest.raises(TypeError, match="a tuple of 2 Tensors, got one"):
        ag.max(ag.ones(2), 0, out=ag.empty(0))
    with pytest.raises(TypeError, match="one Tensor, got a sequence of 1"):
        ag.max(ag.ones(2), out=[ag.empty(0)])


def test_resizing_keeps_the_kind_of_tensor():
    ordinary = ag.empty(0)
    with ag.inference_mode():
        assert ag.ones(2, out=ag.empty(0)).is_inference()
        ag.ones(2, out=ordinary)
    assert not ordinary.is_inference() and ordinary.add_(1).tolist() == [2, 2]


@pytest.mark.parametrize("size", [0, 2])
def test_vmap_and_capture_see_the_write(size):
    def twice_plus_one(x):
        out = ag.empty(size)
        ag.mul(x, 2, out=out)
        return ag.add(1, out, out=out)

    rows, captured = ag.arange(8.0).reshape(4, 2), ag.capture(twice_plus_one)
    assert ag.equal(ag.vmap(twice_plus_one)(rows), 2 * rows + 1)
    assert ag.equal(ag.stack([captured(row.clone()) for row in rows]), 2 * rows + 1)
