"""A remote call as a node of the caller's graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from aiograd import Tensor, is_grad_enabled, is_inference_mode_enabled, zeros
from aiograd._values.mode import current_mode
from aiograd.autograd import Function, forward_ad, join_pass
from aiograd.autograd._transaction import pass_options
from aiograd.distributed._commit import Coordinator
from aiograd.distributed._link import Lease, Link
from aiograd.distributed._pickling import Pickled, dumps, loads
from aiograd.distributed._wire import pack, unpack

# Those of `Remote.forward` that come before the tensors.
_LEADING_ARGUMENTS = 4


async def call(link: Link, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = dumps((args, kwargs), f"{link.locator.name}: the arguments", without_tensors=True)
    _refuse_tangents(link, arguments.tensors)
    records = is_grad_enabled() and not is_inference_mode_enabled()
    # The anchor gives the outputs a history even if only the remote parameters require grad.
    needs_anchor = records and not any(tensor.requires_grad for tensor in arguments.tensors)
    anchor = zeros((), requires_grad=True) if needs_anchor else None
    result, *outputs = await Remote.apply_async(link, arguments, records, anchor, *arguments.tensors)
    return loads(result, outputs)


class Remote(Function):
    """Receives a module's outputs. Its backward goes on from the graph that the host has kept for it."""

    @staticmethod
    async def forward(
        ctx: Any, link: Link, arguments: Pickled, records: bool, anchor: Tensor | None, *inputs: Tensor
    ) -> Any:
        graph = Lease(link)
        sent = [(pack(tensor), records and tensor.requires_grad) for tensor in inputs]
        result, received = await link.make(graph, "forward", arguments.data, sent, records, current_mode().evaluating)
        outputs = [unpack(packed) for packed, _ in received]
        constant = [output for output, (_, requires_grad) in zip(outputs, received) if not requires_grad]
        if len(constant) == len(outputs):
            graph.forget()
        ctx.graph, ctx.pinned, ctx.devices = graph, arguments.pinned, [tensor.device for tensor in inputs]
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        return result, *outputs

    @staticmethod
    async def backward(ctx: Any, _result: None, *grads: Tensor | None) -> Any:
        link, options = ctx.graph.link, pass_options()
        if options.create_graph:
            raise NotImplementedError(
                f"{link.locator}: create_graph=True cannot cross a remote call; take the higher derivative inside "
                "the remote module's forward, or run the module locally"
            )
        _refuse_tangents(link, grads)
        found = [None] * len(ctx.devices)
        if any(grad is not None for grad in grads):
            # A remote parameter cannot be among `inputs`, so only a plain backward has any to stage.
            stages = options.accumulates and not options.has_inputs
            transaction = join_pass(Coordinator, Coordinator).enlist(link) if stages else None
            sent = [None if grad is None else pack(grad) for grad in grads]
            common = {"retain_graph": options.retain_graph, "priority": options.priority}
            wanted = ctx.needs_input_grad[_LEADING_ARGUMENTS:]
            found = await link.work("backward", ctx.graph.id, sent, wanted, transaction, common)
        received = [None if packed is None else unpack(packed).to(device) for packed, device in zip(found, ctx.devices)]
        return *[None] * _LEADING_ARGUMENTS, *received


def _refuse_tangents(link: Link, tensors: Iterable[Tensor | None]) -> None:
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(
            f"{link.locator}: forward mode cannot cross a remote call, and a tensor has a tangent; "
            "use backward_async or grad_async, or run the module locally"
        )
