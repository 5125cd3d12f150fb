"""The optimizers. Each update rule is written once, on bare arrays, for `step`, `step_async` and `fused=True`.

`foreach` is accepted and changes nothing.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from aiograd._kernels.masking import dropped
from aiograd._kernels.row_sparse import RowSparse
from aiograd._ops.factories import full_like, zeros, zeros_like
from aiograd._values.dtypes import Array, float32
from aiograd.optim._fused import Factors, State
from aiograd.optim._optimizer import Optimizer, Params
from aiograd.optim._state import scalar_dtype, state_device, working_dtype
from aiograd.optim._update import Group

_STEPS_BETWEEN_FLUSHES = 32


def _check_not_negative(optimizer: Optimizer, group: Group, *names: str) -> None:
    for name in names:
        if not group[name] >= 0:
            raise ValueError(f"{optimizer._name}: {name} must be 0 or more, got {group[name]}")


def _check_betas(optimizer: Optimizer, group: Group) -> None:
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"{optimizer._name}: betas must be two numbers from 0 up to below 1, got {group['betas']}")


def _refuse_weight_decay(optimizer: Optimizer, op: str, group: Group) -> None:
    if group["weight_decay"]:
        raise RuntimeError(
            f"{op}: weight_decay={group['weight_decay']} would change every row, so {optimizer._name} cannot use it "
            "with a sparse gradient; put the table in a group without it, and add a penalty on the rows to the loss"
        )


def _if_fused(fused: bool | None) -> Group:
    return {"fused": True} if fused else {}


def _refuse_modes(optimizer: Optimizer, capturable: bool, differentiable: bool) -> None:
    if capturable or differentiable:
        raise NotImplementedError(
            f"{optimizer._name}: a step is part of no graph, so it cannot have capturable={capturable} and "
            f"differentiable={differentiable}; leave both False, or write the update with ops"
        )


def _common_factors(group: Group) -> Factors:
    decay = float(group.get("weight_decay", 0))
    return {"rate": float(group["lr"]), "maximize": bool(group["maximize"]), "decay": decay or None}


def _descent(parameter: Array, grad: Array, factors: Factors) -> Array:
    """The gradient of what is minimised, with an L2 penalty."""
    grad = -grad if factors["maximize"] else grad
    return grad if factors["decay"] is None else grad + factors["decay"] * parameter


def _shares(keep: float, name: str) -> Factors:
    """Of the old average and of the new value. The second is computed here, where it has all its digits."""
    return {name: keep, f"1-{name}": 1 - keep}


def _moving_average(state: State, name: str, value: Array, keep: Any, share: Any) -> Array:
    """Starts from zero."""
    average = share * value
    if name in state:
        average += keep * state[name]
    return average


def _without_subnormals(average: Array) -> Array:
    """An average of zero gradients sinks below the normal floats, and rounding keeps it there for good.

    Such numbers are too small to move a weight, and CPUs take several times as long over them.
    """
    return dropped(average, np.abs(average) < np.finfo(average.dtype).smallest_normal)


def _adam_factors(step: float, group: Group) -> Factors:
    """What Adam and its kin share: both averages' shares, and either kind of weight decay."""
    factors, (beta1, beta2) = _common_factors(group), map(float, group["betas"])
    shrinks = factors["decay"] is not None and group.get("decoupled_weight_decay")
    return {
        **factors,
        **_shares(beta1, "beta1"),
        **_shares(beta2, "beta2"),
        "eps": float(group["eps"]),
        "decay": None if shrinks else factors["decay"],
        "shrink": 1 - factors["rate"] * factors["decay"] if shrinks else None,
        "flushes": bool(group.get("fused")) or not step % _STEPS_BETWEEN_FLUSHES,  # which is free in a fused loop
    }


def _shrunk(parameter: Array, factors: Factors) -> Array:
    return parameter if factors["shrink"] is None else parameter * factors["shrink"]


def _mean_gradient(state: State, grad: Array, factors: Factors) -> Array:
    average = _moving_average(state, "exp_avg", grad, factors["beta1"], factors["1-beta1"])
    return _without_subnormals(average) if factors.get("flushes") else average


def _adam_averages(state: State, grad: Array, factors: Factors) -> State:
    return {
        "exp_avg": _mean_gradient(state, grad, factors),
        "exp_avg_sq": _moving_average(state, "exp_avg_sq", grad * grad, factors["beta2"], factors["1-beta2"]),
    }


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    _numpy_calls = 4
    _state_names = frozenset({"momentum_buffer"})

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, {**settings, "maximize": maximize, **_if_fused(fused)})

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "momentum", "weight_decay")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError(
                f"{self._name}: nesterov needs momentum above 0 and no dampening, "
                f"got momentum={group['momentum']} and dampening={group['dampening']}"
            )

    def _steps_on_rows(self, op: str, group: Group) -> bool:
        _refuse_weight_decay(self, op, group)
        return not group["momentum"]  # which goes on moving every row that has ever had a gradient

    def _factors(self, step: float, group: Group) -> Factors:
        momentum, dampening = float(group["momentum"]), float(group["dampening"])
        own = {"momentum": momentum or None, "share": 1 - dampening if dampening else None}
        return {**_common_factors(group), **own, "nesterov": bool(group["nesterov"])}

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        direction, rate, momentum = _descent(parameter, grad, factors), factors["rate"], factors["momentum"]
        if momentum is None:
            return parameter - rate * direction, {}
        if "momentum_buffer" in state:
            velocity = momentum * state["momentum_buffer"]
            velocity += direction if factors["share"] is None else factors["share"] * direction
        else:
            velocity = direction.copy()
        direction = direction + momentum * velocity if factors["nesterov"] else velocity
        return parameter - rate * direction, {"momentum_buffer": velocity}


class Adam(Optimizer):
    """Adam (Kingma and Ba), or AMSGrad (Reddi et al.)."""

    _numpy_calls = 14
    _state_names = frozenset({"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"})

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        super().__init__(params, {**settings, "decoupled_weight_decay": decoupled_weight_decay, **_if_fused(fused)})

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "eps", "weight_decay")
        _check_betas(self, group)

    def _factors(self, step: float, group: Group) -> Factors:
        factors = _adam_factors(step, group)
        factors["rate"] /= 1 - factors["beta1"] ** step
        factors["root_correction"] = math.sqrt(1 - factors["beta2"] ** step)
        factors["amsgrad"] = bool(group["amsgrad"])
        return factors

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        parameter = _shrunk(parameter, factors)
        new = _adam_averages(state, _descent(parameter, grad, factors), factors)
        square = new["exp_avg_sq"]
        if factors["amsgrad"]:
            square = new["max_exp_avg_sq"] = np.maximum(square, state.get("max_exp_avg_sq", 0))
        scale = np.sqrt(square)
        scale /= factors["root_correction"]
        scale += factors["eps"]
        change = new["exp_avg"] / scale
        change *= factors["rate"]
        return parameter - change, new


class AdamW(Adam):
    """Adam with weight decay that shrinks the weights directly (Loshchilov and Hutter)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)

    def _loaded_group(self, op: str, own: Group, saved: Group) -> Group:
        # It stays an AdamW when it takes over the state of an Adam.
        return super()._loaded_group(op, own, {**saved, "decoupled_weight_decay": True})


class NAdam(Optimizer):
    """Adam with Nesterov momentum (Dozat), which rises with the steps at a pace set by `momentum_decay`."""

    _numpy_calls = 16
    _state_names = frozenset({"step", "mu_product", "exp_avg", "exp_avg_sq"})
    _product_name = "mu_product"

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        _refuse_modes(self, capturable, differentiable)
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay)
        switches = dict(decoupled_weight_decay=decoupled_weight_decay, maximize=maximize)
        super().__init__(params, {**settings, **switches, **_if_fused(fused)})

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "eps", "weight_decay", "momentum_decay")
        _check_betas(self, group)

    @staticmethod
    def _momentum(step: float, group: Group) -> float:
        return float(group["betas"][0]) * (1 - math.pow(0.96, step * float(group["momentum_decay"])) / 2)

    def _next_product(self, product: float, step: float, group: Group) -> float:
        stored = scalar_dtype("mu_product").type
        return float(stored(product) * stored(self._momentum(step, group)))

    def _factors(self, step: float, group: Group) -> Factors:
        factors, product = _adam_factors(step, group), group["mu_product"]
        now, ahead = self._momentum(step, group), self._momentum(step + 1, group)
        return factors | {
            "root_correction": math.sqrt(1 - factors["beta2"] ** step),
            "grad_rate": factors["rate"] * (1 - now) / (1 - product),
            "rate": factors["rate"] * ahead / (1 - product * ahead),
        }

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        grad = _descent(parameter, grad, factors)
        new = _adam_averages(state, grad, factors)
        scale = np.sqrt(new["exp_avg_sq"]) / factors["root_correction"] + factors["eps"]
        change = factors["grad_rate"] * (grad / scale) + factors["rate"] * (new["exp_avg"] / scale)
        return _shrunk(parameter, factors) - change, new


class RAdam(Optimizer):
    """Rectified Adam (Liu et al.): plain momentum until the gradient's variance is known well enough to divide by."""

    _numpy_calls = 14
    _state_names = frozenset({"step", "exp_avg", "exp_avg_sq"})

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        _refuse_modes(self, capturable, differentiable)
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, {**settings, "decoupled_weight_decay": decoupled_weight_decay, **_if_fused(fused)})

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "eps", "weight_decay")
        _check_betas(self, group)

    def _factors(self, step: float, group: Group) -> Factors:
        factors = _adam_factors(step, group)
        rate, faded = factors["rate"] / (1 - factors["beta1"] ** step), factors["beta2"] ** step
        # How many gradients the average of squares is worth in the long run, and by now.
        limit = 2 / factors["1-beta2"] - 1
        length = limit - 2 * step * faded / (1 - faded)
        if adapts := length > 5:
            rate *= math.sqrt((1 - faded) * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
        return factors | {"rate": rate, "adapts": adapts}

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        new = _adam_averages(state, _descent(parameter, grad, factors), factors)
        direction = new["exp_avg"]
        if factors["adapts"]:
            direction = direction / (np.sqrt(new["exp_avg_sq"]) + factors["eps"])
        return _shrunk(parameter, factors) - factors["rate"] * direction, new


class Adamax(Optimizer):
    """Adam that divides by a fading maximum of the gradient's size (Kingma and Ba)."""

    _numpy_calls = 11
    _state_names = frozenset({"step", "exp_avg", "exp_inf"})

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        _refuse_modes(self, capturable, differentiable)
        settings = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, {**settings, **_if_fused(fused)})

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "eps", "weight_decay")
        _check_betas(self, group)

    def _factors(self, step: float, group: Group) -> Factors:
        factors = _adam_factors(step, group)
        return factors | {"rate": factors["rate"] / (1 - factors["beta1"] ** step)}

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        grad = _descent(parameter, grad, factors)
        mean, peak = _mean_gradient(state, grad, factors), np.abs(grad) + factors["eps"]
        if "exp_inf" in state:
            peak = np.maximum(peak, factors["beta2"] * state["exp_inf"])
        return parameter - factors["rate"] * (mean / peak), {"exp_avg": mean, "exp_inf": peak}


class Adadelta(Optimizer):
    """Scales the gradient by the running size of the changes over that of the gradients (Zeiler)."""

    _numpy_calls = 16
    _state_names = frozenset({"step", "square_avg", "acc_delta"})

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        _refuse_modes(self, capturable, differentiable)
        settings = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, {**settings, **_if_fused(fused)})

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "eps", "weight_decay")
        if not 0 <= group["rho"] <= 1:
            raise ValueError(f"{self._name}: rho must be from 0 to 1, got {group['rho']}")

    def _factors(self, step: float, group: Group) -> Factors:
        return {**_common_factors(group), **_shares(float(group["rho"]), "rho"), "eps": float(group["eps"])}

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        grad, shares, eps = _descent(parameter, grad, factors), (factors["rho"], factors["1-rho"]), factors["eps"]
        square = _moving_average(state, "square_avg", grad * grad, *shares)
        earlier = state["acc_delta"] if "acc_delta" in state else np.zeros_like(grad)
        change = np.sqrt(earlier + eps) / np.sqrt(square + eps) * grad
        new = {"square_avg": square, "acc_delta": _moving_average(state, "acc_delta", change * change, *shares)}
        return parameter - factors["rate"] * change, new


class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square."""

    _numpy_calls = 12
    _state_names = frozenset({"step", "square_avg", "momentum_buffer", "grad_avg"})

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = dict(lr=lr, momentum=momentum, alpha=alpha, eps=eps, centered=centered, weight_decay=weight_decay)
        super().__init__(params, {**settings, "maximize": maximize, **_if_fused(fused)})

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "eps", "momentum", "weight_decay", "alpha")

    def _factors(self, step: float, group: Group) -> Factors:
        own = {"eps": float(group["eps"]), "momentum": float(group["momentum"]) or None}
        return {
            **_common_factors(group),
            **_shares(float(group["alpha"]), "alpha"),
            **own,
            "centered": bool(group["centered"]),
        }

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        grad, shares = _descent(parameter, grad, factors), (factors["alpha"], factors["1-alpha"])
        square = _moving_average(state, "square_avg", grad * grad, *shares)
        new = {"square_avg": square}
        if factors["centered"]:
            mean = new["grad_avg"] = _moving_average(state, "grad_avg", grad, *shares)
            # On a steady gradient the difference is rounding error of either sign, so it is kept above that.
            square = np.maximum(square - mean * mean, square * float(np.finfo(square.dtype).eps))
        direction = grad / (np.sqrt(square) + factors["eps"])
        if factors["momentum"] is not None:
            direction += factors["momentum"] * state.get("momentum_buffer", 0)
            new["momentum_buffer"] = direction
        return parameter - factors["rate"] * direction, new


class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of its squares so far (Duchi et al.). It takes sparse gradients."""

    _numpy_calls = 8
    _state_names = frozenset({"step", "sum"})

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
    ) -> None:
        settings = dict(lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(
            params, {**settings, "initial_accumulator_value": initial_accumulator_value, **_if_fused(fused)}
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Optimize further parameters, with settings of their own. As in PyTorch, their state is made at once."""
        super().add_param_group(param_group)
        start = param_group["initial_accumulator_value"]
        for parameter in param_group["params"]:
            dtype = working_dtype(parameter.dtype)
            total = full_like(parameter, start, dtype=dtype) if start else zeros_like(parameter, dtype=dtype)
            self.state[parameter] = {
                "step": zeros((), dtype=float32, device=state_device(parameter, "step")),
                "sum": total,
            }

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def _steps_on_rows(self, op: str, group: Group) -> bool:
        _refuse_weight_decay(self, op, group)
        return True

    def _factors(self, step: float, group: Group) -> Factors:
        rate = float(group["lr"]) / (1 + (step - 1) * float(group["lr_decay"]))
        own = {"rate": rate, "eps": float(group["eps"]), "start": float(group["initial_accumulator_value"])}
        return _common_factors(group) | own

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        grad = _descent(parameter, grad, factors)
        total = grad * grad + state.get("sum", factors["start"])
        return parameter - factors["rate"] * (grad / (np.sqrt(total) + factors["eps"])), {"sum": total}


class SparseAdam(Optimizer):
    """Adam for sparse gradients: only the rows that a gradient has, and their averages, change."""

    _numpy_calls = 14
    _state_names = frozenset({"step", "exp_avg", "exp_avg_sq"})

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, maximize=maximize, **_if_fused(fused)))

    def _check_settings(self, group: Group) -> None:
        _check_not_negative(self, group, "lr", "eps")
        _check_betas(self, group)

    def _check_gradient(self, op: str, grad: Array) -> None:
        if type(grad) is not RowSparse:
            raise RuntimeError(
                f"{op}: {self._name} needs sparse gradients, and that of a parameter of shape {grad.shape} is dense; "
                "give it to Adam, or use it only through an Embedding or EmbeddingBag with sparse=True"
            )

    def _steps_on_rows(self, op: str, group: Group) -> bool:
        return True

    def _factors(self, step: float, group: Group) -> Factors:
        beta1, beta2 = map(float, group["betas"])
        own = {"rate": float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step), "eps": float(group["eps"])}
        return {**_common_factors(group), **_shares(beta1, "beta1"), **_shares(beta2, "beta2"), **own, "decay": None}

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        new = _adam_averages(state, _descent(parameter, grad, factors), factors)
        return parameter - factors["rate"] * (new["exp_avg"] / (np.sqrt(new["exp_avg_sq"]) + factors["eps"])), new
