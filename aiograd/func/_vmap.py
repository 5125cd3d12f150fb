"""`vmap`: its arguments, its results, and chunks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiograd._ops.copies import cat
from aiograd._tensor import Tensor
from aiograd._transforms.batch import Batch
from aiograd._transforms.trees import flattened, spread_over, unflattened
from aiograd.func._arguments import like, results_of


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """`func` for each example along a dimension of its arguments, computed for all at once.

    Args:
        in_dims: that dimension, or None for an argument that all examples share; one for all, or nested as they are.
        out_dims: where it goes in the results, in the same way.
        randomness: "different" gives each example draws of its own, "same" gives all the same, and "error" refuses.
        chunk_size: at most so many examples at a time, to save memory.
    """
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(f"vmap: randomness must be 'error', 'different' or 'same', got {randomness!r}")
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"vmap: chunk_size must be None or an integer of at least 1, got {chunk_size!r}")

    @like(func, "vmap")
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flattened(args)
        dims = spread_over(in_dims, structure, "vmap", "in_dims")
        batched = {at: _batch_first(leaves[at], dim) for at, dim in enumerate(dims) if dim is not None}
        sizes = {len(each) for each in batched.values()}
        if len(sizes) != 1:
            raise ValueError(
                f"vmap: the mapped dimensions must all have one size; got {sorted(sizes)} for in_dims={in_dims!r}"
            )
        (size,), chunks, same_draws = sizes, [], list[Any]()
        for start in range(0, size or 1, step := chunk_size or size or 1):
            given = {at: each if step >= size else each[start : start + step] for at, each in batched.items()}
            level = Batch("vmap", min(step, size - start), randomness, same_draws)
            with level.opened():
                stand_ins = [
                    level.stand_in(given[at], is_input=True) if at in given else x for at, x in enumerate(leaves)
                ]
                outputs, shape = flattened(results_of("vmap", func, unflattened(structure, stand_ins), kwargs))
                places = spread_over(_as_nested(out_dims, shape), shape, "vmap", "out_dims")
                chunks.append([_result(level, output, dim) for output, dim in zip(outputs, places)])
        joined = [
            parts[0] if dim is None else _batch_at(cat(parts) if len(parts) > 1 else parts[0], dim)
            for dim, parts in zip(places, zip(*chunks))
        ]
        return unflattened(shape, joined)

    return mapped


def _as_nested(out_dims: Any, structure: object) -> Any:
    return out_dims[0] if structure is None and isinstance(out_dims, tuple) and len(out_dims) == 1 else out_dims


def _batch_first(value: Any, dim: Any) -> Tensor:
    if not isinstance(value, Tensor) or type(dim) is not int or not -value.ndim <= dim < value.ndim:
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ValueError(f"vmap: in_dims has {dim!r} for {found}, which has no such dimension; use None to share it")
    return value.movedim(dim, 0) if dim else value


def _batch_at(tensor: Tensor, dim: int) -> Tensor:
    if not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(f"vmap: out_dims has {dim} for a result that has {tensor.ndim} dimensions with the batch")
    return tensor.movedim(0, dim) if dim else tensor


def _result(level: Batch, output: Any, dim: Any) -> Any:
    if dim is None and not level.carries(output):
        return output
    if type(dim) is not int or not isinstance(output, Tensor):
        found = "a tensor that differs between examples" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ValueError(f"vmap: out_dims has {dim!r} for {found}; use an integer for a tensor, and None for the rest")
    return level.unwrapped(output)
