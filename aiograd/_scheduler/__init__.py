"""Where and when work runs, and how it stops. It knows no calculus.

A `Work` is the state that can be stopped; its phases say what to do; one of the two drivers does it, in lanes.
"""

from aiograd._scheduler.blocking_driver import BlockingDriver, async_code_error, with_stack_to_spare
from aiograd._scheduler.cancels import call_on, is_own_cancel, outlast_cancels, raise_as_it_is, resolve, running_loop
from aiograd._scheduler.driver import Driver, Phases
from aiograd._scheduler.engine import DeviceStatistics, Engine, Statistics, current_engine
from aiograd._scheduler.failures import add_note, as_failure
from aiograd._scheduler.instruments import Instrument, NodeRun, PassInfo, WorkRun, tell
from aiograd._scheduler.lane import Lane
from aiograd._scheduler.loop_driver import LoopDriver
from aiograd._scheduler.offloading import offload, run_awaited
from aiograd._scheduler.work import Work, context_outside_work, current_work, run_to_end

__all__ = [
    "BlockingDriver", "DeviceStatistics", "Driver", "Engine", "Instrument", "Lane", "LoopDriver", "NodeRun", "PassInfo",
    "Phases", "Statistics", "Work", "WorkRun", "add_note", "as_failure", "async_code_error", "call_on",
    "context_outside_work", "current_engine", "current_work", "is_own_cancel", "offload", "outlast_cancels",
    "raise_as_it_is", "resolve", "run_awaited", "run_to_end", "running_loop", "tell", "with_stack_to_spare",
]  # fmt: skip
