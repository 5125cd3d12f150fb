"""What a backward pass computes, and what it commits. It knows no op; `_scheduler` decides where and when."""

from aiograd._backward.backward_pass import Pass, current_pass
from aiograd._backward.commit import Commit
from aiograd._backward.graph_task import GraphTask, Progress, start_pass
from aiograd._backward.ledger import Ledger
from aiograd._backward.life import phases_of, run_pass, run_pass_async
from aiograd._backward.participants import Participant, settle, tell_all
from aiograd._backward.request import Request

__all__ = [
    "Commit", "GraphTask", "Ledger", "Participant", "Pass", "Progress", "Request", "current_pass", "phases_of",
    "run_pass", "run_pass_async", "settle", "start_pass", "tell_all",
]  # fmt: skip
