"""Distributions, divergences and transforms against PyTorch: values, shapes, dtypes and gradients."""

import itertools

import numpy as np
import pytest
import torch

import aiograd
from tests.distributions.cases import FAMILIES, TRANSFORMS, built, leaves


def outcome(library, compute, tensors):
    try:
        result = compute()
    except NotImplementedError:
        return []
    found = [result]
    if result.requires_grad:
        weights = library.tensor(np.linspace(0.5, 1.5, result.numel()).reshape(result.shape)).to(result.dtype)
        grads = library.autograd.grad(result, tensors, weights * result.isfinite(), allow_unused=True)
    else:
        grads = [None] * len(tensors)
    found += [0 * x if grad is None else grad for x, grad in zip(tensors, grads)]
    return [each.detach().numpy() for each in found]


def assert_same(compute, tolerance=1e-7, label=""):
    """`compute(library)` gives an `outcome`. Where PyTorch's gradient is NaN, ours may be anything."""
    ours, theirs = compute(aiograd), compute(torch)
    assert len(ours) == len(theirs), label
    for at, (one, other) in enumerate(zip(ours, theirs)):
        one = np.where(np.isnan(other), other, one) if at else one
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, strict=True, err_msg=label)
    return ours


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-7), ("float32", 3e-4)])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(name, dtype, tolerance):
    aiograd.manual_seed(0)
    ours, theirs = (built(library, name, leaves(library, name, dtype)) for library in (aiograd, torch))
    for fact in ("batch_shape", "event_shape", "has_rsample", "has_enumerate_support"):
        assert getattr(ours, fact) == getattr(theirs, fact)
    assert list(ours.arg_constraints) == list(theirs.arg_constraints)
    assert (ours.support.event_dim, ours.support.is_discrete) == (theirs.support.event_dim, theirs.support.is_discrete)
    draws = ours.sample((4,)).numpy()
    quantiles = np.array([0.05, 0.4, 0.9], dtype).reshape(3, *(1,) * (draws.ndim - 1))
    calls = {"log_prob": [draws], "cdf": [draws], "icdf": [quantiles], "entropy": [], "perplexity": []}
    calls |= {"enumerate_support": []}
    for what in (*calls, "mean", "mode", "variance", "stddev", *ours.arg_constraints):

        def compute(library, what=what):
            tensors = leaves(library, name, dtype)
            if what == "cdf" and name in ("Gamma", "Chi2"):  # PyTorch has no gradient for the concentration
                tensors = [tensors[0].detach(), *tensors[1:]]
            args = [library.tensor(x).requires_grad_(not ours.support.is_discrete) for x in calls.get(what, ())]

            def value():
                found = getattr(built(library, name, tensors), what)
                return found(*args) if what in calls else found

            return outcome(library, value, [x for x in tensors + args if x.requires_grad])

        if what not in ("cdf", "icdf") or not ours.event_shape:
            assert_same(compute, tolerance, what)


def divergence(library, p, q):
    if library is torch and len({p.batch_shape[-1:], q.batch_shape[-1:]} & {(2,), (3,)}) < 2:
        shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)  # not all of its formulas broadcast
        p, q = p.expand(shape), q.expand(shape)
    return library.distributions.kl_divergence(p, q)


def test_every_divergence():
    known = 0
    # PyTorch does not know that two equal reshapes are the same.
    for p, q in itertools.product([name for name in FAMILIES if name != "Transformed-reshaped"], repeat=2):

        def compute(library, p=p, q=q):
            first, second = leaves(library, p), leaves(library, q, factor=1.07)
            pair = built(library, p, first), built(library, q, second)
            return outcome(library, lambda: divergence(library, *pair), first + second)

        known += bool(assert_same(compute, label=f"{p} to {q}"))
    assert known > 70


@pytest.mark.parametrize("what", ["call", "inverse", "jacobian"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name, what):
    build, values = TRANSFORMS[name]

    def compute(library):
        transform = build(library.distributions, lambda x: library.tensor(np.array(x)))
        x = library.tensor(np.array(values)).requires_grad_()
        calls = {
            "call": lambda: transform(x),
            "inverse": lambda: transform.inv(transform(x)),
            "jacobian": lambda: transform.log_abs_det_jacobian(x, transform(x)),
        }
        facts = [transform.domain.event_dim, transform.codomain.event_dim, transform.bijective]
        return [np.array(facts), *outcome(library, calls[what], [x])]

    assert_same(compute)
