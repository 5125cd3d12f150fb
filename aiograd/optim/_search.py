"""One step of L-BFGS (Nocedal and Wright, section 7.2), whoever calls the closure and wherever the weights are."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from aiograd._atomic import LOCK, Action
from aiograd._ops.core.precision import widened
from aiograd._tensor import Tensor
from aiograd._values.errors import NonFiniteError
from aiograd._values.routines import Place, Routine, place_for
from aiograd.optim._line_search import Probe, WolfeSearch
from aiograd.optim._points import Point
from aiograd.optim._update import Algorithm

_LEAST_CURVATURE = 1e-10  # a move that met less says nothing about the Hessian
_PASSES_BETWEEN_BREAKS = 4  # over a vector


class Outcome(NamedTuple):
    """Of one call of the closure."""

    returned: Any
    grads: dict[Tensor, Tensor]
    point: Point  # as the closure left it, which may have clamped the weights


Evaluate = Callable[[Point], Routine[Outcome]]


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max()) if vector.numel() else 0.0


class Search:
    """It works on copies of the weights and of the optimizer's state, and changes neither.

    Attributes:
        first_loss: what the closure returned for the weights as they were.
    """

    first_loss: Any = None

    def __init__(self, op: str, optimizer: Algorithm) -> None:
        self.op, self._optimizer = op, optimizer
        with LOCK:
            self._settings = dict(optimizer.param_groups[0])
            self.parameters: list[Tensor] = list(self._settings["params"])
            # As in PyTorch's state dicts, the first parameter has the state of all.
            self._entries = optimizer.state.get(self.parameters[0])
            self._state: dict[str, Any] = {"func_evals": 0, "n_iter": 0, **(self._entries or {})}
            self._landed = optimizer._steps_landed
        for name, entry in self._state.items():  # which may have been made in float16
            self._state[name] = [*map(widened, entry)] if type(entry) is list else widened(entry)
        size, direction = sum(each.numel() for each in self.parameters), self._state.get("d")
        if direction is not None and direction.numel() != size:
            raise ValueError(
                f"{op}: the state is for {direction.numel()} weights, and the parameters have {size}; "
                "load the state of an optimizer on the same parameters, or make a new one"
            )
        is_on_gpu = any(each.is_cuda for each in self.parameters)
        cost = _PASSES_BETWEEN_BREAKS * size + 10_000 * len(self.parameters)
        self.place = Place.KERNEL_THREAD if is_on_gpu else place_for(cost)
        self._calls = 0

    def run(self, point: Point, evaluate: Evaluate) -> Routine[Point]:
        """The point at which the step ends."""
        self._evaluate = evaluate
        try:
            return (yield from self._moving(point))
        finally:
            del self._evaluate  # whose owner has this search, and a cycle would keep the loss and its graph

    def _moving(self, point: Point) -> Routine[Point]:
        settings, state = self._settings, self._state
        rate, tolerance = float(settings["lr"]), settings["tolerance_change"]
        point, loss, grad = yield from self._finite_at(point.copy())
        if _largest(grad) <= settings["tolerance_grad"]:
            return point
        for iteration in range(1, int(settings["max_iter"]) + 1):
            direction = yield from self._direction(grad)
            distance = rate * min(1.0, 1 / float(grad.double().abs().sum())) if state["n_iter"] == 0 else rate
            state.update(n_iter=state["n_iter"] + 1, d=direction, t=distance, prev_flat_grad=grad, prev_loss=loss)
            if (slope := float(grad.dot(direction))) > -tolerance:
                break
            if settings["line_search_fn"] is not None:
                probe, spare = partial(self._probe, point, direction), int(settings["max_eval"]) - self._calls
                line = WolfeSearch(probe, Probe(0, loss, slope, grad), spare)
                state["t"], loss, _, grad = yield from line.run(distance, _largest(direction))
            point = point.moved(direction, state["t"])
            yield self.place
            if iteration == settings["max_iter"]:
                break
            if settings["line_search_fn"] is None:
                point, loss, grad = yield from self._finite_at(point)
            has_stalled = _largest(direction) * state["t"] <= tolerance or abs(loss - state["prev_loss"]) < tolerance
            if has_stalled or self._calls >= settings["max_eval"] or _largest(grad) <= settings["tolerance_grad"]:
                break
        if not point.is_finite():
            raise NonFiniteError(f"{self.op}: a weight would be NaN or infinite, so nothing was applied; lower lr")
        return point

    def _at(self, point: Point) -> Routine[tuple[Point, float, Tensor]]:
        """With an infinite loss where that or the gradient is not finite."""
        returned, grads, point = yield from self._evaluate(point)
        yield self.place
        if not hasattr(returned, "__float__") or (isinstance(returned, Tensor) and returned.numel() != 1):
            found = f"shape {tuple(returned.shape)}" if isinstance(returned, Tensor) else type(returned).__name__
            raise TypeError(f"{self.op}: the closure must return the loss as one number, got {found}")
        if not self._calls:
            self.first_loss = returned
        self._calls += 1
        loss, grad = float(returned), point.flat(grads)
        yield self.place
        return point, loss if math.isfinite(loss) and grad.isfinite().all() else math.inf, grad

    def _finite_at(self, point: Point) -> Routine[tuple[Point, float, Tensor]]:
        point, loss, grad = yield from self._at(point)
        if loss == math.inf:
            remedy = "lower lr, or pass line_search_fn='strong_wolfe'" if self._calls > 1 else "look at its inputs"
            raise NonFiniteError(
                f"{self.op}: call {self._calls} of the closure gave a loss or a gradient that is NaN or infinite, "
                f"so nothing was applied; {remedy}"
            )
        return point, loss, grad

    def _probe(self, origin: Point, direction: Tensor, distance: float) -> Routine[Probe]:
        _, loss, grad = yield from self._at(origin.moved(direction, distance))
        return Probe(distance, loss, float(grad.dot(direction)), grad)

    def _remember_last_move(self, grad: Tensor) -> None:
        """In new lists, since the old ones are still the optimizer's."""
        state, size = self._state, int(self._settings["history_size"])
        change, move = grad - state["prev_flat_grad"], state["d"] * float(state["t"])
        if (curvature := change.dot(move)) > _LEAST_CURVATURE:
            for name, latest in ("old_dirs", change), ("old_stps", move), ("ro", 1 / curvature):
                state[name] = [*state[name], latest][-size:]
            state["H_diag"] = curvature / change.dot(change)

    def _direction(self, grad: Tensor) -> Routine[Tensor]:
        """Minus the gradient, times the inverse Hessian that the remembered moves imply."""
        state = self._state
        direction: Tensor = -grad
        if state["n_iter"] == 0:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
            return direction
        self._remember_last_move(grad)
        history: list[tuple[Tensor, Tensor, Tensor]] = list(zip(state["old_dirs"], state["old_stps"], state["ro"]))
        shares: list[Tensor] = []
        for change, move, scale in reversed(history):
            shares.insert(0, move.dot(direction) * scale)
            direction = direction - change * shares[0]
            yield self.place
        direction = direction.mul(state["H_diag"])
        for (change, move, scale), share in zip(history, shares):
            direction = direction + move * (share - change.dot(direction) * scale)
            yield self.place
        state["al"] = shares + [None] * (int(self._settings["history_size"]) - len(shares))
        return direction

    def actions(self) -> list[Action]:
        """What to publish with the weights. Do both under the lock."""
        optimizer, first = self._optimizer, self.parameters[0]
        is_same = (optimizer.state.get(first) or None) is (self._entries or None)
        if not is_same or optimizer._steps_landed != self._landed:
            raise RuntimeError(
                f"{self.op}: the optimizer's state was changed while the step was searching, so nothing was applied; "
                "call it again"
            )
        state = self._state | {"func_evals": self._state["func_evals"] + self._calls}
        return [(optimizer.state[first].update, state), (setattr, optimizer, "_steps_landed", self._landed + 1)]
