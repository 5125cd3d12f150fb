"""Values that rounding, overflow or a hidden NaN would spoil."""

import math
import tracemalloc

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd._capture.compiler import Compiled
from aiograd.autograd import forward_ad
from aiograd.nn import functional as F
from aiograd.optim import _fused


def normal(*shape, seed=0):
    return ag.tensor(np.random.default_rng(seed).standard_normal(shape).astype("f4"))


def close(got, want, tolerance=1e-5):
    got, want = (x.detach().double().numpy() if isinstance(x, ag.Tensor) else x for x in (got, want))
    np.testing.assert_allclose(got, want, tolerance, tolerance, equal_nan=False)


DENSE = ["SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "RMSprop", "Adagrad"]
RULES = [(name, False) for name in DENSE] + [(name, True) for name in ("SGD", "Adagrad", "SparseAdam")]


def step_on(optimizer, table, sparse, size):
    optimizer.zero_grad()
    (F.embedding(ag.tensor([0, 1]), table, sparse=sparse).float() * ag.tensor([[size], [0.0]])).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("name", "sparse"), RULES)
def test_float16_weights_step_as_float32_ones_do(name, sparse, fused, monkeypatch):
    monkeypatch.setattr(_fused, "_programs", {})
    monkeypatch.setattr(Compiled, "compile_later", Compiled.compile if name == "Adam" else lambda self: None)
    runs = []
    for dtype in ag.float16, ag.float32:
        table = ag.ones(3, 1, dtype=dtype, requires_grad=True)
        optimizer = getattr(optim, name)([table], lr=0.01, fused=fused and dtype == ag.float16)
        for size in 300.0, 1.0, 0.0, 40.0, 2.0:
            step_on(optimizer, table, sparse, size)
            optimizer.load_state_dict(optimizer.state_dict())
        assert table.dtype == dtype
        runs.append([table, *optimizer.state[table].values()])
    for half, single in zip(*runs, strict=True):
        close(half, single, 2e-3)


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(("name", "sparse"), [("Adam", False), ("Adagrad", True), ("SparseAdam", True)])
def test_state_kept_in_float16_is_widened(name, sparse, loaded):
    table = ag.ones(3, 1, dtype=ag.float16, requires_grad=True)
    step_on(optimizer := getattr(optim, name)([table]), table, sparse, 1.0)
    optimizer.state[table].update({key: x.half() for key, x in optimizer.state[table].items() if x.ndim})
    if loaded:
        optimizer.load_state_dict(optimizer.state_dict())
    step_on(optimizer, table, sparse, 60_000.0)
    assert all(x.dtype == ag.float32 and x.isfinite().all() for x in optimizer.state[table].values())


def test_lbfgs_searches_with_float16_gradients_whose_squares_overflow():
    weight = ag.tensor([3.0, -2.0], dtype=ag.float16, requires_grad=True)
    optimizer = optim.LBFGS([weight], max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := (weight.float().square() * ag.tensor([200.0, 500.0])).sum()).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        optimizer.load_state_dict(optimizer.state_dict())
    close(weight, [0, 0], 0.01)


def test_centred_rmsprop_survives_a_steady_gradient():
    weight = ag.zeros(50, requires_grad=True)
    optimizer, weight.grad = optim.RMSprop([weight], alpha=0.7, centered=True), normal(50)
    for _ in range(100):
        optimizer.step()
    assert (weight * weight.grad < 0).all() and weight.abs().max() < 3000


@pytest.mark.parametrize("sparse", [False, True])
async def test_float16_gradients_are_clipped_by_a_norm_beyond_float16(sparse):
    table = ag.zeros(2, 8, dtype=ag.float16, requires_grad=True)
    (F.embedding(ag.tensor([0, 1]), table, sparse=sparse).float() * 60_000).sum().backward()
    await optim.SGD([table], lr=1).step_async([table.grad], max_norm=0.004)
    assert nn.utils.clip_grad_norm_([table], 0.004, error_if_nonfinite=True).item() == pytest.approx(240_000)
    close(table.grad.to_dense() * 1000, 1, 2e-3)
    close(table * 1000, -1, 2e-3)


def gradient_of(look_up):
    def scatter(table, index, ones):
        return ag.autograd.grad(look_up(table.requires_grad_(), index).float().sum(), table)[0].to_dense()

    return scatter


SCATTERS = {
    "embedding": gradient_of(lambda x, i: F.embedding(i, x)),
    "sparse": gradient_of(lambda x, i: F.embedding(i, x, sparse=True)),
    "frequency": lambda *args: gradient_of(lambda x, i: F.embedding(i, x, scale_grad_by_freq=True))(*args) * 5000,
    "bag": gradient_of(lambda x, i: F.embedding_bag(i[None], x, mode="sum")),
    "gather": gradient_of(lambda x, i: x.gather(0, i[:, None])),
    "index": gradient_of(lambda x, i: x[i, i]),
    "columns": gradient_of(lambda x, i: x.T[:, i]),
    "take": gradient_of(lambda x, i: x.take(i)),
    "as_strided": gradient_of(lambda x, i: x.as_strided((5000, 2), (0, 1))),
    "index_add": lambda x, i, ones: x.index_add(0, i, ones),
    "index_add_": lambda x, i, ones: x.index_add_(0, i, ones),
    "index_put_": lambda x, i, ones: x.index_put_((i,), ones[0, 0], accumulate=True),
    "scatter_add": lambda x, i, ones: x.scatter_add(0, i[:, None], ones),
    "scatter_add_": lambda x, i, ones: x.scatter_add_(0, i[:, None], ones),
    "scatter_": lambda x, i, ones: x.scatter_(0, i[:, None], 1.0, reduce="add"),
}


@pytest.mark.parametrize("shape", [(2, 2), (100_000, 2), (2, 16)])
@pytest.mark.parametrize("name", SCATTERS)
def test_float16_scatter_adds_count_every_repeat(name, shape):
    table, ones = ag.zeros(shape, dtype=ag.float16), ag.ones(5000, shape[1], dtype=ag.float16)
    total = SCATTERS[name](table, ag.zeros(5000, dtype=ag.int64), ones)
    assert (total.dtype, total[0, 0].item(), total[1:].any().item()) == (ag.float16, 5000, False)


SQUARING = {
    "nanmean": lambda x, y: x.nanmean(),
    "cov": lambda x, y: ag.cov(x.T),
    "corrcoef": lambda x, y: ag.corrcoef(x.T),
    "kl_div": lambda x, y: F.kl_div(x, ag.full_like(x, 0.25), reduction="batchmean"),
    "gaussian_nll": lambda x, y: F.gaussian_nll_loss(x, ag.zeros_like(x), y),
    "cross": lambda x, y: ag.linalg.cross(x, y) / 64,
    "asinh": lambda x, y: x.asinh(),
    "acosh": lambda x, y: x.acosh(),
    "atan": lambda x, y: x.atan(),
    "atan2": ag.atan2,
    "unfold": lambda x, y: x[:, 0].unfold(0, 300, 1),
    "average": lambda x, y: np.average(x, 0, weights=y),
}


@pytest.mark.parametrize("name", SQUARING)
def test_float16_overflows_only_where_the_result_does(name):
    runs = []
    for dtype in ag.float16, ag.float64:
        x, y = ((normal(600, 3, seed=seed) * 20 + 400).half().to(dtype) for seed in range(2))
        result = SQUARING[name](x.requires_grad_(), y)
        assert result.dtype == dtype
        runs.append([result, *ag.autograd.grad(result, x, ag.full_like(result, 100))])
    for half, double in zip(*runs):
        close(half.double() / double.abs().max(), double / double.abs().max(), 2e-3)


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group": lambda x: F.group_norm(x, 1),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "instance": F.instance_norm,
    "var": lambda x: x.var(-1),
    "std": lambda x: x.std(),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_constant_has_no_spread(name):
    assert not NORMS[name](ag.full((2, 3, 768), 1000.1)).any()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["layer", "group", "batch", "instance"])
def test_a_norm_is_exact_far_from_zero(name, create_graph):
    runs = []
    for dtype in ag.float32, ag.float64:
        y = NORMS[name](x := (normal(2, 3, 50) + 1e5).to(dtype).requires_grad_())
        runs.append([y, *ag.autograd.grad(y, x, normal(2, 3, 50, seed=1).to(dtype), create_graph=create_graph)])
    for single, double in zip(*runs):
        close(single, double)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dropout_p", [0, 0.2])
@pytest.mark.parametrize("masks", [dict(is_causal=True), dict(attn_mask=ag.ones(5, 5).tril().bool())])
@pytest.mark.parametrize(("role", "poison"), [(1, math.nan), (2, math.nan), (1, math.inf), (2, -math.inf)])
def test_what_a_mask_hides_stays_hidden(role, poison, masks, dropout_p, create_graph):
    runs = []
    for last in 0.5, poison:
        inputs = [normal(2, 5, 3, seed=seed) for seed in range(3)]
        inputs[role][:, -1] = last
        ag.manual_seed(0)
        y = F.scaled_dot_product_attention(*[x.requires_grad_() for x in inputs], dropout_p=dropout_p, **masks)
        grads = ag.autograd.grad(y[:, :-1].sum(), inputs, create_graph=create_graph)
        runs.append([y[:, :-1], *grads])
    assert dropout_p or math.isinf(poison) or not y[:, -1].isfinite().any()
    for clean, poisoned in zip(*runs):
        close(poisoned, clean)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_nan_in_the_future_spoils_no_earlier_gradient_or_tangent(need_weights):
    layer, runs = nn.MultiheadAttention(4, 2), []

    def attend(x):
        return layer(x, x, x, need_weights=need_weights, is_causal=True)[0][:-1]

    for last in 0.5, math.nan:
        x = normal(4, 4)
        x[-1] = last
        tangent = ag.func.jvp(attend, (x,), (normal(4, 4, seed=1),))[1]
        runs.append([tangent, *ag.autograd.grad(attend(x.requires_grad_()).sum(), x)])
    for clean, poisoned in zip(*runs):
        close(poisoned, clean)


def test_left_padding_gives_finite_gradients_with_the_weights_too():
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True), normal(2, 3, 4)
    masks = dict(key_padding_mask=ag.tensor([[False, False, False], [True, False, False]]), is_causal=True)
    (y, weights), (plain, _) = (layer(x, x, x, need_weights=flag, **masks) for flag in (True, False))
    close(*(ag.autograd.grad(each.sum(), layer.in_proj_weight)[0] for each in (y, plain)))
    close(weights.sum(-1), [[1, 1, 1], [0, 1, 1]])


def test_the_tangent_of_a_padding_row_is_looked_up():
    index, tangent = ag.tensor([0, 1, 1]), normal(2, 3)
    with forward_ad.dual_level():
        rows = F.embedding(index, forward_ad.make_dual(ag.ones(2, 3), tangent), 0, scale_grad_by_freq=True)
        close(forward_ad.unpack_dual(rows).tangent, tangent[index])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_cdist_in_tiles_is_the_norm_of_the_differences(p, create_graph):
    points = a, b = [x.double().requires_grad_() for x in (normal(2, 50, 30), normal(45, 30))]
    got = ag.cdist(a, b, p, "donot_use_mm_for_euclid_dist")
    want, g = (a[:, :, None] - b).norm(p, -1), normal(2, 50, 45).double()
    close(got, want)
    for pair in zip(ag.autograd.grad(got, points, g, create_graph=create_graph), ag.autograd.grad(want, points, g)):
        close(*pair)


def test_cdist_never_holds_all_differences():
    x = normal(200, 200).requires_grad_()
    tracemalloc.start()
    try:
        ag.cdist(x, x, 1).sum().backward()
        assert tracemalloc.get_traced_memory()[1] < 200**3
    finally:
        tracemalloc.stop()


def test_random_with_an_open_end_starts_at_the_first_argument():
    ag.manual_seed(0)
    x = ag.zeros(3000, dtype=ag.int8)
    assert [(int(x.random_(*ends).min()), int(x.max())) for ends in [(5, None), (5,), ()]] == [
        (5, 127),
        (0, 4),
        (0, 127),
    ]


def test_the_cube_root_is_infinitely_steep_at_zero():
    np.cbrt(x := ag.tensor([0.0, -0.0, -8.0], requires_grad=True)).sum().backward()
    assert x.grad.tolist() == pytest.approx([math.inf, math.inf, 1 / 12])
