"""One call of a custom Function: what happens before its `forward`, and how its outputs join the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiograd._atomic.version import Version
from aiograd._graph.base import TensorBase, alias, edge_of, link_of, new, requires_grad, set_history, wrap
from aiograd._graph.node import OutputSpec
from aiograd._ops.core.inplace import check_writable, count_write, prepare_rebase
from aiograd._ops.core.op_node import pack_with
from aiograd._ops.core.tangents import zeros_for
from aiograd._ops.core.view_link import FUNCTION, link_view, restriction_of, retyped
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU
from aiograd._values.interrupt import check_cancelled
from aiograd._values.mode import changed_mode, current_mode, set_mode
from aiograd.autograd._arguments import as_tuple
from aiograd.autograd._function_node import Declarations, FunctionCtx, Saved


def _among(tensor: object, others: Sequence[object]) -> bool:
    return bool(others) and id(tensor) in map(id, others)


class FunctionCall:
    def __init__(self, node_class: type[FunctionCtx], args: Sequence[Any]) -> None:
        check_cancelled()
        self.mode = mode = current_mode()
        if mode.substitute is not None:
            args = [mode.substitute(arg) if isinstance(arg, TensorBase) else arg for arg in args]
        self.args = args
        self.inputs: list[Tensor] = [arg for arg in args if isinstance(arg, Tensor)]
        self.edges = tuple(map(edge_of, self.inputs)) if mode.records else (None,) * len(self.inputs)
        self.records = any(self.edges)
        # As they are now: `forward` may await or take long, and meanwhile an array may be replaced or written to.
        self.before = {
            id(tensor): (tensor._data, tensor._writes, tensor._writes.begun, edge)
            for tensor, edge in zip(self.inputs, self.edges)
        }
        self.ctx = ctx = new(node_class)
        ctx._link((), None, None, self.inputs[0]._device if self.inputs else CPU)
        ctx._declared = Declarations(tuple([isinstance(arg, Tensor) and requires_grad(arg) for arg in args]))
        ctx._declared.tensor_positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.name: str = node_class._forward_cls.__name__
        self.own_writes: list[Version] = []

    def __enter__(self) -> None:
        """`forward` runs inside the call's `with` block."""
        set_mode(self.mode.replace(grad=False, dual_level=None, own_writes=self.own_writes))

    def __exit__(self, *exception: object) -> None:
        set_mode(self.mode)

    def finish(self, result: Any, *, writes_are_counted: bool = False) -> Any:
        """Connect what `forward` returned, and return it."""
        ctx, declared = self.ctx, self.ctx._declared
        raw = list(as_tuple(result))
        if declared.dirty:
            self._check_dirty(raw)
            if not writes_are_counted:
                self._count_dirty_writes()
        if self.mode.own_writes is not None:
            self.mode.own_writes.extend(self.own_writes)
        outputs = [self._own(value, raw) for value in raw]
        differentiable = [
            isinstance(value, Tensor) and value.is_floating_point() and not _among(value, declared.non_differentiable)
            for value in raw
        ]
        declared.output_specs = [
            OutputSpec(each._data.shape, each.dtype, each.device) if isinstance(each, Tensor) else None for each in raw
        ]
        if self.mode.dual_level is not None:
            self._push_forward(outputs, differentiable)
        if self.records:
            self._connect(outputs, differentiable)
            ctx._kept = [self._save(tensor, raw, outputs, differentiable) for tensor in declared.to_save]
            ctx._guards = () if ctx._kept else None
        declared.to_save = declared.dirty = declared.non_differentiable = ()
        declared.for_jvp, declared.in_forward = None, False
        if not isinstance(result, tuple):
            return outputs[0]
        return type(result)._make(outputs) if hasattr(result, "_make") else tuple(outputs)

    def _check_dirty(self, raw: list[Any]) -> None:
        for tensor in self.ctx._declared.dirty:
            if id(tensor) not in self.before or not _among(tensor, raw):
                raise RuntimeError(
                    f"{self.name}: a tensor given to mark_dirty must be an input that forward modified, and forward "
                    "must return it"
                )
            check_writable(self.name, tensor, self.records)
            if self.records and tensor._is_view() and sum(isinstance(value, Tensor) for value in raw) > 1:
                raise RuntimeError(f"{self.name}: a Function that modifies a view inplace can return only that view")

    def _count_dirty_writes(self) -> None:
        """`forward` may have written through NumPy, unnoticed."""
        with self:
            for tensor in self.ctx._declared.dirty:
                count_write(tensor)

    def _own(self, value: Any, raw: list[Any]) -> Any:
        """The tensor that the caller gets: never one whose history belongs to somebody else."""
        if not isinstance(value, Tensor) or _among(value, self.ctx._declared.dirty):
            return value
        if value._state is None and value._edge is None and id(value) not in self.before:
            return value
        restriction = restriction_of(self.mode, FUNCTION)
        link = link_of(value)
        if id(value) in self.before or (link is None and requires_grad(value)):
            source, value = value, retyped(alias(value), value._result_class)
            if not self._was_recorded_inside(source) or sum(each is source for each in raw) > 1:
                link_view(value, source, restriction)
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
        return tensor._edge is not None and tensor._edge._order < self.ctx._order and id(tensor) not in self.before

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
        is_input = id(tensor) in self.before and not _among(tensor, self.ctx._declared.dirty)
        position = None if is_input else max((at for at, each in enumerate(raw) if each is tensor), default=None)
        if is_input:
            data, writes, begun, edge = self.before[id(tensor)]
            value, writes.aliased = wrap(data, tensor._device, None, writes), True
            expected = min(begun + self.own_writes.count(writes), writes.ended)
        else:
            value, expected = alias(tensor), tensor._writes.ended
            edge = edge_of(tensor) if position is None else None
        if self.mode.dual_level is not None:
            tangent = self.mode.dual_level.tangent_of(tensor if position is None else outputs[position])
            self.mode.dual_level.attach(value, tangent)
        output = position if position is not None and flows[position] else None
        if self.mode.saved_hooks is not None:
            as_it_was = position is None and tensor._data is value._data and self.mode.dual_level is None
            packed = pack_with(tensor if as_it_was else value, self.mode.saved_hooks, False)
            return Saved(packed, None, edge, output, value._writes, expected)
        return Saved(value, tensor if position is None else None, edge, output, value._writes, expected)

    def _push_forward(self, outputs: list[Any], differentiable: list[bool]) -> None:
        level, ctx = self.mode.dual_level, self.ctx
        tangents = [level.tangent_of(arg) for arg in self.args]
        if all(tangent is None for tangent in tangents):
            return
        if ctx._declared.materialize:
            tangents = [
                zeros_for(arg) if tangent is None and isinstance(arg, Tensor) and arg.is_floating_point() else tangent
                for arg, tangent in zip(self.args, tangents)
            ]
        with changed_mode(dual_level=None, saved_hooks=None):
            result = ctx._forward_cls.jvp(ctx, *tangents)
        results = as_tuple(result)
        if len(results) != len(outputs):
            raise RuntimeError(
                f"{self.name}.jvp returned {len(results)} tangents for {len(outputs)} outputs; return one each"
            )
        for output, tangent, flows in zip(outputs, results, differentiable):
            if tangent is None or not (isinstance(output, Tensor) and output.is_floating_point()):
                continue
            if not flows:
                raise RuntimeError(f"{self.name}.jvp returned a tangent for a non-differentiable output; return None")
            if not isinstance(tangent, Tensor) or tangent.shape != output.shape:
                found = tuple(tangent.shape) if isinstance(tangent, Tensor) else type(tangent).__name__
                raise RuntimeError(f"{self.name}.jvp returned {found}; return a tangent of shape {output._data.shape}")
            if _among(output, ctx._declared.dirty):
                level.overwrite(output, tangent)
                continue
            # Tangents follow in-place writes, so they share memory exactly where their tensors do.
            viewed = [
                given for arg, given in zip(self.args, tangents) if given is not None and arg._writes is output._writes
            ]
            if viewed and not any(tangent._writes is given._writes for given in viewed):
                raise RuntimeError(
                    f"{self.name}: forward returns a view of an input, so jvp must return the same view of its tangent"
                )
            level.attach(output, tangent if viewed else tangent.to(output.dtype, copy=True))
