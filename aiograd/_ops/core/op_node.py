"""The node of a built-in op, and how it gets back what it saved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from aiograd._atomic.version import Version
from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.base import TensorBase, alias, wrap
from aiograd._graph.node import Deferred, Edges, Gradients, Node
from aiograd._graph.saved import Freed, Origin, Packed, modified_error
from aiograd._ops.core.shared_weights import defer_products
from aiograd._values.dtypes import Array
from aiograd._values.mode import Mode, SavedHooks, changed_mode
from aiograd._values.steps import Steps, UserCall, is_async, place_for, run_here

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

    def _defer(self, grad: Array, totals: Mapping[Node, Array], deferred: dict[Node, Deferred]) -> Edges:
        factors = self._op.factors
        return defer_products(factors, self._edges, self._unfreed(), grad, totals, deferred) if factors else self._edges

    def _check_unmodified(self, guards: Guards | None, kept: Any) -> None:
        while guards:
            version, expected, position, guards = guards
            if version.begun != expected:
                value = kept[position]
                array = value._data if isinstance(value, TensorBase) else value
                role = "its output" if position >= self._layout().first_output else "an input"
                what = f"{role} (a {array.dtype} tensor of shape {array.shape})"
                raise modified_error(type(self).__name__, what, version, expected)

    def _steps(self, grad: Array | None, needs: Edges, as_tensors: bool) -> Steps[Gradients]:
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

    def _unpack(self, kept: Any, as_tensors: bool, only: int | None = None) -> Steps[tuple[list[Any], Guards]]:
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
                values[position] = reattach(value, self._edge_at(position)) if as_tensors else value._data
            elif as_tensors:
                values[position] = self._as_tensor(value, version, position)
            to_check = (version, expected, position, to_check)  # type: ignore[assignment]
        return values, to_check

    def _edge_at(self, position: int) -> Node | None:
        layout = self._layout()
        if position >= layout.first_output:
            return self._edge_of_output(position - layout.first_output)
        return self._edges[layout.inputs.index(position)] if position in layout.inputs else None

    def _as_tensor(self, array: Array, version: Version, position: int) -> Tensor:
        edge = self._edge_at(position)
        if isinstance(edge, AccumulateGrad) and edge._variable is not None and edge._variable._data is array:
            return edge._variable
        return wrap(array, self._out_device if edge is None else edge._out_device, edge, version)

    def _user_code(self) -> Iterator[object]:
        yield from super()._user_code()
        if isinstance(self._kept, list):
            yield from (value.unpack for value in self._kept if isinstance(value, Packed))

    def _saved(self, position: int) -> Any:
        """A saved value, for users who look at `_saved_self` and its kin."""
        values, guards = run_here(self._unpack(self._unfreed(), True, position), f"reading what {self.name()} saved")
        self._check_unmodified(guards, values)
        return values[position]

    def _pack_saved(self, position: int, hooks: SavedHooks) -> None:
        kept = list(self._unfreed())
        check_packable(kept[position], any(at == position for _, _, at in each_guard(self._guards)))
        kept[position] = pack_with(self._saved(position), hooks, position >= self._layout().first_output)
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


def pack(tensor: Tensor, mode: Mode, is_output: bool) -> Packed:
    """Run the mode's pack hook on a tensor that the op being recorded saves."""
    assert mode.saved_hooks is not None
    return pack_with(tensor, mode.saved_hooks, is_output)


def pack_with(tensor: Tensor, hooks: SavedHooks, is_output: bool) -> Packed:
    """An output is passed without its history, which would make a cycle if the hook kept it."""
    pack_hook, unpack_hook = hooks
    given = reattach(tensor, None) if is_output and tensor._edge is not None else tensor
    origin = Origin(given, Origin.forget)
    origin.array, origin.version, before = tensor._data, tensor._writes, tensor._writes.begun
    with changed_mode(saved_hooks=None, grad=False):
        payload = pack_hook(given)
    if origin.version.begun != before:
        raise RuntimeError(f"pack hook {pack_hook!r} modified its tensor in place; make it write to a .clone()")
    return Packed(payload, unpack_hook, origin)


def unpack(packed: Packed, owner: str) -> Steps[Tensor]:
    return checked_unpacked((yield UserCall(packed.unpack, packed.payload)), packed, owner)


def checked_unpacked(value: Any, packed: Packed, owner: str) -> Tensor:
    if not isinstance(value, TensorBase):
        raise TypeError(f"the unpack hook of {owner} returned {type(value).__name__}; return a Tensor")
    origin = packed.origin
    if id(value) == id(origin()):  # the hooks kept the Tensor itself, whose array may be replaced at any moment
        return _with_tangent_of(value, wrap(origin.array, value._device, None, origin.version))
    return value  # type: ignore[return-value]


def reattach(tensor: TensorBase, edge: Node | None) -> Tensor:
    """The same values and tangent, with the given history."""
    leaf = edge._variable if isinstance(edge, AccumulateGrad) else None
    if leaf is not None and leaf._data is tensor._data and leaf._writes is tensor._writes:
        return leaf
    return _with_tangent_of(tensor, alias(tensor, edge))


def _with_tangent_of(source: TensorBase, result: Tensor) -> Tensor:
    state = source._state
    if state is not None and state.tangent is not None:
        state.tangent_level.attach(result, state.tangent)
    return result
