"""Activations as layers."""

from __future__ import annotations

from typing import Unpack

from aiograd._tensor import Tensor
from aiograd.nn import functional as F
from aiograd.nn._module import Module
from aiograd.nn._stateless import OneInput
from aiograd.nn._weights import Placement, add_weight, fill_constant
from aiograd.nn.parameter import Parameter


class _Plain(OneInput):
    """An activation without settings."""

    def __init__(self) -> None:
        super().__init__()


class _MayBeInPlace(OneInput):
    """An activation whose only setting is `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class _AlongDim(OneInput):
    """An activation along one dimension."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__(dim=dim)


class Sigmoid(_Plain, function=Tensor.sigmoid):
    """`1 / (1 + exp(-x))`."""


class Tanh(_Plain, function=Tensor.tanh):
    """The hyperbolic tangent."""


class LogSigmoid(_Plain, function=F.logsigmoid):
    """`log(sigmoid(x))`."""


class Softsign(_Plain, function=F.softsign):
    """`x / (1 + abs(x))`."""


class Tanhshrink(_Plain, function=F.tanhshrink):
    """`x - tanh(x)`."""


class Hardsigmoid(_MayBeInPlace, function=F.hardsigmoid):
    """`relu6(x + 3) / 6`."""


class ReLU(_MayBeInPlace, function=F.relu):
    """`max(x, 0)`."""


class ReLU6(_MayBeInPlace, function=F.relu6):
    """`x`, clamped to between 0 and 6."""


class SELU(_MayBeInPlace, function=F.selu):
    """ELU, scaled to keep mean 0 and variance 1."""


class SiLU(_MayBeInPlace, function=F.silu):
    """`x * sigmoid(x)`."""


class Mish(_MayBeInPlace, function=F.mish):
    """`x * tanh(softplus(x))`."""


class Hardswish(_MayBeInPlace, function=F.hardswish):
    """`x * relu6(x + 3) / 6`."""


class Softmax(_AlongDim, function=F.softmax):
    """Exponentials that sum to 1 along `dim`."""


class Softmin(_AlongDim, function=F.softmin):
    """The softmax of `-x` along `dim`."""


class LogSoftmax(_AlongDim, function=F.log_softmax):
    """The logarithm of the softmax along `dim`."""


class LeakyReLU(OneInput, function=F.leaky_relu):
    """`x` above 0, and `negative_slope * x` below."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(negative_slope=negative_slope, inplace=inplace)


class ELU(OneInput, function=F.elu):
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class CELU(OneInput, function=F.celu):
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class GELU(OneInput, function=F.gelu):
    """`x` times the normal distribution function at `x`: exact, or with `approximate="tanh"`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__(approximate=approximate)


class GLU(OneInput, function=F.glu):
    """The first half along `dim`, times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim=dim)


class Hardtanh(OneInput, function=F.hardtanh):
    """`x`, clamped to between `min_val` and `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(min_val=min_val, max_val=max_val, inplace=inplace)


class Softplus(OneInput, function=F.softplus):
    """`log(1 + exp(beta * x)) / beta`, and just `x` once `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(beta=beta, threshold=threshold)


class Hardshrink(OneInput, function=F.hardshrink):
    """0 where `x` is within `lambd` of 0, and `x` elsewhere."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__(lambd=lambd)


class Softshrink(OneInput, function=F.softshrink):
    """`x`, moved towards 0 by at most `lambd`."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__(lambd=lambd)


class Threshold(OneInput, function=F.threshold):
    """`x` above `threshold`, and `value` elsewhere."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(threshold=threshold, value=value, inplace=inplace)


class PReLU(Module):
    """`LeakyReLU` that learns its slope, or one for each channel, starting from `init`."""

    weight: Parameter
    _shown = ("num_parameters",)

    def __init__(self, num_parameters: int = 1, init: float = 0.25, **placement: Unpack[Placement]) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        add_weight(self, "weight", (num_parameters,), placement)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Go back to the slope `init`."""
        fill_constant(self.init, self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)
