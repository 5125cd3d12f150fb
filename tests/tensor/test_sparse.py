"""The sparse gradient of a table: where it stays sparse, where it turns dense, and what it refuses."""

import copy
import pickle

import pytest

import aiograd as ag
from aiograd import nn
from aiograd.nn import functional as F
from aiograd.utils.checkpoint import checkpoint

EXPECTED = [0, 1, 0, 2, 0]


def weights(width=2):
    return nn.Parameter(ag.ones(5, width))


def look_up(weight):
    return F.embedding(ag.tensor([3, 1, 3]), weight, sparse=True)


def gradient():
    return ag.autograd.grad(look_up(weight := weights()).sum(), weight)[0]


def column(grad):
    return grad.to_dense()[:, 0].tolist()


def test_its_parts_and_its_repr():
    grad = gradient()
    assert (grad.is_sparse, grad.is_coalesced(), grad.shape, column(grad)) == (True, False, (5, 2), EXPECTED)
    for part in grad.indices, grad.values:
        with pytest.raises(RuntimeError, match=r"call .coalesce\(\) first"):
            part()
    grad = grad.coalesce()
    assert (grad.indices().tolist(), grad.values().tolist()) == ([[1, 3]], [[1, 1], [2, 2]])
    assert " ".join(repr(grad).split()) == "tensor(indices=[[1, 3]], values=[[1., 1.], [2., 2.]], size=(5, 2))"
    with pytest.raises(RuntimeError, match="is dense"):
        grad.to_dense().coalesce()


@pytest.mark.parametrize("make", [ag.clone, ag.tensor, copy.deepcopy, lambda grad: pickle.loads(pickle.dumps(grad))])
def test_a_copy_is_sparse_and_its_own(make):
    duplicate = make(grad := gradient())
    grad._values().zero_()
    assert duplicate.is_sparse and (column(duplicate), column(grad)) == (EXPECTED, [0] * 5)


def test_a_rows_parts_are_added_before_they_are_rounded():
    assert column((gradient() / 2).long()) == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    "use", [ag.sum, ag.sqrt, ag.Tensor.tolist, ag.Tensor.numpy, lambda g: g + 1, lambda g: g[1], lambda g: g.fill_(1)]
)
def test_other_ops_point_to_to_dense(use):
    with pytest.raises(TypeError, match="to_dense"):
        use(grad := gradient())
    assert column(grad) == EXPECTED


def test_no_history_is_dropped_in_silence():
    scaled = gradient() * ag.tensor(2.0, requires_grad=True)
    for use in scaled.to_dense, scaled.coalesce:
        with pytest.raises(RuntimeError, match="no gradient flows"):
            use()


def test_the_gradient_shares_no_memory_with_the_indices_or_the_upstream_gradient():
    weight, indices, upstream = weights(), ag.tensor([3, 1, 3]), ag.ones(3, 2)
    F.embedding(indices, weight, sparse=True).backward(upstream)
    indices.zero_(), upstream.zero_()
    assert column(weight.grad) == EXPECTED


@pytest.mark.parametrize("width", [2, 30_000])
@pytest.mark.parametrize("kinds", ["sss", "sds", "dss", "ssd"])
@pytest.mark.parametrize("one_pass", [False, True])
async def test_sums_of_gradients_stay_sparse_unless_one_is_dense(width, kinds, one_pass):
    weight = weights(width)
    losses = [(look_up(weight) if kind == "s" else weight[[3, 1, 3]]).sum() for kind in kinds]
    grads = []
    for loss in [sum(losses)] if one_pass else losses:
        await loss.backward_async()
        grads.append(weight.grad)
    assert (weight.grad.is_sparse, column(weight.grad)) == ("d" not in kinds, [0, 3, 0, 6, 0])
    assert all(grad is weight.grad for grad in grads)


def test_many_passes_do_not_grow_the_gradient_without_end():
    weight = weights()
    for _ in range(20):
        look_up(weight).sum().backward()
    assert weight.grad._nnz() <= 5 and column(weight.grad) == [0, 20, 0, 40, 0]


class Passing(ag.autograd.Function):
    forward = staticmethod(lambda ctx, weight: weight * 1)
    backward = staticmethod(lambda ctx, grad: grad.clamp(0, 9))


@pytest.mark.parametrize(
    ("forward", "is_sparse"),
    [
        (lambda weight: look_up(weight * 1), False),
        (lambda weight: look_up(weight[:, :1]), False),
        (lambda weight: look_up(Passing.apply(weight)), False),
        (lambda weight: checkpoint(lambda: look_up(weight).relu(), use_reentrant=False), True),
        (lambda weight: checkpoint(look_up, weight, use_reentrant=True), True),
        (lambda weight: checkpoint(look_up, weight * 1, use_reentrant=True), False),
    ],
)
def test_only_a_leaf_gets_rows(forward, is_sparse):
    weight = weights()
    with ag.autograd.set_detect_anomaly(True):
        forward(weight).sum().backward()
    assert (weight.grad.is_sparse, column(weight.grad)) == (is_sparse, EXPECTED)


def test_a_recorded_gradient_is_dense_and_can_be_differentiated():
    weight = weights()
    (first,) = ag.autograd.grad(look_up(weight).square().sum(), weight, create_graph=True)
    assert not first.is_sparse and column(ag.autograd.grad(first.sum(), weight)[0]) == [0, 2, 0, 4, 0]


def test_jacobians_batched_gradients_and_gradcheck_take_rows():
    weight, expected = weights(1).detach().double().requires_grad_(), ag.eye(5)[[3, 1, 3]].tolist()
    assert ag.autograd.functional.jacobian(look_up, weight).view(3, 5).tolist() == expected
    (rows,) = ag.autograd.grad(look_up(weight), weight, ag.eye(3)[..., None], is_grads_batched=True)
    assert rows.view(3, 5).tolist() == expected
    assert ag.autograd.gradcheck(look_up, weight)


@pytest.mark.parametrize(("hook", "is_sparse"), [(lambda g: g * 2, True), (lambda g: g.to_dense() * 2, False)])
def test_a_hook_may_return_either_kind(hook, is_sparse):
    weight = weights()
    weight.register_hook(hook)
    look_up(weight).sum().backward()
    assert (weight.grad.is_sparse, column(weight.grad)) == (is_sparse, [0, 2, 0, 4, 0])


def test_clipping_goes_by_whole_rows_and_zeroing_keeps_the_tensor():
    weight = weights()
    look_up(weight).sum().backward()
    assert nn.utils.get_total_norm([grad := weight.grad], "inf").item() == 2
    nn.utils.clip_grad_value_(weight, 1.5)
    assert column(grad) == [0, 1, 0, 1.5, 0]
    assert nn.utils.clip_grad_norm_(weight, 1, 1).item() == 5 and column(grad) == pytest.approx(
        [0, 0.2, 0, 0.3, 0], 1e-5
    )
    ag.optim.SGD([weight]).zero_grad(set_to_none=False)
    assert weight.grad is grad and grad._nnz() == 0


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ([[0, 1]], {}, ValueError, "without offsets"),
        ([[[0, 1]], [0]], {}, ValueError, "with offsets"),
        ([[0, 1], [1]], {}, RuntimeError, "offsets must start at 0"),
        ([[0, 1], [0, 2, 1]], {}, RuntimeError, "never fall"),
        ([[0, 1], [0, 3]], {}, RuntimeError, "at most at the input's length, 2"),
        ([[0, 1], [0.0]], {}, ValueError, "int64 or int32"),
        ([[[0, 5]]], {}, IndexError, "weight has 5 rows"),
        ([[[0, -1]]], {}, IndexError, "from -1 to 0"),
        ([[[0, 1]]], {"mode": "min"}, ValueError, "mode must be"),
        ([[[0, 1]]], {"per_sample_weights": ag.ones(1, 2)}, NotImplementedError, "mode='sum'"),
        ([[[0, 1]]], {"per_sample_weights": ag.ones(2), "mode": "sum"}, ValueError, "the input's shape"),
        ([[[0, 1]]], {"sparse": True, "scale_grad_by_freq": True}, NotImplementedError, "pass sparse=False"),
    ],
)
def test_a_bad_bag_is_refused_before_max_norm_changes_the_table(arguments, options, error, words):
    weight, (indices, *offsets) = weights(), map(ag.tensor, arguments)
    with pytest.raises(error, match=words):
        F.embedding_bag(indices, weight, *offsets, max_norm=0.5, **options)
    assert weight.eq(1).all()
