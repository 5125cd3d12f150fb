"""Nesting, trees, writes, randomness and refusals."""

import asyncio
import collections
import functools
import itertools

import pytest

import aiograd as ag
from aiograd import func, nn, optim
from tests.capture.conftest import ready
from tests.helpers import calling, leaf

F = nn.functional
pytestmark = pytest.mark.one_loop


def double(*shape):
    return ag.randn(shape, dtype=ag.float64)


def close(found, expected):
    assert found.shape == expected.shape and ag.allclose(found, expected, atol=1e-9), (found, expected)


def curved(x):
    return (x.sin() * x.softmax(0) * x.flip(0)).cumsum(0)


def test_jacobians_nest_in_any_order_and_under_vmap():
    xs, by_passes = double(2, 3), curved
    for _ in range(3):
        by_passes = functools.partial(ag.autograd.functional.jacobian, by_passes, create_graph=True)
    expected = ag.stack([by_passes(x) for x in xs])
    for first, second, third in itertools.product([func.jacrev, func.jacfwd], repeat=3):
        close(ag.vmap(third(second(first(curved))))(xs), expected)


def test_an_inner_derivative_is_not_confused_with_an_outer_one():
    one = ag.tensor(1.0)
    assert func.grad(lambda x: x * func.grad(lambda y: x + y)(one))(one).item() == 1
    assert func.jvp(lambda x: x * func.jvp(lambda y: x * y, (one,), (one,))[1], (one,), (one,))[1].item() == 2
    close(
        ag.vmap(lambda x: ag.vmap(lambda y: x * y)(ag.arange(3.0)))(ag.arange(2.0)),
        ag.outer(ag.arange(2.0), ag.arange(3.0)),
    )


def test_the_gradient_of_a_vmap_and_of_a_gradient_reaches_the_graph():
    w, xs = double(3).requires_grad_(), double(4, 3)
    close(func.grad(lambda w: ag.vmap(lambda x: (x @ w).sin())(xs).sum())(w), ((xs @ w).cos() @ xs).detach())
    ag.vmap(func.grad(lambda x: (x * w).square().sum()))(xs).sum().backward()
    close(w.grad, 4 * w.detach() * xs.sum(0))


async def test_a_result_can_be_awaited_and_a_call_offloaded():
    w = leaf(1, 2)
    await (await ag.offload(ag.vmap(lambda x: x @ w), ag.ones(3, 2, dtype=ag.float64))).sum().backward_async()
    assert w.grad.tolist() == [3, 3]


def test_per_example_gradients_can_be_captured():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 3))

    def per_example(weights, xs):
        loss = func.grad(lambda weights, x: func.functional_call(model, weights, x[None]).square().sum())
        return ag.vmap(loss, (None, 0), randomness="different")(weights, xs)

    weights = {name: each.detach() for name, each in model.named_parameters()}
    fast, xs, found = ready(per_example, weights, ag.randn(4, 1, 6, 6)), ag.randn(4, 1, 6, 6), []
    for function in fast, per_example:
        ag.manual_seed(0)
        found.append(function(weights, xs).values())
    assert all(ag.allclose(*pair, atol=1e-5) for pair in zip(*found)) and fast.statistics().replays == 1


def test_trees_dimensions_and_chunks():
    def function(given, scale, *, shift):
        return {"sum": given["a"] + given["b"][0] * scale + shift, "same": shift, "name": "text"}

    a, b, shift = double(3, 5), double(5, 3), double(3)
    for chunk_size in None, 2:
        mapped = ag.vmap(
            function, ({"a": 1, "b": [0]}, None), {"sum": -1, "same": None, "name": None}, chunk_size=chunk_size
        )
        result = mapped({"a": a, "b": [b]}, 2, shift=shift)
        close(result["sum"], a + 2 * b.T + shift[:, None])
        assert result["same"] is shift and result["name"] == "text"


def test_aux_argnums_and_unused_arguments():
    def function(pair, unused, n):
        return (pair[0] * pair[1] ** n).sum(), {"first": pair[0] * 2, "n": n}

    x, y = double(2), double(2)
    (unused, (by_x, by_y)), (value, aux) = func.grad_and_value(function, (1, 0), has_aux=True)((x, y), double(3), 2)
    close(by_x, y**2), close(by_y, 2 * x * y), close(value, (x * y**2).sum()), close(aux["first"], 2 * x)
    assert unused.tolist() == [0] * 3 and aux["n"] == 2


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_the_blocks_of_a_jacobian(transform):
    x, y = double(2), double()
    jacobian, aux = transform(lambda x, y: ({"p": x * y, "q": x.sum()}, x + 1), (0, 1), has_aux=True)(x, y)
    close(jacobian["p"][0], ag.eye(2, dtype=ag.float64) * y), close(jacobian["p"][1], x), close(aux, x + 1)
    assert jacobian["q"][0].tolist() == [1, 1] and jacobian["q"][1].tolist() == 0
    assert transform(ag.sin)(ag.zeros(0)).shape == (0, 0)


def test_no_grad_binds_inside_and_not_outside():
    def function(x):
        with ag.no_grad():
            constant = x * x
        return constant * x + x * x

    x = ag.tensor(3.0, requires_grad=True)
    with ag.no_grad():
        slope = func.grad(function)(x)
    assert slope.item() == 15 and not slope.requires_grad and func.grad(function)(x).requires_grad


def filling(x):
    out = ag.zeros(2, 3, dtype=x.dtype)
    earlier = out[:, 0]
    out[0] = x.sin()
    out[1, 1:] += x[:2] * earlier[0].clone()
    with ag.no_grad():
        out.clamp_(max=0.9)
    F.relu(out.T[2], inplace=True)
    return out.sum(0) * earlier.sum()


def test_writes_reach_every_view():
    xs = double(4, 3)
    close(ag.vmap(filling)(xs), ag.stack([*map(filling, xs)]))
    close(ag.vmap(func.jacrev(filling))(xs), ag.stack([ag.autograd.functional.jacobian(filling, x) for x in xs]))


def test_a_write_to_an_argument_of_vmap_reaches_the_caller():
    xs = ag.zeros(2, 3)
    ag.vmap(lambda x: x[1:].add_(1).sum(), 1)(xs)
    assert xs.tolist() == [[0] * 3, [1] * 3]


def test_randomness():
    def noise(kind, **options):
        return ag.vmap(lambda x: F.dropout(x) + ag.rand(()), randomness=kind, **options)(ag.ones(4, 50))

    assert len({*map(tuple, noise("different").tolist())}) == 4
    assert len({*map(tuple, noise("same", chunk_size=3).tolist())}) == 1
    with pytest.raises(RuntimeError, match="randomness='different'"):
        noise("error")


class Cube(ag.autograd.Function):
    forward = staticmethod(lambda x: ag.from_numpy(x.detach().numpy() ** 3))
    backward = staticmethod(lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2)
    jvp = backward

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)


def test_a_function_works_under_each_transform():
    class Batched(Cube):
        vmap = staticmethod(lambda info, in_dims, x: (Cube.apply(x.T), 1))

    xs = double(2, 3)
    for cube in Cube.apply, Batched.apply:
        close(ag.vmap(func.hessian(lambda x, cube=cube: cube(x).sum()))(xs), ag.diag_embed(6 * xs))


def test_a_custom_op_is_looped_over():
    doubled = ag.library.custom_op(lambda x: x * len(x))
    assert ag.vmap(doubled)(ag.ones(3, 2)).tolist() == [[2, 2]] * 3


OUTSIDE = ag.zeros(2)
REFUSED = {
    "backward": lambda: ag.vmap(lambda x: leaf(1).sum().backward() or x)(ag.ones(2)),
    "func.grad or vjp": lambda: ag.vmap(lambda x: ag.autograd.grad(x * 2, x))(ag.ones(2, requires_grad=True)),
    "another value for each example": lambda: ag.vmap(lambda x: x if x > 0 else -x)(ag.ones(2)),
    "from outside": lambda: ag.vmap(OUTSIDE.add_)(ag.ones(3, 2)),
    "For batch norm": lambda: ag.vmap(nn.BatchNorm1d(2))(ag.randn(3, 4, 2)),
    "differs between examples": lambda: ag.vmap(ag.nonzero)(ag.ones(2, 2).tril()),
    "one size": lambda: ag.vmap(ag.add)(ag.ones(2), ag.ones(3)),
    "no such dimension": lambda: ag.vmap(ag.add)(ag.ones(2), 1),
    "nest both alike": lambda: ag.vmap(ag.add, (0,))(ag.ones(2), ag.ones(2)),
    "out_dims has None": lambda: ag.vmap(ag.sin, out_dims=None)(ag.ones(2)),
    "one 0-d tensor": lambda: func.grad(ag.sin)(ag.ones(2)),
    "floating point": lambda: func.grad(ag.sum)(ag.tensor([1])),
    "argnums=2": lambda: func.grad(ag.sum, 2)(ag.ones(1)),
    "differentiates by": lambda: func.grad(lambda x: x.mul_(2).sum())(ag.ones(1)),
    "tangents of shapes": lambda: func.jvp(ag.sin, (ag.ones(2),), (ag.ones(3),)),
    "setup_context": lambda: func.grad(lambda x: calling(tuple, x))(ag.ones(())),
    "inputs are tensors": lambda: ag.vmap(lambda x: ag.autograd.functional.jacobian(ag.sin, x))(ag.ones(2)),
    "outputs are tensors": lambda: func.grad(lambda x: ag.autograd.functional.jacobian(x.mul, OUTSIDE))(ag.ones(2)),
    "an array would lose": lambda: func.jacfwd(lambda x: ag.tensor(x.numpy()))(ag.ones(2)),
    "has no node": lambda: func.grad(lambda x: x.register_hook(print))(ag.ones(2)),
    "is async": lambda: ag.vmap(lambda x: asyncio.sleep(0))(ag.ones(2)),
}


@pytest.mark.parametrize(("message", "call"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_says_why(message, call):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        call()
    assert OUTSIDE.tolist() == [0, 0]


def filled_in(x):
    result = ag.zeros(2, 3, dtype=x.dtype)
    result[1] = x * x
    return result


def test_inference_mode_loses_neither_derivatives_nor_writes():
    xs = double(2, 3)
    values, jacobians = ag.stack([*map(filled_in, xs)]), ag.vmap(func.jacrev(filled_in))(xs)
    close(ag.vmap(ag.inference_mode()(filled_in))(xs), values)
    with ag.inference_mode():
        close(ag.vmap(filled_in)(xs), values)
        close(func.grad(lambda x: filled_in(x).sum())(xs[0] + 0), 2 * xs[0])
        close(func.grad(ag.dot)(xs[0], xs[1] + 0), xs[1])
        for transform in func.jacrev, func.jacfwd:
            close(ag.vmap(transform(filled_in))(xs), jacobians)


def scales_a_constant(x):
    result = ag.full((3,), 2.0, dtype=x.dtype)
    result *= x
    return result.mul_(x)


def writes_through_detach(x):
    y = x * 2
    y.detach()[1:].mul_(5)
    return y * y


def writes_behind_detach(x):
    y = x * 2
    kept = y.detach().detach()
    y.mul_(5)
    return kept * x


def adds_to_a_detached(x):
    y = x * 2
    total = y.detach()
    total += x.sin()
    return total * y


def detaches_in_place(x):
    return (x * 2).detach_() * x


def indexes_by_value(x):
    result, table = x * 1, ag.outer(x, x)
    result[x.argmin()] = 3
    return result * x[x.argmax()] + table[:, x.argmin()] + table[ag.tensor([2, 0, 1]), x.argmax()]


@pytest.mark.parametrize(
    "function",
    [
        scales_a_constant,
        writes_through_detach,
        writes_behind_detach,
        adds_to_a_detached,
        detaches_in_place,
        indexes_by_value,
    ],
)
def test_a_program_means_the_same_under_each_transform(function):
    xs = double(4, 3)
    jacobians = ag.stack([ag.autograd.functional.jacobian(function, x) for x in xs])
    close(ag.vmap(function)(xs), ag.stack([*map(function, xs)]))
    for transform in func.jacrev, func.jacfwd:
        close(transform(function)(xs[0]), jacobians[0])
        close(ag.vmap(transform(function))(xs), jacobians)
    close(func.grad(lambda xs: ag.vmap(function)(xs).sum())(xs), jacobians.sum(1))


def test_a_write_under_no_grad_keeps_the_history_of_a_batch():
    def shifted(x):
        y = x * 2
        with ag.no_grad():
            y.add_(1)
        return y

    xs = double(2, 3).requires_grad_()
    close(ag.autograd.grad(ag.vmap(shifted)(xs).sum(), xs)[0], ag.full_like(xs, 2))


def test_an_integer_apart_from_an_index_tensor_does_not_move_dimensions():
    with pytest.raises(RuntimeError, match="another value for each example"):
        ag.vmap(lambda at: ag.ones(2, 3, 4)[at, :, ag.tensor([0, 1])])(ag.tensor([0, 1]))


def test_a_batch_may_be_empty():
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.LayerNorm(2), nn.Flatten(0), nn.Linear(4, 3))
    weights, xs, labels = dict(model.named_parameters()), ag.ones(0, 1, 3), ag.ones(0, dtype=ag.int64)
    gradient = func.grad(lambda w, x, y: F.cross_entropy(F.dropout(func.functional_call(model, w, x)), y))
    for name, each in ag.vmap(gradient, (None, 0, 0), randomness="different")(weights, xs, labels).items():
        assert each.shape == (0, *weights[name].shape)
    ag.vmap(model)(xs).sum().backward()
    assert not any(each.grad.any() for each in weights.values())


def test_a_stand_in_can_be_looked_at():
    seen = []
    ag.vmap(func.grad(lambda x: seen.extend([x.requires_grad, x.detach().requires_grad, repr(x)]) or x))(ag.arange(2.0))
    assert seen[:2] == [True, False] and "[0., 1.]" in seen[2]


def test_what_a_hook_keeps_of_an_inner_transform_belongs_to_the_outer_one():
    def kept(x):
        seen = []
        func.grad(lambda x: seen.append(x * x) or x.sum())(x)
        return seen[0]

    xs = double(2, 3).requires_grad_()
    close(ag.vmap(kept)(xs), xs * xs)
    close(ag.autograd.grad(kept(xs).sum(), xs)[0], 2 * xs)


def test_a_defaultdict_is_a_tree():
    found = ag.vmap(lambda tree: tree)(collections.defaultdict(list, x=ag.ones(2)))
    assert found["x"].tolist() == [1, 1] and found["other"] == []


def test_an_example_that_escapes_cannot_be_used():
    kept = []
    ag.vmap(lambda x: kept.append(x) or x)(ag.ones(2))
    with pytest.raises(RuntimeError, match="has ended"):
        kept[0] + 1


async def test_a_pull_back_keeps_the_weights_of_its_call_and_sees_writes():
    w, x = nn.Parameter(ag.tensor([2.0])), ag.tensor([3.0])
    _, pull = func.vjp(lambda x: x * x * w, x)
    await optim.SGD([w], lr=1).step_async([ag.ones(1)])
    assert pull(ag.ones(1))[0].item() == 12
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        pull(ag.ones(1))


async def test_tenants_run_their_own_weights_through_one_model_at_once():
    class Waiting(nn.Linear):
        async def forward(self, x):
            await everyone.wait()
            return super().forward(x) + sum(each.sum() for each in self.parameters())

    model, everyone = Waiting(1, 1, bias=False), asyncio.Barrier(4)
    calls = [func.functional_call(model, {"weight": ag.full((1, 1), n)}, ag.ones(1)) for n in (1.0, 2.0, 3.0)]
    results = await asyncio.gather(*calls, model(ag.ones(1)))
    assert [each.item() for each in results] == [2, 4, 6, 2 * model.weight.item()]


def test_ties_names_and_assignments():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = nn.ParameterList([nn.Parameter(ag.ones(()))] * 2)
            self.register_buffer("count", ag.zeros(()))

        def forward(self):
            self.count = self.count + 1
            return self.items[0] + self.items[1]

    model, given = Counting(), {"items.0": ag.tensor(5.0), "count": ag.tensor(7.0)}
    assert func.functional_call(model, given, strict=True).item() == 10
    assert func.functional_call(model, given, tie_weights=False).item() == 6
    assert (given["count"].item(), model.count.item()) == (9, 0)
    with pytest.raises(RuntimeError, match=r"\['count'\] are missing and \['other'\]"):
        func.functional_call(model, {"items.1": ag.ones(()), "other": ag.ones(())}, strict=True)
    with pytest.raises(ValueError, match="are tied"):
        func.functional_call(model, {"items.0": ag.ones(()), "items.1": ag.ones(())})


def test_an_ensemble_learns_its_statistics_at_once():
    models = [nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)) for _ in range(4)]
    (weights, buffers), x = func.stack_module_state(models), ag.randn(5, 3)
    found = ag.vmap(lambda *state: func.functional_call(models[0], state, x))(weights, buffers)
    assert ag.allclose(found, ag.stack([model(x) for model in models]), atol=1e-4)
    assert ag.allclose(buffers["1.running_var"], func.stack_module_state(models)[1]["1.running_var"], atol=1e-5)
    assert (
        [model[1].num_batches_tracked.item() for model in models]
        == buffers["1.num_batches_tracked"].tolist()
        == [1] * 4
    )
