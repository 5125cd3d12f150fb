"""Every row of the op table under each transform, against a loop over examples and against the engine."""

import numpy as np
import pytest

import aiograd as ag
from aiograd import func
from aiograd._transforms import batching_rules
from tests.capture.test_table import forms_of
from tests.ops.test_replay import READS, ROWS, SHAPE, arrays_of, listed
from tests.ops.trial import assert_all_close, flatten, is_leaf, make_tensor, noise, to_array

pytestmark = pytest.mark.filterwarnings("ignore:linalg.svd")
PLAIN_ROWS = {name: row for name, row in ROWS.items() if row.reference is not None and arrays_of(row)}
for_rows = pytest.mark.parametrize("row", PLAIN_ROWS.values(), ids=PLAIN_ROWS)


def results_of(function):
    """The function, giving a list of its tensors, and on copies, since it may write to its arguments."""
    return lambda *tensors: [x for x in flatten(function(*[each.clone() for each in tensors])) if ag.is_tensor(x)]


def examples_of(array):
    """Three that are as valid as the row's own."""
    return np.stack([array * scale if array.dtype.kind == "f" else array for scale in (1, 0.9, 0.8)])


def weighted(outputs):
    floats = [each for each in outputs if each.is_floating_point()]
    return sum((ag.where(x.isfinite(), x, 0) * ag.tensor(w)).sum() for x, w in zip(floats, noise(1, floats)))


def check(found, expected, tolerance=1e-8):
    assert_all_close(list(map(to_array, found)), list(map(to_array, expected)), tolerance, same_dtype=True)


def choices_of(arrays):
    """Which arguments vary: all, and then only the first, and all but that."""
    count = len(arrays)
    return dict.fromkeys([(0,) * count, (0, *[None] * (count - 1)), (None, *[0] * (count - 1))][: 1 + 2 * (count > 1)])


@pytest.mark.sampled(6)
@for_rows
def test_vmap_is_a_loop_over_examples(row):
    arrays = arrays_of(row)
    for form, _ in forms_of(row):
        function = results_of(form)
        for dims in choices_of(arrays):
            tensors = [
                make_tensor(ag, x if dim is None else examples_of(x), is_leaf(x)) for x, dim in zip(arrays, dims)
            ]
            rows = [function(*[x if dim is None else x[at] for x, dim in zip(tensors, dims)]) for at in range(3)]
            try:
                found = ag.vmap(function, dims, randomness="same")(*tensors)
            except RuntimeError as error:
                assert listed(row) in (READS, SHAPE) and "vmap" in str(error), error
                continue
            check(found, expected := [ag.stack(column) for column in zip(*rows)])
            leaves, losses = [each for each in tensors if each.requires_grad], [weighted(found), weighted(expected)]
            if ag.is_tensor(losses[1]) and losses[1].requires_grad:
                check(*[ag.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses])


@pytest.mark.sampled(6)
@for_rows
def test_the_derivatives_are_the_engines_also_for_each_example(row):
    arrays = arrays_of(row)
    numbers = tuple(at for at, array in enumerate(arrays) if is_leaf(array))
    for form, learns in forms_of(row):
        tensors = [make_tensor(ag, array, is_leaf(array)) for array in arrays]

        def loss(*tensors, function=results_of(form)):  # noqa: B008
            return weighted(function(*tensors))

        if not (learns and numbers and ag.is_tensor(value := loss(*tensors)) and value.requires_grad):
            continue
        leaves, gradient = [tensors[at] for at in numbers], func.grad(loss, numbers)
        expected = ag.autograd.grad(value, leaves, materialize_grads=True)
        tensors = [each.detach() for each in tensors]
        check(gradient(*tensors), expected)

        def of_leaves(*given, tensors=tensors):
            return loss(*[given[numbers.index(at)] if at in numbers else x for at, x in enumerate(tensors)])

        directions = tuple(map(ag.tensor, noise(2, leaves)))
        slope = func.jvp(of_leaves, tuple(tensors[at] for at in numbers), directions)[1]
        if not row.rescales_gradient and all(each.isfinite().all() for each in expected):
            check([slope], [sum((a * b).sum() for a, b in zip(expected, directions))], 1e-7)
        if listed(row) is None:
            batched = [make_tensor(ag, examples_of(array)) for array in arrays]
            rows = [gradient(*[each[at] for each in batched]) for at in range(3)]
            check(ag.vmap(gradient, randomness="same")(*batched), [ag.stack(column) for column in zip(*rows)])


def test_the_usual_layers_need_no_loop(monkeypatch):
    monkeypatch.setattr(batching_rules, "_in_a_loop", lambda call: pytest.fail(f"{call.op.name} has no rule"))
    nn = ag.nn
    images = nn.Sequential(nn.Conv2d(1, 2, 3), nn.GroupNorm(1, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(2, 4, 2))
    text = nn.Sequential(nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True))
    for model, inputs in (images, ag.randn(3, 1, 1, 6, 6)), (text, ag.randint(5, (3, 1, 1))):

        def loss(weights, x, label, model=model):
            return nn.functional.cross_entropy(func.functional_call(model, weights, x).flatten(1), label)

        grads = ag.vmap(func.grad(loss), (None, 0, 0))(dict(model.named_parameters()), inputs, ag.randint(4, (3, 1)))
        assert [each.shape[0] for each in grads.values()] == [3] * len(list(model.parameters()))
