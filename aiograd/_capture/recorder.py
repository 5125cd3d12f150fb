"""The interpreter that turns one eager call into a forward program.

A program assigns each value once, so a write makes a new value for the whole of the memory that it touches, and each
view of that memory is read from the new value when it is next used. Writes to memory from outside are also noted as
they were asked for, to be made again after a replay.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from aiograd._atomic import Version
from aiograd._capture.program import Instruction, Program, Value
from aiograd._capture.signature import Form, Parts
from aiograd._graph.base import OwnRef, TensorBase, edge_of, memory_of, wrap
from aiograd._graph.node import Node
from aiograd._kernels.copying import copied
from aiograd._kernels.row_sparse import RowSparse
from aiograd._kernels.tiles import WORTH_CUTTING
from aiograd._ops.checks import CheckingOp
from aiograd._ops.core.declare import Op, OpCall
from aiograd._ops.core.generator import Draw
from aiograd._ops.core.inplace import is_by_kernel, is_by_ops, is_statistic, written_copy
from aiograd._ops.core.window import Window, look_through, window_of, write_window
from aiograd._tensor.history import take_memory
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Interpreter, Sampler, Write
from aiograd._values.memory import compute
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

T = TypeVar("T")
_COST_PER_CALL = 1_000
_READS = "reads a value in Python, as item(), numpy() and `if` do"


class Refusal(Exception):
    """The call cannot be replayed. The message says what it does, starting with a verb."""


class Abandoned(BaseException):
    """Ends a rehearsal before it changes anything."""


class Storage:
    """One piece of memory. `value` is what the tensor that first had it holds by now."""

    __slots__ = ("array", "input", "is_seen", "root", "value", "version", "writes")
    root: Known

    def __init__(self, value: Value, array: Array, version: Version, input: int | None) -> None:
        self.value, self.array, self.version = value, array, version
        self.input = input  # which of the call's tensors from outside has it
        self.writes = 0
        self.is_seen = False  # by Python, which may still have an array on it


class View(NamedTuple):
    """One of the ops that lead from a tensor to a view of it."""

    earlier: View | None
    op: Op
    args: tuple[Any, ...]
    index: int  # type: ignore[assignment]
    records: bool


class Known(OwnRef):
    """A tensor that the recorder has met. `value` is right while the storage has had `writes` writes."""

    __slots__ = ("key", "path", "storage", "value", "writes")
    key: int
    path: View | None
    storage: Storage
    value: Value
    writes: int


class Input(NamedTuple):
    """A tensor from outside, as the call first met it."""

    tensor: Tensor
    edge: Node | None
    storage: Storage
    value: Value


class Rewrite(NamedTuple):
    """A write to memory from outside. Its targets are inputs or views of them, and come first among its tensors."""

    op: str
    perform: Callable[..., object]
    targets: list[tuple[int, list[View]]]
    form: Form
    values: list[Value]


def steps_to(path: View | None) -> list[View]:
    steps = []
    while path is not None:
        steps.append(path._replace(earlier=None))
        path = path.earlier
    return steps[::-1]


def _flattened(kernel: Callable[..., Any], *args: Any) -> list[Any]:
    results, *keeps = kernel(*args)
    return [*results, *keeps]


def _stored(values: Array, like: Array) -> Array:
    result = np.empty_like(like)
    result[...] = values
    return result


class Recorder(Interpreter):
    """Once it has a `refusal`, it lets everything pass.

    Args:
        rehearses: leave generators and tensors from outside as they are, and end the call at a refusal.
    """

    follows_passes = True

    def __init__(self, rehearses: bool) -> None:
        self.program = Program()
        self.refusal: str | None = None
        self.device: Device | None = None
        self.inputs: list[Input] = []
        self.draws: list[tuple[Draw, Value]] = []
        self.rewrites: list[Rewrite] = []
        self.written_with: set[int] = set()  # the ids of their tensors, which a transaction may keep
        self.modules: dict[int, object] = {}
        self.kept: dict[Node, list[Any]] = {}  # what each node keeps, with values for arrays
        self.input_of: dict[Value, int] = {}  # for values on the memory of an input
        self.known: dict[int, Known] = {}
        self.copied_for_writes = 0  # elements
        self._rehearses = rehearses
        self._thread: int | None = threading.get_ident()
        self._made: dict[int, Known] = {}  # not used so far
        self._unclaimed: dict[int, tuple[Array, Value]] = {}  # draws that no tensor has so far
        self._by_products: dict[int, tuple[Array, Value]] = {}  # which a transform may make tensors of
        self._tracked: set[Storage] = set()  # running statistics that have been updated
        self._is_inside_statistic = False
        self._fixed: set[Value | None] = set()  # the same in every call, among those made by the instructions sorted
        self._sorted = 0
        self._read: dict[int, tuple[Array, bytes]] = {}  # fixed arrays that Python has seen, with what they held

    def close(self) -> None:
        """Tasks that were started under it inherit it."""
        self._thread = None
        if self._unclaimed:
            self.refusal = self.refusal or "draws numbers that become no tensor"
        if any(array.tobytes() != content for array, content in self._read.values()):  # perhaps through `numpy()`
            self.refusal = self.refusal or _READS

    def let_go(self) -> None:
        """Of all that it has noted, since a task that has inherited it may live long."""
        for noted in (self.inputs, self.kept, self.known, self.modules, self._made, self._unclaimed, self._tracked):
            noted.clear()
        self._by_products.clear()
        self._read.clear()

    def meet(self, argument: Tensor) -> None:
        """The arguments are the first inputs, whether or not the call uses them."""
        with self._noting():
            self.find(argument)

    def refuse(self, what: str) -> None:
        if self._thread is not None and not self._is_inside_statistic:
            self.refusal = self.refusal or what
            if self._rehearses:
                raise Abandoned

    def _is_listening(self) -> bool:
        if self._thread is not None and self._thread != threading.get_ident():
            self.refuse("runs ops on another thread")
        return self._thread is not None and self.refusal is None and not self._is_inside_statistic

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.refuse(str(refusal))

    def _note(self, tensor: Tensor, table: dict[int, Known]) -> Known:
        known = table[id(tensor)] = Known(tensor, lambda dead: table.pop(dead.key, None))
        known.key = id(tensor)
        return known

    def _know(self, tensor: Tensor, value: Value, storage: Storage, path: View | None) -> Known:
        known = self._note(tensor, self.known)
        known.value, known.storage, known.writes, known.path = value, storage, storage.writes, path
        if storage.input is not None and not storage.writes:
            self.input_of[value] = storage.input
        return known

    def _know_root(self, tensor: Tensor, value: Value, array: Array, version: Version, input: int | None) -> Known:
        if tensor._device is not (device := self.device or tensor._device):
            raise Refusal("uses several devices")
        if type(array) is RowSparse:
            raise Refusal("uses a sparse tensor")
        self.device, storage = device, Storage(value, array, version, input)
        known = self._know(tensor, value, storage, None)
        storage.root = Known(tensor)  # not `known`, which would make a cycle
        return known

    def find(self, tensor: Tensor) -> Known:
        """A tensor that is neither a result nor made by the call is an input."""
        if (known := self.known.get(id(tensor))) is not None:
            return known
        array, version = memory_of(tensor)
        if (made := self._made.pop(id(tensor), None)) is None:
            known = self._know_root(tensor, self.program.value_like(array), array, version, len(self.inputs))
            self.inputs.append(Input(tensor, edge_of(tensor), known.storage, known.value))
            return known
        if hasattr(made, "value"):
            return self._know_root(tensor, made.value, array, version, None)
        # What `from_numpy` shares is read afresh at each call.
        constant = array if version.aliased or type(array) is RowSparse else compute(copied, array, "K")
        self.program.constants.append((value := self.program.value_like(array), constant))
        if constant is not array:
            self._fixed.add(value)
        return self._know_root(tensor, value, array, version, None)

    def value_of(self, tensor: Tensor) -> Value:
        known = self.find(tensor)
        storage = known.storage
        if storage in self._tracked:
            raise Refusal("reads running statistics after it has updated them")
        if known.writes != storage.writes:
            known.value, known.writes = storage.value, storage.writes
            if known.path is not None:
                known.value = self.emit("window", look_through, (storage.value, self._window(tensor)), tensor._data)
        return known.value

    def emit(self, name: str, function: Callable[..., Array], args: tuple[Any, ...], like: Array) -> Value:
        """An instruction that is no op's."""
        result = self.program.value_like(like)
        cost = _COST_PER_CALL + like.size
        self.program.add(Instruction(name, function, args, (result,), cost, is_total=function is not written_copy))
        return result

    def _window(self, tensor: Tensor) -> Window:
        storage = self.find(tensor).storage
        if tensor._writes is not storage.version or tensor._data.dtype != storage.array.dtype:
            raise Refusal("writes to memory that it also reaches through .data, or as another dtype")
        try:
            window = window_of(storage.array, tensor._data)
        except RuntimeError:
            raise Refusal("writes to a tensor whose elements overlap") from None
        if window.base_offset:
            raise Refusal("writes to a tensor that runs backward in memory")
        return window

    def op(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        if not self._is_listening():
            return proceed(call)
        try:
            args = tuple([self.value_of(arg) if isinstance(arg, TensorBase) else arg for arg in call.args])  # type: ignore[arg-type]
        except Refusal as refusal:
            self.refuse(str(refusal))
            return proceed(call)
        self._proceed(proceed, call)
        try:
            self._note_op(call, args)
        except Refusal as refusal:
            self.refuse(str(refusal))

    def _proceed(self, proceed: Callable[[Any], None], event: object) -> None:
        try:
            proceed(event)
        except Exception:  # which matters only if the function goes on
            self.refusal = self.refusal or "catches the error of an op"
            raise

    def _note_op(self, call: OpCall, args: tuple[Any, ...]) -> None:
        op, program, results, size = call.op, self.program, [], 0
        for index, output in enumerate(call.outputs):
            results.append(value := program.value_like(array := output._data))
            size += array.size
            if not op.is_view:
                self._know_root(output, value, array, output._writes, None)
            elif Value in map(type, args[1:]):
                raise Refusal(f"gives {op.name} a tensor that decides the view")
            else:
                source = self.known[id(call.args[0])]
                self._know(
                    output, value, source.storage, View(source.path, op, args[1:], index, current_mode().records)
                )
        keeps = [program.value() for _ in call.keeps]
        for name, keep, value in zip(op.keeps, call.keeps, keeps):
            if name in op.layout(len(args)).used_on_tensors and hasattr(keep, "strides"):
                value.shape, value.dtype, value.strides = keep.shape, keep.dtype, keep.strides
                self._by_products[id(keep)] = keep, value
        function = op.in_blocks if op.operand_count and size > WORTH_CUTTING else op.kernel  # type: ignore[attr-defined]
        if op.several and keeps:
            function = partial(_flattened, function)
        cost = _COST_PER_CALL + (0 if op.is_view else size if call.node is None else call.node._cost)
        is_total = op.is_view or bool(op.operand_count and call.node)
        is_total &= not isinstance(op, CheckingOp)
        program.add(
            Instruction(op.name, function, args, (*results, *keeps), cost, op.several or bool(keeps), False, is_total)
        )
        if call.node is not None:
            kept, first_output = list(call.node._kept), op.layout(len(args)).first_output
            kept[first_output - len(keeps) : first_output] = keeps
            for position, value in (*((at, args[at]) for at in call.memory), *enumerate(results, first_output)):
                kept[position] = None if kept[position] is None else value
            self.kept[call.node] = kept

    def copied(self, source: Tensor, stand_in: Tensor) -> None:
        if self._is_listening():
            with self._noting():
                self._made.pop(id(stand_in), None)
                self._know_root(stand_in, self.value_of(source), stand_in._data, stand_in._writes, None)

    def made(self, tensor: Tensor, array: Array) -> None:
        if self._is_listening():
            made = self._note(tensor, self._made)
            if id(array) in self._unclaimed:
                made.value = self._unclaimed.pop(id(array))[1]
            elif id(array) in self._by_products:
                made.value = self._by_products[id(array)][1]

    def draw(self, proceed: Callable[..., T], source: np.random.Generator, sample: Sampler[T]) -> T:
        is_listening = self._is_listening()
        drawn = sample(np.random.default_rng()) if self._rehearses and is_listening else proceed(source, sample)
        if is_listening:
            assert isinstance(sample, Draw)
            self.draws.append((sample, value := self.program.value_like(drawn)))
            self._unclaimed[id(drawn)] = drawn, value
        return drawn

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        after: Callable[[], object] | None = None
        if self._is_listening():
            with self._noting():
                after = self._prepare_write(write)
        if after is None:
            return proceed(write)
        self._is_inside_statistic = is_statistic(write)
        try:
            if not (self._rehearses and self._is_inside_statistic):
                self._proceed(proceed, write)
        finally:
            self._is_inside_statistic = False
        if self.refusal is None:
            with self._noting():
                after()

    def _prepare_write(self, write: Write) -> Callable[[], object]:
        """Returns what is to be noted once the write has been made."""
        if is_statistic(write):
            self._note_rewrite(write)
            self._tracked.update(self.find(target).storage for target in write.targets)
            return lambda: None
        if self._resizes_an_empty_out(write):  # which is as if the call had made the tensor with that shape
            (out,), value = write.targets, self.value_of(write.args[0])
            return lambda: self._know_root(out, value, out._data, out._writes, None)
        if not (is_by_ops(write) or is_by_kernel(write)) or write.op == "increment_version":
            raise Refusal(f"changes a tensor with {write.op}")
        (target,), draws = write.targets, len(self.draws)
        storage, old, window = self.find(target).storage, self.value_of(target), self._window(target)
        if any(constant is storage.array for _, constant in self.program.constants):
            raise Refusal("writes to a NumPy array")
        if storage.is_seen:
            raise Refusal(_READS)
        args = [self.value_of(arg) if isinstance(arg, TensorBase) else arg for arg in write.args]  # type: ignore[arg-type]
        if storage.input is not None:
            if is_by_ops(write) and True in [arg for arg in write.args[:2] if type(arg) is bool]:
                raise Refusal("gives a tensor from outside a new history")
            self._note_rewrite(write)
            if self._rehearses:
                write.targets = [wrap(compute(copied, target._data, "K"), target._device)]
                self.copied(target, write.targets[0])

        def note() -> None:
            if storage.input is not None and len(self.draws) != draws:
                raise Refusal(f"draws numbers inside {write.op} on a tensor from outside")
            if write.result is None:
                new = self.emit(write.op, written_copy, (old, *args), target._data)
                if storage.input is not None:  # the write itself will raise
                    self.program.instructions[-1] = self.program.instructions[-1]._replace(is_total=True)
            else:
                new = self.value_of(write.result)
            if self.find(target).path is None and storage.array.flags.c_contiguous:
                storage.value = self.emit("store", _stored, (new, storage.value), storage.array)
            else:
                storage.value = self.emit("store", write_window.kernel, (storage.value, new, window), storage.array)
                self.copied_for_writes += storage.array.size - math.prod(window.shape)
            storage.writes += 1

        return note

    def _resizes_an_empty_out(self, write: Write) -> bool:
        if write.perform is not take_memory or write.args[1:] != (True,):
            return False
        known = self.find(out := write.targets[0])
        return known.storage.input is None and known.path is None and not out._data.size and edge_of(out) is None

    def _note_rewrite(self, write: Write) -> None:
        parts, targets = Parts(), list[tuple[int, list[View]]]()
        for target in write.targets:
            known = self.find(target)
            if known.storage.input is None or parts.form_of(target) != len(targets):
                raise Refusal("updates running statistics that it has made itself")
            targets.append((known.storage.input, steps_to(known.path)))
        form = parts.form_of(write.args)
        if any(isinstance(each, np.ndarray) for each in parts.objects):
            raise Refusal(f"gives {write.op} a NumPy array")
        values = list(map(self.value_of, parts.tensors[len(targets) :]))
        self.written_with.update(parts.numbers)
        self.rewrites.append(Rewrite(write.op, write.perform, targets, form, values))

    def module(self, module: object) -> None:
        self.modules[id(module)] = module

    def effect(self, what: str) -> None:
        self.refuse(what)

    def read(self, proceed: Callable[[Tensor], Array], tensor: Tensor) -> Array:
        array = proceed(tensor)
        if self._is_listening():
            with self._noting():
                if type(array) is not np.ndarray or not self._is_fixed(self.value_of(tensor)):
                    raise Refusal(_READS)
                self.find(tensor).storage.is_seen = True
                self._read.setdefault(id(array), (array, array.tobytes()))
        return array

    def _is_fixed(self, value: Value) -> bool:
        """Whether it comes from Python's numbers alone, and from no argument, weight or draw."""
        instructions = self.program.instructions
        for instruction in instructions[self._sorted :]:
            if self._fixed.issuperset([arg for arg in instruction.args if type(arg) is Value]):
                self._fixed.update(instruction.results)
        self._sorted = len(instructions)
        return value in self._fixed

    def function(self, proceed: Callable[[Any], None], call: Any) -> None:
        self.refuse("calls a custom Function or a checkpoint")
        proceed(call)

    def custom_op(self, proceed: Callable[..., T], op: Any, arguments: Any) -> T:
        self.refuse("calls a custom op")
        return proceed(op, arguments)

    def accumulation(self, proceed: Callable[[], T]) -> T:
        self.refuse("runs a backward pass")
        return proceed()
