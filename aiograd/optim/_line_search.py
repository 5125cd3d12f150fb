"""How far to go along a direction: until the strong Wolfe conditions hold (Nocedal and Wright, section 3.5)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from aiograd._tensor import Tensor
from aiograd._values.routines import Routine

_DECREASE = 1e-4  # the share of what the first slope promises that the loss must fall by
_FLATNESS = 0.9  # the share of the first slope that may be left
_NARROWEST = 1e-9  # a bracket, in the weight that moves most


class Probe(NamedTuple):
    """What was found at one distance. Where anything was not finite, `loss` is infinite."""

    distance: float
    loss: float
    slope: float
    grad: Tensor


def _lowest_between(a: Probe, b: Probe, least: float, most: float) -> float:
    """Where the cubic through both has its minimum, within the bounds; their middle if it has none."""
    near, far = (a, b) if a.distance <= b.distance else (b, a)
    width = far.distance - near.distance
    try:
        bend = near.slope + far.slope - 3 * (far.loss - near.loss) / width
        root = math.sqrt(bend * bend - near.slope * far.slope)
    except (ValueError, ZeroDivisionError):
        return (least + most) / 2
    above, below = far.slope + root - bend, far.slope - near.slope + 2 * root
    lowest = far.distance - width * (above / below if below else above * math.inf)
    return (least + most) / 2 if math.isnan(lowest) else min(max(lowest, least), most)


class WolfeSearch:
    """It goes on until two probes bracket a good distance, and then narrows the bracket.

    Args:
        probe: evaluates at a distance.
        start: what is known at distance 0.
        spare: how many probes may follow the first.
    """

    def __init__(self, probe: Callable[[float], Routine[Probe]], start: Probe, spare: int) -> None:
        self._probe, self._start, self._spare = probe, start, spare

    def _falls_enough(self, probe: Probe) -> bool:
        return probe.loss <= self._start.loss + _DECREASE * probe.distance * self._start.slope

    def _is_flat(self, probe: Probe) -> bool:
        return abs(probe.slope) <= -_FLATNESS * self._start.slope

    def run(self, distance: float, reach: float) -> Routine[Probe]:
        """The best probe. `reach` is the largest element of the direction."""
        previous, latest = self._start, (yield from self._probe(distance))
        for made in range(self._spare):
            is_too_far = not self._falls_enough(latest) or (made > 1 and latest.loss >= previous.loss)
            if not is_too_far and self._is_flat(latest):
                return latest
            if is_too_far or latest.slope >= 0:
                return (yield from self._narrowing([previous, latest], self._spare - made, reach))
            bounds = latest.distance + 0.01 * (latest.distance - previous.distance), latest.distance * 10
            previous, latest = latest, (yield from self._probe(_lowest_between(previous, latest, *bounds)))
        return self._start if self._start.loss <= latest.loss else latest

    def _narrowing(self, ends: list[Probe], spare: int, reach: float) -> Routine[Probe]:
        best, hugged_an_end = int(ends[0].loss > ends[1].loss), False
        for _ in range(spare):
            least, most = sorted(end.distance for end in ends)
            if (most - least) * reach < _NARROWEST:
                break
            distance, margin = _lowest_between(ends[0], ends[1], least, most), 0.1 * (most - least)
            # A probe close to an end narrows little, so no two in a row may be.
            hugs_an_end = min(most - distance, distance - least) < margin
            if hugs_an_end and (hugged_an_end or not least < distance < most):
                distance, hugs_an_end = most - margin if most - distance < distance - least else least + margin, False
            hugged_an_end, found = hugs_an_end, (yield from self._probe(distance))
            if not self._falls_enough(found) or found.loss >= ends[best].loss:
                ends[1 - best] = found
                best = int(ends[0].loss > ends[1].loss)
            elif self._is_flat(found):
                return found
            else:
                if found.slope * (ends[1 - best].distance - ends[best].distance) >= 0:
                    ends[1 - best] = ends[best]
                ends[best] = found
        return ends[best]
