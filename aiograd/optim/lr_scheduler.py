"""Learning-rate schedules. Call `step()` on one after the optimizer's step."""

from __future__ import annotations

import bisect
import copy
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, ClassVar, SupportsFloat

from aiograd._atomic import LOCK
from aiograd._tensor.arguments import check_awaited
from aiograd.optim._optimizer import Optimizer
from aiograd.optim._schedule_settings import (
    check_count,
    check_optimizer,
    check_positive,
    check_strategy,
    eased,
    for_each_group,
)

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class LRScheduler:
    """The base of all schedules. One of your own overrides `get_lr`."""

    _compounds: ClassVar[bool] = False  # it scales the rate in force, so to take over from another it must reset that

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        check_optimizer(name, optimizer)
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise KeyError(
                f"{name}: last_epoch={last_epoch} resumes a schedule, but the optimizer has no 'initial_lr'; "
                "load its state dict first"
            )
        self.optimizer = optimizer
        self.base_lrs: list[float] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._begin()

    def _begin(self) -> None:
        self._step_count = 0
        self.step()

    def _with_parts(self) -> Iterator[LRScheduler]:
        """Itself, and all schedules that its `step` may move."""
        yield self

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


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    _compounds = True

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size = check_positive("StepLR", "step_size", step_size)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        drops = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return [rate * self.gamma if drops else rate for rate in self._rates()]


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each epoch in `milestones`, as often as it is listed."""

    _compounds = True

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

    _compounds = True

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [rate * self.gamma if self._step_count else rate for rate in self._rates()]


class ConstantLR(LRScheduler):
    """Scales the rate by `factor` for the first `total_iters` epochs."""

    _compounds = True

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"ConstantLR: factor must be from 0 to 1, got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return [rate * self.factor for rate in self._rates()]
        if self.last_epoch != self.total_iters:
            return self._rates()
        return [rate / self.factor for rate in self._rates()] if self.factor else self.base_lrs


class PolynomialLR(LRScheduler):
    """Scales the rate by the share of `total_iters` epochs that is still to come, to the given `power`."""

    _compounds = True

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        left = self.total_iters - self.last_epoch
        if self._step_count == 0 or left < 0:
            return self._rates()
        return [rate * (left / (left + 1)) ** self.power for rate in self._rates()]


class LinearLR(LRScheduler):
    """Scales the rate by a factor that goes evenly from `start_factor` to `end_factor` in `total_iters` epochs."""

    _compounds = True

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

    _compounds = True

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max = check_positive("CosineAnnealingLR", "T_max", T_max)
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


class CosineAnnealingWarmRestarts(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine wave of `T_0` epochs, then starts one `T_mult` times as long."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        name = type(self).__name__
        self.T_0 = self.T_i = check_count(name, "T_0", T_0)
        self.T_mult = check_count(name, "T_mult", T_mult)
        if not isinstance(eta_min, Real):
            raise ValueError(f"{name}: eta_min must be a number, got {eta_min!r}")
        self.eta_min: float = eta_min
        self.T_cur: float = last_epoch  # how far into the wave, whose length is `T_i`
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        height = (1 + math.cos(math.pi * self.T_cur / self.T_i)) / 2
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Move on by one epoch, or go to `epoch`, which may have a fraction."""
        if epoch is not None and not 0 <= epoch < math.inf:
            raise ValueError(f"{type(self).__name__}.step: epoch must be finite and 0 or more, got {epoch}")
        with LOCK:
            earlier = self.T_cur, self.T_i, self.last_epoch
            if epoch is not None or self.last_epoch < 0:
                self.T_cur, self.T_i = self._place_of(epoch or 0)
                self.last_epoch = math.floor(epoch or 0) - 1
            elif self.T_cur + 1 < self.T_i:
                self.T_cur += 1
            else:
                self.T_cur, self.T_i = (self.T_cur + 1) % self.T_i, self.T_i * self.T_mult
            try:
                super().step()
            except BaseException:
                self.T_cur, self.T_i, self.last_epoch = earlier
                raise

    def _place_of(self, epoch: float) -> tuple[float, int]:
        length = self.T_0
        if self.T_mult == 1:
            return epoch % length, length
        while epoch >= length:
            epoch, length = epoch - length, length * self.T_mult
        return epoch, length


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and lowers it far below its start, while the momentum does the opposite (Smith).

    Step it after each batch. `max_lr` and the momenta are each one number, or one for each group.

    Args:
        total_steps: the length of the cycle; or give `epochs` and `steps_per_epoch`.
        pct_start: the share of it in which the rate rises.
        anneal_strategy: "cos" or "linear".
        cycle_momentum: move `momentum`, or the first of `betas`, from `max_momentum` to `base_momentum` and back.
        div_factor: the first rate is `max_lr` over this, and the last is the first over `final_div_factor`.
        three_phase: come back to the first rate as fast as it rose, and only then go below it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        name = type(self).__name__
        check_optimizer(name, optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError(f"{name}: the cycle has no length; give total_steps, or epochs and steps_per_epoch")
            total_steps = check_count(name, "epochs", epochs) * check_count(name, "steps_per_epoch", steps_per_epoch)
        self.total_steps = check_count(name, "total_steps", total_steps)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"{name}: pct_start must be from 0 to 1, got {pct_start}")
        self._schedule_phases = self._phases(pct_start * total_steps - 1, total_steps - 1, three_phase)
        self._anneal_func_type, self.cycle_momentum = check_strategy(name, anneal_strategy), cycle_momentum
        peaks = for_each_group(name, "max_lr", max_lr, optimizer)
        starts = [peak / div_factor for peak in peaks]
        levels = {"initial_lr": starts, "max_lr": peaks, "min_lr": [start / final_div_factor for start in starts]}
        if cycle_momentum:
            if not optimizer.defaults.keys() & {"momentum", "betas"}:
                raise ValueError(f"{name}: {optimizer._name} has no momentum or betas; pass cycle_momentum=False")
            self.use_beta1 = "betas" in optimizer.defaults
            for key, value in ("max_momentum", max_momentum), ("base_momentum", base_momentum):
                levels[key] = for_each_group(name, key, value, optimizer)
        with LOCK:
            if last_epoch == -1:
                for group, *values in zip(optimizer.param_groups, *levels.values()):
                    group.update(zip(levels, values))
            super().__init__(optimizer, last_epoch)

    @staticmethod
    def _phases(peak: float, last: int, three_phase: bool) -> list[dict[str, Any]]:
        """Each names the settings of a group that it goes from and to, as in PyTorch's state dicts."""
        start, top, end = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum"), ("min_lr", "max_momentum")
        stops = [(0, start), (peak, top), *([(2 * peak, start)] if three_phase else []), (last, end)]
        return [
            dict(end_step=step, start_lr=old[0], end_lr=new[0], start_momentum=old[1], end_momentum=new[1])
            for (_, old), (step, new) in itertools.pairwise(stops)
        ]

    def _values(self, setting: str) -> list[float]:
        begin, phases = 0, self._schedule_phases
        for phase in phases:
            if self.last_epoch <= phase["end_step"] or phase is phases[-1]:
                break
            begin = phase["end_step"]
        length = phase["end_step"] - begin
        share = eased(self._anneal_func_type, (self.last_epoch - begin) / length if length else 1)
        old, new = phase[f"start_{setting}"], phase[f"end_{setting}"]
        return [group[old] * (1 - share) + group[new] * share for group in self.optimizer.param_groups]

    def get_lr(self) -> list[float]:
        name = type(self).__name__
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"{name}.step: this is step {self.last_epoch} of a cycle of {self.total_steps}; "
                "make total_steps the number of all batches"
            )
        if not all("max_lr" in group for group in self.optimizer.param_groups):
            raise ValueError(f"{name}.step: a group has no 'max_lr'; make the schedule after the last add_param_group")
        return self._values("lr")

    def step(self) -> None:
        """Move on by one batch, and set the optimizer's rates and momenta."""
        with LOCK:
            super().step()
            if not self.cycle_momentum:
                return
            for group, value in zip(self.optimizer.param_groups, self._values("momentum")):
                group.update({"betas": (value, *group["betas"][1:])} if self.use_beta1 else {"momentum": value})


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
        check_optimizer(name, optimizer)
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


class _Combined(LRScheduler):
    """A schedule that is made of others. They have each taken their first step, so it takes none."""

    _compounds = True

    def __init__(self, optimizer: Optimizer | None, schedulers: Iterable[LRScheduler]) -> None:
        name, self._schedulers = type(self).__name__, list(schedulers)
        if not self._schedulers:
            raise ValueError(f"{name}: the list of schedules is empty; give at least one")
        for each in self._schedulers:
            if not isinstance(each, LRScheduler):
                raise TypeError(f"{name}: expected schedules such as StepLR, got a {type(each).__name__}")
            if isinstance(each, ReduceLROnPlateau):
                raise ValueError(f"{name}: ReduceLROnPlateau needs a metric for each step; step it yourself")
        self.optimizer = self._schedulers[0].optimizer if optimizer is None else optimizer
        for each in self._schedulers:
            if each.optimizer is not self.optimizer:
                raise ValueError(f"{name}: the {type(each).__name__} belongs to another optimizer; use one for all")
        self._last_lr = self._rates()

    def _with_parts(self) -> Iterator[LRScheduler]:
        yield self
        for each in self._schedulers:
            yield from each._with_parts()

    def state_dict(self) -> dict[str, Any]:
        """As for other schedules, with those of its parts."""
        with LOCK:
            return {**super().state_dict(), "_schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave. If that of one part does not fit, nothing changes."""
        op = f"{type(self).__name__}.load_state_dict"
        check_awaited(op, "state_dict", state_dict)
        if len(saved := state_dict.get("_schedulers", ())) != len(self._schedulers):
            raise KeyError(
                f"{op}: the state is that of {len(saved)} schedules, and this one is made of "
                f"{len(self._schedulers)}; build it from the same ones"
            )
        with self._all_or_nothing():
            super().load_state_dict({**state_dict, "_schedulers": self._schedulers})
            for each, state in zip(self._schedulers, saved):
                each.load_state_dict(state)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        with LOCK:
            tables = [*map(vars, self._with_parts()), *self.optimizer.param_groups]
            earlier = [(table, table.copy()) for table in tables]
            try:
                yield
            except BaseException:
                for table, entries in earlier:
                    table.update(entries)
                    for key in table.keys() - entries:
                        del table[key]
                raise


class ChainedScheduler(_Combined):
    """Steps several schedules of one optimizer, in order."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers)

    def _begin(self) -> None:
        for each in self._schedulers:
            each._begin()
        self._last_lr = self._rates()

    def step(self) -> None:
        """Move each schedule on by one epoch."""
        with self._all_or_nothing():
            for each in self._schedulers:
                each.step()
            self._last_lr = self._rates()


class SequentialLR(_Combined):
    """Follows one schedule after another. At each epoch in `milestones` the next starts from its own beginning."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        name = type(self).__name__
        check_optimizer(name, optimizer)
        super().__init__(optimizer, schedulers)
        self._milestones = list(milestones)
        if len(self._milestones) != len(self._schedulers) - 1 or self._milestones != sorted(self._milestones):
            raise ValueError(
                f"{name}: got milestones {self._milestones} for {len(self._schedulers)} schedules; "
                "give one epoch between each two, in ascending order"
            )
        with LOCK:
            self.last_epoch = last_epoch + 1
            for each in self._with_parts():  # take back the first steps, which were made all on top of each other
                if hasattr(each, "last_epoch"):
                    each.last_epoch -= 1
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"]
            self._begin()

    def _begin(self) -> None:
        self.last_epoch += 1
        self._schedulers[0]._begin()
        self._last_lr = self._rates()

    def step(self) -> None:
        """Move on by one epoch of the schedule whose turn it is."""
        with self._all_or_nothing():
            epoch = self.last_epoch + 1
            schedule = self._schedulers[bisect.bisect_right(self._milestones, epoch)]
            if epoch in self._milestones:
                self._hand_over_to(schedule)
            else:
                schedule.step()
            self.last_epoch, self._last_lr = epoch, self._rates()

    def _hand_over_to(self, schedule: LRScheduler) -> None:
        for each in schedule._with_parts():
            if hasattr(each, "last_epoch"):
                each.last_epoch = -1
        if schedule._compounds:
            first = next(each for each in schedule._with_parts() if not isinstance(each, _Combined))
            for group, rate in zip(self.optimizer.param_groups, first.base_lrs):
                group["lr"] = rate
        schedule._begin()
