"""Data parallelism: each worker runs a replica of a local module on its shard of the batch."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, Self

from distributed import Client

from aiograd import Tensor, cat, nn
from aiograd._values.mode import interpreting
from aiograd.distributed._buffer_updates import BufferLog, BufferUpdates
from aiograd.distributed._handles import DEFAULT_EXPIRY, RemoteModule, check_module, remote
from aiograd.distributed._pickling import dumps, loads
from aiograd.distributed._placement import find_workers
from aiograd.distributed._together import all_or_first_error


async def replicate(
    module: nn.Module, client: Client, *, workers: Iterable[str] | None = None, expiry: float = DEFAULT_EXPIRY
) -> DataParallel:
    """Wrap `module` so that each call is shared among `workers`, by default all. `expiry` is as for `remote`."""
    check_module("replicate", module)
    addresses = await find_workers("replicate", client, [workers] if isinstance(workers, str) else workers)
    started = (remote(Replica(), client, worker=address, expiry=expiry) for address in addresses)
    return DataParallel(module, await all_or_first_error(started))


class DataParallel(nn.Module):
    """What `replicate` returns. The weights, their `.grad` and the optimizer stay here, in `module`.

    Each call sends the current weights along as inputs. So replicas cannot drift apart, and their gradients are
    added up by the same pass, and the same commit, as any others.
    """

    def __init__(self, module: nn.Module, replicas: Sequence[RemoteModule]) -> None:
        super().__init__()
        self.module = module
        self.replicas = tuple(replicas)

    async def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Split every tensor argument along dimension 0, and join the outputs along it.

        A 0-d output is taken for a mean over its shard, and becomes the mean over the batch.
        """
        arguments = dumps((args, kwargs), "DataParallel: the arguments", without_tensors=True)
        sizes = _shard_sizes(arguments.tensors, len(self.replicas))
        pieces = [tensor.split(sizes) if tensor.ndim else [tensor] * len(sizes) for tensor in arguments.tensors]
        shards = [loads(arguments.data, shard) for shard in zip(*pieces)]
        results = await all_or_first_error(
            replica(self.module, *shard, reports_buffers=replica is self.replicas[0])
            for replica, shard in zip(self.replicas, shards)
        )
        output = _joined([output for output, _ in results], sizes)
        if (updates := results[0][1]) is not None:
            updates.apply(dict(self.module.named_buffers()))
        return output

    async def close(self) -> None:
        """Close the replicas. `module` stays usable."""
        await all_or_first_error(replica.close() for replica in self.replicas)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class Replica(nn.Module):
    """Calls the module that it is sent. Returns the output, and what the call did to the buffers."""

    def forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], reports_buffers: bool) -> Any:
        logs = [BufferLog(module)] if reports_buffers and any(True for _ in module.buffers()) else []
        with interpreting(*logs):
            output = module(*args, **kwargs)

        def reply(output: Any) -> tuple[Any, BufferUpdates | None]:
            return output, logs[0].updates() if logs else None

        async def once_awaited(pending: Awaitable[Any]) -> Any:
            with interpreting(*logs):
                output = await pending
            return reply(output)

        return once_awaited(output) if inspect.isawaitable(output) else reply(output)


def _shard_sizes(tensors: Sequence[Tensor], most: int) -> list[int]:
    lengths = {len(tensor) for tensor in tensors if tensor.ndim}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"DataParallel: cannot split tensors of shapes {[tuple(tensor.shape) for tensor in tensors]}; give all "
            "of them the same non-empty batch as dimension 0, and keep any other tensor in the module, as a buffer"
        )
    batch = lengths.pop()
    count = min(batch, most)
    return [batch // count + (index < batch % count) for index in range(count)]


def _joined(outputs: list[Any], sizes: list[int]) -> Any:
    first, *others = parts = [dumps(output, "DataParallel: the result", without_tensors=True) for output in outputs]
    if any(other.data != first.data for other in others):
        raise ValueError(
            "DataParallel: the replicas' results differ in more than their tensors, so they cannot be joined; "
            "return whatever depends on the shard as a tensor"
        )
    return loads(first.data, [_joined_tensor(shards, sizes) for shards in zip(*(part.tensors for part in parts))])


def _joined_tensor(shards: Sequence[Tensor], sizes: list[int]) -> Tensor:
    if shards[0].ndim:
        return cat(list(shards))
    if not shards[0].is_floating_point():
        raise TypeError(
            f"DataParallel: a 0-d output is averaged, but this one is {shards[0].dtype}; "
            "return it with .unsqueeze(0) to get each replica's value"
        )
    first, *others = (shard * (size / sum(sizes)) for shard, size in zip(shards, sizes))
    return sum(others, first)
