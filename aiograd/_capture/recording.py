"""What is kept of a recorded call: its forward program, how its results are made from that, and its graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from aiograd._capture.agreement import agree
from aiograd._capture.graph import Part, parts_of
from aiograd._capture.program import Program, Value
from aiograd._capture.recorder import Recorder, Refusal, Rewrite, Storage, View, steps_to
from aiograd._capture.signature import Form, Parts
from aiograd._graph.base import edge_of, link_of
from aiograd._graph.node import Node
from aiograd._kernels.copying import copied
from aiograd._ops.core.generator import Draw
from aiograd._values.devices import CPU, Device

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_COPIES_FOR_FREE = 1 << 20  # elements


class Recording(NamedTuple):
    """A replay's tensors are numbered: its arguments, those that it reaches otherwise, and then its results.

    The program's inputs are the arrays of the first two kinds, and then the draws. Its outputs are those of the
    results, and then the values of the rewrites.
    """

    program: Program
    device: Device
    reached: list[Tensor]
    layouts: list[tuple[Any, ...]]  # of all its inputs
    draws: list[Draw]
    classes: list[type[Tensor]]  # of the results
    returned: list[tuple[int, list[View]]]  # the tensors in `form`: one of the numbered ones, or a view of that
    form: Form
    parts: list[Part]
    rewrites: list[Rewrite]

    def agrees_with(self, other: Recording) -> bool:
        ours, theirs = self.program, other.program
        return agree(self[1:], other[1:]) and agree(list(vars(ours).values()), list(vars(theirs).values()))


def layouts_of(inputs: Iterable[tuple[Tensor, Any, Node | None]]) -> list[tuple[Any, ...]]:
    """From tensors with their arrays and edges: all that decides which ops a call makes of them."""
    return [
        (type(tensor), tensor._device, type(array), array.shape, array.dtype, array.strides, edge and edge._takes_rows)
        for tensor, array, edge in inputs
    ]


def finished(recorder: Recorder, argument_count: int, result: object) -> Recording:
    """Raises a `Refusal` if the call, which has returned `result`, cannot be replayed."""
    program, parts = recorder.program, Parts()
    form = parts.form_of(result)
    if parts.objects:
        raise Refusal(f"returns a {type(parts.objects[0]).__name__}")
    storages = [recorder.find(tensor).storage for tensor in parts.tensors]
    sharing = Counter(storages)
    roots: dict[Storage, int] = {}
    results: list[Tensor | None] = []
    returned: list[tuple[int, list[View]]] = []
    for tensor, storage in zip(parts.tensors, storages):
        path = recorder.find(tensor).path
        if storage.input is None and sharing[storage] == 1:
            returned.append((len(recorder.inputs) + len(results), []))
            program.outputs.append(_own(recorder, recorder.value_of(tensor), storage, tensor._data))
            results.append(tensor)
            continue
        # Views that share memory with something else that the caller has are made by their own ops.
        if tensor._writes is not storage.version and storage.input is None:
            raise Refusal("returns a tensor and its .data")
        if storage.input is None and storage not in roots:
            roots[storage] = len(recorder.inputs) + len(results)
            program.outputs.append(_own(recorder, storage.value, storage, storage.array))
            results.append(storage.root())
        returned.append((roots[storage] if storage.input is None else storage.input, steps_to(path)))
    if recorder.copied_for_writes > _COPIES_FOR_FREE + 4 * sum(
        each.cost for each in program.instructions if each.name != "store"
    ):
        raise Refusal("writes to many small parts of a large tensor; collect them with stack or cat")

    versions = [storage.version for storage in dict.fromkeys(storages) if storage.input is None]
    graph = parts_of(recorder, [None if each is None else edge_of(each) for each in results], versions)
    _refuse_escapes(recorder, parts.tensors)
    inputs = recorder.inputs
    program.inputs = [*(each.value for each in inputs), *(value for _, value in recorder.draws)]
    program.outputs += [value for rewrite in recorder.rewrites for value in rewrite.values]
    program.drop_unused()
    return Recording(
        program,
        recorder.device or CPU,
        [each.tensor for each in inputs[argument_count:]],
        layouts_of((each.tensor, each.storage.array, each.edge) for each in inputs),
        [draw for draw, _ in recorder.draws],
        [type(each) if each is not None else type(parts.tensors[0]) for each in results],
        returned,
        form,
        graph,
        recorder.rewrites,
    )


def _own(recorder: Recorder, value: Value, storage: Storage, array: Any) -> Value:
    """A result must not be on the memory of a constant, which all calls share."""
    for constant, constant_array in recorder.program.constants:
        if constant is storage.value:
            if constant_array is storage.array:
                raise Refusal("returns a tensor on a NumPy array's memory")
            return recorder.emit("copy", copied, (value, "K"), copied(array, "K"))
    return value


def _refuse_escapes(recorder: Recorder, returned: Sequence[Tensor]) -> None:
    """A tensor of the call that is still alive, and is not the caller's to have, is held by something else."""
    expected = {id(each.tensor) for each in recorder.inputs} | recorder.written_with
    for tensor in returned:
        link = link_of(tensor)
        expected.update(map(id, (tensor,) if link is None else (tensor, link.base, link.tangent_base)))
    if not expected.issuperset(recorder.known.copy()):
        raise Refusal("keeps a tensor that it has computed")
