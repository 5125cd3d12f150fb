"""The Dask actor that holds one module on a worker, with its graphs, staged gradients and optimizers."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from aiograd import Tensor, no_grad, offload
from aiograd._tensor.values import same_values
from aiograd._values.mode import changed_mode
from aiograd.autograd import grad_async
from aiograd.autograd._transaction import Transaction, is_own_cancel
from aiograd.distributed._background import TICKS_PER_EXPIRY, Alarm, spawn
from aiograd.distributed._commit import Coordinator, Prepared
from aiograd.distributed._errors import closed_error
from aiograd.distributed._failure import Failure
from aiograd.distributed._pickling import dumps, loads
from aiograd.distributed._wire import Packed, Parcel, Reply, Request, from_message, pack, to_message, unpack


class Usage(NamedTuple):
    """What a worker holds for one module's callers."""

    calls: int  # running now
    graphs: int  # waiting for a backward pass
    transactions: int  # passes with gradients staged but not committed
    optimizers: int


class _Graph(NamedTuple):
    """What a forward call leaves on the worker for its backward."""

    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass
class _Staged:
    """The gradients of one of the caller's passes, until that commits or aborts."""

    transaction: Transaction = field(default_factory=Transaction)
    passes: int = 0  # that have finished


class Host:
    """Every method runs on the worker's loop. All that it keeps for a caller is named by the id of a lease."""

    def __init__(self, name: str, expiry: float) -> None:
        self._name, self._expiry = name, expiry
        self._module: Any = None
        self._is_closed = False
        self._calls: dict[str, asyncio.Task[Reply]] = {}
        self._graphs: dict[str, _Graph] = {}
        self._inputs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # that any graph may lead to, by id
        self._staged: dict[str, _Staged] = {}
        self._commits: dict[str, asyncio.Future[tuple[bool, Failure | None]]] = {}
        self._optimizers: dict[str, Any] = {}
        self._cancelled: set[str] = set()  # a cancel has a connection of its own, so it can overtake its call
        # In ticks and not in seconds, so that a stall of this worker is not held against its callers.
        self._ages: dict[str, int] = {}
        self._alarm = Alarm(self._tick, expiry / TICKS_PER_EXPIRY)

    async def serve(self, message: bytes | Parcel) -> bytes | Parcel:
        """The only method that Dask calls."""
        request = Request(*from_message(message))
        if request.call_id is None:
            return to_message(await self._answer(request))
        reply = None if request.call_id in self._cancelled else await self._answer_in_task(request, request.call_id)
        return to_message(reply or Reply(failure=Failure.of(self._dropped("the call"))))

    async def _answer_in_task(self, request: Request, call_id: str) -> Reply | None:
        """Dask cannot cancel a method, but another method can cancel its task. Gives None if one has."""
        self._start_lease(call_id)
        self._calls[call_id] = asyncio.create_task(self._answer(request))
        try:
            return await self._calls[call_id]
        except asyncio.CancelledError as cancel:
            if is_own_cancel(cancel):
                raise
            return None
        finally:
            del self._calls[call_id]
            if call_id not in self._graphs and call_id not in self._cancelled:
                self._ages.pop(call_id, None)

    async def _answer(self, request: Request) -> Reply:
        try:
            if self._is_closed and request.call_id is not None:
                raise closed_error(self._name)
            return Reply(await getattr(self, request.method)(*request.args))
        except BaseException as error:
            if is_own_cancel(error):
                raise
            return Reply(failure=Failure.of(error))

    def _dropped(self, what: str) -> RuntimeError:
        if self._is_closed:
            return closed_error(self._name)
        return RuntimeError(
            f"{self._name}: the worker dropped {what}, having heard nothing from the caller for {self._expiry:g} s; "
            "keep the caller's loop running, or pass a longer expiry"
        )

    async def load(self, module: bytes) -> None:
        self._module = await offload(loads, module)

    async def forward(
        self, graph_id: str, arguments: bytes, sent: list[tuple[Packed, bool]], records: bool, evaluating: bool
    ) -> tuple[bytes, list[tuple[Packed, bool]]]:
        inputs = [unpack(packed).requires_grad_(requires_grad) for packed, requires_grad in sent]
        self._inputs.update({id(each): each for each in inputs if each.requires_grad})

        def start() -> Any:
            args, kwargs = loads(arguments, [_writable(each) if each.requires_grad else each for each in inputs])
            return self._module(*args, **kwargs)

        with changed_mode(grad=records, evaluating=evaluating):
            value = await _run(start, on_loop=inspect.iscoroutinefunction(self._module.forward))
        result = dumps(value, f"{self._name}: the result", without_tensors=True)
        outputs = [(pack(each), records and each.requires_grad) for each in result.tensors]
        if any(requires_grad for _, requires_grad in outputs):
            self._graphs[graph_id] = _Graph(inputs, result.tensors)
        return result.data, outputs

    async def backward(
        self,
        graph_id: str,
        sent: list[Packed | None],
        wanted: Sequence[bool],
        transaction_id: str | None,
        options: dict[str, Any],
    ) -> list[Packed | None]:
        graph = self._graphs.get(graph_id) if options["retain_graph"] else self._graphs.pop(graph_id, None)
        if graph is None:
            raise RuntimeError(
                f"{self._name}: the worker no longer has the graph of this call. An earlier pass, finished, failed "
                f"or cancelled, has freed it, or it expired after {self._expiry:g} s without word from the caller. "
                "Run the forward pass again, or give the earlier backward or grad call retain_graph=True."
            )
        roots = [output for output, packed in zip(graph.outputs, sent) if packed is not None]
        grads = [unpack(packed).to(output.device) for output, packed in zip(graph.outputs, sent) if packed is not None]
        own = [leaf for leaf, is_wanted in zip(graph.inputs, wanted) if is_wanted]
        own_ids = set(map(id, graph.inputs))
        foreign = [leaf for key, leaf in self._inputs.items() if key not in own_ids]
        found = iter(await self._run_pass(roots, grads, [*own, *foreign], transaction_id, options))
        results = [next(found) if is_wanted else None for is_wanted in wanted]
        if any(grad is not None for grad in found):
            raise RuntimeError(
                f"{self._name}: a gradient has reached the input of another call, and has no way back from there. "
                "Detach what the module keeps between calls, or return it and pass it in again as an argument."
            )
        return [None if grad is None else pack(grad) for grad in results]

    async def _run_pass(
        self,
        roots: list[Tensor],
        grads: list[Tensor],
        leaves: list[Tensor],
        transaction_id: str | None,
        options: dict[str, Any],
    ) -> Sequence[Tensor | None]:
        """Returns the gradients of `leaves`. In a transaction, it also stages those of all other leaves."""
        if transaction_id is None:
            return await grad_async(roots, leaves, grads, allow_unused=True, **options)
        if transaction_id not in self._staged:
            self._staged[transaction_id] = _Staged()
            self._start_lease(transaction_id)
        staged = self._staged[transaction_id]
        found = await staged.transaction.backward(roots, grads, returning=leaves, **options)
        staged.passes += 1
        return found

    async def prepare(self, transaction_id: str, passes: int) -> list[Prepared] | None:
        """Returns the hosts behind this one that have prepared too, or None if there is nothing to commit."""
        staged = self._staged.get(transaction_id)
        # Fewer passes mean that the transaction expired, and that a later pass started it afresh.
        if staged is None or staged.passes != passes:
            raise self._dropped("the staged gradients")
        transaction = staged.transaction
        if transaction.is_empty:
            await self._drop(transaction_id)
            return None
        self._start_lease(transaction_id)
        await transaction.prepare()
        coordinators = [each for each in transaction.participants if isinstance(each, Coordinator)]
        return [host for each in coordinators for host in each.hand_over()]

    async def commit(self, transaction_id: str) -> tuple[bool, Failure | None]:
        """Returns whether the gradients are committed, and what was raised. Asked again, it gives the same answer."""
        if transaction_id not in self._commits:
            if transaction_id not in self._staged:
                return False, Failure.of(self._dropped("the staged gradients"))
            transaction = self._staged.pop(transaction_id).transaction
            outcome = self._commits[transaction_id] = asyncio.get_running_loop().create_future()
            outcome.set_result(await _commit(transaction))
            return outcome.result()  # type: ignore[no-any-return]
        return await self._commits[transaction_id]

    async def run(self, optimizer_id: str | None, call: bytes) -> bytes:
        """Call a function on the module, or on one of its optimizers."""
        subject = self._module if optimizer_id is None else self._optimizers[optimizer_id]
        function, args, kwargs = await offload(loads, call)
        with no_grad():
            result = await _run(lambda: function(subject, *args, **kwargs), inspect.iscoroutinefunction(function))
        return (await offload(dumps, result, f"{self._name}: the result")).data

    async def make_optimizer(self, optimizer_id: str, call: bytes) -> None:
        def make() -> Any:
            factory, args, kwargs = loads(call)
            return factory(self._module.parameters(), *args, **kwargs)

        # It has no age: a caller that is merely slow should not lose its optimizer's state.
        self._optimizers[optimizer_id] = await offload(make)

    async def usage(self) -> Usage:
        return Usage(len(self._calls), len(self._graphs), len(self._staged), len(self._optimizers))

    async def cancel(self, call_id: str) -> None:
        self._cancelled.add(call_id)
        await self._drop(call_id)
        self._start_lease(call_id)

    async def release(self, lease_ids: Sequence[str]) -> None:
        await asyncio.gather(*map(self._drop, lease_ids))

    async def renew(self, lease_ids: Sequence[str]) -> None:
        self._ages.update(dict.fromkeys(self._ages.keys() & lease_ids, 0))

    async def close(self) -> None:
        self._is_closed = True
        await self.release([*self._ages, *self._optimizers])
        self._module = None

    def _start_lease(self, lease_id: str) -> None:
        self._ages[lease_id] = 0
        self._alarm.set(asyncio.get_running_loop())

    def _tick(self) -> None:
        self._ages = {lease_id: age + 1 for lease_id, age in self._ages.items()}
        expired = [lease_id for lease_id, age in self._ages.items() if age > TICKS_PER_EXPIRY]
        if expired:
            self._cancelled.difference_update(expired)
            spawn(self.release(expired))
        if self._ages:
            self._alarm.set(asyncio.get_running_loop())

    async def _drop(self, lease_id: str) -> None:
        self._ages.pop(lease_id, None)
        if (task := self._calls.get(lease_id)) is not None:
            task.cancel()
            await asyncio.wait([task])
        for table in (self._graphs, self._commits, self._optimizers):
            table.pop(lease_id, None)
        if (staged := self._staged.pop(lease_id, None)) is not None:
            with contextlib.suppress(Exception):  # one participant's error must not keep the others' leases alive
                await staged.transaction.abort()


def _writable(leaf: Tensor) -> Tensor:
    """A module may write to its input, which autograd forbids for a leaf and its views. This is neither, nor a copy."""
    result = same_values(leaf)
    result.data = leaf.detach()
    return result


async def _run(start: Callable[[], Any], on_loop: bool) -> Any:
    """As everywhere in aiograd, a `def` runs off the loop, and what it returns is awaited if it can be."""
    result = start() if on_loop else await offload(start)
    return await result if inspect.isawaitable(result) else result


async def _commit(transaction: Transaction) -> tuple[bool, Failure | None]:
    try:
        await transaction.commit()
    except Exception as error:
        return transaction.committed, Failure.of(error)
    return True, None
