"""The two-phase commit, from the side of the pass that made remote calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from aiograd.distributed._errors import PartialCommit, WorkerLost
from aiograd.distributed._failure import Failure
from aiograd.distributed._link import Lease, Link
from aiograd.distributed._together import all_or_first_error
from aiograd.distributed._wire import Locator

# A host that has prepared, and the id of its transaction.
Prepared: TypeAlias = tuple[Locator, str]

# Only the connection may have broken, and a commit that is sent twice counts once.
_COMMIT_ATTEMPTS = 3


@dataclass
class Branch:
    """A transaction on a host that this pass calls."""

    lease: Lease
    passes: int = 0  # that it has been asked to run


class Coordinator:
    """The one participant that stands for all hosts of a pass.

    A host whose module calls other hosts has a coordinator too, but hands those over when it prepares. So the first
    caller sends every commit itself, and the loss of one worker leaves no other in doubt.
    """

    def __init__(self) -> None:
        self._branches: dict[Locator, Branch] = {}
        self._prepared: list[Lease] = []

    def enlist(self, link: Link) -> str:
        """The id of the transaction in which the host is to run one more pass."""
        if link.locator not in self._branches:
            self._branches[link.locator] = Branch(Lease(link))
        branch = self._branches[link.locator]
        branch.passes += 1
        return branch.lease.id

    async def prepare(self) -> None:
        await all_or_first_error(map(self._prepare, self._branches.values()))

    async def _prepare(self, branch: Branch) -> None:
        lease, link = branch.lease, branch.lease.link
        behind = await link.work("prepare", lease.id, branch.passes)
        if behind is not None:
            self._prepared += [lease, *(Lease(link.to(locator), lease_id) for locator, lease_id in behind)]

    def hand_over(self) -> list[Prepared]:
        """Leave the commits to the caller. An abort is still passed on, in case that never hears of them."""
        prepared, self._prepared = self._prepared, []
        for lease in prepared:
            lease.forget()
        return [(lease.link.locator, lease.id) for lease in prepared]

    async def commit(self) -> None:
        prepared, self._prepared, self._branches = self._prepared, [], {}
        results = await all_or_first_error(map(_commit, prepared))
        hosts: dict[str, list[Locator]] = {"committed": [], "failed": [], "unknown": []}
        for lease, (outcome, _) in zip(prepared, results):
            hosts[outcome].append(lease.link.locator)
            lease.release()
        errors = [error for outcome, error in sorted(results, key=lambda each: each[0] == "committed") if error]
        if hosts["failed"] or hosts["unknown"]:
            errors.insert(0, _partial_commit(hosts, cause=errors.pop(0)))
        for later in errors[1:]:
            errors[0].add_note(f"the commit also raised {later!r}")
        if errors:
            raise errors[0]

    async def abort(self) -> None:
        # Those behind a branch too, since the branch may be what was lost.
        leases = {*(branch.lease for branch in self._branches.values()), *self._prepared}
        self._prepared, self._branches = [], {}
        for lease in leases:
            lease.forget()
        await all_or_first_error(lease.link.tell("release", [lease.id]) for lease in leases)


async def _commit(lease: Lease) -> tuple[str, Exception | None]:
    link, attempts = lease.link, 0
    while True:
        attempts += 1
        failure: Failure | None
        try:
            committed, failure = await link.ask("commit", lease.id)
        except Exception as error:
            if not isinstance(error, WorkerLost) or attempts == _COMMIT_ATTEMPTS:
                return "unknown", error
        else:
            # A host that has been closed since an earlier attempt no longer knows what came of that.
            outcome = "committed" if committed else "failed" if attempts == 1 else "unknown"
            return outcome, failure and failure.exception(link.locator)


def _partial_commit(hosts: dict[str, list[Locator]], cause: Exception) -> PartialCommit:
    lines = [f"{outcome}: {', '.join(map(str, each)) or 'none'}" for outcome, each in hosts.items()]
    message = "\n  ".join(
        [
            "backward: the local gradients are committed, but not those of every worker.",
            *lines,
            "Do not just run the pass again, which would count some gradients twice; clear all of them first.",
        ]
    )
    workers = {outcome: tuple(sorted({host.worker for host in each})) for outcome, each in hosts.items()}
    error = PartialCommit(message, **workers)
    error.__cause__ = cause
    return error
