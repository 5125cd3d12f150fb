"""The node classes that are not one op's derivative. Only `DelayedError` and `UndefinedGrad` can be constructed."""

from aiograd._graph.accumulator import AccumulateGrad
from aiograd._ops.copies import copy_op
from aiograd._ops.core.view_link import CopySlices
from aiograd.autograd._error_nodes import DelayedError, Error, NotImplemented, UndefinedGrad, UndefinedGradBackward

__all__ = [
    "AccumulateGrad",
    "CopyBackwards",
    "CopySlices",
    "DelayedError",
    "Error",
    "NotImplemented",
    "UndefinedGrad",
    "UndefinedGradBackward",
]

CopyBackwards = copy_op.node_class
CopyBackwards.__doc__ = "The node of a tensor that was overwritten, as by `copy_`."
