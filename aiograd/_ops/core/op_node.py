"""The node of a built-in op, and how it gets back what it saved."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from aiograd._atomic import Version
from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.base import TensorBase, alias, memory_of, standing_in, wrap
from aiograd._graph.node import Edges, Gradients, Node
from aiograd._graph.pins import Pins
from aiograd._graph.saved import Freed, Packed, modified_error
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Memory
from aiograd._values.mode import SavedHooks, interpreting
from aiograd._values.routines import Routine, is_async, place_for, run_here

if TYPE_CHECKING:
    from aiograd._ops.core.declare import Op
    from aiograd._ops.core.layout import Layout
    from aiograd._tensor import Tensor

# A linked list, cheaper to build and walk than a list of records: (version, writes at saving, position, the rest).
Guards: TypeAlias = "tuple[Version, int, int, Guards] | tuple[()]"


class OpNode(Node):
    """`_kept` is laid out as its op's `Layout` says, with None for the tensors that no needed rule uses."""

    __slots__ = ("_argument_count",)
    _argument_count: int
    _op: ClassVar[Op]
    _is_built_in = True

    def _unfreed(self) -> Any:
        kept = self._kept
        if type(kept) is Freed:
            raise kept.error(type(self).__name__)
        return kept

    def _layout(self) -> Layout:
        op = self._op
        return op.layout(self._argument_count if op.variadic else len(op.parameters))

    def _backward(self, grad: Array, needs: Edges) -> Gradients:
        kept = self._unfreed()
        if self._outputs:
            grad = self._split(grad)
        grads = self._op.differentiate(grad, needs, kept, self._layout(), True)
        self._check_unmodified(self._guards, kept)
        return grads

    def _check_unmodified(self, guards: Guards | None, kept: Any) -> None:
        while guards:
            version, expected, position, guards = guards
            if version.begun != expected:
                value = kept[position]
                array = value._data if isinstance(value, TensorBase) else value
                role = "its output" if position >= self._layout().first_output else "an input"
                what = f"{role} (a {array.dtype} tensor of shape {array.shape})"
                raise modified_error(type(self).__name__, what, version, expected)

    def _routine(self, grad: Array | None, needs: Edges, as_tensors: bool) -> Routine[Gradients]:
        kept = self._unfreed()
        if grad is None:
            return [None] * len(needs)
        values, guards = yield from self._unpack(kept, as_tensors)
        yield place_for(self._cost)
        if self._outputs:
            grad = self._split(grad)
        grads = self._op.differentiate(grad, needs, values, self._layout(), not as_tensors)
        self._check_unmodified(guards, values)
        return grads

    def _unpack(self, kept: Any, as_tensors: bool, only: int | None = None) -> Routine[tuple[list[Any], Guards]]:
        values, to_check = list(kept), ()
        for version, expected, position in each_guard(self._guards):
            if only is not None and position != only:
                continue
            value = values[position]
            if isinstance(value, Packed):
                value = yield from unpack(value, type(self).__name__)
            if isinstance(value, TensorBase):
                # A copy that a pack hook made cannot have been changed by a write to the original.
                if value._writes is not version:
                    version, expected = value._writes, value._writes.begun
                values[position] = (
                    standing_in(value, alias(value, self._edge_at(position))) if as_tensors else value._data
                )
            elif as_tensors:  # never the leaf itself, whose array a step may replace before the rule reads it
                edge = self._edge_at(position)
                values[position] = wrap(value, self._out_device if edge is None else edge._out_device, edge, version)
            to_check = (version, expected, position, to_check)  # type: ignore[assignment]
        return values, to_check

    def _edge_at(self, position: int) -> Node | None:
        layout = self._layout()
        if position >= layout.first_output:
            return self._edge_of_output(position - layout.first_output)
        return self._edges[layout.inputs.index(position)] if position in layout.inputs else None

    def _user_code(self) -> Iterator[object]:
        yield from super()._user_code()
        if isinstance(self._kept, list):
            yield from (value.unpack for value in self._kept if isinstance(value, Packed))

    def _saved(self, position: int) -> Any:
        """A saved value, for users who look at `_saved_self` and its kin."""
        values, guards = run_here(self._unpack(self._unfreed(), True, position), f"reading what {self.name()} saved")
        self._check_unmodified(guards, values)
        value = values[position]
        return reattach(value, value._edge) if isinstance(value, TensorBase) else value

    def _pack_saved(self, position: int, hooks: SavedHooks) -> None:
        kept = list(self._unfreed())
        check_packable(kept[position], any(at == position for _, _, at in each_guard(self._guards)))
        tensor = self._saved(position)
        if position >= self._layout().first_output:
            tensor = reattach(tensor, None)
        kept[position] = pack(tensor, memory_of(tensor), tensor._writes.ended, hooks) or kept[position]
        self._ensure_extras()  # which keeps the node off the engine's fast path
        self._kept = kept


class SavedTensor:
    """One tensor that a node has saved; what `grad_fn._raw_saved_self` and `ctx._raw_saved_tensors` give."""

    def __init__(self, node: Any, position: int) -> None:
        self._node, self._position = node, position

    def register_hooks(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Any]) -> None:
        """As `saved_tensors_hooks`, for this tensor alone. `pack_hook` is called now."""
        self._node._pack_saved(self._position, checked_hooks("register_hooks", pack_hook, unpack_hook))


def checked_hooks(op: str, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Any]) -> SavedHooks:
    if not (callable(pack_hook) and callable(unpack_hook)):
        raise TypeError(f"{op} takes two functions, got {pack_hook!r} and {unpack_hook!r}")
    if is_async(pack_hook):
        raise TypeError(
            f"{op}: pack_hook runs inside an op, which cannot await; make it a def that starts a task and returns "
            "it, and await that in unpack_hook"
        )
    return pack_hook, unpack_hook


def check_packable(value: object, is_tensor: bool) -> None:
    if not is_tensor:
        raise RuntimeError("register_hooks: the node has saved no tensor there (it is None), so there is none to pack")
    if isinstance(value, Packed):
        raise RuntimeError("register_hooks: this saved tensor already has hooks, and takes only one pair")


def each_guard(guards: Guards | None) -> Iterator[tuple[Version, int, int]]:
    """In the order of saving."""
    found: list[tuple[Version, int, int]] = []
    while guards:
        found.append(guards[:3])
        guards = guards[3]
    return reversed(found)


def pack(tensor: Tensor, memory: Memory, expected: int, hooks: SavedHooks) -> Packed | None:
    """Give the pack hook a tensor that was used with this memory, at this version. It sees that memory too.

    None if somebody else has written to it since, so that the hook may have copied other values than those used.
    """
    (pack_hook, unpack_hook), pins, version = hooks, Pins(grows=False), memory[1]
    pins.add(tensor, memory)
    packed = Packed(unpack_hook, pins)
    pins.close_with(packed)  # not sooner, since the hook may start a task that reads the tensor
    with interpreting(pins, saved_hooks=None, grad=False):
        packed.payload = pack_hook(tensor)
    if version in pins.own_writes:
        raise RuntimeError(f"pack hook {pack_hook!r} modified its tensor in place; make it write to a .clone()")
    return packed if version.begun == expected else None


def unpack(packed: Packed, owner: str) -> Routine[Tensor]:
    return checked_unpacked((yield packed.fetch()), packed, owner)


def checked_unpacked(value: Any, packed: Packed, owner: str) -> Tensor:
    """If the hooks kept the Tensor itself, a stand-in for it as it was, since a step may replace its array."""
    if not isinstance(value, TensorBase):
        raise TypeError(f"the unpack hook of {owner} returned {type(value).__name__}; return a Tensor")
    pin = packed.pins.find(value)  # type: ignore[arg-type]
    if pin is None:
        return value  # type: ignore[return-value]
    return standing_in(value, alias(value, None, (pin.array, pin.version)))


def reattach(tensor: TensorBase, edge: Node | None) -> Tensor:
    """The same values and tangent, with the given history: the leaf itself, if that is what they amount to."""
    leaf = edge._variable if isinstance(edge, AccumulateGrad) else None
    if leaf is not None and leaf._data is tensor._data and leaf._writes is tensor._writes:
        return leaf
    return standing_in(tensor, alias(tensor, edge))
