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

Only a kernel, or a `fused` rule, looks at values. Wrappers and rules go by shapes and dtypes, so that the ops which
one call makes are right for any other values too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

from aiograd._atomic import INFERENCE, Version
from aiograd._graph.base import TensorBase, alias, edge_of, memory_of, new, own_memory, standing_in
from aiograd._graph.node import Edges, Gradients, Node, OutputSpec
from aiograd._ops.core.arguments import common_device
from aiograd._ops.core.layout import Layout, Rule, parameters_of
from aiograd._ops.core.op_node import Guards, OpNode, each_guard, pack
from aiograd._ops.core.saved_attributes import saved_attributes
from aiograd._ops.core.unrolled import KERNEL_ERRORS, recorder
from aiograd._ops.core.without_values import results_without_values
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Memory
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import as_array, run_on
from aiograd._values.mode import Mode, SavedHooks, current_mode
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_MOST_ARGUMENTS_CACHED = 64
_COST_PER_PIECE = 1_500


class OpCall:
    """One call of an op, as interpreters see it. Carrying it out fills in what follows `device`."""

    __slots__ = ("args", "device", "keeps", "memory", "node", "op", "outputs")
    memory: dict[int, Memory]  # of each Tensor among `args`, by position: what the kernel got, and the node saved
    keeps: Sequence[Array]
    outputs: list[Tensor]

    def __init__(self, op: Op, args: Sequence[Any], device: Device | None) -> None:
        self.op = op
        self.args = args
        self.device = device  # where the result goes, if not where the operands are
        self.node: OpNode | None = None

    def saved(self) -> Iterator[tuple[int, Tensor, Memory, int]]:
        """For each tensor that the node keeps: its place there, its memory, and the version that the kernel met."""
        first_output = self.op.layout(len(self.args)).first_output
        for version, expected, position in each_guard(None if self.node is None else self.node._guards):
            if position < first_output:
                yield position, self.args[position], self.memory[position], expected
            else:
                output = self.outputs[position - first_output]
                yield position, output, (output._data, version), expected


class Op:
    """A kernel with its derivative rules. Call it like the kernel, with Tensors for arrays.

    Args:
        name: the public name, for errors. The node is `<Name>Backward0` unless `node` says otherwise.
        parameters: the kernel's parameter names, if it is not a Python function.
        rules: a rule for each differentiable parameter, by its name. With none, results have no history.
        backward: instead, one rule `(g, needs, ...)` that returns a gradient for each name in `inputs`.
        fused: a faster rule of that same form, for bare arrays only. It may write to temporaries that it made.
        linear: the op is linear in its differentiable arguments taken together, which makes forward mode direct.
        cost: the backward work in elements touched, from the kernel's arguments; by default the largest array.
    """

    several = False
    is_view = False
    looks_up_rows = False  # its result is `first argument[second argument]`, and it saves no table
    gives_rows = False  # the gradient of its first argument is a `RowSparse`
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
        """Run the kernel and record it. This is the general case; `unrolled` does the same for the usual call."""
        for arg in args:
            if isinstance(arg, TensorBase):
                break
        else:
            return self._on_arrays(args)
        call = self.carry_out(OpCall(self, args, device))
        return tuple(call.outputs) if self.several else call.outputs[0]

    def carry_out(self, call: OpCall) -> OpCall:
        """Through the interpreters."""
        mode = current_mode()
        if mode.watched:
            check_cancelled()
        if mode.plain and mode.replaced is None:
            self._carry_out(call)
        else:
            mode.interpret("op", self._carry_out, call)
            if call.node is not None and mode.anomaly:
                call.node._note_call_site()
            if call.node is not None and mode.saved_hooks is not None:
                _pack_saved(call, call.node, mode.saved_hooks)
        return call

    def _carry_out(self, call: OpCall) -> None:
        mode, args, device = current_mode(), call.args, call.device
        read = memory_of if mode.interpreters else own_memory
        values, first, alike = [*args], None, True
        memory = call.memory = {}
        for position, arg in enumerate(args):
            if isinstance(arg, TensorBase):
                values[position], _ = memory[position] = read(arg)
                if first is None:
                    first, home, result_class = arg, arg._device, arg._result_class
                elif arg._device is not home or arg._result_class is not result_class:
                    alike = False
        if self.looks_up_rows and not mode.transforms:  # whoever holds a table's counter makes a step copy it
            memory[0] = values[0], INFERENCE
        if not alike:
            tensors = [args[position] for position in memory]
            home, result_class = common_device(self.name, tensors), _most_derived(tensors)
            if home.is_cuda and any(tensor._device is not home for tensor in tensors):
                # A 0-d tensor on `cpu` goes with any device, but a GPU kernel cannot read it there.
                call.args = [arg.to(home) if hasattr(arg, "_edge") else arg for arg in args]
                return self._carry_out(call)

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
            saving = layout.saving(required)
            guards: Guards = ()  # read before the kernel, so that a write during it is noticed too
            for position in saving.arguments:
                if position in memory:
                    writes = memory[position][1]
                    guards = (writes, writes.ended, position, guards)

        result = self._run_off_host(home, values) if home._off_host else self.run_kernel(values)
        keeps: Sequence[Array] = ()
        if self.keeps:
            result, keeps = result[0], result[1:]
        call.keeps, call.outputs = keeps, []
        outputs, carrier = call.outputs, None  # the carrier is the first output that can take a gradient
        for array in result if self.several else (result,):
            output = new(result_class)
            output._data = as_array(array)
            output._device = device or home
            if not self.is_view:
                output._writes = INFERENCE if mode.inference else Version()
            output._edge = output._state = None
            outputs.append(output)
            if required and carrier is None and array.dtype.kind == "f":
                carrier = output
        if self.is_view:
            self._link_views(args[0], memory[0][1], outputs, mode)

        if carrier is not None:
            node = call.node = new(self.node_class)
            data = carrier._data
            cost = data.size if self.cost is None else self.cost(*values)
            if layout.has_shapes:
                values += [getattr(value, "shape", None) for value in values]
            for position in memory:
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

    def _run_off_host(self, home: Device, values: Sequence[Any]) -> Any:
        if home.is_cuda:
            return run_on(home, self.run_kernel, values)
        if self.is_view:
            return values[0] if self.name == "check" else self.run_kernel(values)

        def kernel(*given: Any) -> Any:
            return results_without_values(self.name, self.operand_count > 0, self.kernel, given)

        return Op.run_kernel(self, values, kernel)  # not a subclass's, which would cut the work into blocks

    def run_kernel(self, values: Sequence[Any], kernel: Callable[..., Any] | None = None) -> Any:
        try:
            return quiet().run(kernel or self.kernel, *values)
        except KERNEL_ERRORS as error:
            raise self.kernel_error(error, values) from None

    def kernel_error(self, error: Exception, values: Sequence[Any]) -> Exception:
        """NumPy's complaint, as the kind of error that PyTorch raises, with the op and its operands."""
        kind = next((kind for kind in (IndexError, TypeError) if isinstance(error, kind)), RuntimeError)
        arrays = [f"{value.dtype} of shape {value.shape}" for value in values[:8] if hasattr(value, "strides")]
        message = f"{self.name}: {str(error).strip()} (got {' and '.join(arrays)})"
        return RuntimeError(message) if isinstance(error, ValueError) else kind(message)

    def _link_views(self, source: Tensor, version: Version, outputs: Sequence[Tensor], mode: Mode) -> None:
        raise NotImplementedError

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


def _pack_saved(call: OpCall, node: OpNode, hooks: SavedHooks) -> None:
    for position, tensor, memory, expected in call.saved():
        if position >= len(call.args):  # an output's history would make a cycle if the hook kept it
            tensor = standing_in(tensor, alias(tensor, None, memory))
        node._kept[position] = pack(tensor, memory, expected, hooks) or node._kept[position]
        node._ensure_extras()  # which keeps the node off the engine's fast path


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
