"""Derivatives of whole functions: Jacobians, Hessians, and their products with a vector.

`inputs`, `v` and a function's outputs are each a Tensor or a tuple of them, and results are shaped to match.
Results have a history only with `create_graph`. With `strict`, an output that does not depend on an input is an
error; otherwise its derivative is zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from aiograd._ops.copies import stack
from aiograd._ops.factories import ones_like, zeros_like
from aiograd._tensor import Tensor
from aiograd.autograd._arguments import as_tuple
from aiograd.autograd._passes import grad
from aiograd.autograd.grad_mode import enable_grad

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Tensors: TypeAlias = Tensor | tuple[Tensor, ...]


class _Call:
    """A function evaluated, with recording on, at stand-ins for its inputs."""

    def __init__(self, op: str, func: Callable[..., Any], inputs: Tensors, create_graph: bool, strict: bool) -> None:
        self.op, self.create_graph, self.strict = op, create_graph, strict
        self.several_inputs = isinstance(inputs, tuple)
        self.inputs = tuple(
            each.view_as(each) if create_graph and each.requires_grad else each.detach().requires_grad_()
            for each in self.tensors(inputs, "inputs")
        )
        outputs = func(*self.inputs)
        self.several_outputs = isinstance(outputs, tuple)
        self.outputs = self.tensors(outputs, "the function's outputs")

    def tensors(self, values: Any, what: str) -> tuple[Tensor, ...]:
        found = as_tuple(values)
        for value in found:
            if not isinstance(value, Tensor):
                raise TypeError(f"{self.op}: {what} must be a Tensor or a tuple of them, got {type(value).__name__}")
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

    def pull_back(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], v: Sequence[Tensor], record: bool
    ) -> tuple[Tensor, ...]:
        flowing = [(output, weight) for output, weight in zip(outputs, v) if output.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if flowing:
            roots, weights = zip(*flowing)
            found = grad(roots, inputs, weights, retain_graph=True, create_graph=record, allow_unused=True)
        if self.strict and (len(flowing) < len(outputs) or any(each is None for each in found)):
            raise RuntimeError(
                f"{self.op}: an output or its derivative is independent of an input, which strict=True refuses; "
                "pass strict=False to get zeros there"
            )
        return tuple(zeros_like(input) if each is None else each.to_dense() for each, input in zip(found, inputs))

    def push_forward(self, outputs: Sequence[Tensor], v: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """A pull-back is linear in its vector, so pulling back through it gives the forward product."""
        probes = [zeros_like(output, requires_grad=True) for output in outputs]
        return self.pull_back(self.pull_back(outputs, self.inputs, probes, True), probes, v, self.create_graph)

    def gradient(self) -> tuple[Tensor, ...]:
        if self.several_outputs or self.outputs[0].numel() != 1:
            shapes = [tuple(output.shape) for output in self.outputs]
            raise RuntimeError(f"{self.op}: the function must return a single scalar Tensor, got shapes {shapes}")
        return self.pull_back(self.outputs, self.inputs, [ones_like(self.outputs[0])], True)

    def jacobian_of(self, output: Tensor) -> Tensors:
        rows = []
        for index in np.ndindex(*output.shape):
            probe = zeros_like(output)
            probe[index] = 1
            rows.append(self.pull_back([output], self.inputs, [probe], self.create_graph))
        if self.strict and self.create_graph and not all(each.requires_grad for row in rows for each in row):
            raise RuntimeError(
                f"{self.op}: a derivative is independent of the inputs, which strict=True with create_graph=True "
                "refuses; pass strict=False"
            )
        blocks = [
            stack([row[position] for row in rows]) if rows else input.detach().reshape(-1)[:0]
            for position, input in enumerate(self.inputs)
        ]
        return self.like_inputs([block.reshape((*output.shape, *x.shape)) for block, x in zip(blocks, self.inputs)])

    def _result(self, values: Sequence[Tensor], several: bool) -> Tensors:
        results = tuple(each if self.create_graph else each.detach() for each in values)
        return results if several else results[0]

    def like_inputs(self, values: Sequence[Tensor]) -> Tensors:
        return self._result(values, self.several_inputs)

    def like_outputs(self, values: Sequence[Tensor]) -> Tensors:
        return self._result(values, self.several_outputs)


@enable_grad()
def vjp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's outputs, and `v` times its Jacobian."""
    call = _Call("vjp", func, inputs, create_graph, strict)
    product = call.pull_back(call.outputs, call.inputs, call.vector(v, call.outputs), create_graph)
    return call.like_outputs(call.outputs), call.like_inputs(product)


@enable_grad()
def jvp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's outputs, and its Jacobian times `v`."""
    call = _Call("jvp", func, inputs, create_graph, strict)
    product = call.push_forward(call.outputs, call.vector(v, call.inputs))
    return call.like_outputs(call.outputs), call.like_outputs(product)


def _check_strategy(op: str, strategy: str) -> None:
    if strategy not in ("forward-mode", "reverse-mode"):
        raise AssertionError(f"{op}: the strategy must be 'forward-mode' or 'reverse-mode', got {strategy!r}")


@enable_grad()
def jacobian(
    func: Callable[..., Any],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """`result[i][j]` is output `i` by input `j`, with their shapes joined.

    It takes one backward pass for each output element, whatever `vectorize` and `strategy` say.
    """
    _check_strategy("jacobian", strategy)
    call = _Call("jacobian", func, inputs, create_graph, strict)
    blocks = tuple(map(call.jacobian_of, call.outputs))
    return blocks if call.several_outputs else blocks[0]


@enable_grad()
def hessian(
    func: Callable[..., Any],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The second derivatives of a scalar function: `result[i][j]` is by inputs `i` and `j`."""
    _check_strategy("hessian", outer_jacobian_strategy)
    call = _Call("hessian", func, inputs, create_graph, strict)
    blocks = tuple(map(call.jacobian_of, call.gradient()))
    return blocks if call.several_inputs else blocks[0]


@enable_grad()
def vhp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A scalar function's value, and `v` times its Hessian. Quicker than `hvp`, and equal for a smooth function."""
    call = _Call("vhp", func, inputs, create_graph, strict)
    product = call.pull_back(call.gradient(), call.inputs, call.vector(v, call.inputs), create_graph)
    return call.like_outputs(call.outputs), call.like_inputs(product)


@enable_grad()
def hvp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A scalar function's value, and its Hessian times `v`."""
    call = _Call("hvp", func, inputs, create_graph, strict)
    product = call.push_forward(call.gradient(), call.vector(v, call.inputs))
    return call.like_outputs(call.outputs), call.like_inputs(product)
