"""`capture`: for each call, whether to replay it, to record it, or just to make it."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from aiograd._capture.compiler import NOT_YET
from aiograd._capture.program import Deviation
from aiograd._capture.recorder import Abandoned, Recorder, Refusal
from aiograd._capture.recording import Recording, finished
from aiograd._capture.replay import Inputs, Replay, SameDraws, Unfit
from aiograd._capture.signature import Parts
from aiograd._capture.surroundings import Logs, Surroundings
from aiograd._scheduler import current_engine, offload
from aiograd._values.dtypes import get_default_dtype
from aiograd._values.mode import Mode, current_mode, interpreting
from aiograd._values.routines import HEAVY, abandon, is_async

P = ParamSpec("P")
T = TypeVar("T")

MOST_PROGRAMS = 64
_MOST_PER_SIGNATURE = 4
_MOST_ATTEMPTS = 4  # to get two recordings in a row that agree
_RECORDINGS_ON_CREDIT = 16  # beyond so many that have led to no program, ever more calls pass before the next
_MOST_REASONS = 32
_RECORDING = "was being recorded"
_TAKES_AN_ARRAY = "takes a NumPy array; pass aiograd.from_numpy(array)"
_DETOUR = "the values took a rare path of a kernel, as NaN does in max_pool"
_shape_of = attrgetter("_data.shape", "_data.dtype")
_clock = itertools.count()


@dataclass(frozen=True)
class CaptureStatistics:
    """What has become of a captured function's calls. Each is one of `replays` or one of `eager_calls`.

    Attributes:
        native_replays: how many of the replays ran as native code.
        recordings: how many eager calls, and rehearsals of `warm_up`, were recorded.
        reasons: the eager calls, counted by why they were eager.
        numpy_reasons: the other replays, counted by why NumPy ran them.
        programs: how many are kept.
    """

    replays: int
    native_replays: int
    recordings: int
    eager_calls: int
    reasons: dict[str, int]
    numpy_reasons: dict[str, int]
    programs: int


class _Variant:
    """What is known of calls with one signature in one state of their surroundings.

    It has a `recording` that waits for a second one, then a `replay`; or a `refusal`.
    """

    recording: Recording | None = None
    replay: Replay | None = None
    refusal: str | None = None
    attempts = 0

    def __init__(self, surroundings: Surroundings, parts: Parts) -> None:
        self.surroundings = surroundings
        # A recording cannot tell an argument from the same tensor reached another way.
        self.pinned = [(at, each) for at, each in enumerate(parts.tensors) if id(each) in surroundings.reached]
        self.used = next(_clock)


class _Call:
    """One call's arguments, taken apart."""

    __slots__ = ("args", "key", "kwargs", "mode", "parts")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode) -> None:
        self.args, self.kwargs, self.mode = args, kwargs, mode
        parts = self.parts = Parts()
        form = tuple(map(parts.form_of, args)), parts.form_of(kwargs) if kwargs else None
        modes = mode.grad, mode.inference, mode.evaluating, mode.default_device, get_default_dtype()
        self.key = form, *map(_shape_of, parts.tensors), *modes

    def takes_an_array(self) -> bool:
        return any(isinstance(each, np.ndarray) for each in self.parts.objects)


def _why_numpy(replay: Replay) -> str:
    """It also has the program compiled, if that is still to be done."""
    if current_engine().deterministic:
        return "the engine is deterministic"
    reason = replay.forward.why_numpy or NOT_YET
    for program in replay.programs():
        program.compile_later()
    return reason


def _count(counter: Counter[str], reason: str) -> None:
    counter[reason if reason in counter or len(counter) < _MOST_REASONS else "other reasons"] += 1


class Captured(Generic[P, T]):
    """What `capture` returns. Call it like the original, whose attributes it also has."""

    def __init__(self, function: Callable[P, T]) -> None:
        if not callable(function):
            raise TypeError(f"capture takes a function or a module, got a {type(function).__name__}; pass it uncalled")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._is_async = is_async(function) or is_async(getattr(function, "forward", None))
        self._most_programs = MOST_PROGRAMS
        self._variants: dict[Any, list[_Variant]] = {}  # each list is replaced, never changed
        self._logs = Logs()
        self._lock = threading.Lock()
        self._native_replays = self._recordings = self._calls_to_skip = 0
        self._fruitless_recordings = 0  # since the last that led to a program
        self._reasons: Counter[str] = Counter()
        self._numpy_reasons: Counter[str] = Counter()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        mode = current_mode()
        is_usual = mode.plain and mode.module_tables is None and not mode.caches and not self._is_async
        if not is_usual and (reason := self._hindrance(mode)) is not None:
            _count(self._reasons, reason)
            return self._function(*args, **kwargs)
        call = _Call(args, kwargs, mode)
        variant, inputs = self._find(call)
        if variant is None or variant.replay is None:
            return self._without_replay(call, variant)  # type: ignore[no-any-return]
        return self._replay(call, variant, variant.replay, inputs)  # type: ignore[no-any-return]

    def _hindrance(self, mode: Mode) -> str | None:
        """Why a call in this mode must be eager, whatever its arguments."""
        if self._is_async:
            return "is async"
        if mode.anomaly or mode.saved_hooks is not None:
            return "ran under anomaly detection or saved-tensor hooks"
        if mode.module_tables is not None:
            return "ran inside functional_call; capture the function that calls that"
        if mode.caches:
            return "ran inside parametrize.cached; enter that in the captured function"
        if any([each.sees_ops for each in mode.interpreters]):
            return "ran inside a checkpoint, a Function, forward mode, a transform or another capture"
        return None

    def _if_quick(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], T] | None:
        """The call, to be made at once, if it is a replay that is short enough for the loop."""
        variant, inputs = self._find(call := _Call(args, kwargs, current_mode()))
        if variant is None or (replay := variant.replay) is None or not call.mode.plain or call.mode.caches:
            return None
        executable = replay.forward.numpy if current_engine().deterministic else replay.forward.native
        is_quick = (executable or replay.forward.numpy).cost <= HEAVY and not replay.recording.device.is_cuda
        return functools.partial(self._replay, call, variant, replay, inputs) if is_quick else None

    def _replay(self, call: _Call, variant: _Variant, replay: Replay, inputs: Inputs) -> Any:
        engine = current_engine()
        native = None if engine.deterministic else replay.forward.native
        try:
            result, executable = replay(inputs, call.mode, native or replay.forward.numpy, engine)
        except Unfit as unfit:
            reason, drawn = unfit.reason, unfit.drawn
            if type(unfit.__cause__) is Deviation:
                variant.refusal = reason = str(unfit.__cause__)
                variant.replay = variant.recording = None
        else:
            if executable is native:
                self._native_replays += 1
            else:
                _count(self._numpy_reasons, _DETOUR if native else _why_numpy(replay))
            return result
        _count(self._reasons, reason)
        with interpreting(SameDraws(drawn)):
            return self._function(*call.args, **call.kwargs)

    def _find(self, call: _Call) -> tuple[_Variant | None, Any]:
        tensors = call.parts.tensors
        for variant in self._variants.get(call.key, ()):
            if variant.pinned and any([tensors[at] is not tensor for at, tensor in variant.pinned]):
                continue
            if variant.surroundings.hold():
                recording, inputs = variant.recording, None
                if recording is None or (inputs := Inputs(tensors + recording.reached)).layouts == recording.layouts:
                    variant.used = next(_clock)
                    return variant, inputs
        return None, None

    def _without_replay(self, call: _Call, variant: _Variant | None) -> Any:
        reason = None if variant is None else variant.refusal
        if call.takes_an_array():
            reason = _TAKES_AN_ARRAY
        elif variant is None and self._calls_to_skip > 0:
            self._calls_to_skip -= 1
            reason = "has had too many signatures, or its surroundings keep changing"
        if reason is None:
            return self._record(call, variant, rehearses=False)[0]
        _count(self._reasons, reason)
        return self._function(*call.args, **call.kwargs)

    def _record(self, call: _Call, earlier: _Variant | None, rehearses: bool) -> tuple[Any, str | None]:
        """The result, and why no later call can be replayed, if that is so."""
        roots, recorder, result = [self._function, *call.parts.objects], Recorder(rehearses), None
        before = Surroundings(roots, self._logs)
        random_states = before.random_states()
        self._recordings += 1
        reason: str | None = "met an error"
        try:
            try:
                with interpreting(recorder):
                    mode = current_mode()
                    for tensor in call.parts.tensors:
                        recorder.meet(tensor)
                    result = self._function(*call.args, **call.kwargs)
                    if current_mode().records != mode.records:
                        recorder.refuse("leaves the grad mode changed")
            except Abandoned:
                pass
            finally:
                recorder.close()
            if random_states != before.random_states():
                recorder.refusal = recorder.refusal or "draws from Python's or NumPy's generator; use aiograd's"
            if _Call(call.args, call.kwargs, call.mode).key[0] != call.key[0]:
                recorder.refusal = recorder.refusal or "changes a container that it is given"
            reason = self._learn(call, earlier, recorder, result, before, roots)
        finally:
            recorder.let_go()
            if not rehearses:
                _count(self._reasons, reason or _RECORDING)
        return result, reason

    def _learn(
        self, call: _Call, earlier: _Variant | None, recorder: Recorder, result: Any, before: Surroundings, roots: Any
    ) -> str | None:
        self._fruitless_recordings += 1
        if earlier is None and self._fruitless_recordings > _RECORDINGS_ON_CREDIT + self._most_programs // 4:
            self._calls_to_skip = min(self._fruitless_recordings, 1000)
        # What it changes may be made only once, as a cache is, so the next call is recorded afresh.
        if (changed := before.change() or (earlier and earlier.surroundings.change())) is not None:
            return f"changes {changed}"
        all_arrays = bool(recorder.program.constants)
        surroundings = Surroundings([*roots, *recorder.modules.values()], self._logs, all_arrays=all_arrays)
        variant = _Variant(surroundings, call.parts)
        try:
            if recorder.refusal is not None:
                raise Refusal(recorder.refusal)
            recording = variant.recording = finished(recorder, len(call.parts.tensors), result)
            if earlier is not None and (first := earlier.recording) is not None:
                variant.attempts = earlier.attempts + 1
                if first.agrees_with(recording):
                    variant.replay, self._fruitless_recordings = Replay(recording), 0
                elif variant.attempts + 1 >= _MOST_ATTEMPTS:
                    raise Refusal("does something else each time, as with a counter or a shape that depends on values")
        except Refusal as refusal:
            variant.refusal, variant.recording = str(refusal), None
        self._keep(call.key, variant, earlier)
        return variant.refusal

    def _keep(self, key: Any, variant: _Variant, replaced: _Variant | None) -> None:
        with self._lock:
            others = [each for each in self._variants.get(key, ()) if each is not replaced]
            others.sort(key=lambda each: -each.used)
            self._variants[key] = [variant, *others[: _MOST_PER_SIGNATURE - 1]]
            while sum(map(len, self._variants.values())) > self._most_programs:
                stale = min(self._variants, key=lambda key: max(each.used for each in self._variants[key]))
                del self._variants[stale]

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay | str:
        """The replay for such a call, or why there is none."""
        mode = current_mode()
        reason = self._hindrance(mode)
        for _ in range(0 if reason else _MOST_ATTEMPTS + 2):
            variant = self._find(call := _Call(args, kwargs, mode))[0]
            if variant is not None and (outcome := variant.replay or variant.refusal) is not None:
                return outcome
            if call.takes_an_array():
                return _TAKES_AN_ARRAY
            result, reason = self._record(call, variant, rehearses=True)
            abandon(result)
            del result
        return reason or "does something else each time"

    def _warm_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        replay = self._rehearse(args, kwargs)
        if isinstance(replay, Replay) and not current_engine().deterministic:
            for program in replay.programs():
                program.compile()

    async def warm_up(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Record and compile for such a call, off the loop. It changes no tensor and no generator."""
        await offload(self._warm_up, args, kwargs)

    def program(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The instructions for such a call, to be read; or why it runs eagerly. It rehearses the call if it must."""
        replay = self._rehearse(args, kwargs)
        if isinstance(replay, str):
            return f"eager, because the call {replay}"
        lines = []
        for compiled in replay.programs():
            name = "forward" if compiled is replay.forward else "backward"
            lines += [f"{name}:", *(f"    {line}" for line in compiled.program.lines())]
            if compiled.native is not None:
                lines += [f"{name}, as native code:", *(f"    {line}" for line in compiled.native.lines())]
        return "\n".join(lines)

    def statistics(self) -> CaptureStatistics:
        """How the calls so far have run, and why."""
        reasons, numpy_reasons = dict(self._reasons), dict(self._numpy_reasons)
        with self._lock:
            programs = sum(each.replay is not None for variants in self._variants.values() for each in variants)
        native, eager = self._native_replays, sum(reasons.values())
        replays = native + sum(numpy_reasons.values())
        return CaptureStatistics(replays, native, self._recordings, eager, reasons, numpy_reasons, programs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and inspect.isfunction(self._function)
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'Captured' object has no attribute {name!r}", name=name, obj=self)
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return capture, (self._function,)

    def __repr__(self) -> str:
        return f"capture({self._function!r})"


def capture(function: Callable[P, T]) -> Captured[P, T]:
    """A function or module that is recorded in its first calls, and replayed from then on without running its Python.

    The results and errors are those of the eager call, to rounding. What cannot be replayed runs eagerly.
    """
    return Captured(function)
