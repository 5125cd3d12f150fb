"""Random number generators."""

from __future__ import annotations

import ast
import os
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from aiograd._graph.base import values_of, wrap
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._values.devices import CPU, DeviceLike, as_device
from aiograd._values.interpreters import Sampler
from aiograd._values.interrupt import check_cancelled
from aiograd._values.mode import announce, current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

T = TypeVar("T")
_LONG_DRAW = 1 << 18  # numbers
_FAR_AHEAD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # the golden ratio's share of the period, so that jumps stay apart
_USES_STATE = "seeds a generator, or reads its state"
_generators: weakref.WeakSet[Generator] = weakref.WeakSet()


class Generator:
    """A stream of random numbers. Safe to share between threads."""

    def __init__(self, device: DeviceLike = CPU) -> None:
        self.device = as_device(device)
        self._seed: int | None = None
        self._source: np.random.Generator | None = None  # made on first use: `numpy.random` is slow to import
        self._make_lock()

    def _make_lock(self) -> None:
        self._lock = threading.RLock()  # held from noting the stream's position until a short draw is over
        _generators.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_lock()

    def manual_seed(self, seed: int) -> Self:
        """Restart the stream from a seed."""
        announce(_USES_STATE)
        self._restart(as_int(seed, "manual_seed", "seed"))
        return self

    def _restart(self, seed: int) -> None:
        self._seed = seed % 2**64
        self._source = np.random.default_rng(self._seed)

    def seed(self) -> int:
        """Restart the stream from a seed that the operating system picks, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return self.seed() if self._seed is None else self._seed

    def get_state(self) -> Tensor:
        """The position in the stream, as a uint8 tensor for `set_state`."""
        announce(_USES_STATE)
        with self._lock:
            text = repr(self._started().bit_generator.state)
        return wrap(np.frombuffer(text.encode(), np.uint8).copy(), CPU)

    def set_state(self, new_state: Tensor) -> Self:
        """Return to a position that `get_state` gave."""
        data_of(new_state, "set_state", "new_state")
        text = values_of(new_state).tobytes()
        try:
            self._source = resumed(ast.literal_eval(text.decode()))
        except (ValueError, TypeError, KeyError, SyntaxError):
            raise RuntimeError("set_state: this tensor is not a generator's state; pass one from get_state()") from None
        return self

    def _started(self) -> np.random.Generator:
        if self._source is None:
            self._restart(int.from_bytes(os.urandom(8)))
        assert self._source is not None
        return self._source

    def _draw(self, source: np.random.Generator, sample: Sampler[T]) -> T:
        with self._lock:
            return sample(source)

    def _draw_aside(self, source: np.random.Generator, sample: Sampler[T]) -> T:
        """A long draw holds no lock. It takes a copy of the stream, and sends other draws far ahead meanwhile.

        If there were none, the stream goes on where the long draw ended, or if that was cancelled, where it began.
        """
        bits: Any = source.bit_generator
        with self._lock:
            position = bits.state
            ahead = bits.advance(_FAR_AHEAD).state
        try:
            drawn = sample(own := resumed(position))
            position = own.bit_generator.state
            return drawn
        finally:
            with self._lock:
                if bits.state == ahead:
                    bits.state = position


def resumed(state: Mapping[str, Any]) -> np.random.Generator:
    source = np.random.default_rng(0)
    source.bit_generator.state = state
    return source


default_generator = Generator()


def _after_fork_in_child() -> None:
    """A thread that is gone may have held a generator's lock, and NumPy's inside it."""
    for generator in _generators:
        generator._lock = threading.RLock()
        if generator._source is not None:
            # Not a new source from its state, since newer NumPy takes the lock to read that.
            generator._source.bit_generator.lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)


class Draw(NamedTuple):
    """A sampler with the other arguments of `draw`, so that an interpreter can make the same draw again."""

    generator: Generator
    sample: Sampler[Any]
    numbers: int

    def __call__(self, source: np.random.Generator) -> Any:
        return self.sample(source)


def draw(generator: Generator | None, sample: Sampler[T], count: int) -> T:
    """Every random op takes its numbers through this: `count` of them."""
    if generator is None:
        generator = default_generator
    elif not isinstance(generator, Generator):
        raise TypeError(f"generator must be an aiograd.Generator, got {type(generator).__name__}")
    check_cancelled()
    carry_out = generator._draw_aside if count > _LONG_DRAW else generator._draw
    drawn: T = current_mode().interpret("draw", carry_out, generator._started(), Draw(generator, sample, count))
    return drawn
