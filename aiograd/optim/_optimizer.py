"""What all optimizers share: parameter groups, state dicts and the two ways to step."""

from __future__ import annotations

import copy
import inspect
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

from aiograd._atomic import LOCK, publish
from aiograd._graph.base import alias, own_memory
from aiograd._graph.hooks import RemovableHandle
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.inplace import check_writable
from aiograd._ops.factories import tensor
from aiograd._tensor import Tensor
from aiograd._tensor.arguments import check_awaited
from aiograd._tensor.grads import clear_grads
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import uninterrupted
from aiograd._values.routines import is_async
from aiograd.autograd.grad_mode import enable_grad
from aiograd.optim._fused import Factors, State
from aiograd.optim._hooks import StepHooks, calling_hooks
from aiograd.optim._pieces import in_pieces
from aiograd.optim._state import SCALARS, scalar_dtype, state_device, working_dtype
from aiograd.optim._step import AwaitedStep, step_in_place
from aiograd.optim._update import Group, Guard, Update

T = TypeVar("T")
Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Grads: TypeAlias = Iterable[Tensor | None] | Mapping[Tensor, Tensor | None]


class Optimizer:
    """The base of all optimizers. One of your own overrides `step`, and can be run with `aiograd.offload`.

    Args:
        params: tensors, (name, tensor) pairs, or groups: dicts with "params" and settings that replace the defaults.
        defaults: the settings of a group that does not give its own.
    """

    _numpy_calls: ClassVar[int] = 1  # about how many `_update` makes, which decides whether a step leaves the loop
    _state_names: ClassVar[frozenset[str]] = frozenset()  # the entries of a parameter's state that `_update` reads
    _product_name: ClassVar[str | None] = None  # of a scalar among those that `_next_product` carries on
    _why_alone: ClassVar[str | None] = None  # why it cannot be part of a transaction, if it is built in
    _steps_landed = 0
    _step_hooks: StepHooks | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("step", "step_async"):
            method = inspect.getattr_static(cls, name)
            # A plain def that stands for `step_async` returns before its step is made.
            is_whole = inspect.isfunction(method) if name == "step" else inspect.iscoroutinefunction(method)
            if is_whole and (hooked := calling_hooks(method)) is not method:
                setattr(cls, name, hooked)

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        self._check_settings(defaults)
        if isinstance(params, Tensor):
            raise TypeError(f"{self._name}: params must be an iterable of tensors, got one Tensor; put it in a list")
        given: list[Any] = self._in_order(params)
        if not given:
            raise ValueError(f"{self._name}: the list of parameters is empty; a generator may have been used up")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _in_order(self, params: Iterable[T]) -> list[T]:
        if isinstance(params, set | frozenset):
            raise TypeError(f"{self._name}: a set has no fixed order, which a state dict needs; pass a list")
        return list(params)

    def _check_settings(self, group: Group) -> None:
        """Raise ValueError for settings that the algorithm cannot work with."""

    def _factors(self, step: float, group: Group) -> Factors:
        """All that `_update` needs of the settings, for the step with that number.

        Read each through `float`: it may be a Tensor, or a NumPy float64 that would widen the parameter.
        """
        return {}

    def _next_product(self, product: float, step: float, group: Group) -> float:
        """From 1 before the first step. `_factors` finds the result in its group, under `_product_name`."""
        return product

    def _update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        """The new parameter and the state entries that change. Elementwise, and it writes to no argument."""
        raise NotImplementedError(f"{self._name} has no update rule; override step(), or use SGD, Adam or RMSprop")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Optimize further parameters, with settings of their own."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f"{self._name}: a group must be a dict with the key 'params', got {param_group!r}")
        given = param_group["params"]
        names: dict[Tensor, str | None] = {}
        known = self._groups_by_parameter()
        for item in [given] if isinstance(given, Tensor) else self._in_order(given):
            name, parameter = item if isinstance(item, tuple) else (None, item)
            shape = data_of(parameter, self._name, "each parameter").shape
            if not (parameter.is_leaf or parameter.retains_grad):
                raise ValueError(
                    f"{self._name}: the tensor of shape {shape} is not a leaf, so it gets no .grad; "
                    "optimize what it was computed from, or its .detach().requires_grad_()"
                )
            if parameter in known:
                raise ValueError(f"{self._name}: a parameter of shape {shape} is in two groups; leave it in one")
            if parameter in names:
                warnings.warn(
                    f"{self._name}: a parameter of shape {shape} is listed twice, and kept once", stacklevel=3
                )
            names.setdefault(parameter, name)
        group = {**param_group, "params": list(names)}
        if any(names.values()):
            group["param_names"] = list(names.values())
        group |= {key: value for key, value in self.defaults.items() if key not in group}
        self._check_settings(group)
        param_group.update(group)  # the caller's own dict, so that changing it later has effect
        self.param_groups.append(param_group)

    def _groups_by_parameter(self) -> dict[Tensor, Group]:
        return {parameter: group for group in self.param_groups for parameter in group["params"]}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every `.grad`. Do not call it after `step_async`: it would discard other tasks' gradients."""
        clear_grads(self._groups_by_parameter(), set_to_none)

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return `(args, kwargs)` to use instead.

        `args` starts with the optimizer. Hooks run in the task that steps, and an awaited step awaits async ones.
        In a transaction they run as the block ends, and find the gradients that it has gathered in `.grad`.
        """
        return self._own_hooks().before.add(hook, f"{self._name}.register_step_pre_hook")

    def register_step_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step that was applied. An error in it does not undo that."""
        return self._own_hooks().after.add(hook, f"{self._name}.register_step_post_hook")

    def _own_hooks(self) -> StepHooks:
        return vars(self).setdefault("_step_hooks", StepHooks())  # type: ignore[no-any-return]

    def _check_gradient(self, op: str, grad: Array) -> None:
        """Raise for a dense gradient if the algorithm takes none."""

    def _steps_on_rows(self, op: str, group: Group) -> bool:
        raise RuntimeError(
            f"{op}: {self._name} needs dense gradients, and got a sparse one; "
            "give that table to SparseAdam, Adagrad or SGD, or make it with sparse=False"
        )

    def _rule(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        dtype = parameter.dtype
        converts = dtype.itemsize == 2 or any([array.dtype is not dtype for array in (grad, *state.values())])
        return in_pieces(self._converted_update if converts else self._update, parameter, grad, state, factors)

    def _converted_update(self, parameter: Array, grad: Array, state: State, factors: Factors) -> tuple[Array, State]:
        """`_update` in the working dtype, which `Module.to` may have changed since the state was made."""
        dtype = working_dtype(parameter.dtype)
        state = {name: array.astype(dtype, copy=False) for name, array in state.items()}
        new, state = self._update(parameter.astype(dtype, copy=False), grad.astype(dtype, copy=False), state, factors)
        return new.astype(parameter.dtype, copy=False), state

    @calling_hooks
    def step(self, closure: Callable[[], T] | None = None) -> T | None:
        """Apply each `.grad`, in place and to all parameters or none. Calls `closure` first, and returns its result."""
        if is_async(closure):
            raise TypeError(f"{self._name}.step: the closure is an async def; await it first, then call step()")
        if closure is not None and not callable(closure):
            raise TypeError(
                f"{self._name}.step: closure must be a function, got a {type(closure).__name__}; step() applies each "
                ".grad, so for other gradients use `await optimizer.step_async(grads)`"
            )
        with enable_grad():
            loss = None if closure is None else closure()
        for parameter in self._groups_by_parameter():
            if parameter.grad is not None:
                check_writable(f"{self._name}.step", parameter, records=False)
        step_in_place(Update(f"{self._name}.step", [self], Guard(), in_place=True))
        return loss

    @calling_hooks
    async def step_async(
        self,
        grads: Grads | None = None,
        priority: float = 0,
        *,
        max_norm: float | None = None,
        error_if_nonfinite: bool = False,
    ) -> None:
        """Step without holding the loop or disturbing passes in flight. If it raises, nothing has been applied.

        Parameters get new memory, so graphs already built keep the weights that their forward pass used.

        Args:
            grads: a gradient or None for each parameter, in order, or a dict of them by parameter. By default the
                step takes each `.grad`, leaving None, and adds it back if it is cancelled or fails.
            priority: among waiting steps and passes, higher goes first.
            max_norm: apply the gradients scaled down to this joint norm. They themselves stay as they are.
            error_if_nonfinite: raise `NonFiniteError` if that norm is NaN or infinite.
        """
        if type(self).step is not Optimizer.step and type(self).step_async is Optimizer.step_async:
            raise NotImplementedError(
                f"{self._name} has a step() of its own, which step_async would leave out; "
                "use `await aiograd.offload(optimizer.step)`, or override step_async too"
            )
        op = f"{self._name}.step_async"
        update = Update(op, [self], Guard(check_max_norm(op, max_norm), bool(error_if_nonfinite)))
        await AwaitedStep(update, priority).apply(None if grads is None else self._by_parameter(grads, update.owners))

    def _by_parameter(self, grads: Grads, parameters: Collection[Tensor]) -> dict[Tensor, Tensor]:
        op = f"{self._name}.step_async"
        check_awaited(op, "grads", grads)
        if isinstance(grads, Tensor) or not isinstance(grads, Iterable):
            raise TypeError(f"{op}: grads must be a sequence or a dict of gradients, got a {type(grads).__name__}")
        if isinstance(grads, Mapping):
            given: dict[Any, Tensor | None] = dict(grads)
        else:
            listed = list(grads)
            if len(listed) != len(parameters):
                raise ValueError(
                    f"{op}: got {len(listed)} gradients for {len(parameters)} parameters; "
                    "give one for each, in order, with None for those to skip"
                )
            given = dict(zip(parameters, listed))
        for parameter, grad in given.items():
            if parameter not in parameters:
                found = f"a tensor of shape {tuple(parameter.shape)}" if isinstance(parameter, Tensor) else parameter
                raise ValueError(f"{op}: the key {found!r} is not one of the parameters; key the dict by the tensors")
            if grad is None:
                continue
            data_of(grad, op, "each gradient")
            if grad.device is not parameter.device:
                raise RuntimeError(
                    f"{op}: a gradient is on {grad.device} and its parameter on {parameter.device}; move it with .to()"
                )
        return {parameter: grad for parameter, grad in given.items() if grad is not None}

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with parameters numbered in order. Later steps do not change it."""
        with LOCK:
            saved = self._live_state_dict()
            # A step writes rows in place unless it finds that another tensor is on the same memory.
            for entries in saved["state"].values():
                for name, each in entries.items():
                    if type(each) is Tensor and each.ndim:
                        entries[name] = alias(each, None, own_memory(each))  # as current as the step count
        return saved

    def _live_state_dict(self) -> dict[str, Any]:
        with LOCK:
            numbers = {parameter: number for number, parameter in enumerate(self._groups_by_parameter())}
            state = {number: dict(self.state[each]) for each, number in numbers.items() if each in self.state}
            groups = [{**group, "params": [numbers[each] for each in group["params"]]} for group in self.param_groups]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a copy of what `state_dict` gave, here or in PyTorch. If it does not fit, nothing changes."""
        op = f"{self._name}.load_state_dict"
        check_awaited(op, "state_dict", state_dict)
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise KeyError(f"{op}: expected the keys 'state' and 'param_groups'; pass an optimizer's state_dict()")
        saved: Sequence[Group] = state_dict["param_groups"]
        sizes, own_sizes = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if sizes != own_sizes:
            raise ValueError(
                f"{op}: the saved groups have {sizes} parameters, and this optimizer's have {own_sizes}; "
                "build it with the same groups"
            )
        with uninterrupted():
            groups = [self._loaded_group(op, own, theirs) for own, theirs in zip(self.param_groups, saved)]
            parameters = dict(zip((key for group in saved for key in group["params"]), self._groups_by_parameter()))
            state = {}
            for key, entries in state_dict["state"].items():
                if key not in parameters:
                    raise ValueError(f"{op}: there is state for parameter {key!r}, which no saved group lists")
                state[parameters[key]] = self._loaded_state(f"{op}: parameter {key}", parameters[key], entries)
            # The same dicts with new contents, because steps that wait for their turn refer to them.
            dropped = [(own, key) for own, new in zip(self.param_groups, groups) for key in own.keys() - new.keys()]
            actions = [(own.update, new) for own, new in zip(self.param_groups, groups)]
            with LOCK:
                removals = [(operator.delitem, *entry) for entry in dropped]
                publish([*actions, *removals, (self.state.clear,), (self.state.update, state)])

    def _loaded_group(self, op: str, own: Group, saved: Group) -> Group:
        if missing := self.defaults.keys() - saved.keys() - {"maximize", "decoupled_weight_decay", "fused"}:
            raise ValueError(
                f"{op}: the saved groups lack {sorted(missing)}; load them into the same kind of optimizer"
            )
        kept = {key: own[key] for key in own.keys() & {*self.defaults, "param_names"}}
        group = {**kept, **copy.deepcopy(dict(saved)), "params": own["params"]}
        group |= {"fused": True} if own.get("fused") else {}  # how to compute is this optimizer's own choice
        self._check_settings(group)
        return group

    def _loaded_state(self, subject: str, parameter: Tensor, entries: Mapping[str, Any]) -> dict[str, Any]:
        state = {}
        for name, value in entries.items():
            if name not in self._state_names or value is None:
                state[name] = _copied(value, None if name == "step" else parameter)
                continue
            dtype = scalar_dtype(name) if name in SCALARS else working_dtype(parameter.dtype)
            loaded = tensor(value, dtype=dtype, device=state_device(parameter, name))
            expected = () if name in SCALARS else tuple(parameter.shape)
            if loaded.shape != expected:
                raise ValueError(
                    f"{subject} needs {name!r} of shape {expected}, got {tuple(loaded.shape)}; "
                    "build the optimizer on the same parameters, in the same order"
                )
            state[name] = loaded
        return state

    def __getstate__(self) -> Any:
        """Pickles and copies leave out the hooks."""
        state: Any = super().__getstate__()
        if self._step_hooks is None:
            return state
        attributes = {name: value for name, value in vars(self).items() if name != "_step_hooks"}
        return (attributes, state[1]) if isinstance(state, tuple) else attributes

    def __repr__(self) -> str:
        lines = [f"{self._name}("]
        for group in self.param_groups:
            settings = (f"{key}={value!r}" for key, value in group.items() if key not in ("params", "param_names"))
            lines.append(f"  {len(group['params'])} parameters: {', '.join(settings)}")
        return "\n".join([*lines, ")"])


def check_max_norm(op: str, max_norm: float | None) -> float | None:
    if max_norm is not None and (isinstance(max_norm, bool | str) or not max_norm >= 0):
        raise ValueError(f"{op}: max_norm must be a number of 0 or more, or None; got {max_norm!r}")
    return None if max_norm is None else float(max_norm)


def _copied(value: Any, like: Tensor | None) -> Any:
    """A copy of some state of a user's own optimizer, with its tensors on `like`'s device and floats in its dtype."""
    if type(value) in (list, tuple):
        return type(value)(_copied(item, like) for item in value)
    if type(value) is dict:
        return {key: _copied(item, like) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    like = value if like is None else like
    return value.detach().to(like.device, like.dtype if value.is_floating_point() else value.dtype, copy=True)
