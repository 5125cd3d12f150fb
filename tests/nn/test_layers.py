"""Each layer against its formula in NumPy, or against the function that it wraps."""

import asyncio
import contextlib
import math
import pickle

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn
from aiograd._values.interrupt import Watch, watching
from aiograd._values.mode import changed_mode
from aiograd.nn import functional as F


@pytest.fixture(autouse=True)
def seeded():
    ag.manual_seed(0)


def close(actual, expected):
    expected = expected.detach().numpy() if isinstance(expected, ag.Tensor) else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.detach().numpy(), expected, rtol=1e-4, atol=1e-5)


def scrambled(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    return layer


def arrays(layer):
    return {key: value.numpy() for key, value in layer.state_dict().items()}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Linear(4, 2), lambda m, x: x @ m.weight.T + m.bias),
        (nn.Identity(4), lambda m, x: x),
        (nn.Flatten(), lambda m, x: x.reshape(2, 64)),
        (nn.Unflatten(1, (2, 2)), lambda m, x: x.reshape(2, 2, 2, 4, 4)),
        (nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2), lambda m, x: F.conv2d(x, m.weight, m.bias, 2, 1, 1, 2)),
        (
            nn.Conv2d(4, 2, (2, 3), padding="same", padding_mode="circular"),
            lambda m, x: F.conv2d(F.pad(x, (1, 1, 0, 1), "circular"), m.weight, m.bias),
        ),
        (nn.MaxPool2d(2), lambda m, x: x.reshape(2, 4, 2, 2, 2, 2).amax((3, 5))),
        (nn.AvgPool2d(2, divisor_override=1), lambda m, x: x.reshape(2, 4, 2, 2, 2, 2).sum((3, 5))),
        (nn.AdaptiveAvgPool2d(1), lambda m, x: x.mean((2, 3), keepdim=True)),
        (nn.LayerNorm((4, 4), 0.5), lambda m, x: F.layer_norm(x, (4, 4), m.weight, m.bias, 0.5)),
        (nn.RMSNorm(4, 0.5), lambda m, x: x / ((x * x).mean(-1, keepdim=True) + 0.5).sqrt() * m.weight),
        (nn.GroupNorm(2, 4, 0.5), lambda m, x: F.group_norm(x, 2, m.weight, m.bias, 0.5)),
        (nn.InstanceNorm2d(4, affine=True), lambda m, x: F.group_norm(x, 4, m.weight, m.bias)),
        (nn.InstanceNorm3d(2), lambda m, x: F.layer_norm(x, (4, 4, 4))),
        (nn.Conv3d(2, 3, 2, padding=1), lambda m, x: F.conv3d(x, m.weight, m.bias, 1, 1)),
        (nn.ConvTranspose2d(4, 2, 3, 2, 0, 1, 2), lambda m, x: F.conv_transpose2d(x, m.weight, m.bias, 2, 0, 1, 2)),
        (nn.UpsamplingNearest2d(scale_factor=2), lambda m, x: x.repeat_interleave(2, 2).repeat_interleave(2, 3)),
        (nn.UpsamplingBilinear2d(2), lambda m, x: x[..., ::3, ::3]),
        (nn.Sequential(nn.Unfold(2, stride=2), nn.Fold(4, 2, stride=2)), lambda m, x: x),
        (nn.PReLU(4), lambda m, x: ag.where(x > 0, x, x * m.weight[:, None, None])),
        (nn.ReLU(), lambda m, x: x * (x > 0)),
        (nn.LeakyReLU(0.5), lambda m, x: ag.maximum(x, x / 2)),
        (nn.Sigmoid(), lambda m, x: sigmoid(x)),
        (nn.Hardtanh(0, 0.5), lambda m, x: x.clamp(0, 0.5)),
        (nn.Softplus(2), lambda m, x: (2 * x).exp().log1p() / 2),
        (nn.GELU("tanh"), lambda m, x: F.gelu(x, approximate="tanh")),
        (nn.GLU(1), lambda m, x: x[:, :2] * sigmoid(x[:, 2:])),
        (nn.Softmax(2), lambda m, x: x.exp() / x.exp().sum(2, keepdim=True)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_layers_of_one_input(layer, expected):
    x = ag.randn(2, 4, 4, 4)
    close(pickle.loads(pickle.dumps(scrambled(layer)))(x), expected(layer, x))


def test_losses_pass_on_their_settings_and_keep_weights_as_buffers():
    loss = nn.CrossEntropyLoss(ag.tensor([1.0, 3.0]), ignore_index=7, reduction="sum").double()
    close(loss(ag.zeros(3, 2, dtype=ag.float64), ag.tensor([0, 1, 7])), 4 * math.log(2))
    assert (list(loss.state_dict()), loss.weight.dtype) == (["weight"], ag.float64)
    close(nn.BCEWithLogitsLoss(pos_weight=ag.tensor([3.0]))(ag.zeros(1), ag.ones(1)), 3 * math.log(2))
    loss = nn.HuberLoss(delta=2)
    loss.reduction = "none"
    close(loss(ag.tensor([1.0, 5.0]), ag.zeros(2)), [0.5, 8])


def test_a_frozen_table_may_hold_integers():
    assert nn.Embedding.from_pretrained(ag.tensor([[1, 2], [3, 4]]))(ag.tensor([1])).tolist() == [[3, 4]]


def test_a_setting_may_be_replaced_by_a_parameter():
    clamp = nn.Hardtanh()
    clamp.max_val = nn.Parameter(ag.tensor(0.5), requires_grad=False)
    assert clamp(ag.ones(1)).item() == 0.5


def test_the_padding_row_of_an_embedding_is_zero_and_stays_so():
    table = nn.Embedding(3, 2, padding_idx=-1)
    table(ag.tensor([0, 2, 0])).sum().backward()
    assert (table.weight[2].tolist(), table.weight.grad.tolist()) == ([0, 0], [[2, 2], [0, 0], [0, 0]])
    frozen = nn.Embedding.from_pretrained(ag.ones(3, 2), padding_idx=0)
    assert (frozen(ag.tensor(0)).tolist(), frozen.weight.requires_grad) == ([1, 1], False)


def test_dropout_acts_only_while_training():
    dropout, x = nn.Dropout(0.75), ag.ones(200)
    assert set(dropout(x).tolist()) == {0, 4}
    assert set(dropout.eval()(x).tolist()) == {1}


@pytest.mark.parametrize(("momentum", "mean", "variance"), [(0.5, 4.5, 4.75), (None, 5, 5)])
def test_batch_norm_keeps_running_statistics_and_uses_them_after_eval(momentum, mean, variance):
    norm = nn.BatchNorm1d(1, eps=1e-12, momentum=momentum)
    outputs = [norm(ag.tensor(batch)) for batch in ([[1.0], [3.0]], [[6.0], [10.0]])]
    close(outputs[1], [[-1], [1]])
    outputs[0].sum().backward()  # a later batch does not spoil an earlier one's graph
    close(norm.eval()(ag.zeros(1, 1)), [[-mean / math.sqrt(variance)]])
    state = norm.state_dict()
    assert state.pop("num_batches_tracked").item() == 2
    assert nn.BatchNorm1d(1).load_state_dict(state) == ([], [])


def test_batch_norm_without_running_statistics_always_uses_the_batch():
    norm = nn.BatchNorm2d(1, affine=False, track_running_stats=False).eval()
    close(norm(ag.tensor([[[[2.0, 4.0]]]])), [[[[-1, 1]]]])
    assert not norm.state_dict()


def test_instance_norm_keeps_the_mean_of_its_samples_statistics_but_not_of_a_poisoned_batch():
    norm = nn.InstanceNorm1d(1, eps=0, momentum=0.5, track_running_stats=True)
    close(norm(ag.tensor([[[1.0, 3]], [[6, 10]]])), [[[-1, 1]]] * 2)
    norm(ag.tensor([[[1.0, 3]], [[6, math.inf]]]))
    assert (norm.running_mean.item(), norm.running_var.item()) == (2.5, 3)
    close(norm.eval()(ag.zeros(1, 1)), [[-2.5 / math.sqrt(3)]])


async def test_instance_norm_counts_each_of_concurrent_batches_once_and_none_of_a_failed_transaction():
    norm = nn.InstanceNorm1d(1, momentum=0.125, affine=True, track_running_stats=True)
    optimizer = ag.optim.SGD(norm.parameters(), 0.1)

    async def request(fails):
        async with ag.optim.transaction(optimizer):
            await (await ag.offload(norm, ag.ones(2, 1, 3))).sum().backward_async()
            if fails:
                raise KeyError

    plain = [ag.offload(norm, ag.ones(2, 1, 3)) for _ in range(4)]
    await asyncio.gather(*map(request, [False, True] * 5), *plain, return_exceptions=True)
    close(ag.cat([1 - norm.running_mean, norm.running_var]), [0.875**9] * 2)


def test_a_size_that_a_stride_has_lost_can_be_asked_for():
    x, layer = ag.randn(1, 1, 8), nn.ConvTranspose1d(1, 1, 3, 2)
    pooled, indices = nn.MaxPool1d(3, 2, return_indices=True)(x)
    close(layer(pooled, output_size=x.shape)[..., :7], layer(pooled))
    restored = nn.MaxUnpool1d(3, 2)(pooled, indices, x.shape)
    close(restored, x * (ag.arange(8)[:, None] == indices[0]).any(1))
    with pytest.raises(ValueError, match=r"from \(7,\) to \(8,\)"):
        layer(pooled, [9])


def attention_by_hand(w, query, key, hidden):
    """Two heads of width 2, for one sequence."""
    parts = zip((query, key, key), np.split(w["in_proj_weight"], 3), np.split(w["in_proj_bias"], 3))
    q, k, v = ((x @ weight.T + bias).reshape(-1, 2, 2) for x, weight, bias in parts)
    scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / math.sqrt(2)) * ~hidden
    weights = scores / scores.sum(-1, keepdims=True)
    mixed = np.einsum("hqk,khd->qhd", weights, v).reshape(-1, 4)
    return mixed @ w["out_proj.weight"].T + w["out_proj.bias"], weights.mean(0)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_with_both_masks(batch_first, need_weights):
    layer = scrambled(nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=batch_first)).eval()
    query, key = ag.randn(2, 3, 4), ag.randn(2, 5, 4)
    padding, pairs = ag.tensor([[False] * 5, [False, True, False, False, True]]), ag.ones(3, 5).triu(3).bool()
    q, k = (x if batch_first else x.transpose(0, 1) for x in (query, key))
    output, weights = layer(q, k, k, padding, need_weights, pairs)
    expected = attention_by_hand(arrays(layer), query[1].numpy(), key[1].numpy(), (pairs | padding[1]).numpy())
    close(output[1] if batch_first else output[:, 1], expected[0])
    close(layer(query[1], key[1], key[1], padding[1], need_weights, pairs)[0], expected[0])
    if need_weights:
        close(weights[1], expected[1])
    else:
        assert weights is None


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_causal_encoder_is_its_layers_in_turn(norm_first):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, norm_first=norm_first), 2, nn.LayerNorm(4))
    x = expected = ag.randn(3, 4)
    for layer in scrambled(encoder).eval().layers:
        h = (layer.norm1(expected) if norm_first else expected).detach().numpy()
        expected = (
            expected + ag.tensor(attention_by_hand(arrays(layer.self_attn), h, h, ~np.tri(3, dtype=bool))[0]).float()
        )
        expected = expected if norm_first else layer.norm1(expected)
        expected = expected + layer.linear2(layer.linear1(layer.norm2(expected) if norm_first else expected).relu())
        expected = expected if norm_first else layer.norm2(expected)
    close(encoder(x, is_causal=True), encoder.norm(expected))
    assert len(list(encoder.parameters())) == 2 * 12 + 2


def test_cells_follow_their_equations():
    x, h, c = ag.randn(2, 3), ag.randn(2, 4), ag.randn(2, 4)
    lstm, gru = nn.LSTMCell(3, 4), nn.GRUCell(3, 4)

    def shares(w, count):
        return [np.split(v.numpy() @ w[f"weight_{n}"].T + w[f"bias_{n}"], count, 1) for v, n in ((x, "ih"), (h, "hh"))]

    i, f, g, o = np.add(*shares(arrays(lstm), 4))
    cell = sigmoid(f) * c.numpy() + sigmoid(i) * np.tanh(g)
    close(ag.stack(lstm(x, (h, c))), [sigmoid(o) * np.tanh(cell), cell])
    (xr, xz, xn), (hr, hz, hn) = shares(arrays(gru), 3)
    z = sigmoid(xz + hz)
    close(gru(x, h), (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h.numpy())
    for name, function in (("tanh", np.tanh), ("relu", lambda total: np.maximum(total, 0))):
        plain = nn.RNNCell(3, 4, nonlinearity=name)
        close(plain(x, h), function(np.add(*shares(arrays(plain), 1))[0]))


@pytest.mark.parametrize(("kind", "cell_kind"), [(nn.LSTM, nn.LSTMCell), (nn.GRU, nn.GRUCell), (nn.RNN, nn.RNNCell)])
def test_a_stack_is_its_cells_run_both_ways(kind, cell_kind):
    def hidden(state):
        return state[0] if kind is nn.LSTM else state

    stack = kind(3, 4, 2, batch_first=True, dropout=0.5, bidirectional=True).eval()
    x = expected = ag.randn(2, 5, 3)
    weights, ends = stack.state_dict(), []
    for layer in range(2):
        directions = []
        for suffix, times in ((f"_l{layer}", range(5)), (f"_l{layer}_reverse", range(4, -1, -1))):
            cell, state, outputs = cell_kind(expected.shape[2], 4), None, {}
            cell.load_state_dict({key: weights[key + suffix] for key in cell.state_dict()})
            for time in times:
                state = cell(expected[:, time], state)
                outputs[time] = hidden(state)
            ends.append(hidden(state))
            directions.append(ag.stack([outputs[time] for time in range(5)], 1))
        expected = ag.cat(directions, 2)
    output, state = stack(x)
    close(output, expected)
    close(hidden(state), ag.stack(ends))
    close(stack(x[1])[0], expected[1])
    assert not ag.allclose(stack.train()(x)[0], expected)


def test_a_sequence_can_be_fed_in_two_parts():
    lstm, x = nn.LSTM(3, 4, 2, proj_size=2), ag.randn(5, 2, 3)
    close(lstm(x[2:], lstm(x[:2])[1])[0], lstm(x)[0][2:])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.Linear(2, 2, biass=False), TypeError, "Linear: unexpected keyword 'biass'"),
        (lambda: nn.Dropout(1.5), ValueError, "1.5"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), AssertionError, "3 rows"),
        (lambda: nn.Embedding(3, 2, _weight=ag.ones(2, 3)), AssertionError, r"\(3, 2\), got \(2, 3\)"),
        (lambda: nn.Embedding.from_pretrained(ag.ones(3, 2), padding=0), TypeError, "keyword 'padding'"),
        (lambda: nn.Embedding.from_pretrained(ag.ones(3, 2).long(), freeze=False), RuntimeError, "floating point"),
        (lambda: nn.Conv1d(3, 4, 1, groups=2), ValueError, "groups=2"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), ValueError, "stride 1"),
        (lambda: nn.Conv2d(1, 1, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda: nn.GroupNorm(2, 3), ValueError, "divide"),
        (lambda: nn.BatchNorm2d(3)(ag.ones(2, 3)), ValueError, "4 dimensions"),
        (lambda: nn.MultiheadAttention(4, 3), AssertionError, "divide"),
        (lambda: nn.MultiheadAttention(4, 2)(*[ag.ones(3, 5)] * 3), AssertionError, "widths 4"),
        (lambda: nn.MultiheadAttention(4, 2)(*[ag.ones(3, 4)] * 3, ag.ones(3).long()), AssertionError, "bool"),
        (lambda: nn.MultiheadAttention(4, 2)(*[ag.ones(3, 4)] * 3, attn_mask=ag.ones(1, 3)), RuntimeError, r"\(3, 3\)"),
        (lambda: nn.RNN(3, 4, 1, "gelu"), ValueError, "RNN: nonlinearity.*gelu"),
        (lambda: nn.GRU(3, 4, proj_size=2), ValueError, "LSTM"),
        (lambda: nn.GRU(3, 4)(ag.ones(5, 2, 4)), RuntimeError, "input_size=3"),
        (lambda: nn.GRU(3, 4)(ag.ones(0, 2, 3)), RuntimeError, "empty"),
        (lambda: nn.LSTM(3, 4)(ag.ones(5, 2, 3), ag.ones(1, 2, 4)), RuntimeError, r"\(1, 2, 4\) and \(1, 2, 4\)"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_batch_norm_does_not_record_a_batch_whose_statistics_are_not_finite(bad):
    norm = nn.BatchNorm1d(2, momentum=None)
    for first in (1.0, bad, 5.0):
        norm(ag.tensor([[first, 0.0], [3.0, 2.0]]))
    assert [each.tolist() for each in norm.buffers()] == [[3, 1], [2, 2], 2]


def test_a_cancel_never_splits_batch_norms_statistics():
    class StopsAfter:
        def __init__(self, checks):
            self.checks = checks

        @property
        def stopped(self):
            self.checks -= 1
            return self.checks < 0

    outcomes = set()
    for checks in range(30):
        norm = nn.BatchNorm1d(1, momentum=0.5)
        with watching(Watch(StopsAfter(checks), None)), changed_mode(watched=True), contextlib.suppress(ag.Cancelled):
            norm(x := ag.tensor([[1.0], [3.0]])), x + 1
        outcomes.add(tuple(each.item() for each in norm.buffers()))
    assert outcomes == {(0, 1, 0), (1, 1.5, 1)}


@pytest.mark.parametrize("kind", [nn.ZeroPad1d, nn.ReflectionPad1d, nn.ReplicationPad1d, nn.CircularPad1d])
def test_one_amount_of_padding_may_be_a_numpy_integer(kind):
    layer, x = kind(np.int64(1)), ag.tensor([[1.0, 2.0, 3.0]])
    assert layer.padding == (1, 1) and layer(x).equal(kind(1)(x))


@pytest.mark.parametrize("name", ["TransformerEncoder", "TransformerEncoderLayer"])
def test_pickles_find_the_encoder_in_its_former_module(name):
    assert pickle.loads(f"caiograd.nn._attention\n{name}\n.".encode()) is getattr(nn, name)
