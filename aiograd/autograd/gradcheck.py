"""Checks of derivatives against finite differences.

The check is written once, as a coroutine over two operations (call the function, take a gradient). The blocking
form gives it operations that never suspend, and so can run it without a loop.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np

from aiograd import autograd  # whose `forward_ad` and `functions` load on first use
from aiograd._ops.factories import tensor, zeros_like
from aiograd._scheduler import offload
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Array, float64
from aiograd._values.memory import current
from aiograd._values.routines import abandon, is_async
from aiograd.autograd._passes import grad, grad_async
from aiograd.autograd.grad_mode import enable_grad

__all__ = ["GradcheckError", "gradcheck", "gradcheck_async", "gradgradcheck"]

Jacobians: TypeAlias = dict[tuple[int, int], Array]  # by (output, input): output elements x input elements


class GradcheckError(RuntimeError):
    """A derivative does not agree with finite differences."""


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _flat(value: Tensor) -> Array:
    return value.detach().cpu().numpy().astype(float64).reshape(-1)


class _Options(TypedDict, total=False):
    """The keywords that the checks share."""

    eps: float
    atol: float
    rtol: float
    raise_exception: bool
    nondet_tol: float
    check_undefined_grad: bool
    check_forward_ad: bool
    check_backward_ad: bool
    # These change nothing: the engine checks dtypes, batches are loops, and no tensor is sparse.
    check_grad_dtypes: bool
    check_batched_grad: bool
    check_batched_forward_grad: bool
    fast_mode: bool
    masked: bool | None


def _requiring_grad(values: Sequence[Any]) -> list[int]:
    return [position for position, each in enumerate(values) if isinstance(each, Tensor) and each.requires_grad]


class _Check:
    """One comparison of a function's derivatives with finite differences."""

    def __init__(
        self,
        call: Callable[..., Awaitable[Any]],
        take_grad: Callable[..., Awaitable[Sequence[Tensor | None]]],
        inputs: Tensor | Sequence[Any],
        options: _Options,
    ) -> None:
        known = list(_Options.__annotations__)
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"gradcheck: unexpected keyword {unknown[0]!r}; the options are {', '.join(known)}")
        self.call, self.take_grad, self.inputs = call, take_grad, _as_tuple(inputs)
        self.eps = options.get("eps", 1e-6)
        self.atol, self.rtol = options.get("atol", 1e-5), options.get("rtol", 1e-3)
        self.nondet_tol = options.get("nondet_tol", 0.0)
        self.raises = options.get("raise_exception", True)
        self.checks_backward = options.get("check_backward_ad", True)
        self.checks_forward = options.get("check_forward_ad", False)
        self.checks_undefined = options.get("check_undefined_grad", True)
        self.checked = _requiring_grad(self.inputs)  # positions among the inputs
        self.compared: list[int] = []  # and among the outputs
        if not self.checked:
            raise ValueError("gradcheck: no input requires grad, so there is nothing to check; set requires_grad=True")
        if not (self.checks_backward or self.checks_forward):
            raise ValueError("gradcheck: check_backward_ad and check_forward_ad are both False; turn one on")
        for position in self.checked:
            if self.inputs[position].dtype != float64:
                message = f"gradcheck: input {position} is not float64, so rounding will probably fail the check"
                warnings.warn(message, stacklevel=3)

    async def run(self) -> bool:
        try:
            with enable_grad():
                outputs = _as_tuple(await self.call(*self.inputs))
                # An output marked non-differentiable is skipped, unless none is differentiable at all.
                floats = [at for at, each in enumerate(outputs) if _is_float(each)]
                self.compared = [at for at in floats if outputs[at].requires_grad] or floats
                numerical = await self._by_columns(outputs, self._difference)
                if self.checks_backward:
                    analytical = await self._by_rows(outputs)
                    self._compare("backward", numerical, analytical)
                    self._compare_repeat(analytical, await self._by_rows(outputs))
                if self.checks_forward:
                    self._compare("forward mode", numerical, await self._by_columns(outputs, self._tangents))
                if self.checks_backward and self.checks_undefined:
                    await self._check_undefined(outputs)
        except GradcheckError:
            if self.raises:
                raise
            return False
        return True

    def _zeros(self, outputs: Sequence[Tensor]) -> Jacobians:
        pairs = [(output, position) for output in self.compared for position in self.checked]
        return {(out, at): np.zeros((outputs[out].numel(), self.inputs[at].numel())) for out, at in pairs}

    async def _by_columns(
        self, outputs: Sequence[Tensor], column: Callable[[int, tuple[int, ...]], Awaitable[list[Array]]]
    ) -> Jacobians:
        jacobians = self._zeros(outputs)
        for position in self.checked:
            for element, index in enumerate(np.ndindex(*self.inputs[position].shape)):
                for output, values in zip(self.compared, await column(position, index)):
                    jacobians[output, position][:, element] = values
        return jacobians

    async def _difference(self, position: int, index: tuple[int, ...]) -> list[Array]:
        # The input itself is nudged, uncounted, since the function may reach it other than by its arguments.
        data, sides = self.inputs[position]._data, []
        if any(step == 0 and size > 1 for step, size in zip(data.strides, data.shape)):
            raise RuntimeError(f"gradcheck: input {position} is expanded, so one element cannot move; .clone() it")
        original, device = data[index].item(), self.inputs[position].device
        try:
            for step in (self.eps, -self.eps):
                with current(device):
                    data[index] = original + step
                outputs = _as_tuple(await self.call(*self.inputs))
                sides.append([_flat(outputs[output]) for output in self.compared])
        finally:
            with current(device):
                data[index] = original
        with np.errstate(all="ignore"):
            return [(above - below) / (2 * self.eps) for above, below in zip(*sides)]

    async def _tangents(self, position: int, index: tuple[int, ...]) -> list[Array]:
        direction = zeros_like(self.inputs[position])
        direction[index] = 1
        forward_ad = autograd.forward_ad
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(self.inputs[position].detach().clone(), direction)
            outputs = _as_tuple(await self.call(*(dual if x is self.inputs[position] else x for x in self.inputs)))
            tangents = [forward_ad.unpack_dual(outputs[output]).tangent for output in self.compared]
        return [0 if tangent is None else _flat(tangent) for tangent in tangents]

    async def _by_rows(self, outputs: Sequence[Tensor]) -> Jacobians:
        jacobians, wanted = self._zeros(outputs), [self.inputs[position] for position in self.checked]
        for output in self.compared:
            if not outputs[output].requires_grad:
                continue
            for element, index in enumerate(np.ndindex(*outputs[output].shape)):
                # Neither 1 nor positive, so that a backward which ignores its gradient is caught.
                probe = zeros_like(outputs[output])
                probe[index] = -2
                grads = await self.take_grad(outputs[output], wanted, probe, retain_graph=True, allow_unused=True)
                for position, found in zip(self.checked, grads):
                    jacobians[output, position][element] = 0 if found is None else _flat(found.to_dense()) / -2
        return jacobians

    def _compare(self, mode: str, numerical: Jacobians, analytical: Jacobians) -> None:
        for (output, position), expected in numerical.items():
            if not np.allclose(analytical[output, position], expected, self.rtol, self.atol):
                raise GradcheckError(
                    f"Jacobian mismatch for output {output} with respect to input {position} in {mode} (a row for "
                    f"each output element).\nfinite differences:\n{expected}\n{mode}:\n{analytical[output, position]}"
                )

    def _compare_repeat(self, first: Jacobians, second: Jacobians) -> None:
        for (output, position), expected in first.items():
            if not np.allclose(second[output, position], expected, 0, self.nondet_tol, equal_nan=True):
                raise GradcheckError(
                    f"backward is not reentrant: run twice, it gave different gradients of output {output} with "
                    f"respect to input {position}; if that is expected, raise nondet_tol from {self.nondet_tol}"
                )

    async def _check_undefined(self, outputs: Sequence[Tensor]) -> None:
        wanted = [self.inputs[position] for position in self.checked]
        undefined = autograd.functions.UndefinedGrad()
        roots = [undefined(outputs[output]) for output in self.compared if outputs[output].requires_grad]
        if not roots:
            return
        remedy = "make backward treat None as zeros, or pass check_undefined_grad=False"
        try:
            grads = await self.take_grad(roots, wanted, list(map(zeros_like, roots)), allow_unused=True)
        except (RuntimeError, TypeError, AttributeError) as error:
            raise GradcheckError(f"backward failed on undefined output gradients; {remedy}") from error
        if any(found is not None and _flat(found.to_dense()).any() for found in grads):
            raise GradcheckError(f"backward gave a nonzero gradient for undefined output gradients; {remedy}")


def _run_without_loop(coroutine: Coroutine[Any, Any, bool]) -> bool:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return bool(end.value)
    raise AssertionError("the blocking check suspended")


def gradcheck(func: Callable[..., Any], inputs: Tensor | Sequence[Any], **options: Unpack[_Options]) -> bool:
    """Compare the derivatives of `func(*inputs)` with finite differences, for float64 inputs that require grad.

    Args:
        eps: the step, 1e-6 by default.
        atol, rtol: the tolerances, 1e-5 and 1e-3.
        raise_exception: with False, a mismatch returns False and raises no `GradcheckError`.
        nondet_tol: by how much two runs of backward may differ; 0.
        check_undefined_grad: whether backward must cope with None gradients; True.
        check_forward_ad, check_backward_ad: which modes to check; False and True.

    PyTorch's other options are accepted and change nothing: the whole Jacobian is always checked.
    """

    async def call(*args: Any) -> Any:
        result = func(*args)
        if inspect.isawaitable(result):
            abandon(result)
            raise TypeError("gradcheck: the function is async; use `await gradcheck_async(...)`")
        return result

    async def take_grad(*args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
        return grad(*args, **kwargs)

    return _run_without_loop(_Check(call, take_grad, inputs, options).run())


async def gradcheck_async(
    func: Callable[..., Any], inputs: Tensor | Sequence[Any], **options: Unpack[_Options]
) -> bool:
    """`gradcheck` for a function that is async, or whose backward is."""

    async def call(*args: Any) -> Any:
        result = func(*args) if is_async(func) else await offload(func, *args)
        return await result if inspect.isawaitable(result) else result

    return await _Check(call, grad_async, inputs, options).run()


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """`gradcheck` on the backward pass of `func`, which checks second derivatives. It takes the same options."""
    arguments = _as_tuple(inputs)
    with enable_grad():
        example = _as_tuple(func(*arguments))
    checked, flowing = _requiring_grad(arguments), [at for at in _requiring_grad(example) if _is_float(example[at])]
    if grad_outputs is None:
        source = np.random.default_rng(0)  # its own, so that checking moves nobody's stream
        spacing = 2 if gen_non_contig_grad_outputs else 1
        grad_outputs = [
            tensor(source.uniform(-1, 1, (*each.shape, spacing)), dtype=each.dtype, device=each.device)[..., 0]
            .detach()
            .requires_grad_()
            for each in (example[at] for at in flowing)
        ]

    def first_order(*values: Any) -> tuple[Tensor, ...]:
        args = values[: len(arguments)]
        for position in checked:
            args[position].requires_grad_()  # forward mode passes copies
        outputs = _as_tuple(func(*args))
        roots, wanted = [outputs[at] for at in flowing], [args[at] for at in checked]
        return grad(roots, wanted, values[len(arguments) :], create_graph=True, materialize_grads=True)

    options |= {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
    return gradcheck(first_order, (*arguments, *_as_tuple(grad_outputs)), **options)
