"""What the op table cannot say about `nn.functional`: refusals, side effects, extremes and large inputs."""

import math
import tracemalloc

import numpy as np
import pytest

import aiograd
from aiograd._values import interrupt
from aiograd.autograd.graph import saved_tensors_hooks
from aiograd.nn import functional as F
from tests.ops import rows_nn_activations as activations
from tests.ops import rows_nn_layers as layers
from tests.ops.table import call
from tests.ops.trial import Trial, assert_all_close, leaf_arrays, noise

inf, nan = math.inf, math.nan


def ones(*shape, dtype=float):
    return np.ones(shape, dtype)


def labels(*values):
    return np.array(values, np.int64)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def refusal(error, match, name, *args, **kwargs):
    return pytest.param(call(f"nn.functional.{name}", *args, **kwargs).gives(0), error, match, id=f"{name}-{match}")


SDPA = "scaled_dot_product_attention"
REFUSALS = [
    refusal(RuntimeError, "alpha", "celu", ones(2), 0),
    refusal(RuntimeError, "lambd", "softshrink", ones(2), -1),
    refusal(RuntimeError, "each channel", "prelu", ones(2, 3), ones(2)),
    refusal(RuntimeError, r"target has shape \(2, 1\)", "margin_ranking_loss", ones(2), ones(2), ones(2, 1)),
    refusal(RuntimeError, "0-d target", "cosine_embedding_loss", ones(2), ones(2), ones(1)),
    refusal(RuntimeError, "broadcast", "soft_margin_loss", ones(2), ones(2, 2)),
    refusal(ValueError, "margin", "triplet_margin_loss", ones(2), ones(2), ones(2), 0),
    refusal(ValueError, "holds -1", "gaussian_nll_loss", ones(2), ones(2), -ones(2)),
    refusal(ValueError, r"got \(3,\)", "gaussian_nll_loss", ones(2, 3), ones(2, 3), ones(3)),
    refusal(RuntimeError, "a matrix", "pdist", ones(2)),
    refusal(RuntimeError, "same leading", "bilinear", ones(2, 3), ones(1, 4), ones(5, 3, 4)),
    refusal(RuntimeError, "depth, height", "conv3d", ones(1, 2, 2), ones(1, 1, 1, 1, 1)),
    refusal(RuntimeError, "input's 2 channels", "conv_transpose1d", ones(1, 2, 3), ones(1, 2, 1)),
    refusal(RuntimeError, "output_padding", "conv_transpose1d", ones(1, 1, 3), ones(1, 1, 2), output_padding=1),
    refusal(RuntimeError, "less padding", "conv_transpose1d", ones(1, 1, 1), ones(1, 1, 2), padding=1),
    refusal(RuntimeError, "index 4 is outside", "max_unpool1d", ones(2, 2), labels(0, 4, 0, 1).reshape(2, 2), 2),
    refusal(RuntimeError, "index -1", "max_unpool1d", ones(1, 2), labels(0, -1)[None], 2),
    refusal(ValueError, "output_size", "max_unpool1d", ones(1, 2), labels(0, 3)[None], 2, output_size=(6,)),
    refusal(RuntimeError, r"channels \* 4, 4", "fold", ones(4, 5), 3, 2),
    refusal(RuntimeError, "multiple of 2", "pixel_shuffle", ones(3, 2, 2), 2),
    refusal(ValueError, "too few", "instance_norm", ones(2, 3, 1)),
    refusal(RuntimeError, "needs running_mean", "instance_norm", ones(2, 3, 2), use_input_stats=False),
    refusal(ValueError, "either size or", "interpolate", ones(1, 1, 2), 4, 2),
    refusal(ValueError, "align_corners", "interpolate", ones(1, 1, 2), 4, align_corners=False),
    refusal(ValueError, "antialias", "interpolate", ones(1, 1, 2), 4, mode="linear", antialias=True),
    refusal(NotImplementedError, "'linear'", "interpolate", ones(1, 1, 2), 4, mode="bilinear"),
    refusal(RuntimeError, r"size of \(0,\)", "interpolate", ones(1, 1, 2), scale_factor=0.1),
    refusal(RuntimeError, "grid must have", "grid_sample", ones(1, 1, 2, 2), ones(1, 2, 2, 3)),
    refusal(ValueError, "theta of shape", "affine_grid", ones(2, 2, 3), (1, 1, 2, 2)),
    refusal(IndexError, "target 3 is out of bounds for 3", "cross_entropy", ones(2, 3), labels(0, 3)),
    refusal(IndexError, "target -1", "nll_loss", ones(2, 3), labels(-100, -1)),
    refusal(ValueError, r"indices of shape \(2,\)", "cross_entropy", ones(2, 3), labels(0, 1, 2)),
    refusal(RuntimeError, "target.long", "cross_entropy", ones(2, 3), ones(2)),
    refusal(RuntimeError, "holds probabilities", "cross_entropy", ones(2, 3), ones(2, 3, dtype=int)),
    refusal(RuntimeError, "label_smoothing", "cross_entropy", ones(2, 3), labels(0, 1), label_smoothing=2),
    refusal(RuntimeError, "ignore_index", "cross_entropy", ones(2, 3), ones(2, 3), ignore_index=1),
    refusal(RuntimeError, "one value a class", "nll_loss", ones(2, 3), labels(0, 1), ones(2)),
    refusal(RuntimeError, "weight has no derivative", "nll_loss", ones(2, 3), labels(0, 1), ones(3)),
    refusal(ValueError, "'total'", "mse_loss", ones(2), ones(2), reduction="total"),
    refusal(ValueError, "shape of input", "binary_cross_entropy_with_logits", ones(2, 1), ones(2)),
    refusal(RuntimeError, "pos_weight", "binary_cross_entropy_with_logits", ones(2), ones(2), pos_weight=ones(3)),
    refusal(RuntimeError, "with_logits", "binary_cross_entropy", 2 * ones(2), ones(2)),
    refusal(RuntimeError, "nan", "binary_cross_entropy", nan * ones(2), ones(2)),
    refusal(RuntimeError, "beta", "smooth_l1_loss", ones(2), ones(2), beta=-1),
    refusal(RuntimeError, "delta", "huber_loss", ones(2), ones(2), delta=0),
    refusal(RuntimeError, "from 0 to 1", "one_hot", labels(0, 2), 2),
    refusal(RuntimeError, "from -1", "one_hot", labels(-1, 2)),
    refusal(RuntimeError, "num_classes", "one_hot", labels()),
    refusal(RuntimeError, "float dtype", "gelu", labels(1)),
    refusal(RuntimeError, "'fast'", "gelu", ones(1), approximate="fast"),
    refusal(RuntimeError, "even size", "glu", ones(2, 3)),
    refusal(ValueError, "swap them", "hardtanh", ones(2), 1, 0),
    refusal(RuntimeError, "leaf", "silu", ones(2), inplace=True),
    refusal(IndexError, "out of range", "softmax", ones(2), 1),
    refusal(ValueError, "probability", "dropout", ones(2), 1.5),
    refusal(RuntimeError, "normalized_shape", "layer_norm", ones(2, 3), (2,)),
    refusal(RuntimeError, r"weight must have shape \(3,\)", "layer_norm", ones(2, 3), (3,), ones(1)),
    refusal(RuntimeError, "must divide", "group_norm", ones(2, 3), 2),
    refusal(ValueError, "one value a channel", "batch_norm", ones(1, 3), None, None, training=True),
    refusal(RuntimeError, "needs running_mean", "batch_norm", ones(2, 3), None, None),
    refusal(RuntimeError, "requires grad", "batch_norm", ones(2, 3), ones(3), ones(3), training=True),
    refusal(RuntimeError, "3 channels", "conv2d", ones(1, 3, 4, 4), ones(2, 2, 3, 3)),
    refusal(RuntimeError, "does not fit an input", "conv2d", ones(1, 1, 2, 4), ones(1, 1, 3, 3)),
    refusal(RuntimeError, "batch, channels, height", "conv2d", ones(4, 4), ones(1, 1, 3, 3)),
    refusal(RuntimeError, "stride must", "conv1d", ones(1, 1, 4), ones(1, 1, 3), stride=0),
    refusal(RuntimeError, "stride of 1", "conv1d", ones(1, 1, 4), ones(1, 1, 3), stride=2, padding="same"),
    refusal(RuntimeError, "bias", "conv1d", ones(1, 1, 4), ones(2, 1, 3), ones(1)),
    refusal(RuntimeError, "more than half", "max_pool2d", ones(1, 4, 4), 2, padding=2),
    refusal(RuntimeError, "divisor_override", "avg_pool2d", ones(1, 4, 4), 2, divisor_override=0),
    refusal(RuntimeError, "output_size", "adaptive_avg_pool2d", ones(1, 4, 4), (1, 2, 3)),
    refusal(RuntimeError, "a pair", "pad", ones(2, 2), (1, 1, 1)),
    refusal(RuntimeError, "crops more", "pad", ones(2), (-3, 0)),
    refusal(RuntimeError, "at most 2", "pad", ones(1, 3), (3, 0), "reflect"),
    refusal(NotImplementedError, "'mirror'", "pad", ones(1, 3), (1, 0), "mirror"),
    refusal(IndexError, "has 3 rows", "embedding", labels(0, 3), ones(3, 2)),
    refusal(IndexError, "from -1", "embedding", labels(-1), ones(3, 2)),
    refusal(RuntimeError, "int64 or int32", "embedding", ones(2), ones(3, 2)),
    refusal(AssertionError, "padding_idx", "embedding", labels(0), ones(3, 2), 3),
    refusal(RuntimeError, "have shapes", SDPA, ones(2, 3), ones(4, 2), ones(4, 3)),
    refusal(RuntimeError, "does not broadcast", SDPA, ones(2, 3), ones(4, 3), ones(4, 3), ones(4, 2)),
    refusal(RuntimeError, "must be bool", SDPA, ones(2, 3), ones(4, 3), ones(4, 3), ones(2, 4, dtype=int)),
    refusal(RuntimeError, "eps", "cosine_similarity", ones(2, 3), ones(2, 3), eps=-1),
]


@pytest.mark.parametrize(("row", "error", "match"), REFUSALS)
def test_bad_input_is_refused_by_name(row, error, match):
    with pytest.raises(error, match=match) as caught:
        Trial(row)
    assert str(caught.value).startswith(row.name.rpartition(".")[2])


def test_doubtful_calls_warn():
    x = aiograd.ones(2, 1)
    with pytest.warns(UserWarning, match="Broadcasting"):
        F.mse_loss(x, x[:, 0])
    with pytest.warns(UserWarning, match="1 is assumed"):
        assert F.softmax(x).tolist() == [[1], [1]]
    with pytest.warns(UserWarning, match="reduction='sum'"):
        assert F.l1_loss(x, 3 * x, size_average=False).item() == 4


@pytest.mark.parametrize(
    "name",
    ["relu", "relu6", "leaky_relu", "elu", "selu", "silu", "mish", "hardtanh", "hardsigmoid", "hardswish", "dropout"],
)
def test_inplace_gives_the_same_values_and_gradient(name):
    results = []
    for inplace in (False, True):
        leaf = aiograd.tensor(4 * normal(20), requires_grad=True)
        x = leaf.clone()
        aiograd.manual_seed(0)
        result = getattr(F, name)(x, inplace=inplace)
        assert (result is x, x._version) == (inplace, inplace)
        result.backward(aiograd.tensor(normal(20)))
        results.append([result.detach().numpy(), leaf.grad.numpy()])
    assert_all_close(*results, 0)


def test_dropout_keeps_the_mean_and_follows_the_seed():
    x = aiograd.ones(40, 50, 10)
    aiograd.manual_seed(1)
    first, second = F.dropout(x, 0.75), F.dropout(x, 0.75)
    assert set(first.flatten().tolist()) == {0, 4}
    assert first.mean().item() == pytest.approx(1, abs=0.05)
    aiograd.manual_seed(1)
    assert F.dropout(x, 0.75).tolist() == first.tolist() != second.tolist()
    assert F.dropout(x, 0.75, training=False) is x
    assert set(F.dropout1d(x).sum(-1).flatten().tolist()) == {0, 20}


def test_batch_norm_moves_its_statistics_in_place():
    x, mean, variance = normal(4, 3, 5), aiograd.ones(3).double(), aiograd.ones(3).double()
    stale = (aiograd.ones(3, requires_grad=True) * mean).sum()
    F.batch_norm(aiograd.tensor(x, requires_grad=True), mean, variance, training=True, momentum=0.25)
    expected = [0.75 + 0.25 * x.mean((0, 2)), 0.75 + 0.25 * x.var((0, 2), ddof=1)]
    assert_all_close([mean.numpy(), variance.numpy()], expected, 1e-12)
    assert not mean.requires_grad
    with pytest.raises(RuntimeError, match="modified"):
        stale.backward()


def test_batch_norm_that_cannot_write_one_statistic_writes_neither():
    mean, variance = aiograd.zeros(3), aiograd.ones(1).expand(3)
    with pytest.raises(RuntimeError, match="memory location"):
        F.batch_norm(aiograd.ones(2, 3), mean, variance, training=True)
    assert mean.tolist() == [0, 0, 0]


def test_training_does_not_spoil_an_earlier_evaluation_graph():
    x, weight = aiograd.tensor([[1.0], [3.0]]), aiograd.ones(1, requires_grad=True)
    statistics = aiograd.ones(1), aiograd.full((1,), 4.0)
    loss = F.batch_norm(x, *statistics, weight, eps=0).sum()
    F.batch_norm(x, *statistics, training=True)
    loss.backward()
    assert weight.grad.item() == 1


def test_embedding_limits_the_rows_that_it_looks_up():
    table = aiograd.tensor([[3.0, 4], [0.3, 0.4], [6, 8]], requires_grad=True)
    F.embedding(aiograd.tensor([0, 1, 0]), table, max_norm=1).sum().backward()
    np.testing.assert_allclose(table.detach().numpy(), [[0.6, 0.8], [0.3, 0.4], [6, 8]], 1e-6)
    assert table.grad[:, 0].tolist() == [2, 1, 0]


def test_embedding_limits_no_row_if_an_index_is_out_of_range():
    table = aiograd.tensor([[3.0, 4]])
    with pytest.raises(IndexError, match=r"^embedding: .* but weight has 1 rows$"):
        F.embedding(aiograd.tensor([0, -1]), table, max_norm=1)
    assert (table.tolist(), table._version) == ([[3, 4]], 0)


def test_a_fully_masked_row_spoils_no_other():
    x = aiograd.tensor([[-inf, -inf], [0, 0], [inf, 0]], requires_grad=True)
    np.testing.assert_array_equal(F.softmax(x, 1).detach().numpy()[:2], [[nan, nan], [0.5, 0.5]])
    total = aiograd.logsumexp(x, 1)
    np.testing.assert_allclose(total.detach().numpy(), [-inf, math.log(2), inf], 1e-6)
    F.cross_entropy(x, aiograd.tensor([-100, 0, -100])).backward()
    assert x.grad[1].tolist() == [-0.5, 0.5]


def test_float32_logits_far_from_zero_lose_nothing():
    x = aiograd.tensor([[3e8, 3e8]], requires_grad=True)
    loss = F.cross_entropy(x, aiograd.tensor([0]))
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (pytest.approx(math.log(2)), [[-0.5, 0.5]])


def test_float32_gelu_is_accurate_to_its_dtype_and_in_the_tail():
    points = np.linspace(-12, 12, 80_001).astype(np.float32)
    x, exact = aiograd.tensor(points, requires_grad=True), points.astype(float)
    result = F.gelu(x)
    result.sum().backward()
    gate = activations.erfc(-exact / math.sqrt(2)) / 2
    np.testing.assert_allclose(result.detach().numpy(), exact * gate, rtol=3e-7, atol=1.5e-7)
    np.testing.assert_allclose(result.detach().numpy(), exact * gate, rtol=3e-5)
    slope = gate + exact * np.exp(-(exact**2) / 2) / math.sqrt(2 * math.pi)
    np.testing.assert_allclose(x.grad.numpy(), slope, atol=4e-7, rtol=0)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_under_saved_tensor_hooks_has_the_same_gradient(approximate):
    row = call("nn.functional.gelu", normal(70_000), approximate=approximate).gives(0)
    with saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        hooked = Trial(row)
    assert_all_close(hooked.gradients(), Trial(row).gradients(), 1e-12)


def test_max_pooling_passes_nan_on_and_takes_integers():
    values, indices = F.max_pool1d(aiograd.tensor([[1, nan, 3, 2]]), 2, return_indices=True)
    np.testing.assert_array_equal(values.numpy(), [[nan, 3]])
    assert indices.tolist() == [[1, 2]]
    assert F.max_pool1d(aiograd.tensor([[-5, -7]]), 2, padding=1).tolist() == [[-5, -7]]


def test_float16_sums_do_not_overflow():
    x = aiograd.full((1, 1, 300, 300), 100.0, dtype=aiograd.float16)
    assert F.adaptive_avg_pool2d(x, 1).item() == 100
    assert F.rms_norm(x, (300, 300))[0, 0, 0, 0].item() == 1
    assert F.layer_norm(x, (300,), aiograd.ones(300)).dtype == aiograd.float16


def large(name, reference, *args):
    return pytest.param(call(name, *args).gives(reference), id=name)


LARGE = [
    large("softmax", activations.softmax, normal(40, 50, 70), 1),
    large("log_softmax", activations.log_softmax, normal(40, 50, 70), 2),
    *(
        large(f"nn.functional.{name}", *rest)
        for name, *rest in [
            (
                "cross_entropy",
                lambda x, y: -activations.log_softmax(x, 1)[:, 0].mean(),
                normal(300, 500),
                0 * labels(*range(300)),
            ),
            ("gelu", activations.ACTIVATIONS["gelu"], normal(70_001)),
            ("layer_norm", layers.layer_norm, normal(500, 300), (300,), normal(300), normal(300)),
            ("group_norm", layers.group_norm, normal(9, 6, 3000), 3, normal(6), normal(6)),
            ("batch_norm", layers.batch_norm, normal(9, 6, 3000), None, None, normal(6), normal(6), True),
            ("conv2d", layers.conv, normal(9, 8, 30, 40), normal(2, 8, 3, 3), normal(2), 1, 1),
            ("conv2d", layers.conv, normal(2, 8, 99, 99), normal(2, 8, 3, 3), None, 1, 1),
            ("conv1d", layers.conv, normal(2, 16, 20_000), normal(2, 16, 5), None, 2, 3),
            ("max_pool2d", layers.max_pool(2), normal(8, 16, 41, 40), 3, 2, 1),
            ("avg_pool2d", layers.avg_pool(2), normal(8, 16, 41, 40), 3, 2, 1),
            (SDPA, layers.attention, *normal(3, 2, 500, 4), None, 0.0, True),
            (SDPA, layers.attention, *normal(3, 3, 9, 100, 4), normal(9, 1, 100)),
        ]
    ),
]


@pytest.mark.parametrize("row", LARGE)
def test_inputs_that_are_computed_in_pieces(row):
    trial, directions = Trial(row), noise(2, leaf_arrays(row))
    assert_all_close(trial.values(), [row.reference(*row.args)], 1e-9)
    gradients = trial.gradients()
    assert_all_close(gradients, trial.gradients(create_graph=True), 1e-9)
    ahead, behind = (Trial(row, offsets=[step * each for each in directions]).values()[0] for step in (1e-7, -1e-7))
    slope = np.sum(trial.upstream()[0] * (ahead - behind)) / 2e-7
    assert sum(np.sum(a * b) for a, b in zip(gradients, directions)) == pytest.approx(slope, rel=1e-4)


class StopsAtCheck:
    """Work that counts as cancelled from its nth check on."""

    def __init__(self, count):
        self.remaining = count

    @property
    def stopped(self):
        self.remaining -= 1
        return self.remaining <= 0


def count_checks(function):
    work = StopsAtCheck(10**6)
    with interrupt.watching(interrupt.Watch(work, lambda: None)):
        function()
    return 10**6 - work.remaining


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.conv2d(x, aiograd.ones(8, 8, 3, 3)),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.layer_norm(x, (128,)),
        lambda x: F.scaled_dot_product_attention(x, x, x),
        F.gelu,
    ],
)
def test_a_large_layer_can_be_cancelled_part_of_the_way(layer):
    x = aiograd.ones(8, 8, 128, 128)
    assert count_checks(lambda: layer(x)) >= 8
    with interrupt.watching(interrupt.Watch(StopsAtCheck(5), lambda: None)), pytest.raises(aiograd.Cancelled):
        layer(x)


def test_attention_never_holds_all_of_its_scores():
    length = 2048
    x = aiograd.ones(length, 4, requires_grad=True)
    tracemalloc.start()
    try:
        F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < length * length * 4 / 4


def test_bags_may_come_after_their_table_with_a_warning():
    with pytest.warns(UserWarning, match="input first"):
        assert F.embedding_bag(aiograd.tensor([[1.0], [3.0]]), aiograd.tensor([[0, 1]])).tolist() == [[2]]


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("poison", [inf, nan])
def test_resizing_takes_a_value_that_is_not_finite_only_to_its_neighbours(mode, poison):
    def outcome(value):
        x, upstream = normal(2, 3, 12, 12), normal(2, 3, 24, 24)
        x[1, 1, 0, 0] = upstream[1, 1, 0, 0] = value
        result = F.interpolate(leaf := aiograd.tensor(x, requires_grad=True), scale_factor=2, mode=mode)
        return result.detach().numpy(), aiograd.autograd.grad(result, leaf, aiograd.tensor(upstream))[0].numpy()

    for found, clean in zip(outcome(poison), outcome(0)):
        assert not np.isfinite(found[1, 1, 0, 0])
        found[1, 1, :5, :5] = clean[1, 1, :5, :5]
        assert_all_close([found], [clean], 1e-12)


def test_a_point_outside_meets_no_value_and_one_that_is_not_finite_names_no_place():
    image, grid = aiograd.full((1, 1, 2, 2), inf), aiograd.tensor([[[[3.0, 0], [1e30, 0], [nan, 0], [-inf, 0]]]])
    np.testing.assert_equal(F.grid_sample(image, grid).flatten().tolist(), [0, 0, nan, nan])
    assert F.grid_sample(image, grid, "nearest").flatten().tolist() == [0] * 4


def test_bytes_are_resized_as_bytes():
    x = aiograd.tensor([[[[0, 0, 255, 255]]]], dtype=aiograd.uint8)
    assert F.interpolate(x, (1, 2)).tolist() == [[[[0, 255]]]]
    assert F.interpolate(x, (1, 7), mode="bicubic", align_corners=True).tolist() == [[[[0, 0, 0, 128, 255, 255, 255]]]]
