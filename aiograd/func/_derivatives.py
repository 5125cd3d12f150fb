"""Gradients, and the products of a Jacobian with a vector from either side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiograd._ops.factories import ones_like, zeros_like
from aiograd._tensor import Tensor
from aiograd._transforms.forward import Forward
from aiograd._transforms.reverse import Reverse
from aiograd._transforms.trees import flattened, leaves_like, unflattened
from aiograd._values.mode import changed_mode, current_mode
from aiograd.func._arguments import Argnums, like, on_some, results_of, tensors_in, with_aux


def _unwrapped(level: Reverse | Forward, aux: Any) -> Any:
    leaves, structure = flattened(aux)
    return unflattened(structure, [level.unwrapped(leaf)[0] for leaf in leaves])


def _check_like(op: str, what: str, given: list[Any], models: list[Tensor]) -> None:
    found, expected = ([tuple(x.shape) if isinstance(x, Tensor) else x for x in each] for each in (given, models))
    if found != expected:
        raise RuntimeError(f"{op}: got {what} of shapes {found}; pass tensors of shapes {expected}")


class Pullback:
    """A function of one tree, called once under reverse mode."""

    def __init__(self, op: str, function: Callable[[Any], Any], primals: Any, has_aux: bool) -> None:
        self._op, self._level = op, Reverse(op)
        self.inputs, self.input_structure = tensors_in(op, "the arguments to differentiate by", primals)
        with self._level.opened(grad=True, inference=False):
            pairs = [*map(self._level.input, self.inputs)]
            stand_ins, self._wanted = [each for each, _ in pairs], [place for _, place in pairs]
            result, aux = with_aux(
                op, results_of(op, function, [unflattened(self.input_structure, stand_ins)], {}), has_aux
            )
            outputs, self.output_structure = tensors_in(op, "the function's outputs", result)
            if not outputs or not all(each.is_floating_point() for each in outputs):
                found = [str(each.dtype) for each in outputs]
                raise RuntimeError(f"{op}: the outputs must be floating point, got {found}; return the rest as aux")
            self.outputs, self._roots = map(list, zip(*map(self._level.unwrapped, outputs)))
            self.aux = _unwrapped(self._level, aux)

    def __call__(self, grads: list[Tensor], frees: bool = False) -> list[Tensor]:
        found = self._level.pulled_back([*zip(self._roots, grads)], self._wanted, frees=frees)
        return [zeros_like(input) if each is None else each for each, input in zip(found, self.inputs)]


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from gradients of that to a tuple with the gradient of each argument.

    With `has_aux`, `func` returns `(output, aux)`, and `aux` comes third.
    """
    like(func, "vjp")
    pull = Pullback("vjp", lambda args: func(*args), primals, has_aux)

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        grads = leaves_like(cotangents, pull.output_structure, "vjp", "the cotangents")
        _check_like("vjp", "cotangents", grads, pull.outputs)
        with changed_mode(grad=current_mode().grad if create_graph is None else create_graph):
            return unflattened(pull.input_structure, pull(grads))

    outputs = unflattened(pull.output_structure, pull.outputs)
    return (outputs, pull_back, pull.aux) if has_aux else (outputs, pull_back)


def _gradient(op: str, func: Callable[..., Any], argnums: Argnums, has_aux: bool) -> Callable[..., tuple[Any, Any]]:
    @like(func, op)
    def gradient_and_value(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        pull = Pullback(op, *on_some(op, func, argnums, args, kwargs), has_aux)
        if pull.output_structure is not None or (value := pull.outputs[0]).ndim:
            shapes = [tuple(each.shape) for each in pull.outputs]
            raise RuntimeError(
                f"{op}: the function must return one 0-d tensor, got shapes {shapes}; sum, or use jacrev"
            )
        grads = unflattened(pull.input_structure, pull([ones_like(value)], frees=True))
        return grads, (value, pull.aux) if has_aux else value

    return gradient_and_value


def grad_and_value(func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """As `grad`, but the function that it makes returns the gradient and then whatever `func` does."""
    return _gradient("grad_and_value", func, argnums, has_aux)


def grad(func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of a scalar `func` by the arguments at `argnums`, nested as those are.

    With `has_aux`, `func` returns `(scalar, aux)`, and the new function `(gradient, aux)`.
    """
    gradient_and_value = _gradient("grad", func, argnums, has_aux)

    @like(func, "grad")
    def gradient(*args: Any, **kwargs: Any) -> Any:
        grads, value = gradient_and_value(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def pushed(
    op: str, func: Callable[..., Any], primals: Any, tangents: Any, strict: bool, has_aux: bool
) -> tuple[Any, ...]:
    inputs, structure = tensors_in(op, "the primals", primals)
    directions, level = leaves_like(tangents, structure, op, "the tangents"), Forward(op)
    _check_like(op, "tangents", directions, inputs)
    if not all(each.is_floating_point() for each in (*inputs, *directions)):
        raise RuntimeError(f"{op}: primals and tangents must be floating point, got {[str(x.dtype) for x in inputs]}")
    directions = [each.to(input.dtype) for each, input in zip(directions, inputs)]
    with level.opened():
        stand_ins = [level.stand_in(input, each, is_input=True) for input, each in zip(inputs, directions)]
        result, aux = with_aux(op, results_of(op, func, unflattened(structure, stand_ins), {}), has_aux)
        outputs, shape = tensors_in(op, "the function's outputs", result)
        pairs, aux = [*map(level.unwrapped, outputs)], _unwrapped(level, aux)
    if strict and any(tangent is None for _, tangent in pairs):
        raise RuntimeError(f"{op}: an output does not depend on the inputs, which strict=True refuses; leave it out")
    found = [zeros_like(output) if tangent is None else tangent for output, tangent in pairs]
    results = unflattened(shape, [output for output, _ in pairs]), unflattened(shape, found)
    return (*results, aux) if has_aux else results


def jvp(
    func: Callable[..., Any], primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """`func(*primals)` and its derivative in the direction of `tangents`, by forward mode; then any aux."""
    like(func, "jvp")
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp: primals must be a tuple of the arguments, got a {type(primals).__name__}; pass (x,)")
    return pushed("jvp", func, primals, tangents, strict, has_aux)
