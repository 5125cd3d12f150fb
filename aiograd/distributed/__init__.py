"""Modules and Learners that live on Dask workers, and backward passes that cross to them and back."""

try:
    import distributed as _dask  # noqa: F401
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(
        f"aiograd.distributed needs Dask, but {_missing.name!r} is not installed; "
        "run `pip install '.[dask]'` in aiograd's source directory",
        name=_missing.name,
    ) from _missing

from aiograd.distributed._data_parallel import DataParallel, replicate
from aiograd.distributed._errors import PartialCommit, WorkerLost
from aiograd.distributed._handles import RemoteModule, RemoteOptimizer, remote
from aiograd.distributed._host import Usage
from aiograd.distributed._local_copy import LocalCopy
from aiograd.distributed._remote_learner import RemoteLearner, remote_learner

__all__ = [
    "DataParallel",
    "LocalCopy",
    "PartialCommit",
    "RemoteLearner",
    "RemoteModule",
    "RemoteOptimizer",
    "Usage",
    "WorkerLost",
    "remote",
    "remote_learner",
    "replicate",
]
