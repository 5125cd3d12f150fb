"""`ParametrizationList`: the originals of one tensor, and the modules that compute it from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from aiograd._atomic import LOCK, Seen, keep_trying
from aiograd._ops.core.arguments import data_of
from aiograd._tensor import Tensor
from aiograd._values.interrupt import uninterrupted
from aiograd._values.mode import changed_mode
from aiograd.nn._containers import ModuleList
from aiograd.nn._module import Module
from aiograd.nn.parameter import Parameter
from aiograd.nn.utils._cache import forget

T = TypeVar("T")


def rewrite(tensors: Sequence[Tensor], compute: Callable[..., T], commit: Callable[[T], object]) -> None:
    """Compute from copies of the tensors, and commit under the lock. If a step has landed meanwhile, start again."""
    read: list[Seen] = []
    results: list[T] = []

    def from_copies() -> None:
        with LOCK:
            read[:] = map(Seen.now, tensors)
        with changed_mode(grad=False, inference=False):
            results[:] = [compute(*(each.clone() for each in tensors))]

    def try_commit() -> bool:
        with uninterrupted(), LOCK:
            if is_current := all(map(Seen.is_current, read)):
                commit(results.pop())
            return is_current

    keep_trying(try_commit, from_copies)


def set_values(tensor: Tensor, values: Tensor) -> None:
    """The tensor stays the same object, so optimizers go on training it."""
    if values.shape != tensor.shape:
        tensor.grad = None
    tensor.data = values


def leaf_like(replaced: Sequence[Tensor], values: Tensor) -> Tensor:
    """A parameter for parameters and a buffer for buffers, frozen if they all are."""
    trains = values.is_floating_point() and any(each.requires_grad for each in replaced)
    return Parameter(values, trains) if isinstance(replaced[0], Parameter) else values.requires_grad_(trains)


def check_keeps_form(parametrization: Module, method: str, result: object, like: Tensor) -> None:
    culprit = f"register_parametrization: {type(parametrization).__name__}.{method}"
    if not isinstance(result, Tensor):
        raise ValueError(f"{culprit} must return a Tensor, got {type(result).__name__}")
    if (result.shape, result.dtype) != (like.shape, like.dtype):
        raise ValueError(
            f"{culprit} gives {result.dtype} of shape {tuple(result.shape)} for a tensor that is {like.dtype} "
            f"of shape {tuple(like.shape)}; if that is meant, pass unsafe=True"
        )


def inverse_if_any(parametrization: Module, value: Any) -> Any:
    """On registration, one that has no inverse takes the value as it is."""
    try:
        return parametrization.right_inverse(value) if hasattr(parametrization, "right_inverse") else value
    except NotImplementedError:
        return value


def _as_originals(op: str, inverse: Any) -> list[Tensor]:
    """On memory of their own, or a step on one would change another, or the caller's tensor."""
    parts = list(inverse) if isinstance(inverse, Sequence) else [inverse]
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        found = [type(part).__name__ for part in parts]
        raise ValueError(f"{op}: right_inverse must return a Tensor, or a tuple or list of them; got {found}")
    return [part.detach().clone() for part in parts]


def _check_dtype(op: str, original: Tensor, values: Tensor) -> None:
    if values.dtype != original.dtype:
        raise ValueError(f"{op}: an original of {original.dtype} cannot take {values.dtype}; convert with .to(dtype)")


class ParametrizationList(ModuleList):
    """The parametrizations of one tensor, in the order that they apply. `register_parametrization` makes it.

    It holds `original`, or `original0`, `original1` and so on if the first `right_inverse` gives several tensors.
    """

    def __init__(
        self,
        modules: Iterable[Module],
        original: Tensor,
        unsafe: bool = False,
        *,
        _attach: Callable[[ParametrizationList], object] | None = None,  # as one with the change of `original`
    ) -> None:
        super().__init__(modules)
        if not len(self):
            raise ValueError("ParametrizationList: the list of modules is empty; pass at least one")
        data_of(original, "ParametrizationList", "original")
        self.unsafe = unsafe

        def commit(new: list[Tensor] | None) -> None:
            if self.is_tensor:
                self._hold("original", original)
                if new is not None:
                    set_values(original, new[0])
            if _attach is not None:
                _attach(self)

        rewrite([original], lambda value: self._adopt(original, value), commit)

    def _adopt(self, original: Tensor, value: Tensor) -> list[Tensor] | None:
        """The values of the originals, or None if `original` has them already. `value` is a copy of it."""
        op, version = "register_parametrization", value._version
        inverse: Any = value
        for module in reversed(list(self)):
            inverse = inverse_if_any(module, inverse)
        is_unchanged = inverse is value and value._version == version
        new = _as_originals(op, inverse)
        self.is_tensor, self.ntensors = isinstance(inverse, Tensor), len(new)
        if self.is_tensor:
            _check_dtype(op, original, new[0])
        if not self.unsafe:
            check_keeps_form(self[-1], "forward", self._applied(*(each.clone() for each in new)), original)
        if not self.is_tensor:
            for name, values in zip(self._names(), new):
                self._hold(name, leaf_like([original], values))
        return None if is_unchanged else new

    def _hold(self, name: str, tensor: Tensor) -> None:
        if isinstance(tensor, Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)

    def _holding(self, items: dict[str, Module]) -> Any:
        return ModuleList(items.values())

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{number}" for number in range(self.ntensors)]

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names()]

    def _applied(self, *originals: Tensor) -> Tensor:
        first, *others = self
        value: Tensor = first(*originals)
        for module in others:
            value = module(value)
        return value

    def forward(self) -> Tensor:
        """The parametrized tensor."""
        return self._applied(*self._originals())

    def right_inverse(self, value: Tensor) -> None:
        """Set the originals, all or none, so that the parametrized tensor becomes `value`."""
        op = "assigning a parametrized tensor"
        data_of(value, op, "the value")
        with changed_mode(grad=False, inference=False):
            for module in reversed(list(self)):
                if not hasattr(module, "right_inverse"):
                    raise RuntimeError(f"{op}: {type(module).__name__} has no right_inverse method; define one")
                value = module.right_inverse(value)
            originals, new = self._originals(), _as_originals(op, value)
        if len(new) != len(originals):
            raise ValueError(f"{op}: right_inverse must return {len(originals)} tensors as at first, got {len(new)}")
        for original, values in zip(originals, new):
            _check_dtype(op, original, values)
        new = [values.to(original.device) for original, values in zip(originals, new)]
        with uninterrupted(), LOCK:
            for original, values in zip(originals, new):
                set_values(original, values)
        forget(self)
