"""Probability distributions, with differentiable densities and draws."""

from aiograd.distributions import _divergences, constraint_registry, constraints, kl, transforms, utils  # noqa: F401
from aiograd.distributions._composite import Independent, LogNormal, MixtureSameFamily, TransformedDistribution
from aiograd.distributions._discrete import (
    Bernoulli,
    Categorical,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    Poisson,
)
from aiograd.distributions._distribution import Distribution
from aiograd.distributions._gamma_family import Beta, Chi2, Dirichlet, Exponential, Gamma
from aiograd.distributions._location_scale import Laplace, Normal, StudentT, Uniform
from aiograd.distributions._multivariate_normal import MultivariateNormal
from aiograd.distributions.constraint_registry import biject_to, transform_to
from aiograd.distributions.kl import kl_divergence, register_kl
from aiograd.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    CatTransform,
    ComposeTransform,
    CumulativeDistributionTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    StackTransform,
    StickBreakingTransform,
    TanhTransform,
    Transform,
    identity_transform,
)

# fmt: off
__all__ = [
    "AbsTransform", "AffineTransform", "Bernoulli", "Beta", "CatTransform", "Categorical", "Chi2", "ComposeTransform",
    "CumulativeDistributionTransform", "Dirichlet", "Distribution", "ExpTransform", "Exponential", "Gamma",
    "Independent", "IndependentTransform", "Laplace", "LogNormal", "LowerCholeskyTransform", "MixtureSameFamily",
    "MultivariateNormal", "Normal", "OneHotCategorical", "OneHotCategoricalStraightThrough", "Poisson",
    "PositiveDefiniteTransform", "PowerTransform", "ReshapeTransform", "SigmoidTransform", "SoftmaxTransform",
    "SoftplusTransform", "StackTransform", "StickBreakingTransform", "StudentT", "TanhTransform", "Transform",
    "TransformedDistribution", "Uniform", "biject_to", "constraints", "identity_transform", "kl_divergence",
    "register_kl", "transform_to", "transforms",
]
# fmt: on
