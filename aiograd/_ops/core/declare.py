"""Declare an op once: a kernel on arrays, and a derivative rule for each differentiable argument.

    _flip = Op("flip", lambda x, dims: np.flip(x, dims).copy(), x=lambda g, dims: np.flip(g, dims), linear=True)

A rule's first parameter is the output's gradient. The names of its others say what is saved for it:

- a parameter of the kernel (a `*tensors` parameter gives a sequence, and its rule returns one);
- `<parameter>_shape`;
- `out`, the result;
- a name in `keeps`: a by-product that the kernel returns after its result, such as an argmax. It is never
  differentiated, so a rule may use only those that are constant near the input; `fused` may use any.

One rule serves every order. It gets bare arrays, or Tensors when the pass is recorded, so it uses only operators,
`np.*` functions and other ops. Of methods, only `.T` and `.reshape` mean the same on both. An op called on bare arrays
just runs its kernel. A rule may return a broadcast gradient of any float dtype: the engine fits it to its edge. It
never writes to its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._atomic.version import INFERENCE, Version
from aiograd._graph.base import TensorBase, edge_of, new
from aiograd._graph.node import Edges, Gradients, Node, OutputSpec
from aiograd._ops.core.arguments import common_device
from aiograd._ops.core.layout import Layout, Rule, parameters_of
from aiograd._ops.core.op_node import Guards, OpNode, each_guard, pack
from aiograd._ops.core.saved_attributes import saved_attributes
from aiograd._ops.core.shared_weights import Factors
from aiograd._ops.core.unrolled import KERNEL_ERRORS, recorder
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import run_on
from aiograd._values.mode import Mode, current_mode
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_MOST_ARGUMENTS_CACHED = 64
_COST_PER_PIECE = 1_500


class Op:
    """
    Args:
        name: the public name, for errors. The node is `<Name>Backward0` unless `node` says otherwise.
        parameters: the kernel's parameter names, if it is not a Python function.
        rules: a rule for each differentiable parameter, by its name. With none, results have no history.
        backward: instead, one rule `(g, needs, ...)` that returns a gradient for each name in `inputs`.
        fused: a faster rule of that same form, for bare arrays only. It may write to temporaries that it made.
        linear: the op is linear in its differentiable arguments taken together, which makes forward mode direct.
        cost: the backward work in elements touched, from the kernel's arguments; by default the largest array.
        factors: for a product of its first two arguments, as `shared_weights` describes.
    """

    several = False
    is_view = False
    # Of an elementwise op: how many of the first parameters are operands, and the cost of an element if that is all.
    operand_count = 0
    weight = 0

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any],
        /,
        *,
        node: str | None = None,
        parameters: Sequence[str] | None = None,
        inputs: Sequence[str] = (),
        backward: Rule | None = None,
        fused: Rule | None = None,
        keeps: Sequence[str] = (),
        linear: bool = False,
        cost: Callable[..., float] | None = None,
        factors: Factors | None = None,
        **rules: Rule,
    ) -> None:
        self.name = name
        self.kernel = kernel
        self.parameters = tuple(parameters or parameters_of(kernel))
        self.variadic = self.parameters[-1].startswith("*")
        self.rules = rules
        self.inputs = tuple(inputs or rules)
        self.backward = backward
        self.fused = fused
        self.keeps = tuple(keeps)
        self.linear = linear
        self.cost = cost
        self.factors = factors
        self._node_name = node or name.title().replace("_", "") + "Backward0"
        self._layouts: dict[int, Layout] = {}

    def __call__(self, *args: Any) -> Tensor:
        if isinstance(args[0], TensorBase):
            return self._recorder(*args)  # type: ignore[no-any-return]
        for arg in args:
            if isinstance(arg, TensorBase):
                return self.apply(args)  # type: ignore[no-any-return]
        return self._on_arrays(args)  # type: ignore[no-any-return]

    def _on_arrays(self, args: Sequence[Any]) -> Any:
        """As from a rule: there is nothing to record."""
        result = self.kernel(*args)
        return result[0] if self.keeps else result

    @cached_property
    def _recorder(self) -> Callable[..., Any]:
        def general(*args: Any) -> Any:
            return self.apply(args)

        return general if self.variadic else recorder(self, general)

    def layout(self, count: int) -> Layout:
        layout = self._layouts.get(count)
        if layout is None:
            layout = Layout(self, count)
            if count <= _MOST_ARGUMENTS_CACHED:
                self._layouts[count] = layout
        return layout

    @cached_property
    def node_class(self) -> type[OpNode]:
        slots = ("_outputs", "_ports") if self.several else ()
        namespace = {"__slots__": slots, "__module__": "aiograd.autograd.functions", "_op": self}
        return type(self._node_name, (OpNode,), namespace | saved_attributes(self))

    def apply(self, args: Sequence[Any], device: Device | None = None) -> Any:
        """Run the kernel and record it. `device` is where the result goes, if not where the operands are.

        This is the general case. `unrolled` does the same for the usual call.
        """
        mode = current_mode()
        if mode.substitute is not None:
            args = [mode.substitute(arg) if isinstance(arg, TensorBase) else arg for arg in args]
        values, tensor_positions, first, alike = [*args], [], None, True
        for position, arg in enumerate(args):
            if isinstance(arg, TensorBase):
                values[position] = arg._data
                tensor_positions.append(position)
                if first is None:
                    first, home, result_class = arg, arg._device, arg._result_class
                elif arg._device is not home or arg._result_class is not result_class:
                    alike = False
        if first is None:
            return self._on_arrays(args)
        if mode.watched:
            check_cancelled()
        if not alike:
            tensors = [args[position] for position in tensor_positions]
            home, result_class = common_device(self.name, tensors), _most_derived(tensors)
            if home.is_cuda and any(tensor._device is not home for tensor in tensors):
                # A 0-d tensor on `cpu` goes with any device, but a GPU kernel cannot read it there.
                return self.apply([arg.to(home) if hasattr(arg, "_edge") else arg for arg in args], device)

        layout = self._layouts.get(len(args)) or self.layout(len(args))
        edges: list[Node | None] = []
        required = 0  # which inputs require grad, as bits
        if mode.records:
            for position in layout.inputs:
                arg, edge = args[position], None
                if values[position] is not arg:
                    edge = arg._edge if arg._state is None else edge_of(arg)
                    if edge is not None:
                        required |= 1 << len(edges)
                edges.append(edge)
        if required:
            saving = layout.savings.get(required) or layout.saving(required)
            guards: Guards = ()  # read before the kernel, so that a write during it is noticed too
            for position in saving.arguments:
                if values[position] is not args[position]:
                    writes = args[position]._writes
                    guards = (writes, writes.ended, position, guards)

        result = run_on(home, self.run_kernel, values) if home.is_cuda else self.run_kernel(values)
        keeps: Sequence[Array] = ()
        if self.keeps:
            result, keeps = result[0], result[1:]
        outputs, carrier = [], None  # the carrier is the first output that can take a gradient
        for array in result if self.several else (result,):
            output = new(result_class)
            output._data = np.asarray(array) if isinstance(array, np.generic) else array
            output._device = device or home
            if not self.is_view:
                output._writes = INFERENCE if mode.inference else Version()
            output._edge = output._state = None
            outputs.append(output)
            if required and carrier is None and array.dtype.kind == "f":
                carrier = output
        if self.is_view:
            self._link_views(args[0], outputs, mode)

        node = None
        if carrier is not None:
            node = new(self.node_class)
            data = carrier._data
            cost = data.size if self.cost is None else self.cost(*values)
            if layout.has_shapes:
                values += [getattr(value, "shape", None) for value in values]
            for position in tensor_positions:
                if self.cost is None and values[position].size > cost:
                    cost = values[position].size
                if position not in saving.arguments:
                    values[position] = None
            values += keeps
            for output in outputs:
                if saving.output:
                    guards = (output._writes, output._writes.ended, len(values), guards)
                values.append(output._data if saving.output else None)
            node._link(tuple(edges), data.shape, data.dtype, carrier._device, cost)
            node._kept = values
            node._guards = guards if guards or saving.frees else None
            if self.variadic or self.several:
                _link_pieces(node, len(args), outputs if self.several else ())
            if not self.several:
                carrier._edge = node
        if not mode.plain:
            self._apply_modes(mode, node, args, keeps, outputs, layout)
        return tuple(outputs) if self.several else outputs[0]

    def run_kernel(self, values: Sequence[Any], kernel: Callable[..., Any] | None = None) -> Any:
        try:
            return quiet().run(kernel or self.kernel, *values)
        except KERNEL_ERRORS as error:
            raise self.kernel_error(error, values) from None

    def kernel_error(self, error: Exception, values: Sequence[Any]) -> Exception:
        """NumPy's complaint, as the kind of error that PyTorch raises, with the op and its operands."""
        kind = next((kind for kind in (IndexError, TypeError) if isinstance(error, kind)), RuntimeError)
        arrays = [f"{value.dtype} of shape {value.shape}" for value in values[:8] if hasattr(value, "flags")]
        message = f"{self.name}: {str(error).strip()} (got {' and '.join(arrays)})"
        return RuntimeError(message) if isinstance(error, ValueError) else kind(message)

    def _link_views(self, source: Tensor, outputs: Sequence[Tensor], mode: Mode) -> None:
        raise NotImplementedError

    def _apply_modes(
        self,
        mode: Mode,
        node: OpNode | None,
        args: Sequence[Any],
        keeps: Sequence[Array],
        outputs: list[Tensor],
        layout: Layout,
    ) -> None:
        level = mode.dual_level
        if level is not None and self.inputs and not self.is_view:
            level.push_forward(self, layout, args, keeps, outputs)
        if node is None:
            return
        if mode.anomaly:
            node._note_call_site()
        if mode.saved_hooks is None and level is None:
            return
        for _, _, position in each_guard(node._guards):
            tensor = args[position] if position < len(args) else outputs[position - layout.first_output]
            tensor = tensor if level is None else level.snapshot(tensor)
            node._kept[position] = tensor if mode.saved_hooks is None else pack(tensor, mode, position >= len(args))
            node._ensure_extras()  # which keeps the node off the engine's fast path

    def differentiate(self, grad: Any, needs: Edges, kept: Sequence[Any], layout: Layout, fused: bool) -> Gradients:
        joint = (fused and self.fused) or self.backward
        if joint is not None:
            return joint(grad, needs, *layout.getters[joint](kept))  # type: ignore[no-any-return]
        grads: list[Array | None] = []
        for rule, getter, gives_many in layout.rules:
            if gives_many:
                grads += rule(grad, *getter(kept))
            else:
                grads.append(rule(grad, *getter(kept)) if needs[len(grads)] else None)
        return grads


class MultiOp(Op):
    """An op whose kernel returns a tuple. Rules get `g` and `out` as sequences; `g` has None for unused outputs."""

    several = True

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.apply(args)  # type: ignore[no-any-return]


def _most_derived(tensors: Sequence[Tensor]) -> type[Tensor]:
    return reduce(lambda a, b: b if issubclass(b, a) else a, [tensor._result_class for tensor in tensors])


def _link_pieces(node: OpNode, argument_count: int, ported_outputs: Sequence[Tensor]) -> None:
    """For an op with any number of inputs or outputs."""
    node._argument_count = argument_count
    node._cost += _COST_PER_PIECE * (argument_count + len(ported_outputs))
    if ported_outputs:
        for output, port in zip(ported_outputs, node._declare_outputs(list(map(_spec_of, ported_outputs)))):
            output._edge = port


def _spec_of(output: Tensor) -> OutputSpec | None:
    data = output._data
    return OutputSpec(data.shape, data.dtype, output._device) if data.dtype.kind == "f" else None
