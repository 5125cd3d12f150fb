"""Learning-rate schedules. Call `step()` on one after the optimizer's step."""

from __future__ import annotations

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from aiograd._atomic import LOCK
from aiograd._tensor.arguments import check_awaited
from aiograd.optim._optimizer import Optimizer

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "ReduceLROnPlateau",
    "StepLR",
]


class LRScheduler:
    """The base of all schedules. One of your own overrides `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        _check_optimizer(name, optimizer)
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise KeyError(
                f"{name}: last_epoch={last_epoch} resumes a schedule, but the optimizer has no 'initial_lr'; "
                "load its state dict first"
            )
        self.optimizer = optimizer
        self.base_lrs: list[float] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._step_count = 0
        self.step()

    def get_lr(self) -> list[float]:
        """Work out each group's rate for `last_epoch`. To read the rates in force, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr()")

    def get_last_lr(self) -> list[float]:
        """The rate that this schedule last gave each group."""
        return self._last_lr

    def step(self) -> None:
        """Move on by one epoch, and set the optimizer's rates."""
        with LOCK:
            self.last_epoch += 1
            try:
                self._last_lr: list[float] = self._rate_for_each_group()
            except BaseException:
                self.last_epoch -= 1
                raise
            self._step_count += 1
            for group, rate in zip(self.optimizer.param_groups, self._last_lr):
                group["lr"] = rate

    def _rate_for_each_group(self) -> list[float]:
        rates, groups = list(self.get_lr()), len(self.optimizer.param_groups)
        if len(rates) != groups:
            raise ValueError(
                f"{type(self).__name__}.step: the schedule gives {len(rates)} rates for {groups} groups; "
                "it needs one for each, so make it after the last add_param_group"
            )
        return rates

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The schedule's settings and position. The rates in force are in the optimizer's state dict."""
        with LOCK:
            return {key: copy.copy(value) for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave. Load the optimizer's state too, after making the schedule."""
        check_awaited(f"{type(self).__name__}.load_state_dict", "state_dict", state_dict)
        if missing := self.state_dict().keys() - state_dict.keys():
            raise KeyError(
                f"{type(self).__name__}.load_state_dict: {sorted(missing)} are missing; "
                "pass the state dict of the same kind of schedule"
            )
        with LOCK:
            vars(self).update({key: copy.copy(value) for key, value in state_dict.items()})


def _check_optimizer(op: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{op}: expected an aiograd.optim.Optimizer, got {type(optimizer).__name__}")


def _check_positive(op: str, name: str, value: int) -> int:
    if not value > 0:
        raise ValueError(f"{op}: {name} must be above 0, got {value}")
    return value


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size = _check_positive("StepLR", "step_size", step_size)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        drops = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return [rate * self.gamma if drops else rate for rate in self._rates()]


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each epoch in `milestones`, as often as it is listed."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones: Mapping[int, int] = Counter(milestones)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [rate * self.gamma ** self.milestones.get(self.last_epoch, 0) for rate in self._rates()]


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [rate * self.gamma if self._step_count else rate for rate in self._rates()]


class LinearLR(LRScheduler):
    """Scales the rate by a factor that goes evenly from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < start_factor <= 1:
            raise ValueError(f"LinearLR: start_factor must be above 0 and at most 1, got {start_factor}")
        if not 0 <= end_factor <= 1:
            raise ValueError(f"LinearLR: end_factor must be from 0 to 1, got {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        done = epoch / self.total_iters
        return (1 - done) * self.start_factor + done * self.end_factor

    def get_lr(self) -> list[float]:
        epoch = self.last_epoch
        if epoch == 0:
            return [rate * self.start_factor for rate in self._rates()]
        if self._step_count == 0 or epoch > self.total_iters:  # resumed, or finished
            return self._rates()
        return [rate * self._factor(epoch) / self._factor(epoch - 1) for rate in self._rates()]


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine wave of `T_max` epochs, after which it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max = _check_positive("CosineAnnealingLR", "T_max", T_max)
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: int) -> float:
        return (1 + math.cos(math.pi * epoch / self.T_max)) / 2

    def get_lr(self) -> list[float]:
        epoch, floor, height = self.last_epoch, self.eta_min, self._height(self.last_epoch)
        if epoch == 0:
            return self._rates()
        if self._step_count == 0:  # resumed
            return [floor + (base - floor) * height for base in self.base_lrs]
        # From the rate in force, so that another schedule's changes, or the user's, carry through.
        if (epoch - 1) % (2 * self.T_max) == self.T_max:  # leaving the bottom, where the height is 0
            return [rate + (base - floor) * height for rate, base in zip(self._rates(), self.base_lrs)]
        return [floor + (rate - floor) * height / self._height(epoch - 1) for rate in self._rates()]


class LambdaLR(LRScheduler):
    """Sets the rate to the initial one times `lr_lambda(epoch)`. Give one function, or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        groups = len(getattr(optimizer, "param_groups", ()))
        self.lr_lambdas = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * groups
        if len(self.lr_lambdas) != groups:
            raise ValueError(f"LambdaLR: got {len(self.lr_lambdas)} functions for {groups} groups; give one for each")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas)]

    def state_dict(self) -> dict[str, Any]:
        """As for other schedules. Functions are left out; of a callable object, the attributes are kept."""
        attributes = [
            None if inspect.isroutine(each) else dict(getattr(each, "__dict__", {})) for each in self.lr_lambdas
        ]
        return {**super().state_dict(), "lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave, keeping this schedule's own functions."""
        check_awaited(f"{type(self).__name__}.load_state_dict", "state_dict", state_dict)
        saved = state_dict.get("lr_lambdas", ())
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})
        for function, attributes in zip(self.lr_lambdas, saved):
            if attributes:
                vars(function).update(attributes)


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once the metric given to `step` has not improved for over `patience` epochs.

    Args:
        mode: "min" if a lower metric is better, or "max".
        threshold: by how much a metric must beat the best: a share of it if `threshold_mode` is "rel", or "abs".
        cooldown: the epochs after a cut that do not count.
        min_lr: the lowest rate, or one for each group.
        eps: a cut no larger than this is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        name = type(self).__name__
        _check_optimizer(name, optimizer)
        if not factor < 1:
            raise ValueError(f"{name}: factor must be below 1, got {factor}")
        if mode not in ("min", "max"):
            raise ValueError(f"{name}: mode must be 'min' or 'max', got {mode!r}")
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(f"{name}: threshold_mode must be 'rel' or 'abs', got {threshold_mode!r}")
        # Not the base's constructor, which takes a first step, and there is no metric yet.
        self.optimizer = optimizer
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.min_lrs = list(min_lr) if isinstance(min_lr, Sequence) else [min_lr] * len(optimizer.param_groups)
        self._fit_min_lrs(name)
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    def _fit_min_lrs(self, op: str) -> None:
        groups = len(self.optimizer.param_groups)
        if len(self.min_lrs) != groups:
            if self.default_min_lr is None:
                raise ValueError(
                    f"{op}: min_lr has {len(self.min_lrs)} rates for {groups} groups; give one number, or one for each"
                )
            self.min_lrs = [self.default_min_lr] * groups

    def _improves(self, metric: float) -> bool:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric > bar if self.mode == "max" else metric < bar

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Note an epoch's metric, such as the validation loss, and cut the optimizer's rates if it is time."""
        op = f"{type(self).__name__}.step"
        check_awaited(op, "metrics", metrics)
        metric = float(metrics)
        with LOCK:
            self._fit_min_lrs(op)
            self.last_epoch += 1
            if self._improves(metric):
                self.best, self.num_bad_epochs = metric, 0
            elif self.cooldown_counter <= 0:
                self.num_bad_epochs += 1
            self.cooldown_counter = max(self.cooldown_counter - 1, 0)
            if self.num_bad_epochs > self.patience:
                self.num_bad_epochs, self.cooldown_counter = 0, self.cooldown
                for group, floor in zip(self.optimizer.param_groups, self.min_lrs):
                    lowered = max(group["lr"] * self.factor, floor)
                    if group["lr"] - lowered > self.eps:
                        group["lr"] = lowered
            self._last_lr = self._rates()
