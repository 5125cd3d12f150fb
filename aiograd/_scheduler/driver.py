"""What the two drivers share."""

from __future__ import annotations

from collections.abc import Coroutine, Generator, Iterator, Sequence
from typing import Any, TypeAlias

from aiograd._scheduler.async_calls import AsyncCalls
from aiograd._scheduler.failures import add_note
from aiograd._scheduler.lane import Lane
from aiograd._scheduler.work import Driving, Work
from aiograd._values.routines import Routine

# The life of some work, written once for both drivers. It runs in the caller's own task or thread, and yields what
# has to be waited for: a routine, with all that this sets going, or a coroutine for the loop. If the work stops, it
# is closed. Its end is not followed by a suspension point, so "raised" can mean "not published".
Phases: TypeAlias = Generator[Routine[object] | Coroutine[Any, Any, None], None, None]


class Driver(Driving):
    """Takes one piece of work through its phases. Routines start in the first lane, and may add further lanes."""

    calls: AsyncCalls | None = None
    lanes: Sequence[Lane] = ()

    def __init__(self, work: Work) -> None:
        self.work = work
        work.driver = self

    def _begin(self, routine: Routine[object]) -> None:
        self.lanes = self.lanes or [Lane(self.work, self.work.device)]
        self.lanes[0].begin(routine)

    def _discard(self) -> Iterator[None]:
        for lane in self.lanes:
            lane.current = lane.backlog = None
            lane.resumed.clear()
            yield
        yield from self.work.discard()

    @staticmethod
    def _note_failed_clean_up(outcome: BaseException, error: BaseException) -> None:
        add_note(outcome, f"cleaning up afterwards failed with {error!r}")

    def _close(self, error: BaseException | None) -> None:
        self.lanes, self.calls = (), None
        if not self.work.finished:
            self.work.finish(error)
