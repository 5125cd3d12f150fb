"""Changing arrays so that other threads, a fork and Ctrl-C see all of the change or none.

It lies below the graph, whose nodes need versions, so it knows a tensor only by `_data`, `_writes` and `_device`.
"""

from aiograd._atomic.holders import other_holders, other_holders_of
from aiograd._atomic.joint_writes import overwriting, replacing
from aiograd._atomic.lock import LOCK
from aiograd._atomic.publishing import Action, attempts, keep_trying, publish
from aiograd._atomic.telling import Before, Witness, tell_witnesses, witnesses
from aiograd._atomic.version import INFERENCE, AllSeen, Seen, Version, array_of, counting_writes, try_write, version_of

__all__ = [
    "Action", "AllSeen", "Before", "INFERENCE", "LOCK", "Seen", "Version", "Witness", "array_of", "attempts",
    "counting_writes", "keep_trying", "other_holders", "other_holders_of", "overwriting", "publish", "replacing",
    "tell_witnesses", "try_write", "version_of", "witnesses",
]  # fmt: skip
