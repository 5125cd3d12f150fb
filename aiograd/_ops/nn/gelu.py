"""GELU, which is `x * gate(x)` for the normal distribution function or its tanh approximation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import requires_grad
from aiograd._kernels.slabs import empty, reshaped, slabs
from aiograd._kernels.special import erfc
from aiograd._kernels.tiles import blockwise
from aiograd._ops.core.arguments import float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import WideOp
from aiograd._ops.nn.activations import logistic
from aiograd._values.dtypes import Array, float32
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)
# The tanh form's gate is logistic(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR

# A minimax fit: the normal tail beyond a is exp(-a * a / 2) * t * p(t), with t = scale / (a + shift), to within 1e-8,
# and to five digits however small it is. p starts with -t ** 6, and these follow. It shares its exponential with the
# derivative, and needs no select, which makes it quicker than going through erf.
_TAIL_SCALE, _TAIL_SHIFT = 2.790962899391331, 3.96
_TAIL_COEFFICIENTS = (2.51924274087, -1.24865138059, 0.98660848384, 0.11797575358, 0.22130397145, 0.14201856002)


def _bell_into(bell: Array, x: Array) -> None:
    np.square(x, out=bell)
    bell *= -0.5
    np.exp(bell, out=bell)


def _normal_gate_into(gate: Array, bell: Array, x: Array) -> None:
    """Leaves `exp(-x * x / 2)` in `bell`."""
    if x.dtype != float32:
        gate[...] = _normal_gate(x)
        _bell_into(bell, x)
        return
    t = np.absolute(x, out=bell)
    t += _TAIL_SHIFT
    np.divide(_TAIL_SCALE, t, out=t)
    np.subtract(_TAIL_COEFFICIENTS[0], t, out=gate)
    gate *= t
    for coefficient in _TAIL_COEFFICIENTS[1:]:
        gate += coefficient
        gate *= t
    _bell_into(bell, x)
    gate *= bell
    np.subtract(x > 0, gate, out=gate)  # with the next line, the tail for negative x and 1 minus it for positive
    np.absolute(gate, out=gate)


def _exact_into(out: Array, slope: Array, x: Array, with_slope: bool) -> None:
    _normal_gate_into(out, slope, x)
    if with_slope:
        slope *= x
        slope *= _DENSITY_AT_ZERO
        slope += out
    out *= x


def _approximate_into(out: Array, slope: Array, x: Array, with_slope: bool) -> None:
    gate = np.square(x, out=out)
    if with_slope:
        np.multiply(gate, 3 * _CUBIC, out=slope)
        slope += _LINEAR
    gate *= -_CUBIC
    gate -= _LINEAR
    gate *= x
    np.exp(gate, out=gate)
    gate += 1
    np.divide(1, gate, out=gate)
    if with_slope:
        slope *= 1 - gate
        slope *= x
        slope += 1
        slope *= gate
    out *= x


def _in_blocks(step: Callable[..., None], x: Array, with_slope: bool) -> tuple[Array, Array | None]:
    """Run `step` on pieces so small that a dozen passes stay in the cache. Unwanted, the slope is its scratch space."""
    result, slopes = empty(x, *x.shape), empty(x, *x.shape) if with_slope else None
    flat, scratch = reshaped(x, (x.size,)), None
    for block in slabs(flat):
        out = result.reshape(-1)[block]
        if slopes is not None:
            scratch = slopes.reshape(-1)[block]
        elif scratch is None:
            scratch = np.empty_like(out)
        step(out, scratch[: len(out)], flat[block], with_slope)
    return result, slopes


def _density(x: Any) -> Any:
    return np.exp(x * x * -0.5) * _DENSITY_AT_ZERO


_normal_gate = Op("ndtr", lambda x: erfc(x * -math.sqrt(0.5)) * 0.5, x=lambda g, x: g * _density(x))


def _approximate_rule(g: Any, x: Any) -> Any:
    gate = logistic(x * (_LINEAR + _CUBIC * x * x))
    return g * (gate + gate * (1 - gate) * x * (_LINEAR + 3 * _CUBIC * x * x))


def _gelu(step: Callable[..., None], rule: Callable[..., Any]) -> Op:
    return WideOp(
        "gelu",
        lambda x, with_slope: _in_blocks(step, x, with_slope),
        keeps=("slope",),
        x=rule,
        fused=lambda g, needs, x, slope: (
            blockwise(np.multiply, g, _in_blocks(step, x, True)[1] if slope is None else slope),
        ),
        cost=lambda x, with_slope: x.size * (1 if with_slope else 6 if x.dtype == float32 else 30),
    )


_FORMS = {
    "none": _gelu(_exact_into, lambda g, x: g * (_normal_gate(x) + x * _density(x))),
    "tanh": _gelu(_approximate_into, _approximate_rule),
}


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of `input`, or with `approximate="tanh"` a close fit to that."""
    float_data_of(input, "gelu")
    if approximate not in _FORMS:
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    # The slope costs little beside the value. Saved-tensor hooks are there to save memory, and would not see it.
    mode = current_mode()
    return _FORMS[approximate](input, mode.records and mode.saved_hooks is None and requires_grad(input))
