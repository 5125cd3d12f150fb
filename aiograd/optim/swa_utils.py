"""Running averages of a model's weights: equally weighted (SWA, Izmailov et al.) or exponential (EMA)."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from aiograd._atomic import LOCK, keep_trying
from aiograd._graph.base import wrap
from aiograd._graph.snapshot import snapshot
from aiograd._ops.core.inplace import overwrite_together
from aiograd._ops.factories import tensor
from aiograd._tensor import Tensor
from aiograd._tensor.new_values import NewValues
from aiograd._values.devices import DeviceLike
from aiograd._values.mode import changed_mode
from aiograd._values.routines import abandon
from aiograd.autograd.grad_mode import no_grad
from aiograd.nn._module import Module
from aiograd.nn._normalization import _BatchNorm
from aiograd.optim._optimizer import Optimizer
from aiograd.optim._schedule_settings import (
    check_count,
    check_optimizer,
    check_strategy,
    eased,
    for_each_group,
)
from aiograd.optim.lr_scheduler import LRScheduler

__all__ = [
    "AveragedModel", "SWALR", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip

Average: TypeAlias = Callable[[Tensor, Tensor, Any], Tensor]
MultiAverage: TypeAlias = Callable[[list[Tensor], list[Tensor], Any], object]


class _Blend:
    """Moves an average towards a new value. A class, so that a model which has one can be pickled."""

    def __init__(self, op: str, decay: float | None) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise ValueError(f"{op}: decay must be from 0 to 1, got {decay}")
        self.decay = decay

    @no_grad()
    def one(self, average: Tensor, value: Tensor, count: Tensor | int) -> Tensor:
        if self.decay is None:
            return average + (value - average) / (int(count) + 1)
        if average.is_floating_point():
            return average.lerp(value, 1 - self.decay)
        return average * self.decay + value * (1 - self.decay)

    @no_grad()
    def many(self, averages: Sequence[Tensor], values: Sequence[Tensor], count: Tensor | int) -> None:
        for average, value in zip(averages, values, strict=True):
            average.copy_(self.one(average, value, count))


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` that keeps the share `decay` of the average in each update."""
    return _Blend("get_ema_avg_fn", decay).one


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """A `multi_avg_fn` that keeps the share `decay` of the average in each update."""
    return _Blend("get_ema_multi_avg_fn", decay).many


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that weights all updates equally."""
    return _Blend("get_swa_avg_fn", None).one


def get_swa_multi_avg_fn() -> MultiAverage:
    """A `multi_avg_fn` that weights all updates equally."""
    return _Blend("get_swa_multi_avg_fn", None).many


class AveragedModel(Module):
    """A copy of a model, in `module`, whose weights are an average of those given to `update_parameters`.

    Args:
        avg_fn: `avg_fn(average, value, n_averaged)` gives one tensor's new average. By default all count equally.
        multi_avg_fn: instead, a function that takes lists of one device and dtype, and changes the first in place.
        use_buffers: average the buffers too. Otherwise they are copied.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        _check_model(type(self).__name__, model)
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError(f"{type(self).__name__}: got both avg_fn and multi_avg_fn; pass one of them")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.module.zero_grad()
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Take in the model as it is between two steps. Like `step_async`, it gives all weights new memory at once."""
        op = f"{type(self).__name__}.update_parameters"
        sources, counter = self._read(op, model), self.n_averaged
        averaged = list(sources if self.use_buffers else self.module.parameters())
        gathered: list[NewValues] = []

        def compute() -> None:
            values = NewValues([*sources, counter])
            count, new = wrap(values.read(counter), counter._device).clone(), dict(sources)
            if count:
                old = [wrap(values.read(each), each._device).clone() for each in averaged]
                self._blend(old, [sources[each] for each in averaged], count)
                new.update(zip(averaged, old))
            for target, value in (*new.items(), (counter, count + 1)):
                values.set(target, value._data)
            gathered[:] = [values]

        def try_publish() -> bool:
            with LOCK:
                if is_current := gathered[0].confirm():
                    gathered[0].publish(op, [])
            return is_current

        keep_trying(try_publish, compute)

    def _read(self, op: str, model: Module) -> dict[Tensor, Tensor]:
        """For each of its own parameters and buffers, a copy of the model's."""
        _check_model(op, model)
        own, theirs = ((list[Tensor](each.parameters()), list(each.buffers())) for each in (self.module, model))
        for kind, *tensors in zip(("parameters", "buffers"), own, theirs):
            expected, found = ([tuple(each.shape) for each in listed] for listed in tensors)
            if found != expected:
                raise ValueError(
                    f"{op}: the model's {kind} have shapes {found}, and the average's {expected}; "
                    "pass the model that this was made from"
                )
        with snapshot():
            pairs = zip(own[0] + own[1], theirs[0] + theirs[1])
            return {target: source.clone().to(target.device, target.dtype) for target, source in pairs}

    def _blend(self, averages: list[Tensor], values: list[Tensor], count: Tensor) -> None:
        if self.multi_avg_fn is None:
            average_of = self.avg_fn or get_swa_avg_fn()
            for average, value in zip(averages, values):
                average.copy_(average_of(average, value, count.to(average.device)))
            return
        for device, dtype in dict.fromkeys((each.device, each.dtype) for each in averages):
            alike = [at for at, each in enumerate(averages) if (each.device, each.dtype) == (device, dtype)]
            self.multi_avg_fn([averages[at] for at in alike], [values[at] for at in alike], count.to(device))


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{op}: expected an nn.Module, got a {type(model).__name__}")


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike | None = None) -> None:
    """Set the statistics of all batch norms to their means over the loader's batches, or their first elements.

    The model is in training mode meanwhile, so do not serve it. If this raises, the statistics are put back.
    """
    _check_model("update_bn", model)
    momenta = {each: each.momentum for each in model.modules() if isinstance(each, _BatchNorm)}
    if not momenta:
        return
    was_training = vars(model)["training"]
    with snapshot():
        earlier = {buffer: buffer.clone()._data for norm in momenta for buffer in norm.buffers(recurse=False)}
    try:
        model.train()
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        with changed_mode(evaluating=False):
            for batch in loader:
                inputs = batch[0] if isinstance(batch, list | tuple) else batch
                if inspect.isawaitable(output := model(inputs if device is None else inputs.to(device))):
                    abandon(output)
                    raise TypeError("update_bn: the model's forward is async; pass the part that has the batch norms")
    except BaseException:
        overwrite_together("update_bn", list(earlier), list(earlier.values()))
        raise
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Brings the rate to `swa_lr`, one number or one for each group, in `anneal_epochs`, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        name = type(self).__name__
        check_optimizer(name, optimizer)
        self._anneal_strategy = check_strategy(name, anneal_strategy)
        self.anneal_epochs = check_count(name, "anneal_epochs", anneal_epochs, least=0)
        for group, rate in zip(optimizer.param_groups, for_each_group(name, "swa_lr", swa_lr, optimizer)):
            group["swa_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def _gap(self, epoch: int) -> float:
        """The share of the first distance from `swa_lr` that is left."""
        return 0 if epoch >= self.anneal_epochs else 1 - eased(self._anneal_strategy, epoch / self.anneal_epochs)

    def get_lr(self) -> list[float]:
        gap = self._gap(self._step_count)
        kept = gap / self._gap(max(self._step_count - 1, 0)) if gap else 0
        return [group["swa_lr"] * (1 - kept) + group["lr"] * kept for group in self.optimizer.param_groups]
