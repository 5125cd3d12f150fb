"""Only kernels look at values: what is recorded of a call on one input, replayed on another, is the call on that."""

import numpy as np
import pytest

import aiograd
from aiograd._graph.base import wrap
from aiograd._ops.core.declare import Op
from aiograd._values.mode import interpreting
from tests.ops.replay import LookedAtValues, Recording, ShapeDependsOnValues, sealed
from tests.ops.table import all_rows, call, constant, integers, normal, positive, resolve, uniform
from tests.ops.test_table import fits_in_place, inplace_form
from tests.ops.trial import flatten, is_leaf, make_tensor, map_arrays, noise

READS, SHAPE = "reads a value", "has a shape that depends on values"


def arrays_of(row):
    found = []
    map_arrays(found.append, (row.args, row.kwargs))
    return found


def always(row):
    return True


def has_mask(row):
    return any(array.dtype.kind == "b" for array in arrays_of(row))


def has_one_integer(row):
    return any(array.dtype.kind == "i" and not array.ndim for array in arrays_of(row))


def has_open_counts(row):
    return any(array.dtype.kind == "i" for array in arrays_of(row)) and "output_size" not in row.kwargs


# By name: which of its rows cannot be replayed, in what way, and why.
EXCEPTIONS = {
    "allclose": [(always, READS, "it gives a bool")],
    "equal": [(lambda row: row.args[0].shape == row.args[1].shape, READS, "it gives a bool")],
    "Tensor.__getitem__": [
        (has_mask, SHAPE, "a mask selects"),
        (has_one_integer, READS, "a 0-d index gives a view, as an integer does"),
    ],
    "index_put": [(has_mask, SHAPE, "the values' gradient is what the mask selects")],
    "masked_select": [(always, SHAPE, "a mask selects")],
    "nonzero": [(always, SHAPE, "it counts")],
    "argwhere": [(always, SHAPE, "it counts")],
    "where": [(lambda row: len(row.args) == 1, SHAPE, "it is nonzero")],
    "unique": [(always, SHAPE, "it counts")],
    "bincount": [(always, SHAPE, "the largest value is the length")],
    "repeat_interleave": [
        (has_one_integer, READS, "one count is a size"),
        (has_open_counts, SHAPE, "the counts add up to a size"),
    ],
    "linalg.lstsq": [(lambda row: row.kwargs.get("driver") == "gelsd", SHAPE, "only a full rank has residuals")],
    "narrow": [(has_one_integer, READS, "the start of a view")],
    "tensor_split": [(lambda row: len(arrays_of(row)) > 1, READS, "the ends of views")],
    "arange": [(always, READS, "the ends decide the size")],
    "nn.functional.one_hot": [(lambda row: len(row.args) == 1, READS, "the largest label decides the size")],
    "linspace": [(always, READS, "its ends are numbers")],
}

WEIGHTS = positive(3, 4)
WITHOUT_ROWS = [
    call("tensor", normal(2, 3), dtype=np.dtype("float32")),
    call("as_tensor", integers(0, 5, 3), np.dtype("float64")),
    call("asarray", normal(3), copy=True),
    call("full", (2, 3), constant(normal())),
    call("full_like", normal(2), constant(normal())),
    call("Tensor.new_tensor", normal(2), integers(0, 5, 3)),
    call("arange", np.array(4)),
    call("linspace", constant(normal()), 3, 4),
    *(call(f"{name}_like", normal(2, 3)) for name in ("zeros", "ones", "rand", "randn")),
    call("randint_like", normal(2, 3), 5),
    call("randperm", 5),
    call("normal", normal(2, 3), positive(3)),
    call("normal", 1.0, 2.0, (3,)),
    call("bernoulli", uniform(0, 1, 2, 3)),
    call("multinomial", WEIGHTS, 2),
    call("multinomial", WEIGHTS, 5, True),
    *(call(f"Tensor.{name}_", constant(normal(4))) for name in ("uniform", "normal", "exponential", "random")),
    call("Tensor.bernoulli_", constant(normal(4)), constant(uniform(0, 1, 4))),
    call("Tensor.view", constant(normal(4)), np.dtype("int64")),
    call("Tensor.__setitem__", constant(normal(3, 2)), np.array([2, 0]), constant(normal(2))),
    call("Tensor.__setitem__", constant(normal(4)), np.array([True, False, True, False]), constant(normal(2))),
]
ROWS = all_rows() | {f"{row.name}-other-{number}": row for number, row in enumerate(WITHOUT_ROWS)}


def with_first(array, value):
    changed = array.copy()
    changed.reshape(-1)[:1] = np.asarray(value).astype(array.dtype)
    return changed


# Other arguments, for each kind of dtype. They have ties and zeros, negative indices, the label to ignore, and errors.
VARIANTS = [
    {"f": lambda x: np.round(np.roll(x, 1)), "i": lambda x: np.roll(x, 1), "b": lambda x: ~x},
    {"f": lambda x: 0.75 * x, "i": lambda x: with_first(x, -1), "b": lambda x: np.roll(x, 1)},
    {"f": lambda x: with_first(0 * x, -3), "i": lambda x: with_first(x, -100), "b": np.zeros_like},
    {"f": lambda x: with_first(x, np.nan), "i": lambda x: with_first(0 * x, 99), "b": np.ones_like},
]


def varied(array, variant):
    with np.errstate(all="ignore"):
        return np.array(variant[array.dtype.kind.replace("u", "i")](np.asarray(array)), array.dtype)


def run(row, function, tensors):
    """The row's results, its gradients as ops compute them, and its arguments, which it may have written to."""
    remaining = iter(tensors)
    args, kwargs = map_arrays(lambda _: next(remaining), (row.args, row.kwargs))
    aiograd.manual_seed(0)
    outputs = [each for each in flatten(function(*args, **kwargs)) if isinstance(each, aiograd.Tensor)]
    roots = [output for output in outputs if output.requires_grad]
    leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    if roots:
        upstream = [aiograd.tensor(each, dtype=root.dtype) for each, root in zip(noise(1, roots), roots)]
        outputs += aiograd.autograd.grad(roots, leaves, upstream, create_graph=True, allow_unused=True)
    return [each for each in outputs if each is not None] + tensors


def outcome(compute):
    try:
        return compute()
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
        return type(error), str(error)


def hindrance(row, function, learns=True):
    """Why the row cannot be replayed; None if it can. Raises if a replay would be wrong and nobody could tell."""
    arrays, recording = arrays_of(row), Recording()

    def tensors_of(values):
        return [make_tensor(aiograd, each, learns and is_leaf(array)) for each, array in zip(values, arrays)]

    inputs = tensors_of(arrays)
    for tensor in inputs:
        tensor._data = sealed(tensor._data)
    with interpreting(recording):
        outputs = run(row, function, inputs)
    if recording.has_read:
        return READS
    found = None
    for variant in VARIANTS:
        values = [varied(array, variant) for array in arrays]
        expected = outcome(lambda values=values: [each._data for each in run(row, function, tensors_of(values))])
        aiograd.manual_seed(0)
        try:
            replayed = outcome(lambda values=values: recording.replay(inputs, values, outputs))
        except ShapeDependsOnValues:
            found = SHAPE
            continue
        if isinstance(expected, tuple) or isinstance(replayed, tuple):
            assert repr(replayed) == repr(expected)
            continue
        for one, other in zip(replayed, expected, strict=True):
            assert one.dtype == other.dtype and np.array_equal(one, other, equal_nan=True), (one, other)
    return found


def listed(row):
    return next((kind for applies, kind, why in EXCEPTIONS.get(row.name, ()) if applies(row)), None)


@pytest.mark.filterwarnings("ignore:linalg.svd")  # here even its arbitrary vectors get a gradient
@pytest.mark.sampled(6)
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_replay_gives_the_results_and_errors_of_a_call(row):
    assert hindrance(row, resolve(aiograd, row.name)) == listed(row)
    if row.reference is not None and not row.view and fits_in_place(row):
        assert hindrance(row, inplace_form(row), learns=False) in (None, listed(row))


def test_every_exception_is_needed():
    for name, exceptions in EXCEPTIONS.items():
        needed = {listed(row) for row in ROWS.values() if row.name == name} - {None}
        assert needed == {kind for _, kind, _ in exceptions}, name


@pytest.mark.parametrize("name", ["bernoulli", "categorical", "normal"])
def test_a_sample_replays_with_its_gradient(name):
    def draw(parameter):
        sample = getattr(aiograd.stochastic, name)(*[parameter] * (1 + (name == "normal")))
        sample.reinforce(2.0)
        return sample.detach(), aiograd.autograd.grad(sample, parameter, create_graph=True)[0].detach()

    assert hindrance(call(name, uniform(0.1, 0.9, 3, 4)), draw) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: np.take(x, index, 1),
        lambda x, index: np.average(x, 1, x[:, index.abs() % 3]),
        lambda x, index: np.squeeze(np.expand_dims(np.broadcast_to(x, (2, 2, 3)), 0)) + np.ones_like(x),
    ],
)
def test_numpy_functions_replay(function):
    assert hindrance(call("", positive(2, 3), np.array([2, 0, 1])), function) is None


def peek(tensor):
    """The one way past the seal."""
    return np.asarray(tensor._data)


def checking_outside(x, index):
    if peek(index).min() < 0:
        raise IndexError("negative")
    return x[index]


_peeking_rule = Op("double", lambda x: 2 * x, x=lambda g, x: g * 2 if peek(x).all() else g * 3)
_branching_rule = Op("double", lambda x: 2 * x, x=lambda g, x: g * 2 if x._data.all() else g * 3)
BAD_WRAPPERS = {
    "branches": (lambda x, index: x if (x._data == 0).any() else -x, LookedAtValues),
    "makes a tensor itself": (lambda x, index: wrap(x._data.copy(), x._device), LookedAtValues),
    "has a rule that branches": (lambda x, index: _branching_rule(x), LookedAtValues),
    "branches unseen": (lambda x, index: x if peek(x).all() else -x, AssertionError),
    "makes a tensor unseen": (lambda x, index: wrap(peek(x).copy(), x._device), AssertionError),
    "has a rule that branches unseen": (lambda x, index: _peeking_rule(x), AssertionError),
    "checks unseen": (checking_outside, AssertionError),
}
BAD_ROW = call("", np.array([0.2, 1.5, -2]), np.array([1, 0]))


@pytest.mark.parametrize(("function", "error"), BAD_WRAPPERS.values(), ids=BAD_WRAPPERS)
def test_a_wrapper_that_looks_at_values_is_caught(function, error):
    with pytest.raises(AssertionError) as caught:
        hindrance(BAD_ROW, function)
    assert caught.type is error


def test_a_read_and_a_shape_that_depends_on_values_are_noticed():
    assert hindrance(BAD_ROW, lambda x, index: x if x.all() else -x) == READS
    assert hindrance(BAD_ROW, lambda x, index: x[x > 0]) == SHAPE
