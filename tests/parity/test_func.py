"""Each scenario is written once, against a library, and must give the same under `torch.func` and `aiograd.func`."""

import numpy as np
import pytest
import torch

import aiograd as ag

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def seeded(lib, normal, module):
    module = module.double()
    module.load_state_dict({name: normal(*x.shape) / 2 for name, x in module.named_parameters()}, strict=False)
    return module


def weights_of(module):
    return {name: each.detach() for name, each in module.named_parameters()}


@scenario
def dimensions_and_trees(lib, normal):
    def function(pair, table, scale=1):
        return {"sum": pair[0] + pair[1], "rest": (table["a"] @ pair[0] * scale, table["b"])}

    mapped = lib.vmap(function, ((1, None), {"a": -1, "b": None}), {"sum": -1, "rest": (1, 0)})
    return mapped((normal(3, 4), normal(3)), {"a": normal(2, 3, 4), "b": normal(5)}, scale=2)


@scenario
def chunks(lib, normal):
    jacobian = lib.func.jacrev(lambda x: x.cumsum(0).tanh(), chunk_size=2)
    return lib.vmap(jacobian, chunk_size=3)(normal(7, 5))


@scenario
def gradients_with_extras(lib, normal):
    def function(x, y):
        return (x["w"] * y).sin().sum(), {"y": y * 2}

    arguments = {"w": normal(3), "unused": normal(2)}, normal(3)
    return [each(function, (1, 0), has_aux=True)(*arguments) for each in (lib.func.grad, lib.func.grad_and_value)]


@scenario
def products_with_vectors(lib, normal):
    def function(x, y):
        return x.exp() * y, {"norm": x.norm()}

    primals = normal(3), normal(2, 3)
    outputs, pull_back = lib.func.vjp(function, *primals)
    pulled = lib.vmap(pull_back)((normal(4, 2, 3), {"norm": normal(4)}))
    return outputs, pulled, lib.func.jvp(function, primals, (normal(3), normal(2, 3)))


@scenario
def jacobians_of_several_arguments(lib, normal):
    def function(x, y):
        return (x @ y).softmax(0), x.sum() * y

    arguments = normal(2, 3), normal(3)
    hessian = lib.func.hessian(lambda x, y: function(x, y)[0][0], (0, 1))
    return [each(*arguments) for each in (lib.func.jacrev(function, (0, 1)), lib.func.jacfwd(function, 1), hessian)]


@scenario
def per_example_gradients_of_a_convolution(lib, normal):
    nn = lib.nn
    layers = nn.Conv2d(2, 4, 3, padding=1, groups=2), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool2d(2), nn.Flatten()
    model = seeded(lib, normal, nn.Sequential(*layers, nn.Linear(16, 3)))

    def loss(weights, x, label):
        return nn.functional.cross_entropy(lib.func.functional_call(model, weights, x[None]), label[None])

    return lib.vmap(lib.func.grad(loss), (None, 0, 0))(weights_of(model), normal(3, 2, 4, 4), lib.tensor([0, 2, 1]))


@scenario
def an_ensemble_with_batch_norm(lib, normal):
    models = [seeded(lib, normal, lib.nn.Sequential(lib.nn.Linear(3, 2), lib.nn.BatchNorm1d(2))) for _ in range(3)]
    weights, buffers = lib.func.stack_module_state(models)
    outputs = lib.vmap(lambda *state, x: lib.func.functional_call(models[0], state, x))(
        weights, buffers, x=normal(5, 3)
    )
    outputs.pow(3).sum().backward()
    return outputs, buffers, [each.grad for each in weights.values()], dict(models[0].named_buffers())


@scenario
def learning_to_learn(lib, normal):
    model = seeded(lib, normal, lib.nn.Sequential(lib.nn.Linear(2, 3), lib.nn.Tanh(), lib.nn.Linear(3, 1)))

    def loss(weights, x):
        return lib.func.functional_call(model, weights, x).square().mean()

    def after_a_step(x):
        weights = dict(model.named_parameters())
        grads = lib.func.grad(loss)(weights, x)
        return loss({name: weights[name] - 0.1 * grads[name] for name in weights}, x + 1)

    lib.vmap(after_a_step)(normal(4, 5, 2)).mean().backward()
    return [each.grad for each in model.parameters()]


@scenario
def a_function_of_ones_own(lib, normal):
    class Cube(lib.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x**3

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] ** 2

        jvp = backward

    return lib.vmap(lib.func.hessian(lambda x: Cube.apply(x).prod()))(normal(2, 3))


@scenario
def rows_in_one_pass(lib, normal):
    x, functional = normal(3).requires_grad_(), lib.autograd.functional
    return [
        lib.autograd.grad(x.outer(x).sin(), x, normal(4, 3, 3), is_grads_batched=True),
        functional.jacobian(lambda x: (x.cumprod(0), x.sum()), x, vectorize=True),
        functional.hessian(lambda x: x.logsumexp(0), x, vectorize=True),
    ]


@scenario
def linear_algebra(lib, normal):
    def function(a, b):
        square = a @ a.T + lib.eye(3, dtype=a.dtype)
        return (lib.linalg.inv(square) @ b).square().sum() + lib.linalg.cholesky(square).diagonal().log().sum()

    by_right_side = lib.vmap(lib.func.hessian(function, 1))(normal(2, 3, 3), normal(2, 3, 1))
    return by_right_side, lib.vmap(lib.func.jacfwd(function), (0, None))(normal(2, 3, 3), normal(3, 1))


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [*map(plain, value)] if isinstance(value, list | tuple) else (value.requires_grad, value.detach().numpy())


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) and len(ours) == len(theirs)
    if isinstance(ours, tuple):
        assert ours[0] == theirs[0]
        np.testing.assert_allclose(ours[1], theirs[1], 1e-8, 1e-10, strict=True)
    else:
        for key in ours if isinstance(ours, dict) else range(len(ours)):
            assert_same(ours[key], theirs[key])


@pytest.mark.parametrize("function", SCENARIOS.values(), ids=SCENARIOS)
def test_both_give_the_same(function):
    def on(lib):
        source = np.random.default_rng(0)
        return plain(function(lib, lambda *shape: lib.tensor(source.standard_normal(shape))))

    assert_same(on(ag), on(torch))


REFUSED = {
    "backward": lambda lib, x: lib.vmap(lambda row: row.sum().backward())(x),
    "grad of a batched output": lambda lib, x: lib.vmap(lambda row: lib.autograd.grad(row.sum(), x)[0])(x),
    "grad by a batched input": lambda lib, x: lib.vmap(lambda row: lib.autograd.grad(x.sum(), row)[0])(x),
    "item": lambda lib, x: lib.vmap(lambda row: row * row.sum().item())(x),
    "a draw": lambda lib, x: lib.vmap(lib.nn.functional.dropout)(x),
    "sizes that differ": lambda lib, x: lib.vmap(lib.add)(x, x[:1]),
    "a result that is no tensor": lambda lib, x: lib.vmap(lambda row: 1.0)(x),
    "the gradient of a vector": lambda lib, x: lib.func.grad(lib.sin)(x),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_both_refuse_alike(call):
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        call(torch, torch.ones(2, 3, requires_grad=True))
    with pytest.raises(theirs.type):
        call(ag, ag.ones(2, 3, requires_grad=True))


def test_a_batch_of_upstream_gradients_may_go_into_grad_inside_vmap():
    def rows(lib):
        x = lib.arange(3.0).requires_grad_()
        y = x.sin()
        return lib.vmap(lambda row: lib.autograd.grad(y, x, row, retain_graph=True)[0])(lib.eye(3)).numpy()

    np.testing.assert_allclose(rows(ag), rows(torch), 1e-6)
