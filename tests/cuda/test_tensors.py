"""What the op table leaves out: conversions, writes, bad input, random draws, and code that extends autograd."""

import copy
import pickle

import numpy as np
import pytest

import aiograd as ag
from aiograd import stochastic
from aiograd.nn import functional
from tests.cuda.placing import PlacingOn
from tests.helpers import leaf


def test_printing_and_python_values(gpu):
    x = leaf(1, 2.5, device=gpu)
    assert repr(x) == f"tensor([1. , 2.5], device='{gpu}', dtype=float64, requires_grad=True)"
    assert (f"{x[1]:.2f}", float(x[1]), int(x[0]), bool(x[0]), len(x), x.is_cuda) == ("2.50", 2.5, 1, True, 2, True)
    assert [each.item() for each in x] == x.tolist() == [1, 2.5]
    assert x[1:].data_ptr() - x.data_ptr() == 8


def test_a_gpu_is_chosen_by_name_or_number(gpu):
    x = ag.ones(2)
    moved = [x.cuda(gpu), x.cuda(str(gpu)), x.cuda(gpu.index), x.to(gpu.index), ag.Tensor([1], device=gpu)]
    moved += [x.cuda(gpu, non_blocking=True), x.new([1], device=gpu), x.cuda(gpu).new(2)]
    assert {each.device for each in moved} == {gpu}
    for choice in (None, gpu.index):
        ag.cuda.synchronize(choice)
    with pytest.raises(ValueError, match="cuda: cpu is not a CUDA device"):
        x.cuda("cpu")


def test_numpy_needs_an_explicit_copy(gpu):
    x = ag.ones(2, device=gpu)
    for convert in (ag.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match=r"\.cpu\(\)"):
            convert(x)
    assert x.numpy(force=True).tolist() == [1, 1]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_stay_on_the_gpu(cupy, gpu, duplicate):
    x = leaf(1, 2, device=gpu)
    other = duplicate(x)
    assert (other.device, other.tolist(), other.requires_grad) == (gpu, [1, 2], True)
    assert isinstance(other._data, cupy.ndarray)
    assert (other.data_ptr() == x.data_ptr()) == (duplicate is copy.copy)


def changed(x, change):
    change(x)
    return x


def indices(lib, *values):
    return lib.tensor(values)


# Each is a function of the library and of a 2 by 3 tensor that does not require grad.
CALLS = {
    "tensor of a tensor": lambda lib, x: ag.tensor(x),
    "tensor of elements": lambda lib, x: lib.tensor([x[0, 0], x[1, 1]]),
    "full of an element": lambda lib, x: lib.full((2,), x[0, 1]),
    "likes": lambda lib, x: ag.zeros_like(x) + ag.full_like(x, 2) + x.new_ones(3) + x.new_tensor([1, 2, 3]),
    "array operand": lambda lib, x: x * np.arange(3.0),
    "list index": lambda lib, x: x[[1, -2], [0, 2]],
    "host index": lambda lib, x: x[ag.tensor([1, 0])],
    "copy from the host": lambda lib, x: x.copy_(ag.arange(3)),
    "copy to the host": lambda lib, x: ag.zeros(2, 3).copy_(x).to(x.device),
    "write a list": lambda lib, x: changed(x, lambda x: x.__setitem__(0, [7, 8, 9])),
    "write by index": lambda lib, x: changed(x, lambda x: x.__setitem__(([0, 1], [2, 0]), 7)),
    "write by mask": lambda lib, x: changed(x, lambda x: x.__setitem__(x > 2, ag.tensor(7.0))),
    "add by index": lambda lib, x: x.index_put_((indices(lib, 0, 0),), x, accumulate=True),
    "add bytes": lambda lib, x: x.to(ag.uint8).index_add(1, indices(lib, 0, 0, 2), (x * 50).to(ag.uint8)),
    "add bools": lambda lib, x: (x > 9).index_add(1, indices(lib, 0, 0, 2), x > 0),
    "half maxima": lambda lib, x: x.half().scatter_reduce(1, x.long() % 2, x.half(), "amax"),
    "reduce a number": lambda lib, x: ag.stack(
        [getattr(x[1, 1], name)(0) for name in ("sum", "prod", "cumsum", "amax")]
    ),
    "numpy without an adapter": lambda lib, x: np.bincount(x.long().flatten()),
    "numpy's take": lambda lib, x: np.take(x, indices(lib, 5, 0)),
    "random likes": lambda lib, x: ag.rand_like(x) + ag.randn_like(x) + lib.randperm(3) + lib.randint(5, (3,)),
    "random fills": lambda lib, x: ag.stack(
        [x.clone().uniform_(), x.clone().normal_(), x.clone().exponential_(), x.clone().bernoulli_(x / 5), x.random_(9)]
    ),
    "random by parameters": lambda lib, x: ag.normal(x, x) + ag.bernoulli(x / 5),
    "multinomial": lambda lib, x: ag.multinomial(x, 2) + ag.multinomial(x, 2, replacement=True),
}


def sample(library):
    ag.manual_seed(0)
    return library.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_same_as_on_the_host(call, cupy, gpu):
    found, expected = (call(library, sample(library)) for library in (PlacingOn(gpu), ag))
    assert (found.device, type(found._data), found.dtype) == (gpu, cupy.ndarray, expected.dtype)
    np.testing.assert_allclose(found.cpu().numpy(), expected.numpy(), rtol=1e-6)


# CuPy would answer most of these with a wrong result.
MISTAKES = {
    "index too large": lambda lib, x: x[indices(lib, 0, 2)],
    "index too small": lambda lib, x: x[:, indices(lib, -4)],
    "index after a mask": lambda lib, x: x[None][x[None, :, 0] > 0, indices(lib, 3)],
    "write": lambda lib, x: x.__setitem__(indices(lib, 2), 9),
    "index_put": lambda lib, x: x.index_put((indices(lib, 2),), x[0]),
    "gather": lambda lib, x: x.gather(1, x.long()),
    "scatter": lambda lib, x: x.scatter(1, x.long(), x),
    "take": lambda lib, x: x.take(indices(lib, 6)),
    "index_select": lambda lib, x: x.index_select(0, indices(lib, 2)),
    "embedding": lambda lib, x: functional.embedding(indices(lib, 2), x),
    "negative embedding": lambda lib, x: functional.embedding(indices(lib, -1), x),
    "class": lambda lib, x: functional.cross_entropy(x, indices(lib, -100, 3)),
    "one_hot": lambda lib, x: functional.one_hot(indices(lib, 3), 3),
    "probability": lambda lib, x: functional.binary_cross_entropy(x, x),
    "bernoulli": lambda lib, x: ag.bernoulli(x),
    "stochastic bernoulli": lambda lib, x: stochastic.bernoulli(x),
    "std": lambda lib, x: stochastic.normal(x, -x),
    "repeats": lambda lib, x: x.repeat_interleave(indices(lib, 1, -1), 0),
    "inv": lambda lib, x: ag.linalg.inv(x.new_ones(2, 2)),
    "solve": lambda lib, x: ag.linalg.solve(x.new_ones(2, 2), x),
    "cholesky": lambda lib, x: ag.linalg.cholesky(-lib.eye(2)),
    "negative power": lambda lib, x: x.long() ** -1,
    "integer division": lambda lib, x: x.long() // x.long(),
    "shapes": lambda lib, x: x + x.T,
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_mistakes_raise_as_on_the_host(mistake, gpu):
    errors = []
    for library in (PlacingOn(gpu), ag):
        x = sample(library)
        with pytest.raises((IndexError, RuntimeError)) as error:
            mistake(library, x)
        assert x.tolist() == sample(ag).tolist()
        errors.append((error.type, str(error.value).split()[0]))
        assert "GPU" not in str(error.value)  # the stand-in's refusals name it
    assert errors[0] == errors[1]


DRAWS = {
    "bernoulli": stochastic.bernoulli,
    "categorical": stochastic.categorical,
    "normal": lambda x: stochastic.normal(x, x),
    "normal with a host number": lambda x: stochastic.normal(ag.tensor(1.0), x),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_stochastic_nodes(draw, create_graph, gpu):
    def gradient(device):
        ag.manual_seed(0)
        x = leaf(0.25, 0.75, device=device)
        drawn = draw(x)
        drawn.reinforce(drawn.detach() + 2)
        return ag.autograd.grad(drawn, x, create_graph=create_graph)[0]

    found = gradient(gpu)
    assert found.device is gpu
    assert found.tolist() == pytest.approx(gradient("cpu").tolist())


def test_a_custom_op_gets_gpu_arrays(cupy, gpu):
    @ag.library.custom_op("cuda_tests::squares")
    def squares(x):
        assert isinstance(x, cupy.ndarray)
        return x * x, x

    squares.register_autograd(
        lambda ctx, grad, other: 2 * ctx.saved_tensors[0] * grad + other,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    x = leaf(1, 2, device=gpu)
    squared, same = squares(x)
    (squared + same).sum().backward()
    assert same.data_ptr() != x.data_ptr()
    assert (squared.tolist(), x.grad.tolist()) == ([1, 4], [3, 5])


def test_gradient_checks(gpu):
    x = leaf(1, 2, device=gpu)
    assert ag.autograd.gradcheck(lambda x: x.sin().cpu(), x, check_forward_ad=True)
    assert ag.autograd.gradgradcheck(ag.sin, x)
    assert not ag.autograd.gradcheck(lambda x: x * x.detach(), x, raise_exception=False)
    assert x.tolist() == [1, 2]


def test_jacobians_and_hessians(gpu):
    x = leaf(1, 2, device=gpu)
    assert ag.autograd.functional.jacobian(lambda x: x * x, x).tolist() == [[2, 0], [0, 4]]
    assert ag.autograd.functional.hessian(lambda x: x.prod(), x).tolist() == [[0, 1], [1, 0]]
