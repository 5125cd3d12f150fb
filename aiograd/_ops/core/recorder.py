"""`Op.apply` for the usual call, with its loops unrolled for one op. Written and compiled on the op's first use.

The usual call is in plain mode, on the host, with a Tensor first and all Tensors on one device and of one class.
Anything else goes to `Op.apply`, which defines the behaviour. Unrolling takes a third off a small layer's time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._base import TensorBase, edge_of, new
from aiograd._graph.node import next_order
from aiograd._graph.version import Version
from aiograd._interrupt import check_cancelled
from aiograd._mode import current_mode

if TYPE_CHECKING:
    from aiograd._ops.core.declare import Op

# Argument N is `aN`, its array or plain value `vN`, and its edge `eN`. It is a Tensor if `vN is not aN`.
_RECORDER = """
def record({arguments}):
    mode = current_mode()
    if not (mode.plain and isinstance(a0, TensorBase)) or (device := a0._device).is_cuda:
        return op.apply(({arguments},))
    v0, result_class = a0._data, a0._result_class
    {unwrap}
    if mode.watched:
        check_cancelled()
    required = 0
    if mode.records:
        pass
        {find_edges}
    if required:
        saved, saves_output, frees = savings.get(required) or layout.saving(required)
        guards = ()
        {guard}
    array{keeps} = run_kernel(({values},))
    result = new(result_class)
    result._data = array = array if type(array) is ndarray else asarray(array)
    result._device = device
    result._edge = result._state = None
    {version}
    if not required or array.dtype.kind != "f":
        return result
    result._edge = node = new(node_class)
    node._edges = ({edges})
    node._order = next_order()
    node._out_shape = array.shape
    node._out_dtype = array.dtype
    node._out_device = device
    node._cost = {cost}
    node._extras = None
    node._kept = [{kept}{shapes}{keeps}, array if saves_output else None]
    if saves_output:
        guards = (result._writes, result._writes.ended, {first_output}, guards)
    node._guards = guards if guards or frees else None
    return result
"""
_UNWRAP = """
    v{n} = a{n}
    if isinstance(a{n}, TensorBase):
        if a{n}._device is not device or a{n}._result_class is not result_class:
            return op.apply(({arguments},))
        v{n} = a{n}._data"""
_FIND_EDGE = """
        e{n} = None if v{n} is a{n} else a{n}._edge if a{n}._state is None else edge_of(a{n})
        if e{n} is not None:
            required |= {bit}"""
_GUARD = """
        if {n} in saved and v{n} is not a{n}:
            guards = (a{n}._writes, a{n}._writes.ended, {n}, guards)"""


def compile_recorder(op: Op) -> Callable[..., Any]:
    """For an op with one output and a fixed number of arguments."""
    positions = range(len(op.parameters))
    layout = op.layout(len(positions))

    def each(template: str, separator: str = ", ") -> str:
        return separator.join(template.format(n=n) for n in positions)

    arguments, values = each("a{n}"), each("v{n}")
    sizes = each("0 if v{n} is a{n} else v{n}.size")
    source = _RECORDER.format(
        arguments=arguments,
        values=values,
        unwrap="".join(_UNWRAP.format(n=n, arguments=arguments) for n in positions[1:]),
        find_edges="".join(_FIND_EDGE.format(n=n, bit=1 << index) for index, n in enumerate(layout.inputs)),
        guard=each(_GUARD, ""),
        keeps="".join(f", k{index}" for index in range(len(op.keeps))),
        version="op._link_views(a0, [result], mode)" if op.is_view else "result._writes = Version()",
        edges="".join(f"e{n}," for n in layout.inputs),
        cost=f"max(array.size, {sizes})" if op.cost is None else f"op.cost({values})",
        kept=each("v{n} if v{n} is a{n} or {n} in saved else None"),
        shapes=each(", getattr(v{n}, 'shape', None)", "") if layout.has_shapes else "",
        first_output=layout.first_output,
    )
    names: dict[str, Any] = {"op": op, "layout": layout, "savings": layout.savings, "node_class": op.node_class}
    names |= {"run_kernel": op.run_kernel, "ndarray": np.ndarray, "asarray": np.asarray, "new": new}
    names |= {"current_mode": current_mode, "next_order": next_order, "__name__": __name__}
    names |= {used.__name__: used for used in (TensorBase, Version, check_cancelled, edge_of)}
    exec(compile(source, __file__ + f"[{op.name}]", "exec"), names)
    return names["record"]  # type: ignore[no-any-return]
