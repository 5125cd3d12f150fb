"""When and where a program becomes native code. Nobody who calls a program ever waits for that."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiograd._capture.numpy_replay import NumpyReplay
from aiograd._capture.program import Detour, Executable, Program, Slots
from aiograd._kernels.blocks import let_go_of_unused_blocks
from aiograd._scheduler import Engine, current_engine
from aiograd._values.devices import Device
from aiograd._values.errors import Cancelled
from aiograd._values.interrupt import Watch, check_cancelled, this_thread, watching

if TYPE_CHECKING:
    from aiograd._capture.native import NativeReplay

NOT_YET = "the program has not been compiled yet"


class _Queue:
    """Programs are compiled one at a time, on a thread that lives while any are waiting."""

    def __init__(self) -> None:
        self.stopped = False
        self.compiling = threading.Lock()
        self._lock = threading.Lock()
        self._waiting: list[Compiled] = []
        self._thread: threading.Thread | None = None

    def add(self, programs: Sequence[Compiled]) -> None:
        with self._lock:
            self._waiting += programs
            if self._thread is None and not self.stopped:
                thread = threading.Thread(target=self._serve, name="aiograd compiler", daemon=True)
                thread.start()
                self._thread = thread

    def _serve(self) -> None:
        with watching(Watch(self, lambda: None)):  # which makes it share the GIL
            while True:
                with self._lock:
                    if self.stopped or not self._waiting:
                        self._thread = None
                        return
                    program = self._waiting.pop(0)
                try:
                    program.compile()
                except Cancelled:
                    pass
                except Exception:  # reported as a thread's error is, but other programs still get their turn
                    threading.excepthook(threading.ExceptHookArgs((*sys.exc_info(), threading.current_thread())))

    def stop(self) -> None:
        """LLVM must not be at work while the process tears it down."""
        self.stopped = True
        if (thread := self._thread) is not None:
            thread.join()


_queue = _Queue()
atexit.register(_queue.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queue.__init__)  # type: ignore[misc]


class Compiled:
    """A program with its executables. `numpy` is there from the start; `native` may come later, or `why_numpy`.

    Args:
        forward: for a backward program, the one whose saved values it takes.
    """

    native: NativeReplay | None = None
    why_numpy: str | None = NOT_YET

    def __init__(self, program: Program, device: Device, forward: Compiled | None = None) -> None:
        self.program, self.device = program, device
        self.numpy = NumpyReplay(program)
        self._forward = forward
        self._threads = current_engine().threads_per_device
        self._is_settled = False
        self._queued_in: int | None = None  # a process

    def run(self, executable: Executable, inputs: list[Any], engine: Engine) -> tuple[Executable, Slots]:
        """Of a forward program: all the runs of one of its executables, or after a detour, of NumPy's."""
        slots = executable.start(inputs, engine)
        try:
            for run in executable.runs:
                if this_thread.watch is not None:
                    this_thread.watch.check()
                run(slots)
        except Detour:
            return self.run(self.numpy, inputs, engine)
        return executable, slots

    def compile_later(self) -> None:
        if not self._is_settled and self._queued_in != os.getpid():
            self._queued_in = os.getpid()
            _queue.add([self])

    def compile(self) -> None:
        """Here and now, unless that has been done."""
        compiling = _queue.compiling
        while not self._is_settled:
            check_cancelled()
            if compiling.acquire(timeout=0.002):
                try:
                    if not self._is_settled:
                        self.why_numpy = self._try_compile()
                        self._is_settled = True
                finally:
                    compiling.release()

    def _try_compile(self) -> str | None:
        if self.device.is_cuda:
            return "native code is for the CPU"
        if self._forward is not None and self._forward.native is None:
            return self._forward.why_numpy
        try:
            # First, since a thread that waits for another's failing import is given the half-made module.
            importlib.import_module("llvmlite")
            native: Any = importlib.import_module("aiograd._capture.native")
        except ImportError as error:
            return f"llvmlite is missing ({error}); from aiograd's folder, run: pip install '.[native]'"
        let_go_of_unused_blocks(0)  # which are the eager calls', and would leave no room for native code's
        try:
            forward = self._forward and self._forward.native
            self.native = native.NativeReplay(self.program, forward, self._threads)
        except (native.Unavailable, OSError, MemoryError) as error:
            return str(error)
        return None
