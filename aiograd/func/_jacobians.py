"""Whole Jacobians: a product with each unit vector, under `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from aiograd._ops.factories import eye
from aiograd._tensor import Tensor
from aiograd._transforms.trees import flattened, unflattened
from aiograd.func._arguments import Argnums, like, on_some, tensors_in
from aiograd.func._derivatives import Pullback, pushed
from aiograd.func._vmap import vmap


def _unit_vectors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Row n of these, taken together, is 1 at the nth of all the tensors' elements. There is always a row."""
    total, vectors, start = max(1, sum([each.numel() for each in tensors])), [], 0
    for each in tensors:
        block = eye(total, each.numel(), dtype=each.dtype, device=each.device)
        vectors.append((block.roll(start, 0) if start else block).reshape(total, *each.shape))
        start += each.numel()
    return vectors


def _blocks(rows: Tensor, tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Its dimension `dim` is for the unit vectors of the tensors, and becomes the shape of each in turn."""
    blocks, start = [], 0
    for each in tensors:
        block = rows if rows.shape[dim] == each.numel() else rows.narrow(dim, start, each.numel())
        shape = (*each.shape, *rows.shape[1:]) if dim == 0 else (*rows.shape[:-1], *each.shape)
        blocks.append(block if block.shape == shape else block.reshape(shape))
        start += each.numel()
    return blocks


def jacrev(
    func: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Callable[..., Any]:
    """A function that gives the Jacobian by reverse mode, which suits few outputs.

    For each output it has a block for each input, nested as those are, with the shapes of the two joined.
    """
    vmap(func, chunk_size=chunk_size)  # for its checks

    @like(func, "jacrev")
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        pull = Pullback("jacrev", *on_some("jacrev", func, argnums, args, kwargs), has_aux)
        by_input = vmap(pull, chunk_size=chunk_size)(_unit_vectors(pull.outputs))
        by_output = zip(*[_blocks(rows, pull.outputs, 0) for rows in by_input])
        result = unflattened(pull.output_structure, [unflattened(pull.input_structure, each) for each in by_output])
        return (result, pull.aux) if has_aux else result

    return jacobian


def jacfwd(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Callable[..., Any]:
    """As `jacrev`, by forward mode, which suits few inputs."""

    @like(func, "jacfwd")
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, primals = on_some("jacfwd", func, argnums, args, kwargs)
        inputs, structure = tensors_in("jacfwd", "the arguments to differentiate by", primals)

        def push(tangents: list[Tensor]) -> tuple[Any, ...]:
            return pushed("jacfwd", function, (primals,), (unflattened(structure, tangents),), False, has_aux)[1:]

        columns, *aux = vmap(push, 0, (-1, 0)[: 1 + has_aux], randomness)(_unit_vectors(inputs))
        outputs, shape = flattened(columns)
        result = unflattened(shape, [unflattened(structure, _blocks(each, inputs, -1)) for each in outputs])
        if not has_aux:
            return result
        leaves, shape = flattened(aux[0])
        return result, unflattened(shape, [each[0] for each in leaves])

    return jacobian


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """A function that gives the second derivatives: `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(func, argnums), argnums)
