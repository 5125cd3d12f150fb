"""The special functions over their whole range, against SciPy."""

import math

import numpy as np
import pytest
from scipy import special

import aiograd as ag

SIZES = np.concatenate([np.logspace(-300, 150, 200), np.linspace(0, 40, 801), [700]])
REALS = np.concatenate([SIZES, -SIZES, [np.nan]])
TAILS = np.concatenate([np.logspace(-320, -1, 300), np.linspace(0, 0.5, 201)])
RANGES = dict.fromkeys(["i0", "i0e", "i1", "i1e", "erfcx", "ndtr", "log_ndtr", "entr"], REALS)
RANGES["ndtri"] = np.concatenate([TAILS, 1 - TAILS, [-0.1, 1.1, np.nan]])


def slopes(function, points):
    x = ag.tensor(points, dtype=ag.float64, requires_grad=True)
    return ag.autograd.grad(function(x).sum(), x)[0].numpy()


@pytest.mark.parametrize("name", RANGES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 3e-13), (np.float32, 2e-7)])
def test_relative_precision(name, dtype, tolerance):
    with np.errstate(all="ignore"):
        x = RANGES[name].astype(dtype)
        x = x[~np.isinf(x)]
        expected = getattr(special, name)(x.astype(float)).astype(dtype)
    found = getattr(ag.special, name)(ag.tensor(x)).numpy()
    np.testing.assert_allclose(found, expected, tolerance, np.finfo(dtype).tiny, strict=True)


def test_limits():
    ends = ag.tensor([-math.inf, math.inf])
    limits = {"i0": [math.inf] * 2, "i1": ends.tolist(), "i0e": [0, 0], "i1e": [0, 0], "erfcx": [math.inf, 0]}
    for name, expected in (limits | {"ndtr": [0, 1], "log_ndtr": [-math.inf, 0]}).items():
        assert getattr(ag.special, name)(ends).tolist() == expected, name


def test_gradients_keep_their_precision_where_the_plain_formula_cancels():
    np.testing.assert_allclose(slopes(ag.special.erfcx, [1e9]), [-1e-18 / math.sqrt(math.pi)], 1e-14)
    np.testing.assert_allclose(slopes(ag.special.log_ndtr, [-1e9, 50]), [1e9, 0], 1e-14)
    np.testing.assert_allclose(slopes(ag.sinc, [1e-9, 0]), [-1e-9 * math.pi**2 / 3, 0], 1e-14)


def test_sinc_has_exact_zeros():
    assert ag.sinc(ag.tensor([-3.0, 0, 1, 1e30])).tolist() == [0, 1, 0, 0]


def test_ldexp_overflows_only_if_the_result_does():
    found = ag.ldexp(ag.tensor([2.0**-100, 2.0**100, 0, 1]), ag.tensor([200, -200, 10**9, 10**9]))
    assert found.tolist() == [2.0**100, 2.0**-100, 0, math.inf]


@pytest.mark.parametrize("name", ["expit", "gammaln", "psi"])
def test_other_names(name):
    assert getattr(ag.special, name)(ag.tensor(2.5)).item() == pytest.approx(getattr(special, name)(2.5), 1e-6)
