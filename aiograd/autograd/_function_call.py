"""One call of a custom Function: what happens before its `forward`, and how its outputs join the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from aiograd._atomic import LOCK
from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.base import (
    alias,
    edge_of,
    link_of,
    memory_of,
    new,
    requires_grad,
    set_history,
    standing_in,
)
from aiograd._graph.node import OutputSpec
from aiograd._graph.pins import Pins
from aiograd._ops.core.inplace import check_writable, count_write, prepare_rebase
from aiograd._ops.core.op_node import pack
from aiograd._ops.core.view_link import FUNCTION, link_view, restriction_of, retyped
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU
from aiograd._values.interrupt import check_cancelled
from aiograd._values.mode import current_mode, set_mode
from aiograd.autograd._arguments import as_tuple
from aiograd.autograd._function_node import Declarations, FunctionCtx, Saved


def _among(tensor: object, others: Sequence[object]) -> bool:
    return bool(others) and id(tensor) in map(id, others)


def _nothing_more(call: FunctionCall) -> None:
    pass


class FunctionCall:
    """`forward` runs inside the call's `with` block, and `finish` follows.

    `forward` may await or take long, and meanwhile a step may land. So if a derivative depends on it, it computes with
    the arrays that it first met, and those are what is saved, and what its `backward` reads.
    """

    def __init__(self, node_class: type[FunctionCtx], args: Sequence[Any]) -> None:
        check_cancelled()
        self.mode = mode = current_mode()
        self.args = args
        self.inputs: list[Tensor] = [arg for arg in args if isinstance(arg, Tensor)]
        self.edges = tuple(map(edge_of, self.inputs)) if mode.records else (None,) * len(self.inputs)
        self.records = any(self.edges)
        self.input_edges = dict(zip(map(id, self.inputs), self.edges))
        self.pins = Pins()
        if self.records or mode.transforms:
            with LOCK:  # all from between the same two steps
                for tensor in self.inputs:
                    self.pins.add(tensor, memory_of(tensor))
            mode = mode.replace(interpreters=(*mode.interpreters, self.pins))
        self._pinned = mode
        self.inside = mode.replace(grad=False)
        # Each is called with this call, the outputs, and whether each can take a gradient.
        self.on_outputs: list[Callable[[FunctionCall, list[Any], list[bool]], None]] = []
        self.ctx = ctx = new(node_class)
        ctx._link((), None, None, self.inputs[0]._device if self.inputs else CPU)
        ctx._declared = Declarations(tuple([isinstance(arg, Tensor) and requires_grad(arg) for arg in args]))
        ctx._declared.tensor_positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.name: str = node_class._forward_cls.__name__
        self.mode.interpret("function", _nothing_more, self)

    def __enter__(self) -> None:
        set_mode(self.inside)

    def __exit__(self, error_type: object, *details: object) -> None:
        set_mode(self.mode)
        if error_type is not None:
            self.pins.close()

    def finish(self, result: Any, *, writes_are_counted: bool = False) -> Any:
        """Connect what `forward` returned, and return it."""
        set_mode(self._pinned)
        try:
            return self._finish(result, writes_are_counted)
        finally:
            set_mode(self.mode)
            self.pins.close()

    def _finish(self, result: Any, writes_are_counted: bool) -> Any:
        ctx, declared = self.ctx, self.ctx._declared
        raw = list(as_tuple(result))
        if declared.dirty:
            self._check_dirty(raw)
            for tensor in () if writes_are_counted else declared.dirty:
                count_write(tensor)  # `forward` may have written through NumPy, unnoticed
        outputs = [self._own(value, raw) for value in raw]
        differentiable = [
            isinstance(value, Tensor) and value.is_floating_point() and not _among(value, declared.non_differentiable)
            for value in raw
        ]
        declared.output_specs = [
            OutputSpec(each._data.shape, each.dtype, each.device) if isinstance(each, Tensor) else None for each in raw
        ]
        for observer in self.on_outputs:
            observer(self, outputs, differentiable)
        if self.records:
            self._connect(outputs, differentiable)
            ctx._kept = [self._save(tensor, raw, outputs, differentiable) for tensor in declared.to_save]
            ctx._guards = () if ctx._kept else None
            ctx._pins = self.pins.resumed()
        declared.to_save = declared.dirty = declared.non_differentiable = ()
        declared.for_jvp, declared.in_forward = None, False
        if not isinstance(result, tuple):
            return outputs[0]
        return type(result)._make(outputs) if hasattr(result, "_make") else tuple(outputs)

    def _check_dirty(self, raw: list[Any]) -> None:
        for tensor in self.ctx._declared.dirty:
            if id(tensor) not in self.input_edges or not _among(tensor, raw):
                raise RuntimeError(
                    f"{self.name}: a tensor given to mark_dirty must be an input that forward modified, and forward "
                    "must return it"
                )
            check_writable(self.name, tensor, self.records)
            if self.records and tensor._is_view() and sum(isinstance(value, Tensor) for value in raw) > 1:
                raise RuntimeError(f"{self.name}: a Function that modifies a view inplace can return only that view")

    def _own(self, value: Any, raw: list[Any]) -> Any:
        """The tensor that the caller gets: never one whose history belongs to somebody else."""
        if not isinstance(value, Tensor) or _among(value, self.ctx._declared.dirty):
            return value
        if value._state is None and value._edge is None and id(value) not in self.input_edges:
            return value
        restriction = restriction_of(self.mode, FUNCTION)
        link = link_of(value)
        if id(value) in self.input_edges or (link is None and requires_grad(value)):
            source, value = value, retyped(alias(value), value._result_class)
            if not self._was_recorded_inside(source) or sum(each is source for each in raw) > 1:
                link_view(value, source, value._writes, restriction)
            link = link_of(value)
        if link is not None and value._state is not None:
            others = (each for each in (*self.inputs, *raw) if isinstance(each, Tensor) and each is not value)
            if requires_grad(link.base) or any(value._writes is tensor._writes for tensor in others):
                link.restriction, link.tangent_base, link.seen_version = restriction, None, value._writes.begun
                if _among(value, self.ctx._declared.non_differentiable):
                    value._state.view = None
            else:  # a view of a temporary, which nobody else can write to
                value._state.view = None
        return value

    def _was_recorded_inside(self, tensor: Tensor) -> bool:
        return tensor._edge is not None and tensor._edge._order < self.ctx._order and id(tensor) not in self.input_edges

    def _connect(self, outputs: list[Any], differentiable: list[bool]) -> None:
        ctx, declared = self.ctx, self.ctx._declared
        specs = [spec if flows else None for spec, flows in zip(declared.output_specs, differentiable)]
        first = next(filter(None, specs), None)
        cost = sum([tensor._data.size for tensor in (*self.inputs, *outputs) if isinstance(tensor, Tensor)])
        extras = ctx._ensure_extras()
        # Linked again, so that the node is newer than any that was made while `forward` ran.
        shape, dtype, device = first or (None, None, ctx._out_device)
        ctx._link(self.edges, shape, dtype, device, cost)
        ctx._extras = extras
        if len(outputs) > 1:
            ctx._declare_outputs(specs)
        if self.mode.anomaly:
            ctx._note_call_site()
        # A tensor that is returned twice is the later output.
        for index, output in {id(each): (index, each) for index, each in enumerate(outputs)}.values():
            edge = ctx._edge_of_output(index) if differentiable[index] else None
            if _among(output, declared.dirty):
                prepare_rebase(output)(edge)
            elif isinstance(output, Tensor):
                set_history(output, edge)
                if edge is None and output._state is not None:
                    output._state.view = None

    def _save(self, tensor: Tensor | None, raw: list[Any], outputs: list[Any], flows: list[bool]) -> Saved | None:
        if tensor is None:
            return None
        is_input = id(tensor) in self.input_edges and not _among(tensor, self.ctx._declared.dirty)
        position = None if is_input else max((at for at, each in enumerate(raw) if each is tensor), default=None)
        value = standing_in(tensor if position is None else outputs[position], alias(tensor))
        edge = self.input_edges[id(tensor)] if is_input else edge_of(tensor) if position is None else None
        expected, pin = value._writes.ended, self.pins.find(tensor)
        # Other tensors may have been filled by threads or passes that `forward` started, whose writes look foreign.
        if pin is not None and (is_input or isinstance(edge, AccumulateGrad)):
            expected = self.pins.expected(pin)
        output = position if position is not None and flows[position] else None
        if self.mode.saved_hooks is not None:
            given = tensor if position is None else value
            if packed := pack(given, (value._data, value._writes), expected, self.mode.saved_hooks):
                return Saved(packed, None, edge, output, value._writes, expected)
        return Saved(value, tensor if position is None else None, edge, output, value._writes, expected)
