"""In-place writes. Each is one event for interpreters, and counts once, whatever other writers and steps do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias

from aiograd._atomic import (
    INFERENCE,
    LOCK,
    Before,
    Seen,
    Version,
    keep_trying,
    overwriting,
    publish,
    tell_witnesses,
    try_write,
    witnesses,
)
from aiograd._graph.base import (
    TensorBase,
    edge_of,
    history_of,
    link_of,
    memory_of,
    requires_grad,
    set_history,
    standing_in,
    submit,
    wrap,
)
from aiograd._graph.node import Node
from aiograd._kernels.copying import copied
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.op_node import OpNode, each_guard
from aiograd._ops.core.promotion import cast
from aiograd._ops.core.view_link import ViewLink, written_through
from aiograd._ops.core.window import has_repeats, window_of
from aiograd._values import memory
from aiograd._values.blanks import refuse_values
from aiograd._values.devices import META
from aiograd._values.dtypes import Array, can_cast
from aiograd._values.interpreters import Write
from aiograd._values.interrupt import check_cancelled, watching
from aiograd._values.memory import current, write_array
from aiograd._values.mode import current_mode
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

P = ParamSpec("P")
Check: TypeAlias = Callable[..., object]


def inplace(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of an op: `add_ = inplace(add)`."""
    name = f"{function.__name__}_"

    def in_place(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return update(name, target, function, *args, **kwargs)

    in_place.__name__ = in_place.__qualname__ = name
    in_place.__doc__ = f"`{function.__name__}`, in place."
    in_place.__wrapped__ = function  # type: ignore[attr-defined]
    return in_place


def goes_through_ops(*operands: object) -> bool:
    """Whether a write of or into these must be an `update`, for its history or for an interpreter."""
    mode = current_mode()
    return mode.transforms or (mode.records and any(map(_requires_grad, operands)))


def _requires_grad(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_requires_grad, value))
    return isinstance(value, TensorBase) and requires_grad(value)


def update(op: str, target: Tensor, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Make `target` become `function(target, ...)`, with that history: compute out of place, then store."""
    data_of(target, op)
    records = current_mode().records and any(map(_requires_grad, (target, *args, *kwargs.values())))
    check_writable(op, target, records)
    submit(Write(op, (target,), _update, records, function, args, kwargs))
    return target


def _update(write: Write, records: bool, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> None:
    (target,) = write.targets
    read: list[Seen] = []

    def compute() -> None:
        read[:] = (seen := Seen.now(target),)
        # A Tensor of its own, so that no interpreter answers for it with older memory. The op may save its input.
        array, version = (memory.compute(copied, seen.array), None) if records else (seen.array, seen.writes)
        old = standing_in(target, wrap(array, target._device, edge_of(target) if records else None, version))
        result = function(old, *[old if arg is target else arg for arg in args], **kwargs)
        _check_fits(write.op, result._data, seen.array)
        _check_has_values(write.op, target, result)
        write.result = cast(result, seen.array.dtype) if goes_through_ops(result) else result

    keep_trying(lambda: _try_store(write, records, read), compute)


def _check_has_values(op: str, target: Tensor, *sources: Any) -> None:
    for source in sources:
        if isinstance(source, TensorBase) and source._device is META and target._device is not META:
            refuse_values(op, source._data.shape, NotImplementedError)


def _check_fits(op: str, result: Array, target: Array) -> None:
    if result.shape != target.shape:
        raise RuntimeError(
            f"{op}: the result has shape {result.shape}, which does not fit the tensor's shape {target.shape}; "
            "use the out-of-place op"
        )
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"{op}: the result has dtype {result.dtype}, which cannot be cast to the tensor's dtype {target.dtype}; "
            "use the out-of-place op"
        )


def assign(op: str, target: Tensor, result: Tensor, records: bool) -> None:
    """Give `target` the values and history of a `result` that fits it, and does not depend on its values."""
    check_writable(op, target, records)
    submit(Write(op, (target,), _assign, result, records))


def _assign(write: Write, result: Tensor, records: bool) -> None:
    write.result = result
    keep_trying(lambda: _try_store(write, records, ()), check_cancelled)


def _try_store(write: Write, records: bool, read: Sequence[Seen]) -> bool:
    (target,), result = write.targets, write.result
    assert result is not None
    edge, rebase = (history_of(result), prepare_rebase(target)) if records else (None, None)
    store = _already_written if target._device is META else lambda array: quiet().run(write_array, array, result._data)
    if not try_write(write.targets, store, write.counted, read):
        return False
    if rebase is not None:
        _adopt_saved_output(edge, result, target)
        rebase(edge)
    return True


def write_in_place(
    op: str, targets: Sequence[Tensor], kernel: Callable[..., object], *args: Any, check: Check | None = None
) -> None:
    """Run `kernel(*targets, *args)` on arrays, with no history and no copy. Other writers wait for it.

    Whatever can be wrong with the values must make `check`, which gets the same arrays, raise before the write.
    """
    _check_has_values(op, targets[0], *args)
    if targets[0]._device is not META:
        submit(Write(op, targets, _write_in_place, kernel, check, *args))


def _write_in_place(write: Write, kernel: Callable[..., object], check: Check | None, *args: Any) -> None:
    values = [memory_of(arg)[0] if isinstance(arg, TensorBase) else arg for arg in args]

    def action(*arrays: Array) -> None:
        with watching(None):  # a cancel between two tiles would leave half a write
            quiet().run(kernel, *arrays, *values)

    with current(write.targets[0]._device):
        if check is not None:
            quiet().run(check, *[target._data for target in write.targets], *values)
        keep_trying(lambda: try_write(write.targets, action, write.counted), check_cancelled)


def count_write(target: Tensor) -> None:
    """Count a write that was made some other way."""
    write_in_place("increment_version", (target,), _already_written)


def _already_written(array: Array) -> None:
    pass


def update_together(op: str, targets: Sequence[Tensor], function: Callable[..., Sequence[Tensor]], *args: Any) -> None:
    """Make small tensors become `function(*targets, *args)`, with no history. Nobody sees only some of them change."""
    for target in targets:
        check_writable(op, target, False)
    if targets[0]._device is not META:
        submit(Write(op, targets, _update_together, function, *args))


def is_by_ops(write: Write) -> bool:
    """Whether it stores a `result` that ops have computed."""
    return write.perform is _update or write.perform is _assign


def new_values(write: Write) -> Tensor:
    """What such a write would store, for an interpreter that does not store it."""
    (target,) = write.targets
    if write.perform is _assign:
        return write.args[0]  # type: ignore[no-any-return]
    _, function, args, kwargs = write.args
    result: Tensor = function(target, *args, **kwargs)
    _check_fits(write.op, result._data, target._data)
    return result


def written_copy(old: Array, kernel: Callable[..., object], check: Check | None, *args: Any) -> Array:
    """What a `write_in_place` with these arguments would make of an array."""
    if check is not None:
        check(old, *args)
    kernel(new := copied(old, "K"), *args)
    return new


def is_by_kernel(write: Write) -> bool:
    """Whether it is a `write_in_place`, whose `args` are the kernel, the check and their other arguments."""
    return write.perform is _write_in_place


def is_statistic(write: Write) -> bool:
    """Whether it is an `update_together`, which means the same when it is applied later, to later values."""
    return write.perform is _update_together


def _update_together(write: Write, function: Callable[..., Sequence[Tensor]], *args: Any) -> None:
    read: list[Seen] = []
    arrays: list[Array] = []

    def compute() -> None:
        read[:] = map(Seen.now, write.targets)
        results = function(*[wrap(each.array, each.tensor._device, None, each.writes) for each in read], *args)
        arrays[:] = [result._data for result in results]

    keep_trying(lambda: try_overwrite(write, arrays, read), compute)


def try_overwrite(write: Write, arrays: Sequence[Array], read: Sequence[Seen] = (), are_weights: bool = True) -> bool:
    """Copy an array into each target, all at once. False as for `try_write`. Snapshots keep the old weights."""
    with LOCK:
        versions = [target._writes for target in write.targets]
        if any(map(Version.is_busy, versions)) or not all(map(Seen.is_current, read)):
            return False
        if witnesses and are_weights:
            tell_witnesses({id(each): Before.overwriting(each) for each in write.targets})
        quiet().run(publish, [*overwriting(list(zip(write.targets, arrays))), (write.counted.extend, versions)])
    return True


def overwrite_together(op: str, targets: Sequence[Tensor], arrays: Sequence[Array]) -> None:
    """Write each array into its tensor, which has been checked to take it. Nothing can come between the writes."""
    submit(Write(op, targets, lambda write: keep_trying(lambda: try_overwrite(write, arrays))))


def _current_link(tensor: Tensor) -> ViewLink | None:
    link = link_of(tensor)
    return link if link is not None and link.is_current(tensor) else None


def check_writable(op: str, target: Tensor, records: bool) -> None:
    """Refuse a write that would be wrong, before anything has changed. `records`: it will be part of a graph."""
    data = target._data
    if target._writes is INFERENCE and not current_mode().inference:
        raise RuntimeError(f"{op}: an inference tensor cannot be modified outside inference_mode; use its .clone()")
    # Writing one value everywhere gives the same result in any order.
    if has_repeats(data) and (records or op not in ("zero_", "fill_")):
        raise RuntimeError(
            f"{op}: several elements of this view (shape {data.shape}) share one memory location, as after "
            "expand(); write to its .clone()"
        )
    if not getattr(data.flags, "writeable", True) and target._device is not META:
        raise RuntimeError(f"{op}: this tensor's memory is a read-only NumPy array; write to its .clone()")
    if not records:
        return
    link = _current_link(target)
    if link is not None:
        link.refuse_if_restricted(target, f"{op} would modify it inplace with grad mode on")
    for tensor, subject in (
        (None if link is None else link.base, "a view of a leaf tensor"),
        (target, "a leaf tensor"),
    ):
        if tensor is not None and tensor._edge is None and tensor._state is not None and tensor._state.requires_grad:
            raise RuntimeError(
                f"{op}: {subject} that requires grad cannot be used in an in-place operation; "
                "write under no_grad(), or to its .clone()"
            )


def prepare_rebase(target: Tensor) -> Callable[[Node | None], None]:
    """Call before a write. What it returns gives the target, and its base, the history of the new values."""
    link = _current_link(target)
    if link is None:
        return lambda edge: set_history(target, edge)
    base, window = link.base, window_of(link.base._data, target._data)
    base_edge = edge_of(base)

    def rebase(edge: Node | None) -> None:
        # Every view, the target too, rebuilds its own history from the base when it is next used.
        if edge is not None or base_edge is not None:
            set_history(base, written_through(window, base, base_edge, target, edge))

    return rebase


def _adopt_saved_output(node: Node | None, result: Tensor, target: Tensor) -> None:
    """If the op saved its output, let it refer to the target's memory and not keep a second copy."""
    if not isinstance(node, OpNode) or not node._guards:
        return
    kept, guards = list(node._kept), ()
    for version, expected, position in each_guard(node._guards):
        if version is result._writes and kept[position] is result._data:
            kept[position], version, expected = target._data, target._writes, target._writes.ended
        guards = (version, expected, position, guards)  # type: ignore[assignment]
    node._kept, node._guards = kept, guards
