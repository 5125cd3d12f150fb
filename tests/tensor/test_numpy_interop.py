"""NumPy functions on tensors, and data going between the two. The op table covers the adapters that mirror an op."""

import numpy as np
import pandas as pd
import pytest

import aiograd
from aiograd.autograd import forward_ad, gradcheck

VALUES = np.random.default_rng(0).standard_normal((3, 4))
OTHER = np.random.default_rng(1).standard_normal((3, 4))
WITH_NAN = np.where(OTHER > 0.5, np.nan, 1)


def square(x):
    return x @ x.T + np.eye(3)


EXPRESSIONS = {
    "array on the left": lambda x: (OTHER + x) * (OTHER - x) / (2 + OTHER**2) ** x,
    "array @ tensor": lambda x: OTHER.T @ x @ OTHER.T,
    "scalar on the left": lambda x: np.float64(2) * x,
    "list operand": lambda x: np.multiply([0.1, 0.2, 0.3, 0.4], x),
    "list of tensors": lambda x: np.add(x[0, :2], [x[1, 0], 0.1]),
    "no axis": lambda x: np.sum(x, axis=()) + np.max(x, axis=()),
    "median over no axis": lambda x: np.median(x, axis=()),
    "NumPy integer as axis": lambda x: np.sum(x, np.int64(1)) + np.average(x, np.int64(1), [1, 2, 3, 4]),
    "scan of a 0-d": lambda x: np.cumsum(x[0, 0], 0),
    "trapezoid with arrays": lambda x: np.trapezoid(x, dx=OTHER[:2], axis=0) + np.trapezoid(OTHER, x[:, 0], axis=0),
    "trapezoid on a grid": lambda x: np.trapezoid(x, x**2, axis=0) + np.trapezoid(x, OTHER[0])[0],
    "reduce": lambda x: np.add.reduce(x) + np.multiply.reduce(x) + np.maximum.reduce(x) + np.minimum.reduce(x, None),
    "accumulate": lambda x: np.add.accumulate(x) * np.maximum.accumulate(x, 1),
    "flat scans": lambda x: np.cumsum(x) + np.cumprod(x) + np.sort(x, None),
    "sort": np.sort,
    "ddof": lambda x: np.var(x, axis=1) + np.std(x, ddof=2),
    "median": lambda x: np.median(x, 1, keepdims=True) + np.median(x) + np.percentile(x, 30, (0, 1)),
    "ptp": lambda x: np.ptp(x, 0),
    "nan reductions": lambda x: np.nanmax(x + WITH_NAN, 1) + np.nanmin(x + WITH_NAN) + np.nanmean(x + WITH_NAN),
    "average": lambda x: np.average(x, 0, [1, 2, 3]) + np.average(OTHER, weights=x**2) + np.average(x),
    "cov": lambda x: np.cov(x)[0, 1] + np.cov(x, rowvar=False, bias=True) + np.cov(x[0]),
    "trapezoid": lambda x: np.trapezoid(x, axis=0, dx=0.5) + np.trapezoid(OTHER[0], x[1]),
    "diff": lambda x: np.diff(x, axis=0, prepend=0.1),
    "clip": lambda x: np.clip(x, None, 0.2) + np.clip(OTHER, x, 1) + np.clip(x, [-1, 0, 0, 0], 2),
    "where": lambda x: np.where(OTHER > 0, x, 0.1) + np.where(x > 0, OTHER, x),
    "rarer ufuncs": lambda x: np.cbrt(x) + np.logaddexp2(x, 1) + np.fabs(x) + np.divmod(x, 0.3)[1] + np.fmax(0.1, x),
    "sinc": lambda x: np.sinc(x) + np.sinc(x / 500) + np.sinc(0 * x),
    "polyval": lambda x: np.polyval(x[0], x[1]) + np.polyval([1, 2], x[2]),
    "column order": lambda x: np.reshape(x, (2, 6), order="F"),
    "expand_dims": lambda x: np.expand_dims(x, (0, 2)),
    "concatenate": lambda x: np.concatenate([x, OTHER, [[1, 2, 3, 4]]]),
    "flat joins": lambda x: np.append(x, [1.5]) + np.concatenate((x, x[0, :1]), axis=None),
    "flip all": np.flip,
    "roll": lambda x: np.roll(x, 1, (0, 1)) + np.roll(x, (1, 2)),
    "take": lambda x: np.take(x, [[5, -1]], 1, mode="wrap") * np.take(x, 3),
    "delete": lambda x: np.delete(x, [0, 2], 1),
    "pad": lambda x: np.pad(x, ((1, 0), (2, 1)), constant_values=((1, 2), (3, 4))),
    **{
        f"pad {mode}": lambda x, mode=mode: np.pad(x, (1, 5), mode) for mode in ("edge", "reflect", "symmetric", "wrap")
    },
    "triangle of a vector": lambda x: np.tril(x[0]),
    "trace": lambda x: np.trace(np.reshape(x, (2, 3, 2)), 1),
    "full_like": lambda x: np.full_like(x, 1.1) * x,
    "dot": lambda x: np.dot(np.reshape(x, (2, 3, 2)), np.reshape(x, (3, 2, 2))) + np.dot(2, x[0, 0]),
    "einsum": lambda x: np.einsum("ij,kj->ik", x, OTHER, optimize=True),
    **{f"convolve {m}": lambda x, m=m: np.convolve(x[0], np.ravel(x), m) for m in ("full", "same", "valid")},
    "cross": lambda x: np.cross(x[:, :3], [1, 2, 3]),
    "solve": lambda x: np.linalg.solve(square(x), [1, 2, 3]) + np.linalg.solve(square(OTHER), x)[:, 0],
    "solve a batch": lambda x: np.linalg.solve(np.stack([square(x)] * 3), OTHER[:, :3]),
    "cholesky": lambda x: np.linalg.cholesky(square(x)),
    "qr": lambda x: np.linalg.qr(x.T, "r") ** 2 + np.linalg.qr(x).Q ** 2,
    "eigh": lambda x: np.linalg.eigh(square(x)).eigenvectors ** 2 + np.linalg.eigvalsh(square(x)),
    "svd": lambda x: np.linalg.svd(x, compute_uv=False) + np.linalg.svd(x, False).U ** 2 + np.linalg.svdvals(x),
    "norms": lambda x: np.linalg.norm(x, 2) + np.linalg.norm(x, axis=0) + np.linalg.matrix_norm(x, ord=1),
    "multi_dot": lambda x: np.linalg.multi_dot([x, OTHER.T, x]),
}


def leaf(values=VALUES):
    return aiograd.tensor(values, requires_grad=True)


@pytest.mark.filterwarnings("ignore:numpy.dot received")  # NumPy 2.6 deprecates its own `dot` of two batches
@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_numpy_keeps_its_meaning_and_the_graph(expression):
    result = expression(leaf())
    assert isinstance(result, aiograd.Tensor) and result.requires_grad
    np.testing.assert_allclose(result.detach().numpy(), expression(VALUES), rtol=1e-10, atol=1e-12, strict=True)
    assert gradcheck(expression, leaf(), fast_mode=True)


WITHOUT_DERIVATIVE = {
    "np.gradient": lambda x: np.gradient(x, axis=0),
    "np.fft.fft": np.fft.fft,
    "np.interp": lambda x: np.interp([0.5], [0, 1, 2, 3], fp=x[0]),
    "np.sum": lambda x: np.sum(x, where=OTHER > 0),
    "np.pad": lambda x: np.pad(x, 1, "mean"),
    "np.subtract.reduce": np.subtract.reduce,
    "np.heaviside": lambda x: np.heaviside(x, 0.5),
    "np.block": lambda x: np.block([[x, OTHER]]),
    "np.linalg.eigvals": lambda x: np.linalg.eigvals(square(x)),
    "np.add": lambda x: OTHER.copy().__iadd__(x),
}


@pytest.mark.parametrize("name", WITHOUT_DERIVATIVE)
def test_a_function_without_a_derivative_works_unless_it_would_lose_a_gradient(name):
    function, expected = WITHOUT_DERIVATIVE[name], WITHOUT_DERIVATIVE[name](VALUES)
    with pytest.raises(TypeError, match=f"{name} has no derivative.*detach"):
        function(leaf())
    with forward_ad.dual_level(), pytest.raises(TypeError, match="no derivative"):
        function(forward_ad.make_dual(aiograd.tensor(VALUES), aiograd.tensor(OTHER)))
    np.testing.assert_allclose(np.asarray(function(aiograd.tensor(VALUES))), expected)
    with aiograd.no_grad():
        np.testing.assert_allclose(np.asarray(function(leaf())), expected)


def test_functions_with_nothing_to_lose_take_any_tensor():
    x = leaf()
    assert (np.shape(x), np.ndim(x), np.size(x), np.allclose(x, VALUES)) == ((3, 4), 2, 12, True)
    assert np.argmax(x, axis=1).tolist() == VALUES.argmax(1).tolist()
    assert np.logical_and.reduce(x).all()
    assert not np.zeros_like(x).requires_grad


def test_numpy_never_writes_to_a_tensor_unnoticed():
    x = aiograd.zeros(3)
    for write in (lambda: np.put(x, 0, 1), lambda: np.add.at(x, [0], 1), lambda: np.add(x, 1, out=x, where=True)):
        with pytest.raises((TypeError, ValueError), match=r"read-only|unnoticed"):
            write()
    assert x.tolist() == [0, 0, 0]
    np.copyto(x, [1, 2, 3])
    assert (x.tolist(), x._version) == ([1, 2, 3], 1)


def test_out_may_be_a_tensor():
    x, out = leaf(), aiograd.empty(4, dtype=aiograd.float64)
    assert np.sum(x, axis=0, out=out) is out
    assert np.multiply(out, 3, out=out) is out
    out.sum().backward()
    assert (x.grad == 3).all()
    with pytest.raises(TypeError, match="float64 does not go into out of int64"):
        np.exp(x, out=aiograd.zeros(3, 4, dtype=aiograd.int64))


def test_numbers_keep_float32_and_dtype_converts():
    x = leaf(VALUES.astype(np.float32))
    results = [
        np.float64(2) * x,
        np.where(OTHER > 0, x, 0.1),
        np.clip(x, 0, 0.5),
        np.diff(x, prepend=0.1),
        np.median(x),
    ]
    assert {result.dtype for result in results} == {aiograd.float32}
    assert np.exp(x, dtype=np.float64).dtype == aiograd.float64


@pytest.mark.parametrize(
    "expression",
    [
        lambda make: np.equal(make([1.0, 2.0]), 2, dtype=bool),
        lambda make: np.less(make([1.0, 2.0]), 2, dtype=bool),
        lambda make: np.signbit(make([-1.0, 2.0]), dtype=bool),
        lambda make: np.add(make([1, 2]), 1, dtype=np.int16),
        lambda make: np.tile(np.arange(2), make([2])),
        lambda make: np.split(np.arange(4), make([2])),
        lambda make: np.array_split(np.arange(4), make(2)),
        lambda make: np.linalg.norm(x=make([3, 4])),
    ],
)
def test_options_and_tensors_in_other_places_give_numpys_values(expression):
    np.testing.assert_array_equal(np.asarray(expression(aiograd.tensor)), expression(np.array))


def test_dtype_does_not_truncate_floats():
    with pytest.raises(TypeError, match="same_kind"):
        np.add(aiograd.tensor([1.5]), 1, dtype=np.int64)


def test_a_singular_matrix_raises_both_libraries_errors():
    with pytest.raises(np.linalg.LinAlgError) as caught:
        np.linalg.inv(aiograd.zeros(2, 2))
    assert isinstance(caught.value, aiograd.linalg.LinAlgError)


@pytest.mark.parametrize(
    ("export", "error"),
    [(np.asarray, RuntimeError), (aiograd.Tensor.numpy, RuntimeError), (np.from_dlpack, BufferError)],
)
def test_exports_share_memory_and_refuse_to_lose_a_gradient(export, error):
    x = leaf()
    with pytest.raises(error, match="detach"):
        export(x)
    assert np.shares_memory(export(x.detach().T), x.detach().numpy())


@pytest.mark.parametrize("adopt", [aiograd.from_numpy, aiograd.as_tensor, aiograd.asarray, aiograd.from_dlpack])
def test_imports_share_memory(adopt):
    array = np.zeros((2, 3))
    adopt(array[:, 1:]).add_(1)
    assert array.tolist() == [[0, 1, 1]] * 2


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("make", [aiograd.tensor, aiograd.as_tensor])
@pytest.mark.parametrize(
    "data",
    [
        [1.0, 2, np.float32(3)],
        range(1, 4),
        [aiograd.tensor(1.0), 2, 3],
        np.array([1, 2, 3], ">f8"),
        np.array([3.0, 2, 1])[::-1],
        read_only(np.array([1.0, 2, 3])),
        np.array([(1, 0), (2, 0), (3, 0)], "f4,u1")["f0"],
        pd.DataFrame({"x": [1.0, 2, 3]}, index=[7, 8, 9])["x"],
        pd.Series([1, 2, 3], dtype="Int64"),
    ],
)
def test_awkward_data_makes_tensors(make, data):
    x = make(data, dtype=aiograd.float64).requires_grad_()
    (x * x).sum().backward()
    assert x.grad.tolist() == [2, 4, 6]


def test_a_read_only_array_is_never_written():
    with pytest.raises(RuntimeError, match="read-only"):
        aiograd.from_numpy(read_only(np.zeros(2))).add_(1)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([[1, 2], [3]], ValueError, "ragged"),
        (["a"], TypeError, "cannot hold"),
        (np.array([None]), TypeError, "object"),
        (pd.Series(["a"]), TypeError, "cannot hold"),
        ([1j], TypeError, "complex"),
        (np.ones(2, complex), TypeError, "complex"),
    ],
)
def test_unusable_data_is_refused(data, error, message):
    for make in (aiograd.tensor, aiograd.as_tensor):
        with pytest.raises(error, match=message):
            make(data)
