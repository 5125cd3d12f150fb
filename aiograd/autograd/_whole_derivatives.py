"""What `functional` computes, written once for its blocking and its awaitable forms."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

from aiograd._backward import Request, run_pass, run_pass_async
from aiograd._ops.factories import ones_like, zeros_like
from aiograd._scheduler import offload
from aiograd._tensor import Tensor
from aiograd._tensor.requests import grad_request
from aiograd._values.mode import current_mode
from aiograd._values.naming import type_name
from aiograd._values.routines import abandon, is_async
from aiograd.autograd._arguments import as_tuple
from aiograd.autograd._batch import Rows, run_together

T = TypeVar("T")
Tensors: TypeAlias = Tensor | tuple[Tensor, ...]
Steps: TypeAlias = Generator[Request | list[Rows], Any, T]


def run(steps: Steps[T]) -> T:
    result = None
    while True:
        try:
            wanted = steps.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        result = [each.run() for each in wanted] if isinstance(wanted, list) else run_pass(wanted)


async def run_async(steps: Steps[T]) -> T:
    result = None
    while True:
        try:
            wanted = steps.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        result = await (run_together(wanted) if isinstance(wanted, list) else run_pass_async(wanted))


def _unit_vectors(output: Tensor) -> Tensor:
    """The rows of an identity matrix in reverse, as windows on one vector, so that they take no memory to speak of."""
    count = output.numel()
    line = output.new_zeros(2 * count - 1)
    line[count - 1] = 1
    return line.unfold(0, count, 1).unflatten(1, output.shape) if output.ndim else line


class Call:
    """A function evaluated, with recording on, at stand-ins for its inputs. Its `Steps` yield the passes to run."""

    def __init__(self, op: str, inputs: Tensors, create_graph: bool, strict: bool) -> None:
        self.op, self.create_graph, self.strict = op, create_graph, strict
        self.several_inputs = isinstance(inputs, tuple)
        self.inputs = tuple(
            each.view_as(each) if create_graph and each.requires_grad else each.detach().requires_grad_()
            for each in self._own(inputs, "inputs")
        )

    def _own(self, values: Any, what: str) -> tuple[Tensor, ...]:
        """A transform's stand-in has no graph, so its derivatives would pass for zeros."""
        if any(map(current_mode().hider_of, found := self.tensors(values, what))):
            raise RuntimeError(
                f"{self.op}: {what} are tensors that vmap or another transform of aiograd.func is working on; "
                "use func.jacrev, func.hessian, func.vjp or func.jvp there"
            )
        return found

    def _take(self, outputs: Any) -> None:
        self.several_outputs = isinstance(outputs, tuple)
        self.outputs = self._own(outputs, "the function's outputs")

    def evaluate(self, func: Callable[..., Any]) -> Call:
        if inspect.isawaitable(outputs := func(*self.inputs)):
            abandon(outputs)
            raise TypeError(f"{self.op}: the function is async; use an awaitable form, such as jacobian_async")
        self._take(outputs)
        return self

    async def evaluate_async(self, func: Callable[..., Any]) -> Call:
        outputs = func(*self.inputs) if is_async(func) else await offload(func, *self.inputs)
        self._take(await outputs if inspect.isawaitable(outputs) else outputs)
        return self

    def tensors(self, values: Any, what: str) -> tuple[Tensor, ...]:
        found = as_tuple(values)
        for value in found:
            if not isinstance(value, Tensor):
                raise TypeError(f"{self.op}: {what} must be a Tensor or a tuple of them, got {type_name(value)}")
        return found

    def vector(self, v: Tensors | None, like: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if v is None:
            if len(like) != 1 or like[0].numel() != 1:
                raise RuntimeError(f"{self.op}: v can be left out only where it would be one scalar; pass v")
            return (ones_like(like[0]),)
        vector = self.tensors(v, "v")
        found, expected = ([tuple(each.shape) for each in group] for group in (vector, like))
        if found != expected:
            raise RuntimeError(f"{self.op}: v has shapes {found}; pass tensors of shapes {expected}")
        return vector

    def _filled(self, found: Sequence[Tensor | None], inputs: Sequence[Tensor], *rows: int) -> tuple[Tensor, ...]:
        if self.strict and any(each is None for each in found):
            self._refuse_independence()
        return tuple(
            x.new_zeros((*rows, *x.shape)) if each is None else each.to_dense() for each, x in zip(found, inputs)
        )

    def _refuse_independence(self) -> NoReturn:
        raise RuntimeError(
            f"{self.op}: an output or its derivative is independent of an input, which strict=True refuses; "
            "pass strict=False to get zeros there"
        )

    def pull_back(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], v: Sequence[Tensor], record: bool
    ) -> Steps[tuple[Tensor, ...]]:
        flowing = [(output, weight) for output, weight in zip(outputs, v) if output.requires_grad]
        if self.strict and len(flowing) < len(outputs):
            self._refuse_independence()
        if not flowing:
            return self._filled([None] * len(inputs), inputs)
        roots, weights = zip(*flowing)
        return self._filled((yield grad_request(self.op, roots, inputs, weights, True, record, True, False)), inputs)

    def push_forward(self, outputs: Sequence[Tensor], v: Sequence[Tensor]) -> Steps[tuple[Tensor, ...]]:
        """A pull-back is linear in its vector, so pulling back through it gives the forward product."""
        probes = [zeros_like(output, requires_grad=True) for output in outputs]
        pulled = yield from self.pull_back(outputs, self.inputs, probes, True)
        return (yield from self.pull_back(pulled, probes, v, self.create_graph))

    def gradient(self) -> Steps[tuple[Tensor, ...]]:
        if self.several_outputs or self.outputs[0].numel() != 1:
            shapes = [tuple(output.shape) for output in self.outputs]
            raise RuntimeError(f"{self.op}: the function must return a single scalar Tensor, got shapes {shapes}")
        return (yield from self.pull_back(self.outputs, self.inputs, [ones_like(self.outputs[0])], True))

    def _jacobian_of(self, output: Tensor, found: Sequence[Tensor | None]) -> Tensors:
        count = output.numel()
        blocks = self._filled(found, self.inputs, count) if count else [x.new_zeros(0) for x in self.inputs]
        if self.strict and self.create_graph and count and not all(each.requires_grad for each in blocks):
            raise RuntimeError(
                f"{self.op}: a derivative is independent of the inputs, which strict=True with create_graph=True "
                "refuses; pass strict=False"
            )
        return self.like_inputs(
            [block.flip(0).reshape((*output.shape, *x.shape)) for block, x in zip(blocks, self.inputs)]
        )

    def _blocks(self, outputs: Sequence[Tensor], several: bool, vectorize: bool) -> Steps[Any]:
        options = True, self.create_graph, True, False
        rows = {
            at: Rows(self.op, output, self.inputs, _unit_vectors(output), *options, vectorizes=vectorize)
            for at, output in enumerate(outputs)
            if output.numel() and output.requires_grad
        }
        found = dict(zip(rows, (yield [*rows.values()])))
        blocks = [self._jacobian_of(x, found.get(at, [None] * len(self.inputs))) for at, x in enumerate(outputs)]
        return tuple(blocks) if several else blocks[0]

    def jacobian(self, vectorize: bool) -> Steps[Any]:
        return self._blocks(self.outputs, self.several_outputs, vectorize)

    def hessian(self, vectorize: bool) -> Steps[Any]:
        return (yield from self._blocks((yield from self.gradient()), self.several_inputs, vectorize))

    def vjp(self, v: Tensors | None) -> Steps[tuple[Any, Any]]:
        product = yield from self.pull_back(self.outputs, self.inputs, self.vector(v, self.outputs), self.create_graph)
        return self.like_outputs(self.outputs), self.like_inputs(product)

    def jvp(self, v: Tensors | None) -> Steps[tuple[Any, Any]]:
        product = yield from self.push_forward(self.outputs, self.vector(v, self.inputs))
        return self.like_outputs(self.outputs), self.like_outputs(product)

    def vhp(self, v: Tensors | None) -> Steps[tuple[Any, Any]]:
        gradient = yield from self.gradient()
        product = yield from self.pull_back(gradient, self.inputs, self.vector(v, self.inputs), self.create_graph)
        return self.like_outputs(self.outputs), self.like_inputs(product)

    def hvp(self, v: Tensors | None) -> Steps[tuple[Any, Any]]:
        product = yield from self.push_forward((yield from self.gradient()), self.vector(v, self.inputs))
        return self.like_outputs(self.outputs), self.like_inputs(product)

    def _result(self, values: Sequence[Tensor], several: bool) -> Tensors:
        results = tuple(each if self.create_graph else each.detach() for each in values)
        return results if several else results[0]

    def like_inputs(self, values: Sequence[Tensor]) -> Tensors:
        return self._result(values, self.several_inputs)

    def like_outputs(self, values: Sequence[Tensor]) -> Tensors:
        return self._result(values, self.several_outputs)
