"""All or nothing: a pass stages its gradients, prepares the sums, and publishes them at once."""

from __future__ import annotations

import operator
import threading
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._atomic import LOCK, Action, Version, counting_writes, other_holders_of
from aiograd._graph.base import GradHolder, TensorBase, grad_dtype_of, state_of, wrap
from aiograd._graph.gradients import add, add_to, is_sole_holder, size_of
from aiograd._kernels.blocks import owns_its_memory
from aiograd._kernels.copying import copy_into
from aiograd._kernels.row_sparse import RowSparse, densified
from aiograd._values.dtypes import Array
from aiograd._values.memory import as_array, calls_on, compute, current, finish
from aiograd._values.routines import HEAVY, Place, Routine, run_here

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_COST_PER_TENSOR = 2_000


class _Prepared:
    """What one `.grad` is to become, and the state of it from which that was computed.

    Not a `Seen`, whose hold on the old array would make that look shared.
    """

    __slots__ = ("new", "old", "old_count", "old_writes")
    new: Any

    def __init__(self, old: Tensor | None) -> None:
        self.old = old
        if old is not None:
            with LOCK:
                self.old_writes, self.old_count = old._writes, old._writes.settled()

    def is_current(self, grad: Tensor | None) -> bool:
        if grad is not self.old:
            return False
        return grad is None or (grad._writes is self.old_writes and grad._writes.begun == self.old_count)


class Commit:
    """The gradients that are to be added to `.grad`s. Nothing changes until its `actions` are published.

    A `.grad` that has none takes the staged array over, or a copy. One whose memory somebody else can see is added to
    in place, while publishing. Any other gets a sum that was prepared aside.
    """

    adopted: Commit | None = None  # what checkpoints have handed over
    _grads_of_several: frozenset[int] = frozenset()

    def __init__(self, create_graph: bool, holder_of: GradHolder = state_of) -> None:
        self._holder_of = holder_of
        self._create_graph = create_graph
        self._tensors: dict[int, Tensor] = {}  # all three by the tensor's id
        self._staged: dict[int, Array] = {}
        self._prepared: dict[int, _Prepared] = {}
        self.replaced: list[Array] = []  # old arrays, for the caller to free where that does no harm

    def stage(self, tensor: Tensor, grad: Array) -> None:
        """Called only by the lane of the tensor's device, so it needs no lock."""
        key = id(tensor)
        if key in self._staged:
            with current(tensor._device):  # an adopted gradient is added outside its device's lane
                grad = add_to(self._staged, key, grad)
        self._tensors[key] = tensor
        self._staged[key] = grad

    def cost(self) -> int:
        cost = 0
        for key, tensor in self._tensors.items():
            if tensor._device.is_cuda:
                return 2 * HEAVY  # it waits for the GPU
            cost += _COST_PER_TENSOR + size_of(self._staged[key])
        return cost

    def withdraw(self, tensor: Tensor) -> Array | None:
        self._tensors.pop(id(tensor), None)
        return self._staged.pop(id(tensor), None)

    def hand_over(self, other: Commit) -> None:
        """From any thread. The gradients are set aside, and join the other's own once its lanes have ended."""
        with vars(other).setdefault("_adopting", threading.Lock()):
            other.adopted = other.adopted or Commit(self._create_graph)
            while self._staged:
                other.adopted.stage(*self._take_one())

    def merge_adopted(self) -> Routine[None]:
        adopted, self.adopted = self.adopted, None
        while adopted is not None and adopted._staged:
            yield Place.KERNEL_THREAD
            self.stage(*adopted._take_one())
            yield Place.LOOP

    def discard(self) -> Iterator[None]:
        """Drop the staged gradients, one at a time."""
        while self._staged:
            self._take_one()
            yield

    def _take_one(self) -> tuple[Tensor, Array]:
        key, grad = self._staged.popitem()
        self._prepared.pop(key, None)
        return self._tensors.pop(key), grad

    def prepare(self) -> Routine[None]:
        """Compute the sums, off the loop and outside the lock."""
        for key, tensor in self._tensors.items():
            yield Place.KERNEL_THREAD
            old = self._holder_of(tensor).grad
            if not self._is_prepared(key, old) and not self._adds_in_place(old):
                with current(tensor._device):
                    self._prepare(key, tensor, old)
                if tensor._device.is_cuda:
                    finish(tensor._device)
            yield Place.LOOP

    def prepare_here(self) -> None:
        run_here(self.prepare(), "backward")

    def let_go(self) -> Iterator[Array]:
        """Of the arrays that publishing has replaced, one at a time."""
        while self.replaced:
            yield self.replaced.pop()

    def actions(self, budget: float, given: Collection[Version] = ()) -> list[Action] | None:
        """What to publish, or None if the sums still to be done cost more than `budget`. Call it under the lock.

        `given` has the versions of the gradients that the pass started from, whose memory a staged one may still be.
        """
        actions: list[Action] = []
        written: list[Version] = []
        seen: set[int] = set()
        for key, tensor in self._tensors.items():
            state = self._holder_of(tensor)
            old = state.grad
            if old is None:
                if key not in self._prepared and self._can_take_over(key, tensor):
                    budget -= _COST_PER_TENSOR
                    if budget < 0:
                        return None
                    actions.append((setattr, state, "grad", wrap(self._staged[key], tensor._device, None, Version())))
                    continue
            else:
                if old._writes.is_busy():
                    return None
                if id(old) in seen and id(old) not in self._grads_of_several:
                    self._grads_of_several |= {id(old)}  # two new arrays for one tensor would lose a gradient
                    return self.actions(budget, given)
                seen.add(id(old))
                if not self._create_graph:
                    written.append(old._writes)
                if self._adds_in_place(old):
                    self._check_fit(tensor, self._staged[key], old)
                    actions += calls_on(
                        old._device, (operator.iadd, old._data, densified(_array_of(self._staged[key])))
                    )
                    continue
            if not self._is_prepared(key, old):
                budget -= _COST_PER_TENSOR + size_of(self._staged[key])
                if budget < 0 or tensor._device.is_cuda:
                    return None
                with current(tensor._device):
                    self._prepare(key, tensor, old)
            if old is None or self._create_graph:
                actions.append((setattr, state, "grad", self._prepared[key].new))
            else:
                actions += [(self.replaced.append, old._data), (setattr, old, "_data", self._prepared[key].new)]
        if not written:
            return actions
        if any([each in given for each in written]):  # adding to one `.grad` would change what is added to the next
            actions = [(*each[:2], compute(np.copy, each[2])) if each[0] is operator.iadd else each for each in actions]
        return counting_writes(actions, written)

    def _is_prepared(self, key: int, old: Tensor | None) -> bool:
        return key in self._prepared and self._prepared[key].is_current(old)

    def _adds_in_place(self, old: Tensor | None) -> bool:
        """Whether somebody else can see the memory of this `.grad`, so that replacing its array would show."""
        if old is None or self._create_graph or not old._writes.aliased or type(old._data) is RowSparse:
            return False
        if not other_holders_of(old, "_data") and owns_its_memory(old._data) and id(old) not in self._grads_of_several:
            return False
        data = old._data
        if not getattr(data.flags, "writeable", True) or any(n > 1 and not s for n, s in zip(data.shape, data.strides)):
            raise RuntimeError(
                f"backward: a .grad of shape {data.shape} is read-only or expanded, so nothing can be added to it; "
                "assign its .clone() instead"
            )
        return True

    def _can_take_over(self, key: int, tensor: Tensor) -> bool:
        """Whether a first gradient's array can become `.grad` as it is."""
        if not is_sole_holder(self._staged, key):
            return False
        grad, data, state = self._staged[key], tensor._data, tensor._state
        if grad.shape != data.shape or grad.dtype is not data.dtype or (state is not None and state.has_grad_dtype):
            return False
        return grad.strides == data.strides or (grad.flags.c_contiguous and data.flags.c_contiguous)  # type: ignore[no-any-return]

    def _prepare(self, key: int, tensor: Tensor, old: Tensor | None) -> None:
        self._prepared.pop(key, None)
        takes_over = old is None and self._can_take_over(key, tensor)
        grad = self._staged[key]
        self._check_fit(tensor, grad, old)
        prepared = _Prepared(old)
        if old is not None:
            total = add(old.to_dense(), grad) if self._create_graph else add(old._data, _array_of(grad))
            prepared.new = total if self._create_graph else as_array(total).astype(old._data.dtype, copy=False)
        elif isinstance(grad, TensorBase):
            prepared.new = grad.clone()  # type: ignore[attr-defined]
        else:
            array = grad if takes_over else _laid_out_like(tensor._data, grad)
            prepared.new = wrap(array, tensor._device, None, Version())
        self._prepared[key] = prepared

    @staticmethod
    def _check_fit(tensor: Tensor, grad: Array, old: Tensor | None) -> None:
        if old is not None and (old._data.shape != grad.shape or old._data.dtype.kind != "f"):
            raise RuntimeError(
                f"backward: a gradient of shape {tuple(grad.shape)} cannot be added to a {old._data.dtype} .grad of "
                f"shape {old._data.shape}; set .grad to None after giving a tensor data of another shape"
            )
        dtype = grad_dtype_of(tensor)
        if grad.shape != tensor._data.shape or (dtype is not None and grad.dtype != dtype):
            raise RuntimeError(
                f"backward: a gradient has shape {tuple(grad.shape)} and dtype {grad.dtype}, but its tensor now "
                f"takes shape {tensor._data.shape} and dtype {dtype}; run the forward pass again after changing it"
            )


def _laid_out_like(data: Array, grad: Array) -> Array:
    """A copy whose memory is in the same order as its tensor's, which is how an optimizer reads both fastest."""
    if type(grad) is RowSparse:
        return grad.copy()
    return copy_into(np.empty_like(data, grad.dtype, order="C" if 0 in data.strides else "K"), grad)


def _array_of(grad: Array) -> Array:
    return grad._data if isinstance(grad, TensorBase) else grad
