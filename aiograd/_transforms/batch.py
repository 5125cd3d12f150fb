"""`vmap`'s level. A stand-in has the shape of one example, and the tensor behind it has the batch as dimension 0."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from aiograd._graph.base import TensorBase, wrap
from aiograd._ops.copies import stack
from aiograd._ops.core.declare import OpCall
from aiograd._tensor import Tensor
from aiograd._transforms.batching_rules import Batched, batched_call
from aiograd._transforms.level import Carried, Level
from aiograd._transforms.trees import flattened, spread_over, unflattened
from aiograd._values.devices import CPU
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Sampler
from aiograd._values.memory import compute
from aiograd._values.mode import STARTS_BACKWARD

if TYPE_CHECKING:
    from aiograd.autograd.function import Function

T = TypeVar("T")


class VmapInfo(NamedTuple):
    """What a Function's `vmap` method is told."""

    batch_size: int
    randomness: str


class _Escaped:
    """The array of a stand-in that has outlived its call, which never had values."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError("vmap: this tensor stood for one example inside a call that has ended; return it from there")


class Batch(Level):
    """Each op becomes one on the whole batch, or where it has no rule, one for each example."""

    def __init__(self, name: str, size: int, randomness: str = "error", same_draws: list[Any] | None = None) -> None:
        super().__init__(name)
        self.size, self._randomness = size, randomness
        self._same_draws = [] if same_draws is None else same_draws  # which the chunks of one call share
        self._draws_made = 0
        self._drawn: dict[int, tuple[Array, Tensor]] = {}  # by the id of the array that the op has been given

    def _memory_for(self, inner: Tensor) -> Array:
        data = inner._data
        if type(data) is np.ndarray:
            return np.empty(data.shape[1:], data.dtype)
        return compute(np.empty_like, data, shape=data.shape[1:], order="C")

    def _retire(self, stand_in: Tensor, carried: Carried) -> None:
        stand_in._data = _Escaped()

    def unwrapped(self, tensor: Tensor) -> Tensor:
        """With the batch as dimension 0, whether or not it varies along that. Call it inside `opened`."""
        carried = self.find(tensor)
        return self.beneath(tensor.expand, self.size, *tensor.shape) if carried is None else carried.inner

    def _apply(self, call: OpCall, carried: list[Carried | None]) -> tuple[list[tuple[Tensor, bool, Any]], Any]:
        outputs, keeps = batched_call(Batched(call, [each is not None for each in carried], self.size))
        return [(output, True, None) for output in outputs], keeps

    def _keeps(self, keeps: Any) -> Sequence[Any]:
        return [self.stand_in(keep) if isinstance(keep, TensorBase) else keep for keep in keeps]  # type: ignore[arg-type]

    def read(self, proceed: Callable[[Tensor], Array], tensor: Tensor) -> Array:
        if self.carries(tensor):
            raise RuntimeError(
                f"{self.name}: a tensor of shape {tuple(tensor.shape)} has another value for each example, so it "
                "cannot be read by item(), numpy() or `if`; use ops such as where, or return it"
            )
        return proceed(tensor)

    def shown(self, tensor: Tensor) -> str:
        return f"{self.name}: one example, of shape {tuple(tensor.shape)}, from each row of\n{super().shown(tensor)}"

    def effect(self, what: str) -> None:
        if what is STARTS_BACKWARD:
            raise RuntimeError(
                f"{self.name}: backward() cannot run inside it; use aiograd.func.grad, or call it outside"
            )

    def draw(self, proceed: Callable[..., T], source: np.random.Generator, sample: Sampler[T]) -> T:
        if self._randomness == "error":
            raise RuntimeError(
                f"{self.name}: the function draws random numbers, as dropout does in training; "
                "pass randomness='different' for a draw of each example's own, or 'same' for one that all share"
            )
        if self._randomness == "same" or not self.size:
            if self._draws_made == len(self._same_draws):
                self._same_draws.append(self.beneath(lambda: wrap(proceed(source, sample), CPU)))
            shared, self._draws_made = self._same_draws[self._draws_made], self._draws_made + 1
            rows = self.beneath(shared.expand, self.size, *shared.shape)
        else:
            rows = self.beneath(lambda: stack([wrap(proceed(source, sample), CPU) for _ in range(self.size)]))
        placeholder = self._memory_for(rows)
        self._drawn[id(placeholder)] = placeholder, rows
        return placeholder  # type: ignore[no-any-return]

    def made(self, tensor: Tensor, array: Array) -> None:
        if (drawn := self._drawn.pop(id(array), None)) is not None:
            self.carry(tensor, self.beneath(drawn[1].to, tensor._device))
        else:
            super().made(tensor, array)

    def _for_each_example(self, function: Callable[..., Any], args: Any) -> Any:
        if not self.size:
            raise RuntimeError(f"{self.name}: a Function or custom op has no example to run on; skip an empty batch")
        leaves, structure = flattened(args)
        found = [*map(self.find, leaves)]

        def loop() -> tuple[list[Any], Any]:
            columns = [[x] * self.size if each is None else each.inner.unbind() for x, each in zip(leaves, found)]
            rows = [flattened(function(unflattened(structure, row))) for row in zip(*columns)]
            results = zip(*[row for row, _ in rows])
            return [stack(each) if isinstance(each[0], Tensor) else each[0] for each in results], rows[0][1]

        results, shape = self.beneath(loop)
        return unflattened(shape, [self.stand_in(each) if isinstance(each, Tensor) else each for each in results])

    def function_on_stand_ins(self, function: type[Function], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (rule := getattr(function, "vmap", None)) is None:
            return self._for_each_example(lambda row: function.apply(*row, **kwargs), tuple(args))
        found = [*map(self.find, args)]
        inner = [arg if each is None else each.inner for arg, each in zip(args, found)]
        in_dims = tuple([None if each is None else 0 for each in found])
        result, out_dims = self.beneath(rule, VmapInfo(self.size, self._randomness), in_dims, *inner)
        leaves, structure = flattened(result)
        dims = spread_over(out_dims, structure, f"{function.__name__}.vmap", "out_dims")
        moved = [x if dim is None else self.stand_in(self.beneath(x.movedim, dim, 0)) for x, dim in zip(leaves, dims)]
        return unflattened(structure, moved)

    def custom_op(self, proceed: Callable[..., T], op: Any, arguments: inspect.BoundArguments) -> T:
        if not any(map(self.find, flattened(dict(arguments.arguments))[0])):
            return proceed(op, arguments)

        def call(row: dict[str, Any]) -> T:
            return proceed(op, inspect.BoundArguments(arguments.signature, row))

        return self._for_each_example(call, dict(arguments.arguments))  # type: ignore[no-any-return]
