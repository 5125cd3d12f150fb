"""Batches of matrices, layers and losses at sizes where they go in pieces, beside the same work done whole."""

import numpy as np
import pytest

import aiograd as ag
from aiograd import linalg
from aiograd._ops.linalg import matrices
from aiograd._ops.nn import average_pooling, columns, convolution, interpolation, max_pooling
from aiograd.nn import functional as F
from tests.ops import rows_nn_activations as activations
from tests.ops.table import all_rows
from tests.ops.test_functional import count_checks
from tests.ops.trial import Trial, assert_all_close


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def outcome(row):
    trial = Trial(row)
    return trial.values() + trial.gradients()


FAMILIES = "linalg.", "conv", "pool", "functional.unfold", "functional.fold", "interpolate"
CUT = {name: row for name, row in all_rows().items() if any(part in name for part in FAMILIES)}


@pytest.mark.parametrize("size", [1, 40])
def test_rows_of_the_table_give_the_same_in_the_smallest_pieces(size, monkeypatch):
    whole = {name: outcome(row) for name, row in CUT.items()}
    monkeypatch.setattr(matrices, "_PIECE", size)
    monkeypatch.setattr(convolution, "_HOST_PIECE", 3 * size)
    monkeypatch.setattr(average_pooling, "_PIECE", size // 4)
    monkeypatch.setattr(max_pooling, "BLOCK", size // 8)
    monkeypatch.setattr(columns, "LONG", size)
    monkeypatch.setattr(columns, "_LARGE_TAP", 0)
    for name, value in {"BLOCK": size // 8, "_PIECE": size, "_TILE": 4, "_FEW_LINES": 40 - size}.items():
        monkeypatch.setattr(interpolation, name, value)
    for name, row in CUT.items():
        for found, expected in zip(outcome(row), whole[name], strict=True):
            np.testing.assert_allclose(found, expected, 1e-9, 1e-9, err_msg=name, strict=True)


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("extra", [0, 1])
def test_filters_of_one_element_are_a_product_with_each_sample(samples, extra):
    x, weight, bias = (
        ag.tensor(normal(*shape), requires_grad=True) for shape in [(samples, 150, 13, 14), (160, 150), (160,)]
    )
    product = ag.einsum("fc,nchw->nfhw", weight, x) + bias[:, None, None]
    spread = F.conv_transpose2d(x, weight.T[..., None, None], None, output_padding=extra, dilation=2)
    for found, expected in [
        (F.conv2d(x, weight[..., None, None], bias), product),
        (
            spread + bias[:, None, None],
            F.pad(product - bias[:, None, None], (0, extra, 0, extra)) + bias[:, None, None],
        ),
    ]:
        upstream = ag.tensor(normal(*expected.shape))
        both = [[y, *ag.autograd.grad(y, [x, weight, bias], upstream, retain_graph=True)] for y in (found, expected)]
        assert_all_close(*([each.detach().numpy() for each in side] for side in both), 1e-9)


def test_a_failure_in_a_later_piece_names_the_whole_batch():
    batch = ag.eye(2).repeat(20_000, 1, 1)
    batch[-1] = 0
    with pytest.raises(linalg.LinAlgError, match=r"shape \(20000, 2, 2\) is singular"):
        linalg.inv(batch)


@pytest.mark.parametrize("upper", [None, True, False])
def test_many_right_hand_sides_are_solved_in_stretches(upper, monkeypatch):
    monkeypatch.setattr(matrices, "_PIECE", 100)
    a, b = normal(2, 1, 3, 3) + 4 * np.eye(3), normal(3, 3, 100)
    if upper is None:
        found = linalg.solve(ag.tensor(a), ag.tensor(b))
    else:
        found, a = linalg.solve_triangular(ag.tensor(a), ag.tensor(b), upper=upper), (np.tril, np.triu)[upper](a)
    assert_all_close([found.numpy()], [np.linalg.solve(a, b)], 1e-12)


def with_gradient(function, x, upstream):
    leaf = ag.tensor(x, requires_grad=True)
    result = function(leaf)
    return [result.detach().numpy(), ag.autograd.grad(result, leaf, ag.tensor(upstream))[0].numpy()]


@pytest.mark.parametrize("shape", [(1_100_000,), (1100, 1000)])
def test_a_long_axis_is_cut_too(shape):
    x, g = normal(*shape), normal(2, *shape)[1]
    odds, size = activations.softmax(x, 0), np.sum(np.abs(x) * x * x, 0) ** (1 / 3)
    for function, upstream, expected in [
        (lambda x: x.softmax(0), g, [odds, odds * (g - np.sum(g * odds, 0))]),
        (lambda x: x.log_softmax(0), g, [np.log(odds), g - odds * g.sum(0)]),
        (lambda x: x.logsumexp(0), g[0], [x[0] - np.log(odds[0]), g[0] * odds]),
        (lambda x: x.norm(3, 0), g[0], [size, g[0] * x * np.abs(x) / size**2]),
    ]:
        for found, wanted in zip(with_gradient(function, x, upstream), expected):
            assert np.abs(found - wanted).max() <= 1e-9 * np.abs(wanted).max()
        assert count_checks(lambda function=function: function(ag.from_numpy(x))) >= 3


@pytest.mark.parametrize("shape", [(40_000, 3), (2, 1_100_000), (2, 3, 40_000)])
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_cross_entropy_of_many_labels_or_classes(shape, ignore_index):
    x, labels = normal(*shape), np.resize([0, 2, 1], (shape[0], *shape[2:]))
    hot = (np.arange(shape[1]).reshape(-1, *[1] * len(shape[2:])) == labels[:, None]) & (labels != ignore_index)[
        :, None
    ]
    logs, upstream = activations.log_softmax(x, 1), normal(*labels.shape)
    losses, slopes = -np.sum(logs * hot, 1), np.exp(logs) * hot.any(1)[:, None] - hot

    def loss(reduction):
        return lambda x: F.cross_entropy(x, ag.tensor(labels), ignore_index=ignore_index, reduction=reduction)

    assert_all_close(with_gradient(loss("none"), x, upstream), [losses, slopes * upstream[:, None]], 1e-9)
    assert_all_close(with_gradient(loss("mean"), x, np.ones(())), [losses.sum() / hot.sum(), slopes / hot.sum()], 1e-9)


def test_an_ignored_label_has_a_loss_of_plain_zero_whatever_its_scores():
    x = ag.tensor([[-np.inf, np.nan], [0.0, 0.0]])
    for options in ({}, {"weight": ag.ones(2)}, {"label_smoothing": 0.5}):
        assert str(F.cross_entropy(x, ag.tensor([-100, 0]), reduction="none", **options)[0].item()) == "0.0"


def test_the_cross_product_of_many_vectors():
    a, b = normal(3, 2, 20_000), normal(3, 1, 20_000)
    assert_all_close([linalg.cross(ag.tensor(a), ag.tensor(b), dim=0).numpy()], [np.cross(a, b, axis=0)], 0)


def test_attention_to_very_many_keys():
    query, key, mask = normal(64, 2), normal(17_000, 2), normal(17_000)
    results = []
    for dropout_p in (0, 1e-300):  # the second takes separate ops
        leaves = [ag.tensor(each, requires_grad=True) for each in (query, key, key[::-1], mask)]
        result = F.scaled_dot_product_attention(*leaves, dropout_p=dropout_p)
        results.append([each.detach().numpy() for each in (result, *ag.autograd.grad(result.square().sum(), leaves))])
    expected = activations.softmax(query @ key.T / np.sqrt(2) + mask, 1) @ key[::-1]
    assert_all_close([expected, *results[0]], [results[0][0], *results[1]], 1e-9)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.avg_pool1d(x, 2),
        lambda x: F.adaptive_avg_pool1d(x, 1),
        lambda x: F.max_pool1d(x, 2),
        lambda x: F.conv2d(x[None], ag.ones(1, 1, 1, 3)),
        lambda x: F.conv3d(x.view(1, 2, -1, 1, 2), ag.ones(1, 2, 2, 1, 2), padding=(1, 0, 0)),
        lambda x: F.conv_transpose1d(x, ag.ones(1, 1, 2)),
        lambda x: F.unfold(x, 1),
        lambda x: F.interpolate(x, scale_factor=0.125, mode="linear"),
        lambda x: F.pad(x, (1, 1)),
        lambda x: F.binary_cross_entropy(x, x),
        lambda x: F.one_hot(x.long(), 2),
        lambda x: linalg.det(x[..., :200_000].view(-1, 2, 2)),
    ],
)
def test_one_long_sample_can_be_cancelled_part_of_the_way(layer):
    x = ag.ones(1, 1, 3_200_000)
    assert count_checks(lambda: layer(x)) >= count_checks(lambda: layer(x[..., :8])) + 6
