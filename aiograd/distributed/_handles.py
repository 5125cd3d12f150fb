"""The user's handles on a module that lives on a worker, and on its optimizers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from distributed import Client

from aiograd import Tensor, nn, offload
from aiograd._tensor.arguments import check_awaited
from aiograd.autograd._transaction import run_to_end
from aiograd.distributed._call import call
from aiograd.distributed._host import Usage
from aiograd.distributed._link import Lease, Link
from aiograd.distributed._pickling import dumps, loads
from aiograd.distributed._placement import find_workers, place

DEFAULT_EXPIRY = 300.0


async def remote(
    module: nn.Module, client: Client, *, worker: str | None = None, expiry: float = DEFAULT_EXPIRY
) -> RemoteModule:
    """Put a copy of `module` on a Dask worker. It lives until it is closed or collected, or `client` leaves.

    Args:
        worker: the worker's address. By default it is the one with the fewest actors.
        expiry: the seconds for which the worker keeps the graphs and staged gradients of a caller that is silent.
    """
    check_module("remote", module)
    check_expiry("remote", expiry)
    workers, name = await find_workers("remote", client, None if worker is None else [worker]), type(module).__name__
    pickled = await offload(dumps, module, f"remote: the {name}")
    link = await place(client, workers, name, expiry)
    link.pinned.update(pickled.pinned)  # the remote modules that this one calls
    try:
        await link.work("load", pickled.data)
    except BaseException:
        link.close()
        raise
    return RemoteModule(link)


def check_expiry(op: str, expiry: object) -> None:
    if isinstance(expiry, bool) or not isinstance(expiry, int | float) or not 0 < expiry < math.inf:
        raise ValueError(f"{op}: expiry must be a positive, finite number of seconds, got {expiry!r}")


def check_module(op: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{op}: expected an nn.Module, got {module!r}; pass an instance of a subclass of it")


class _Handle:
    """The caller's side of an object that lives on a worker."""

    _link: Link
    _optimizer_id: str | None = None
    _instead: ClassVar[dict[str, str]] = {}  # for members of the local object, what to use on a handle

    @property
    def worker(self) -> str:
        """The worker's address."""
        return self._link.locator.worker

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._link.locator}>"

    if not TYPE_CHECKING:  # so that type checkers still report a name that does not exist

        def __getattr__(self, name: str) -> NoReturn:
            remedy = self._instead.get(name, f"`await handle.run(lambda it: it.{name})` to read the remote object's")
            message = f"{type(self).__name__} is a handle on a worker's object, and has no {name!r}; use {remedy}"
            raise AttributeError(message, name=name, obj=self)

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError(f"deepcopy: a copy of {self!r} would share its state; use state_dict() and `remote` instead")

    async def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function(it, *args, **kwargs)`, a def or async def, on the worker under `no_grad`, and get its result.

        Arguments and result are copied. No gradient flows through this call.
        """
        if not callable(function):
            raise TypeError(f"run: expected a function, got {function!r}; it is given the remote object first")
        pickled = await offload(dumps, (function, args, kwargs), "run: the function and its arguments")
        self._link.pinned.update(pickled.pinned)  # the function may store them in the module
        return await offload(loads, await self._link.work("run", self._optimizer_id, pickled.data))

    async def _change(self, function: Callable[..., Any], *args: Any) -> Any:
        """`run`, to its end: after a cancel half way, the caller could not know whether the change was made."""
        return await run_to_end(self.run(function, *args))

    async def state_dict(self) -> dict[str, Any]:
        """A copy of the remote `state_dict()`."""
        return await self.run(methodcaller("state_dict"))  # type: ignore[no-any-return]

    async def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the parameters' `.grad` on the worker."""
        await self._change(methodcaller("zero_grad", set_to_none))


class RemoteModule(_Handle):
    """What `remote` returns. It can be pickled, so other remote modules may hold it and call it."""

    _instead: ClassVar[dict[str, str]] = dict.fromkeys(
        ["parameters", "named_parameters"],
        "`await handle.optimizer(optim.SGD, lr=...)` to train it, or `await handle.state_dict()` for its weights",
    ) | {"forward": "`await handle(...)`"}

    def __init__(self, link: Link) -> None:
        self._link = link

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module. Gradients flow through every tensor in the arguments and the result, however nested."""
        return await call(self._link, args, kwargs)

    async def grads(self) -> dict[str, Tensor | None]:
        """A copy of each parameter's `.grad`, by name."""
        return await self.run(_grads)  # type: ignore[no-any-return]

    async def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """`load_state_dict` on the worker. If any of it does not fit, nothing changes."""
        check_awaited("RemoteModule.load_state_dict", "state_dict", state_dict)
        return await self._change(methodcaller("load_state_dict", state_dict, strict))

    async def train(self, mode: bool = True) -> Self:
        """`train(mode)` on the worker. Remote modules that this one calls keep their own mode."""
        await self._change(_train, mode)
        return self

    async def eval(self) -> Self:
        """`train(False)`."""
        return await self.train(False)

    async def optimizer(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> RemoteOptimizer:
        """Make `factory(module.parameters(), *args, **kwargs)` on the worker, as in `optimizer(optim.SGD, lr=0.1)`."""
        if not callable(factory):
            raise TypeError(f"optimizer: expected a class such as optim.SGD, got a {type(factory).__name__}")
        pickled, lease = dumps((factory, args, kwargs), "optimizer: the arguments"), Lease(self._link)
        await self._link.make(lease, "make_optimizer", pickled.data)
        return RemoteOptimizer(lease)

    async def usage(self) -> Usage:
        """How many calls, graphs, uncommitted passes and optimizers the worker holds for this module."""
        return await self._link.ask("usage")  # type: ignore[no-any-return]

    async def close(self) -> None:
        """Stop the module's running calls and free it, with its graphs and optimizers. Closing twice is harmless."""
        try:
            await run_to_end(self._link.tell("close"))
        finally:
            self._link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class RemoteOptimizer(_Handle):
    """What `RemoteModule.optimizer` returns. The worker keeps the optimizer until this is collected."""

    _instead: ClassVar[dict[str, str]] = {
        "step": "`await handle.step_async()`",
        "param_groups": "`await handle.configure(lr=...)` to change settings, or `await handle.state_dict()`",
    }

    def __init__(self, lease: Lease) -> None:
        self._lease, self._link, self._optimizer_id = lease, lease.link, lease.id

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled; save `await optimizer.state_dict()` instead")

    async def step_async(self) -> None:
        """`step_async()` on the worker: apply the committed gradients and clear them."""
        await self._change(_step)

    async def configure(self, **settings: Any) -> None:
        """Change settings such as `lr` in every parameter group."""
        await self._change(_configure, settings)

    async def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """`load_state_dict` on the worker."""
        check_awaited("RemoteOptimizer.load_state_dict", "state_dict", state_dict)
        await self._change(methodcaller("load_state_dict", state_dict))


def _grads(module: nn.Module) -> dict[str, Tensor | None]:
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def _train(module: nn.Module, mode: bool) -> None:
    module.train(mode)  # which returns the module, and that is not to be sent back


async def _step(optimizer: Any) -> None:
    await optimizer.step_async()


def _configure(optimizer: Any, settings: dict[str, Any]) -> None:
    if unknown := settings.keys() - optimizer.defaults.keys():
        known = sorted(optimizer.defaults)
        raise ValueError(f"configure: {type(optimizer).__name__} has no {sorted(unknown)}; choose among {known}")
    for group in optimizer.param_groups:
        optimizer._check_settings(group | settings)
    for group in optimizer.param_groups:
        group.update(settings)
