"""Distributions and transforms, written once for any library that has PyTorch's names."""

import numpy as np

LOC, SCALE = [[-0.5], [1.25]], [0.5, 1.0, 2.0]
SMALL, LARGE = [0.6, 1.5, 4.0], [[0.8], [2.5]]
WEIGHTS = [[0.2, 0.5, 0.3], [1.0, 3.0, 4.0]]
ROOT = [[[1.0, 0.3, -0.2], [0.5, 1.5, 0.1], [-0.4, 0.2, 0.8]], [[0.7, 0.0, 0.3], [0.1, 1.1, -0.6], [0.2, 0.4, 1.3]]]


def gram(root):
    return root @ root.mT


# By name: how to build it from the `distributions` module and some tensors, and those tensors' values.
FAMILIES = {
    "Normal": (lambda D, a, b: D.Normal(a, b), LOC, SCALE),
    "Normal-number": (lambda D, a: D.Normal(a, 2), 0.25),
    "LogNormal": (lambda D, a, b: D.LogNormal(a, b / 4), LOC, SCALE),
    "Laplace": (lambda D, a, b: D.Laplace(a, b), LOC, SCALE),
    "StudentT": (lambda D, df, a, b: D.StudentT(df, a, b), [7.0, 12.0, 90.0], LOC, SCALE),
    "Uniform": (lambda D, a, b: D.Uniform(a, a + b), LOC, SCALE),
    "Uniform-inside": (lambda D, a, b: D.Uniform(a, b), [0.1, 0.2, 0.3], [[0.5], [0.9]]),
    "Exponential": (lambda D, a: D.Exponential(a), SCALE),
    "Gamma": (lambda D, a, b: D.Gamma(a, b), SMALL, LARGE),
    "Chi2": (lambda D, a: D.Chi2(a), [1.5, 3.0, 6.0]),
    "Beta": (lambda D, a, b: D.Beta(a, b), SMALL, LARGE),
    "Dirichlet": (lambda D, a: D.Dirichlet(a), [SMALL, [2.0, 3.0, 1.2]]),
    "Bernoulli-probs": (lambda D, a: D.Bernoulli(a), [0.1, 0.4, 0.7]),
    "Bernoulli-logits": (lambda D, a: D.Bernoulli(logits=a), LOC),
    "Categorical-probs": (lambda D, a: D.Categorical(a), WEIGHTS),
    "Categorical-logits": (lambda D, a: D.Categorical(logits=a), SCALE),
    "OneHot-probs": (lambda D, a: D.OneHotCategorical(a), SCALE),
    "OneHot-logits": (lambda D, a: D.OneHotCategorical(logits=a), WEIGHTS),
    "Poisson": (lambda D, a: D.Poisson(a), [0.3, 4.5, 30.5]),
    "MultivariateNormal-covariance": (lambda D, a, b: D.MultivariateNormal(a, gram(b)), SCALE, ROOT),
    "MultivariateNormal-precision": (
        lambda D, a, b: D.MultivariateNormal(a, precision_matrix=gram(b)),
        WEIGHTS,
        ROOT[0],
    ),
    "MultivariateNormal-factor": (
        lambda D, a, b: D.MultivariateNormal(a[:, None], scale_tril=b.tril()),
        WEIGHTS,
        ROOT,
    ),
    "Independent": (lambda D, a, b: D.Independent(D.Normal(a, b), 1), LOC, SCALE),
    "Mixture": (lambda D, w, a, b: D.MixtureSameFamily(D.Categorical(w), D.Normal(a, b)), SMALL, WEIGHTS, SCALE),
    "Mixture-vectors": (
        lambda D, w, a: D.MixtureSameFamily(D.Categorical(logits=w), D.Independent(D.Laplace(a, 1), 1)),
        WEIGHTS,
        ROOT,
    ),
    "Transformed-falling": (
        lambda D, a, b: D.TransformedDistribution(D.Normal(0.0 * a, 1), [D.ExpTransform(), D.AffineTransform(a, -b)]),
        LOC,
        SCALE,
    ),
    "Transformed-simplex": (
        lambda D, a, b: D.TransformedDistribution(D.Normal(a, b / 2), D.StickBreakingTransform()),
        LOC,
        SCALE,
    ),
    "Transformed-reshaped": (
        lambda D, a: D.TransformedDistribution(
            D.Laplace(a, 0.3), [D.ReshapeTransform((3, 3), (9,)), D.TanhTransform()]
        ),
        ROOT,
    ),
}

NUMBERS = [[0.3, -1.2, 0.9], [2.0, 0.1, -0.7]]
# By name: how to build it from the module and a function that makes tensors, and an input.
TRANSFORMS = {
    **{
        name: (lambda D, t, name=name: getattr(D, f"{name}Transform")(), NUMBERS)
        for name in ("Exp", "Sigmoid", "Tanh", "Softplus", "Abs", "Softmax", "StickBreaking")
    },
    "LowerCholesky": (lambda D, t: D.LowerCholeskyTransform(), ROOT),
    "PositiveDefinite": (lambda D, t: D.PositiveDefiniteTransform(), ROOT),
    "Power": (lambda D, t: D.PowerTransform(t([2.0, -0.5, 1.5])), WEIGHTS),
    "Affine": (lambda D, t: D.AffineTransform(1, -2.5), NUMBERS),
    "Affine-event": (lambda D, t: D.AffineTransform(t(LOC), t(SCALE), event_dim=1), NUMBERS),
    "Reshape": (lambda D, t: D.ReshapeTransform((3, 3), (9,)), ROOT),
    "Independent": (lambda D, t: D.IndependentTransform(D.SigmoidTransform(), 1), NUMBERS),
    "Compose": (
        lambda D, t: D.ComposeTransform([D.TanhTransform(), D.StickBreakingTransform(), D.ExpTransform()]),
        NUMBERS,
    ),
    "Inverse": (lambda D, t: D.ComposeTransform([D.SoftplusTransform(), D.AffineTransform(0, 2)]).inv, WEIGHTS),
    "Identity": (lambda D, t: D.identity_transform, NUMBERS),
    "Cat": (lambda D, t: D.CatTransform([D.ExpTransform(), D.TanhTransform()], -1, [1, 2]), NUMBERS),
    "Stack": (lambda D, t: D.StackTransform([D.ExpTransform(), D.TanhTransform()], 0), NUMBERS),
    "Cdf": (lambda D, t: D.CumulativeDistributionTransform(D.Normal(t(0.5), t(SCALE))), NUMBERS),
}


def leaves(library, name, dtype="float64", factor=1.0):
    return [library.tensor(np.array(np.array(x) * factor, dtype)).requires_grad_() for x in FAMILIES[name][1:]]


def built(library, name, tensors):
    return FAMILIES[name][0](library.distributions, *tensors)
