"""What a row of the op table cannot say: accuracy, higher orders, writes, and refusals."""

import math
import operator

import numpy as np
import pytest

import aiograd
from aiograd import ones, tensor
from aiograd._ops.core.declare import Op
from aiograd.autograd import forward_ad, grad

GRID = np.concatenate([np.linspace(-30, 30, 6001) + 1e-3, np.geomspace(1e-30, 20, 500), [1, 2]])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("name", "units"), [("erf", 2), ("erfc", 4), ("lgamma", 16)])
def test_special_functions_are_accurate_to_the_dtype(name, units, dtype):
    x = GRID.astype(dtype)
    x = x[x > 0] if name == "lgamma" else x
    expected, info = np.array([getattr(math, name)(each) for each in x.tolist()]), np.finfo(dtype)
    floor = 8 * info.eps if name == "lgamma" else 8 * info.smallest_normal  # `math.lgamma` is inexact near its zeros
    found = getattr(aiograd, name)(tensor(x)).numpy()
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(float), expected, rtol=units * float(info.eps), atol=float(floor))


def test_special_functions_at_poles_and_limits():
    x = tensor([math.nan, math.inf, 0, -2, 1, 2], dtype=aiograd.float64)
    np.testing.assert_array_equal(x.lgamma().numpy(), [math.nan, math.inf, math.inf, math.inf, 0, 0])
    np.testing.assert_array_equal(x[:4].digamma().numpy(), [math.nan, math.inf, -math.inf, math.nan])
    np.testing.assert_array_equal(x[:3].erfc().numpy(), [math.nan, 0, 1])
    np.testing.assert_array_equal(x[:5].erfinv().numpy(), [math.nan, math.nan, 0, math.nan, math.inf])
    inside = tensor([1e-300, -0.3, 0.9, 1 - 1e-15], dtype=aiograd.float64)
    np.testing.assert_allclose(inside.erfinv().erf().numpy(), inside.numpy(), rtol=1e-15)
    np.testing.assert_allclose(inside.abs().erfinv().erfc().numpy(), 1 - inside.abs().numpy(), rtol=1e-13)


def derivatives(y, x, count):
    for _ in range(count):
        (y,) = grad(y.sum(), x, create_graph=True) if y.requires_grad else (aiograd.zeros_like(x),)
        yield y.tolist()


@pytest.mark.parametrize("as_exponent", [int, float, lambda n: tensor(float(n))])
@pytest.mark.parametrize("n", range(5))
def test_pow_at_zero_at_every_order(n, as_exponent):
    x = tensor(0.0, requires_grad=True)
    expected = [math.factorial(n) if order == n else 0 for order in range(1, 7)]
    assert list(derivatives(x ** as_exponent(n), x, 6)) == expected


@pytest.mark.parametrize("product", [aiograd.prod, lambda x: x.cumprod(0)[-1]])
def test_products_of_zeros_at_every_order(product):
    x = tensor(0.0, requires_grad=True)
    assert list(derivatives(product(aiograd.stack([x, x + 2, x, x])), x, 5)) == [0, 0, 12, 24, 0]


@pytest.mark.parametrize("size", [4, 4000, 200_000])
@pytest.mark.parametrize("select", [aiograd.relu, lambda x: x.clamp(0, 2), lambda x: x.where(x > 0, 0)])
def test_an_element_that_was_not_chosen_gets_zero_whatever_the_gradient(select, size):
    x = tensor([-1.0, -1, 1, 1]).repeat(size // 4).requires_grad_()
    select(x).backward(tensor([math.inf, math.nan, -math.inf, -3]).repeat(size // 4))
    assert x.grad.view(-1, 4).unique(dim=0).tolist() == [[0, 0, -math.inf, -3]]


@pytest.mark.parametrize("name", str.split("add sub mul floordiv mod pow and or xor lshift rshift"))
def test_integer_operators_in_every_form(name):
    plain, inplace = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    x = tensor([7, 2])
    assert plain(x, 3).tolist() == plain(x, tensor(3)).tolist() == [plain(7, 3), plain(2, 3)]
    assert plain(-3, x).tolist() == [plain(-3, 7), plain(-3, 2)]
    assert inplace(x, 3) is x and x.tolist() == [plain(7, 3), plain(2, 3)]
    with pytest.raises(TypeError):
        plain(x, None)


@pytest.mark.parametrize(
    "view",
    [
        aiograd.diagonal,
        lambda x: x.narrow(1, 1, 1),
        lambda x: x.unfold(0, 1, 2),
        lambda x: x[1].as_strided((2,), (4,), 1),
        lambda x: x[1:].t_(),
    ],
)
def test_a_write_through_a_view_reaches_the_base_and_its_gradient(view):
    x = ones(3, 3, requires_grad=True)
    base, weights = x.clone(), aiograd.arange(9.0).view(3, 3) - 4
    view(base).mul_(3)
    base.backward(weights)
    assert (base == 3).sum() == view(x.detach()).numel()
    assert x.grad.equal(base.detach() * weights)


def test_a_change_of_shape_in_place_keeps_earlier_views_and_tangents():
    x = aiograd.arange(6.0).view(2, 3).requires_grad_()
    y = x * 2
    row = y[1]
    assert y.t_().unsqueeze_(0).shape == (1, 3, 2)
    (y[0, 2].sum() + row.sum()).backward()
    assert x.grad.tolist() == [[0, 0, 2], [2, 2, 4]]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach()).clone().t_()
        assert forward_ad.unpack_dual(dual).tangent.equal(x.T)
    with aiograd.no_grad():
        x.t_()
    x.sum().backward()
    assert x.grad.tolist() == [[1, 3], [1, 3], [3, 5]]


def test_a_view_as_another_dtype_shares_the_bits():
    x = ones(2)
    x.view(aiograd.int32).add_(1 << 23)
    assert (x.tolist(), x._version) == ([2, 2], 1)
    with pytest.raises(RuntimeError, match="no gradient"):
        x.requires_grad_().view(aiograd.float16)


def test_a_list_of_lists_indexes_like_a_tuple():
    x = aiograd.arange(6).view(2, 3)
    assert x[[[0, 1], [2, 0]]].tolist() == [2, 3]
    assert x[[slice(None), 1]].tolist() == [1, 4]
    assert x[[1, 0]].shape == (2, 3)


def test_results_with_indices_have_names():
    found = tensor([[1.0, 5, 3]]).max(axis=1, keepdims=True)
    assert (found.values.tolist(), found.indices.tolist()) == ([[5]], [[1]])


def test_float16_sums_do_not_stall():
    x = ones(5000, 2, dtype=aiograd.float16)
    assert x.sum(0).tolist() == x.cumsum(0)[-1].tolist() == [5000, 5000]
    assert x.var(0).tolist() == [0, 0]


INDEX, BOOLS = tensor([[0, 3]]), tensor([True, False])
REFUSALS = [
    (RuntimeError, "sub: bools", lambda x: BOOLS - BOOLS),
    (RuntimeError, "neg: a bool", lambda x: -BOOLS),
    (RuntimeError, "bitwise_and: floats", lambda x: x & x),
    (RuntimeError, "ZeroDivisionError", lambda x: INDEX // INDEX),
    (RuntimeError, "negative powers", lambda x: INDEX**-1),
    (RuntimeError, "alpha must be an integer", lambda x: INDEX.add(INDEX, alpha=0.5)),
    (RuntimeError, "rounding_mode", lambda x: x.div_(2, rounding_mode="up")),
    (TypeError, "complex", lambda x: x * 1j),
    (TypeError, "'into'", lambda x: aiograd.exp(x, into=x)),
    (TypeError, "both dim and its synonym", lambda x: x.sum(dim=0, axis=0)),
    (RuntimeError, "clamp: min and max", lambda x: x.clamp_()),
    (RuntimeError, "mask must be a bool", lambda x: x.masked_fill_(x, 0)),
    (RuntimeError, r"\(2, 3\) and \(2,\) do not broadcast", lambda x: x.masked_fill_(BOOLS, 0)),
    (RuntimeError, "index 3 is out of bounds", lambda x: x.scatter_(1, INDEX, 5)),
    (RuntimeError, "index -3 is out of bounds", lambda x: x.gather(1, -INDEX)),
    (RuntimeError, "does not fit input", lambda x: x.gather(1, tensor([0]))),
    (RuntimeError, "does not fit src", lambda x: x.scatter_add_(1, INDEX % 2, ones(1, 1))),
    (IndexError, "index 3 is out of bounds", lambda x: x.index_fill_(1, INDEX[0], 5)),
    (IndexError, "out of bounds", lambda x: x.index_put_((INDEX[0], tensor([0, 0])), ones(2), accumulate=True)),
    (RuntimeError, r"source must have shape \(2, 1\)", lambda x: x.index_add_(1, tensor([0]), x)),
    (RuntimeError, "only 1 elements", lambda x: x.masked_scatter_(x > 0, ones(1))),
    (RuntimeError, "no elements", lambda x: x[:0].max()),
    (IndexError, "no elements", lambda x: x[:0].argmin(0)),
    (IndexError, "dimension 2 is out of range", lambda x: x.cumsum_(2)),
    (RuntimeError, "k must be from 0", lambda x: x.topk(4)),
    (RuntimeError, "float dtype", lambda x: INDEX.var()),
    (RuntimeError, "reach over 7 elements", lambda x: x.as_strided((2,), (6,))),
    (RuntimeError, "has gaps", lambda x: x[:, ::2].detach().as_strided((1,), (1,))),
    (RuntimeError, "share one memory", lambda x: x.unfold(1, 2, 1).add_(1)),
    (RuntimeError, "at most 2 dimensions", lambda x: x[None].t_()),
    (RuntimeError, r"mm: shapes \(2, 3\) and \(2, 3\)", lambda x: x.mm(x)),
    (RuntimeError, "named 'j' must have one size", lambda x: aiograd.einsum("ij,jk", x, x)),
    (RuntimeError, "output subscript", lambda x: aiograd.einsum("ij->k", x)),
    (RuntimeError, "do not fit shape", lambda x: aiograd.einsum("i", x)),
]


@pytest.mark.parametrize(("error", "message", "attempt"), REFUSALS, ids=[message for _, message, _ in REFUSALS])
def test_bad_input_is_explained_and_changes_nothing(error, message, attempt):
    x = ones(2, 3)
    with pytest.raises(error, match=message):
        attempt(x)
    assert x.equal(ones(2, 3)) and x._version == 0


@pytest.mark.parametrize("use", [aiograd.sum, aiograd.tanh, ones(1).add, lambda x: aiograd.cat([x])])
def test_a_forgotten_await_is_pointed_out(use):
    coroutine = aiograd.offload(ones, 1)
    with pytest.raises(TypeError, match="got coroutine; await it"):
        use(coroutine)
    coroutine.close()


def test_a_clash_of_dtypes_names_each_operand():
    with pytest.raises(RuntimeError, match="input is float64, weight is float32, bias is float16"):
        aiograd.nn.functional.linear(ones(2).double(), ones(3, 2), ones(3).half())
    with pytest.raises(RuntimeError, match="input is float16, bias is float64"):
        aiograd.nn.functional.layer_norm(ones(2).half(), [2], ones(2), ones(2).double())


def test_a_kernels_error_is_not_hidden_by_a_dtype_among_its_arguments():
    op = Op("widen", lambda x, dtype: x.reshape(7))
    with pytest.raises(RuntimeError, match=r"widen: .*\(got float32 of shape \(2,\)\)"):
        op(aiograd.ones(2), aiograd.float64)
