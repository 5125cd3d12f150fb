"""`Op.apply` and `OpNode._backward` for the usual call, with their loops unrolled for one op.

The usual call is in plain mode, on the host, with a Tensor first and all Tensors on one device and of one class; for
an elementwise op, also of one float dtype. Anything else goes to the general code, which defines the behaviour. Small
models spend most of their time here, and each call or container that this avoids is several percent of that.

The code is written and compiled on an op's first use, for ops with one output and a fixed number of arguments.
"""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._atomic import Version
from aiograd._graph.base import TensorBase, edge_of, new
from aiograd._graph.node import next_order
from aiograd._graph.saved import Freed
from aiograd._kernels.tiles import LONG, WORTH_CUTTING
from aiograd._ops.core.layout import Layout, Saving
from aiograd._ops.core.op_node import OpNode
from aiograd._values.dtypes import float32, float64
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import as_array
from aiograd._values.mode import current_mode
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._ops.core.declare import Op

_serial_numbers = itertools.count()  # several ops have one name
KERNEL_ERRORS = (ValueError, OverflowError, IndexError, TypeError)
_NAMES: dict[str, Any] = {
    "__name__": __name__,
    "as_array": as_array,
    "current_mode": current_mode,
    "float32": float32,
    "float64": float64,
    "new": new,
    "next_order": next_order,
    "quiet": quiet,
    "KERNEL_ERRORS": KERNEL_ERRORS,
    **{used.__name__: used for used in (Freed, OpNode, TensorBase, Version, check_cancelled, edge_of, np.ndarray)},
}

# Argument N is `aN`, its array or plain value `vN`, and its edge `eN`. It is a Tensor if `vN is not aN`.
_RECORD = """
def record({arguments}):
    mode = current_mode()
    result_class = type(a0)
    if result_class is not Tensor:
        if not isinstance(a0, TensorBase):
            return general({arguments})
        result_class = a0._result_class
    if not mode.plain or (device := a0._device)._off_host:
        return general({arguments})
    v0 = a0._data{view_version}
    {unwrap}
    if (replaced := mode.replaced) and ({is_replaced}):
        return general({arguments})
    if mode.watched:
        check_cancelled()
    records = mode.records
    if records:
        {find_edges}
        if records := {has_edge}:
            guards = () if {frees} else None
            {guard}
    try:
        array{keeps} = quiet().run({kernel}, {values})
    except KERNEL_ERRORS as error:
        raise op.kernel_error(error, ({values},)) from None
    if replaced and ({is_replaced}):  # a step has landed since
        return general({arguments})
    result = new(result_class)
    result._data = array = array if type(array) is ndarray else as_array(array)
    result._device = device
    result._state = None
    {version}
    if not records or ((dtype := array.dtype) is not float32 and dtype.kind != "f"):
        result._edge = None
        return result
    result._edge = node = new(node_class)
    node._edges = ({edges})
    node._order = next_order()
    node._out_shape = array.shape
    node._out_dtype = dtype
    node._out_device = device
    node._cost = {cost}
    node._extras = None
    node._kept = ({kept}{shapes}{keeps}, array if {saves_output} else None)
    node._guards = (result._writes, {output_writes}, {first_output}, guards) if {saves_output} else guards
    return result
"""
_UNWRAP = """
    v{n} = a{n}
    if (alike := type(a{n}) is result_class) or isinstance(a{n}, TensorBase):
        v{n} = a{n}._data
        if a{n}._device is not device or not (alike or a{n}._result_class is result_class):
            return general({arguments})"""
_CHECK_FLOAT = """
    dtype = v0.dtype
    if dtype is not float32 and dtype is not float64:
        return general({arguments})"""
_CHECK_OPERAND = """
        if v{n}.dtype is not dtype:
            return general({arguments})
    elif type(a{n}) is int:
        v{n} = a{n} = float(a{n})
    elif type(a{n}) is not float:
        return general({arguments})"""
_FIND_EDGE = """
        e{n} = {unless_plain}a{n}._edge if a{n}._state is None else edge_of(a{n})"""
_GUARD = """
            if v{n} is not a{n} and ({saved}):
                guards = (writes := a{n}._writes, writes.ended, {n}, guards)
                if a{n}._data is not v{n}:  # a step has landed, so the counter may be that of the next array
                    return general({arguments})"""
_VIEW_VERSION = """
    w0 = a0._writes
    if a0._data is not v0:
        return general({arguments})"""

_BACKWARD = """
def backward(node, grad, needs):
    kept = node._kept
    if type(kept) is Freed{or_is_large}:
        return OpNode._backward(node, grad, needs)
    grads = {grads}
    guards = node._guards
    while guards:
        version, expected, _, guards = guards
        if version.begun != expected:
            node._check_unmodified(node._guards, kept)
    return grads
"""


def recorder(op: Op, general: Callable[..., Any]) -> Callable[..., Any]:
    """A function that runs and records `op`, and leaves unusual calls to `general`.

    At its first call it takes on the unrolled code, so that importing compiles nothing and later calls pay nothing.
    """

    def unroll(*args: Any) -> Any:
        layout = op.layout(len(op.parameters))
        names.update(_NAMES, op=op, general=general, kernel=op.kernel, node_class=op.node_class)
        names["Tensor"] = TensorBase._result_class
        names.update((f"rule{index}", rule) for index, rule in enumerate(layout.getters))
        source = _record_source(op, layout) + _backward_source(op, layout)
        # With no time of change, `linecache` keeps these lines for tracebacks, though no such file exists.
        file = f"{__file__}[{op.name}.{next(_serial_numbers)}]"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), names)
        op.node_class._backward = names["backward"]  # type: ignore[method-assign]
        function.__code__ = names["record"].__code__
        return function(*args)

    names: dict[str, Any] = {"__name__": __name__, "_unroll": unroll}
    function = FunctionType(_FIRST_CALL, names, op.name)
    return function


_FIRST_CALL = compile("lambda *args: _unroll(*args)", __file__, "eval").co_consts[0]


def _record_source(op: Op, layout: Layout) -> str:
    positions = range(len(op.parameters))

    def each(template: str, separator: str = ", ") -> str:
        return separator.join(template.format(n=n) for n in positions)

    def when(holds: Callable[[Saving], bool]) -> str:
        """The condition that an input which requires grad makes the node save in this way."""
        causes = [n for index, n in enumerate(layout.inputs) if holds(layout.saving(1 << index))]
        if causes and causes == layout.inputs:
            return "True"
        return " or ".join(f"e{n} is not None" for n in causes) or "False"

    arguments, values = each("a{n}"), each("v{n}")
    saved = [when(lambda saving, n=n: n in saving.arguments) for n in positions]  # type: ignore[misc]
    unwrap = [_CHECK_FLOAT.format(arguments=arguments)] if op.operand_count else []
    for n in positions[1:]:
        unwrap.append((_UNWRAP + _CHECK_OPERAND * (n < op.operand_count)).format(n=n, arguments=arguments))
    unless_plain = {n: f"None if v{n} is a{n} else " if n else "" for n in layout.inputs}
    kernel = "kernel"
    if op.operand_count:
        is_large = each(f"v{{n}} is not a{{n}} and v{{n}}.size > {WORTH_CUTTING}", " or ")
        if op.operand_count > 1:  # a row and a column may broadcast to much more than either
            is_large += f" or mode.watched and v1 is not a1 and v0.size * v1.size > {8 * LONG} and v0.shape != v1.shape"
        kernel = f"op.in_blocks if {is_large} else kernel"
    cost = f"max(array.size, {each('0 if v{n} is a{n} else v{n}.size')})"
    if op.cost is not None:
        cost = f"array.size * {op.weight}" if op.weight else f"op.cost({values})"
    return _RECORD.format(
        arguments=arguments,
        values=values,
        is_replaced=each("id(a{n}) in replaced", " or "),
        unwrap="".join(unwrap),
        find_edges="".join(_FIND_EDGE.format(n=n, unless_plain=unless_plain[n]) for n in layout.inputs),
        has_edge=" or ".join(f"e{n} is not None" for n in layout.inputs) or "False",
        frees=when(lambda saving: saving.frees),
        guard="".join(
            _GUARD.format(n=n, saved=saved[n], arguments=arguments) for n in positions if saved[n] != "False"
        ),
        kernel=kernel,
        keeps="".join(f", k{index}" for index in range(len(op.keeps))),
        view_version=_VIEW_VERSION.format(arguments=arguments) if op.is_view else "",
        version="op._link_views(a0, w0, (result,), mode)" if op.is_view else "result._writes = Version()",
        edges="".join(f"e{n}," for n in layout.inputs),
        cost=cost,
        kept=", ".join(f"v{n} if {saved[n]} or v{n} is a{n} else None" for n in positions),
        shapes=each(", getattr(v{n}, 'shape', None)", "") if layout.has_shapes else "",
        saves_output=f"({when(lambda saving: saving.output)})",
        output_writes="result._writes.ended" if op.is_view else 0,
        first_output=layout.first_output,
    )


def _backward_source(op: Op, layout: Layout) -> str:
    def call(rule: Callable[..., Any], *first: str) -> str:
        kept = [f"kept[{place}]" for place in layout.getters[rule](range(layout.first_output + 1))]
        return f"rule{list(layout.getters).index(rule)}({', '.join([*first, *kept])})"

    if joint := op.fused or op.backward:
        grads = call(joint, "grad", "needs")
    else:
        calls = [f"None if needs[{at}] is None else {call(rule, 'grad')}," for at, rule in enumerate(op.rules.values())]
        grads = f"({' '.join(calls)})"
    return _BACKWARD.format(grads=grads, or_is_large=f" or node._cost > {WORTH_CUTTING}" if op.operand_count else "")
