"""Random number generators."""

from __future__ import annotations

import ast
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from aiograd._graph.base import wrap
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._values.devices import CPU, DeviceLike, as_device
from aiograd._values.interrupt import check_cancelled
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

T = TypeVar("T")


class Generator:
    """A stream of random numbers. Safe to share between threads."""

    def __init__(self, device: DeviceLike = CPU) -> None:
        self.device = as_device(device)
        self._seed: int | None = None
        self._source: np.random.Generator | None = None  # made on first use: `numpy.random` is slow to import

    def manual_seed(self, seed: int) -> Self:
        """Restart the stream from a seed."""
        self._seed = as_int(seed, "manual_seed", "seed") % 2**64
        self._source = np.random.default_rng(self._seed)
        return self

    def seed(self) -> int:
        """Restart the stream from a seed that the operating system picks, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return self.seed() if self._seed is None else self._seed

    def get_state(self) -> Tensor:
        """The position in the stream, as a uint8 tensor for `set_state`."""
        text = repr(self._started().bit_generator.state)
        return wrap(np.frombuffer(text.encode(), np.uint8).copy(), CPU)

    def set_state(self, new_state: Tensor) -> Self:
        """Return to a position that `get_state` gave."""
        text = data_of(new_state, "set_state", "new_state").tobytes()
        try:
            self._source = resumed(ast.literal_eval(text.decode()))
        except (ValueError, TypeError, KeyError, SyntaxError):
            raise RuntimeError("set_state: this tensor is not a generator's state; pass one from get_state()") from None
        return self

    def _started(self) -> np.random.Generator:
        if self._source is None:
            self.seed()
        assert self._source is not None
        return self._source


def resumed(state: Mapping[str, Any]) -> np.random.Generator:
    source = np.random.default_rng(0)
    source.bit_generator.state = state
    return source


default_generator = Generator()

# Held from noting a stream's position until the draw is over. Not the shared lock: a large draw takes long.
_drawing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_drawing.release)


def draw(generator: Generator | None, sample: Callable[[np.random.Generator], T]) -> T:
    """Every random op takes its numbers through this."""
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator must be an aiograd.Generator, got {type(generator).__name__}")
    check_cancelled()
    source = (generator or default_generator)._started()
    with _drawing:
        drawn: T = current_mode().interpret("draw", _sampled, source, sample)
    return drawn


def _sampled(source: np.random.Generator, sample: Callable[[np.random.Generator], T]) -> T:
    return sample(source)
