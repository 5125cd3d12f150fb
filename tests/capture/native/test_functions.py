"""Each native function against NumPy's, over the whole range of its dtypes."""

import itertools

import numpy as np
import pytest

from aiograd._capture.compiler import Compiled
from aiograd._capture.native.arithmetic import OPERATIONS, SUPPORTED
from aiograd._capture.program import Instruction, Program
from aiograd._scheduler import Engine
from aiograd._values.devices import CPU

APPROXIMATED = {"exp": 2, "expm1": 3, "log": 2, "log1p": 4, "tanh": 4}  # units in the last place


def natively(function, *arrays):
    """The results of a function that gives a list of arrays, once it has been traced and compiled."""
    program = Program()
    program.inputs = list(map(program.value_like, arrays))
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    program.outputs = list(map(program.value_like, expected))
    program.add(Instruction("test", function, tuple(program.inputs), tuple(program.outputs), 1, several=True))
    (compiled := Compiled(program, CPU)).compile()
    assert not [line for line in compiled.native.lines() if line == "call test"]
    executable, slots = compiled.run(compiled.native, list(arrays), Engine())
    assert executable is compiled.native
    return executable.outputs(slots), expected


def special(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind != "f":
        facts = np.iinfo(dtype)
        return np.array([facts.min, facts.min + 1, facts.max, facts.max - 1, 0, 1, 2, 7, -1 if facts.min else 3], dtype)
    facts = np.finfo(dtype)
    sizes = [0, facts.smallest_subnormal, facts.smallest_normal, facts.eps, 0.5, 1, 1.5, 2.5, 300, facts.max, np.inf]
    return np.array([*sizes, *(-np.array(sizes, dtype)), np.nan], dtype)


def swept(dtype):
    """Every exponent, the stretches where results change most, and the edges of overflow and underflow."""
    source, facts = np.random.default_rng(0), np.finfo(dtype)
    anywhere = source.integers(0, 2 ** (8 * dtype.itemsize), 200_000, f"u{dtype.itemsize}").view(dtype)
    edges = [np.log(float(each)) for each in (facts.max, facts.smallest_normal, facts.smallest_subnormal)]
    near = [centre + source.uniform(-width, width, 20_000) for centre in (0, 1, -1, *edges) for width in (1e-3, 2, 50)]
    return np.concatenate([special(dtype), anywhere, np.concatenate(near).astype(dtype)])


def assert_same_bits(got, expected, signed_zeros=True):
    np.testing.assert_array_equal(got, expected, strict=True)
    if got.dtype.kind == "f" and signed_zeros:
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.usefixtures("vectors")
@pytest.mark.parametrize("dtype", [*map(np.dtype, "fd")], ids=str)
@pytest.mark.parametrize("name", APPROXIMATED)
def test_a_series_is_within_a_few_units_in_the_last_place(name, dtype):
    x, function = swept(dtype), getattr(np, name)
    ((got,), _) = natively(lambda x: [function(x)], x)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        is_plain = np.isfinite(rounded) & (np.abs(x) > 0)
        errors = np.abs(got - exact)[is_plain] / np.spacing(np.abs(rounded[is_plain]) * dtype.type(0.999999))
    assert errors.max() <= APPROXIMATED[name]
    assert_same_bits(got[~is_plain], rounded[~is_plain])


@pytest.mark.parametrize("dtype", [*map(np.dtype, "fd?Bil")], ids=str)
def test_every_other_function_gives_the_bits_of_numpy(dtype):
    names = [name for name, (kinds, _) in OPERATIONS.items() if dtype.kind in kinds and name not in APPROXIMATED]
    x, y = np.array(list(itertools.product(special(dtype), repeat=2)), dtype).T
    if dtype.kind == "f":
        x, y = np.concatenate([x, more := swept(dtype)[::7]]), np.concatenate([y, more[::-1]])
    functions = [getattr(np, name) for name in names]
    results = natively(lambda x, y: [function(*(x, y)[: function.nin]) for function in functions], x.copy(), y.copy())
    for name, got, expected in zip(names, *results):
        # NumPy itself leaves open which of two zeros is the greater, and which NaN it gives.
        is_sure = ~(np.isnan(x) | np.isnan(y)) if name in ("fmax", "fmin") else slice(None)
        assert_same_bits(got[is_sure], expected[is_sure], name not in ("maximum", "minimum", "fmax", "fmin"))


@pytest.mark.parametrize("source", [*map(np.dtype, "fd?BilL")], ids=str)
def test_every_cast_of_a_value_that_fits(source):
    x = special(source)
    targets = sorted(SUPPORTED, key=str)
    for target, got, expected in zip(targets, *natively(lambda x: [x.astype(each) for each in targets], x)):
        fits = np.abs(x) < 100 if source.kind == "f" and target.kind in "iu" else slice(None)
        assert_same_bits(got[fits], expected[fits])


@pytest.mark.parametrize("shape", [(1,), (5, 37), (3, 1, 20_000), (70_001,), (2, 3, 4, 5)], ids=str)
def test_reductions_over_any_axes(shape):
    x = np.random.default_rng(0).standard_normal(shape, "f")
    x.reshape(-1)[3::50_000] = np.nan
    every = [axes for count in range(1, 3) for axes in itertools.combinations(range(len(shape)), count)]
    results = natively(lambda x: [reduce(axes, keepdims=True) for axes in every for reduce in (x.sum, x.max)], x)
    for got, expected in zip(*results):
        np.testing.assert_allclose(got, expected, 1e-4, 1e-4)
