"""`out=`, for every public function that has it: the result is computed as usual, then written in place."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from aiograd._graph.base import TensorBase, requires_grad, submit
from aiograd._ops.copies import overwrite
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.inplace import check_writable, update
from aiograd._tensor.history import take_memory
from aiograd._values.devices import CPU
from aiograd._values.dtypes import can_cast
from aiograd._values.interpreters import Write
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from typing import ParamSpec, Protocol, overload

    from aiograd._tensor import Tensor

    P = ParamSpec("P")
    R = TypeVar("R", covariant=True)

    class TakesOut(Protocol[P, R]):
        """No keyword can be added to a `ParamSpec`, so the other arguments are checked only without `out`."""

        __name__: str

        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(self, *args: Any, out: Tensor | Sequence[Tensor] | None, **kwargs: Any) -> R: ...


F = TypeVar("F", bound=Callable[..., Any])
# What the dtype of `out` may be. "casts": any of the result's kind or a higher one. "same": only the result's.
# "decides": it is the default of `dtype=`. "factory": also, its device is the default of `device=`.
DTypeRule: TypeAlias = Literal["casts", "same", "decides", "factory"]


class PlusOut:
    """The link from a public function to the one without `out`, which works out the signature only when asked."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.__wrapped__)
        out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
        return signature.replace(parameters=sorted([*signature.parameters.values(), out], key=lambda each: each.kind))


def taking_out(function: Callable[P, R], rule: DTypeRule = "casts") -> TakesOut[P, R]:
    """The function with `out=`. Bind it to its own name in the calling module, where pickle will look for it."""
    return _with_out(function, rule)  # type: ignore[no-any-return]


def overloads_taking_out(function: F, rule: DTypeRule = "casts") -> F:
    """`taking_out` for a function with overloads, which a `ParamSpec` would lose. Its last one has to allow `out`."""
    return _with_out(function, rule)  # type: ignore[no-any-return]


def _with_out(function: Callable[..., Any], rule: DTypeRule) -> Any:
    def public(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is None:
            return function(*args, **kwargs) if kwargs else function(*args)
        op = f"{public.__module__}.{public.__name__}".removeprefix("aiograd.")
        return _compute_into(op, out, rule, function, args, kwargs)

    public.__module__ = sys._getframe(2).f_globals["__name__"]
    public.__name__ = public.__qualname__ = function.__name__
    public.__doc__, public.__annotations__ = function.__doc__, function.__annotations__
    public.__wrapped__ = PlusOut(function)  # type: ignore[attr-defined]
    return public


def _compute_into(
    op: str, out: Any, rule: DTypeRule, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    several = isinstance(out, tuple | list)
    for target in out if several else (out,):
        data_of(target, op, "out")
        _refuse_gradient(op, target, "out")
    if not several and rule in ("decides", "factory"):
        defaults = {"dtype": out.dtype, "device": out.device} if rule == "factory" else {"dtype": out.dtype}
        kwargs |= {name: value for name, value in defaults.items() if kwargs.get(name) is None}
    becomes_leaf = rule == "factory" and kwargs.pop("requires_grad", False)
    if becomes_leaf and not several and not out.is_floating_point():
        raise RuntimeError(f"{op}: only floating point tensors can require grad, and out is {out.dtype}")

    def from_itself(old: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **{name: old if value is out else value for name, value in kwargs.items()})
        return _pairs(op, out, result, rule)[0][1]

    if any([each is out for each in (*args, *kwargs.values())]) and not several and out.numel():
        update(op, out, from_itself, *args, **kwargs)  # so that no other write falls between the reading and this one
    else:
        for target, values in _pairs(op, out, result := function(*args, **kwargs), rule):
            if target._data.shape != values._data.shape:
                submit(Write(f"{op}'s resizing of out", (target,), take_memory, target.new_zeros(values.shape), True))
            overwrite(op, target, values)
        if several:
            return getattr(result, "_make", tuple)(out)
    return out.requires_grad_() if becomes_leaf else out


def _pairs(op: str, out: Any, result: Any, rule: DTypeRule) -> list[tuple[Tensor, Tensor]]:
    """Each target with its values. All are checked here, so that a refusal leaves none written."""
    is_one = isinstance(result, TensorBase)
    if is_one != isinstance(out, TensorBase) or (not is_one and len(out) != len(result)):
        wanted = "one Tensor" if is_one else f"a tuple of {len(result)} Tensors"
        given = "one" if isinstance(out, TensorBase) else f"a sequence of {len(out)}"
        raise TypeError(f"{op}: out must be {wanted}, got {given}")
    pairs = [(out, result)] if is_one else [*zip(out, result)]
    for target, values in pairs:
        _refuse_gradient(op, values, "an argument")
        _check_fits(op, target, values, rule == "casts" and (is_one or values.is_floating_point()))
    return pairs


def _refuse_gradient(op: str, tensor: Tensor, subject: str) -> None:
    if current_mode().records and requires_grad(tensor):
        raise RuntimeError(
            f"{op}: out= does not support automatic differentiation, and {subject} requires grad; "
            "leave it out, or use no_grad()"
        )


def _check_fits(op: str, target: Tensor, result: Tensor, casts: bool) -> None:
    if not (can_cast(result.dtype, target.dtype) if casts else result.dtype == target.dtype):
        raise RuntimeError(
            f"{op}: the result has dtype {result.dtype}, which cannot be cast to the dtype of out, {target.dtype}; "
            f"pass an out of {result.dtype}"
        )
    if target._device is not result._device and (result.ndim or result._device is not CPU):
        raise RuntimeError(f"{op}: the result is on {result._device} and out on {target._device}; move one with .to()")
    if target._data.shape != result._data.shape and target._data.size:
        raise RuntimeError(
            f"{op}: the result has shape {result._data.shape} and out has {target._data.shape}; "
            "pass an out of that shape, or one without elements, which is resized"
        )
    check_writable(op, target, False)
