"""Ways to fill a tensor with initial weights. Each works in place, outside the graph, and returns the tensor."""

from __future__ import annotations

import math

import numpy as np

from aiograd._graph.base import wrap
from aiograd._kernels.forks import between_forks
from aiograd._ops.core.arguments import data_of, float_data_of
from aiograd._ops.core.generator import Generator
from aiograd._ops.random import normal_array, uniform_array
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU
from aiograd._values.dtypes import Array, float64
from aiograd.autograd.grad_mode import no_grad

# fmt: off
__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "orthogonal_", "sparse_", "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]
# fmt: on

_LINEAR = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_GAINS = dict.fromkeys((*_LINEAR, "sigmoid"), 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights' spread that makes up for an activation. `param` is the slope of "leaky_relu"."""
    if nonlinearity == "leaky_relu":
        if isinstance(param, bool) or not isinstance(param, int | float | None):
            raise ValueError(f"calculate_gain: the slope of leaky_relu must be a number, got {param!r}")
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: no gain is known for {nonlinearity!r}; use one of {[*_GAINS, 'leaky_relu']}")
    return _GAINS[nonlinearity]


def _write(tensor: Tensor, values: Array) -> Tensor:
    with no_grad():
        return tensor.copy_(wrap(np.asarray(values), CPU))


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Every element `val`."""
    data_of(tensor, "constant_", "tensor")
    with no_grad():
        return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Every element 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Every element 1."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix, as far as it fits."""
    shape = data_of(tensor, "eye_", "tensor").shape
    if len(shape) != 2:
        raise ValueError(f"eye_: the tensor must have 2 dimensions, got shape {shape}")
    return _write(tensor, np.eye(shape[0], shape[1], dtype=tensor.dtype))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Make a convolution's weight pass on, in each group, as many channels as it can unchanged."""
    shape = data_of(tensor, "dirac_", "tensor").shape
    if len(shape) not in (3, 4, 5) or shape[0] % groups:
        raise ValueError(f"dirac_: expected 3 to 5 dimensions, the first a multiple of {groups}; got shape {shape}")
    values = np.zeros(shape, tensor.dtype)
    values[:, :, *[size // 2 for size in shape[2:]]] = np.tile(np.eye(shape[0] // groups, shape[1]), (groups, 1))
    return _write(tensor, values)


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Fill a matrix with normal samples, except for that share of each column, which is zero."""
    shape = float_data_of(tensor, "sparse_", "tensor").shape
    if len(shape) != 2:
        raise ValueError(f"sparse_: the tensor must have 2 dimensions, got shape {shape}")
    is_kept = uniform_array(shape, float64, generator).argsort(0) >= math.ceil(sparsity * shape[0])
    return _write(tensor, np.where(is_kept, std * normal_array(shape, float64, generator), 0))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform between `a` and `b`."""
    float_data_of(tensor, "uniform_", "tensor")
    with no_grad():
        return tensor.uniform_(a, b, generator=generator)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with this mean and standard deviation."""
    float_data_of(tensor, "normal_", "tensor")
    with no_grad():
        return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, kept between the values `a` and `b`."""
    data = float_data_of(tensor, "trunc_normal_", "tensor")
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: std must be above 0 and a below b, got std={std}, a={a} and b={b}")
    if tensor.is_meta:
        return tensor
    low, high = (a - mean) / std, (b - mean) / std
    sign = -1 if high < 0 else 1  # so that the range never lies wholly below the mean
    low, high = sorted((sign * low, sign * high))
    samples = np.empty(0)
    while samples.size < data.size:
        samples = np.append(samples, _within(low, high, data.size - samples.size, generator))
    return _write(tensor, (mean + sign * std * samples).clip(a, b).reshape(data.shape))


def _within(low: float, high: float, tries: int, generator: Generator | None) -> Array:
    """Standard normal draws in a range, by rejection from whichever proposal keeps a good share of its tries."""
    peak = max(low, 0)
    if low < 0.5 and high - low > 2:
        draws = normal_array((tries,), float64, generator)
        return draws[(draws >= low) & (draws <= high)]
    where, chance = uniform_array((2, tries), float64, generator)
    if (high - low) * max(peak, 1) <= 2:
        draws = low + (high - low) * where
        return draws[chance < np.exp((peak**2 - draws**2) / 2)]
    draws = low - np.log1p(-where) / low  # the tail is close to an exponential
    return draws[(chance < np.exp(-((draws - low) ** 2) / 2)) & (draws <= high)]


def _fans(tensor: Tensor, op: str) -> dict[str, int]:
    """How many inputs reach one output, and how many outputs one input reaches; at least 1 for an empty tensor."""
    shape = float_data_of(tensor, op, "tensor").shape
    if len(shape) < 2:
        raise ValueError(f"{op}: a weight needs at least 2 dimensions, got shape {shape}; for a bias use zeros_")
    kernel = math.prod(shape[2:])
    return {"fan_in": max(shape[1] * kernel, 1), "fan_out": max(shape[0] * kernel, 1)}


def _xavier_std(op: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor, op).values()))


def _kaiming_std(op: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor, op)
    fan = fans.get(str(mode).lower())
    if fan is None:
        raise ValueError(f"{op}: mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(fan)


def _uniform_with_std(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform, with variance `2 * gain**2 / (fan_in + fan_out)` (Glorot and Bengio)."""
    return _uniform_with_std(tensor, _xavier_std("xavier_uniform_", tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with variance `2 * gain**2 / (fan_in + fan_out)` (Glorot and Bengio)."""
    return normal_(tensor, 0, _xavier_std("xavier_normal_", tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with variance `gain**2 / fan` (He et al.). `a` is the slope of "leaky_relu"."""
    return _uniform_with_std(tensor, _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with variance `gain**2 / fan` (He et al.). `a` is the slope of "leaky_relu"."""
    return normal_(tensor, 0, _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """A random matrix with orthonormal rows or columns, times `gain` (Saxe et al.). Later dimensions count as one."""
    columns, rows = _fans(tensor, "orthogonal_")["fan_in"], len(tensor)
    if not tensor.numel() or tensor.is_meta:
        return tensor
    q, r = between_forks(np.linalg.qr, normal_array((max(rows, columns), min(rows, columns)), float64, generator))
    q *= gain * np.sign(np.diagonal(r))  # without the signs, QR's own convention would bias the draw
    return _write(tensor, (q.T if rows < columns else q).reshape(tensor.shape))
