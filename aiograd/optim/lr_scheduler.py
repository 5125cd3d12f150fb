"""Learning-rate schedules. Call `step()` on one after the optimizer's step."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aiograd._lock import LOCK
from aiograd.optim._optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LRScheduler", "LambdaLR", "StepLR"]


class LRScheduler:
    """The base of all schedules. One of your own overrides `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name}: expected an aiograd.optim.Optimizer, got {type(optimizer).__name__}")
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
        if missing := self.state_dict().keys() - state_dict.keys():
            raise KeyError(
                f"{type(self).__name__}.load_state_dict: {sorted(missing)} are missing; "
                "pass the state dict of the same kind of schedule"
            )
        with LOCK:
            vars(self).update({key: copy.copy(value) for key, value in state_dict.items()})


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
        saved = state_dict.get("lr_lambdas", ())
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})
        for function, attributes in zip(self.lr_lambdas, saved):
            if attributes:
                vars(function).update(attributes)
