"""Derivatives of whole functions: Jacobians, Hessians, and their products with a vector.

`inputs`, `v` and a function's outputs are each a Tensor or a tuple of them, and results are shaped to match.
Results have a history only with `create_graph`. With `strict`, an output that does not depend on an input is an
error; otherwise its derivative is zeros.

An awaitable form takes a `def`, which it runs off the loop, or an `async def`. Rows that wait on async nodes overlap,
within the engine's `max_async_nodes`, and a cancel stops them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiograd.autograd._whole_derivatives import Call, Tensors, run, run_async
from aiograd.autograd.grad_mode import enable_grad

__all__ = [
    "hessian",
    "hessian_async",
    "hvp",
    "hvp_async",
    "jacobian",
    "jacobian_async",
    "jvp",
    "vhp",
    "vjp",
    "vjp_async",
]


@enable_grad()
def vjp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's outputs, and `v` times its Jacobian."""
    return run(Call("vjp", inputs, create_graph, strict).evaluate(func).vjp(v))


@enable_grad()
def jvp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's outputs, and its Jacobian times `v`."""
    return run(Call("jvp", inputs, create_graph, strict).evaluate(func).jvp(v))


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

    It takes a backward pass for each output element, or with `vectorize` one under `vmap`, whatever `strategy` says.
    """
    _check_strategy("jacobian", strategy)
    return run(Call("jacobian", inputs, create_graph, strict).evaluate(func).jacobian(vectorize))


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
    return run(Call("hessian", inputs, create_graph, strict).evaluate(func).hessian(vectorize))


@enable_grad()
def vhp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A scalar function's value, and `v` times its Hessian. Quicker than `hvp`, and equal for a smooth function."""
    return run(Call("vhp", inputs, create_graph, strict).evaluate(func).vhp(v))


@enable_grad()
def hvp(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A scalar function's value, and its Hessian times `v`."""
    return run(Call("hvp", inputs, create_graph, strict).evaluate(func).hvp(v))


@enable_grad()
async def vjp_async(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`vjp`, awaitable."""
    call = await Call("vjp_async", inputs, create_graph, strict).evaluate_async(func)
    return await run_async(call.vjp(v))


@enable_grad()
async def hvp_async(
    func: Callable[..., Any],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`hvp`, awaitable."""
    call = await Call("hvp_async", inputs, create_graph, strict).evaluate_async(func)
    return await run_async(call.hvp(v))


@enable_grad()
async def jacobian_async(
    func: Callable[..., Any], inputs: Tensors, create_graph: bool = False, strict: bool = False, vectorize: bool = False
) -> Any:
    """`jacobian`, awaitable."""
    call = await Call("jacobian_async", inputs, create_graph, strict).evaluate_async(func)
    return await run_async(call.jacobian(vectorize))


@enable_grad()
async def hessian_async(
    func: Callable[..., Any], inputs: Tensors, create_graph: bool = False, strict: bool = False, vectorize: bool = False
) -> Any:
    """`hessian`, awaitable."""
    call = await Call("hessian_async", inputs, create_graph, strict).evaluate_async(func)
    return await run_async(call.hessian(vectorize))
