"""An op on one example as ops on a whole batch: a rule for each kind of op, and a loop for the rest.

Ops are found by name, and their arguments by the names of their kernel's parameters. A rule gives None to decline.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from aiograd._graph.base import TensorBase, wrap
from aiograd._ops.copies import stack
from aiograd._ops.core.declare import OpCall
from aiograd._ops.factories import arange
from aiograd._ops.nn.class_losses import _IGNORED, cross_entropy
from aiograd._ops.products import matmul
from aiograd._ops.views import broadcast, reshape, shaped, unbind
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Shape

# The outputs, and the by-products that rules use; tensors among both have the batch as dimension 0.
Results: TypeAlias = tuple[Sequence[Tensor], Sequence[Any]]
Rule: TypeAlias = Callable[["Batched"], Results | None]
_RULES: dict[str, Rule] = {}
_ALL = slice(None)


class Batched:
    """A call, some of whose tensors have the batch as an extra dimension 0."""

    def __init__(self, call: OpCall, varies: list[bool], size: int) -> None:
        self.op, self.args, self.device, self.varies, self.size = call.op, call.args, call.device, varies, size
        self.names = [*self.op.parameters, *self.op.parameters[-1:] * (len(call.args) - len(self.op.parameters))]
        self.tensors = [at for at, arg in enumerate(call.args) if isinstance(arg, TensorBase)]

    def __getitem__(self, name: str) -> Any:
        return self.args[self.names.index(name)]

    def shape(self, at: int) -> Shape:
        """Of one example."""
        return self.args[at]._data.shape[self.varies[at] :]  # type: ignore[no-any-return]

    def only(self, *positions: int) -> bool:
        return not [at for at, varies in enumerate(self.varies) if varies and at not in positions]

    def whole(self, at: int) -> Tensor:
        """With the batch, whether or not it varies."""
        return self.args[at] if self.varies[at] else broadcast(self.args[at], (self.size, *self.shape(at)))

    def padded(self, at: int, rank: int) -> Any:
        """So that it broadcasts against examples of that rank."""
        if not self.varies[at]:
            return self.args[at]
        return shaped(self.args[at], (self.size, *(1,) * (rank - len(shape := self.shape(at))), *shape))

    def merged(self, at: int) -> Tensor:
        """With the batch and its own first dimension as one."""
        shape = self.shape(at)
        return reshape(self.whole(at), (self.size * shape[0], *shape[1:]))

    def apart(self, tensor: Tensor) -> Tensor:
        return reshape(tensor, (self.size, tensor.shape[0] // self.size, *tensor.shape[1:]))

    def again(self, changes: dict[int, Any]) -> OpCall:
        """The op, with other arguments at some positions."""
        args = [changes.get(at, arg) for at, arg in enumerate(self.args)]
        return self.op.carry_out(OpCall(self.op, args, self.device))

    def results(self, changes: dict[int, Any]) -> Results:
        call = self.again(changes)
        return call.outputs, _for_rules(call)


def _for_rules(call: OpCall) -> list[Any]:
    """The by-products that a rule on Tensors reads, as Tensors; None for the rest."""
    if not call.keeps:
        return []
    used, device = call.op.layout(len(call.args)).used_on_tensors, call.outputs[0]._device
    keeps = [keep if name in used else None for name, keep in zip(call.op.keeps, call.keeps)]
    return [wrap(keep, device) if hasattr(keep, "strides") else keep for keep in keeps]


def batched_call(call: Batched) -> Results:
    rule = _elementwise if call.op.operand_count else _RULES.get(call.op.name)
    if not call.size and rule not in (_elementwise, _checking, _reshaping, _expanding):
        return _of_no_examples(call)
    return (rule and rule(call)) or (_in_a_loop if call.size else _of_no_examples)(call)


def _of_no_examples(call: Batched) -> Results:
    """An example of zeros shows the shapes of the results. As a sum of none, it keeps the history."""
    args = [x.sum(0, keepdim=True).to(x.dtype) if varies else x for x, varies in zip(call.args, call.varies)]
    outputs, keeps = batched_call(Batched(OpCall(call.op, args, call.device), call.varies, 1))
    return [each[:0] for each in outputs], [each[:0] if isinstance(each, Tensor) else each for each in keeps]


def _in_a_loop(call: Batched) -> Results:
    columns = {at: unbind(call.args[at]) for at, varies in enumerate(call.varies) if varies}
    rows = [call.again({at: column[row] for at, column in columns.items()}) for row in range(call.size)]
    if len({tuple([output.shape for output in row.outputs]) for row in rows}) > 1:
        raise RuntimeError(
            f"vmap: the shape of {call.op.name}'s result depends on values, and differs between examples; "
            "multiply by a mask instead of selecting"
        )
    keeps = [stack(each) if isinstance(each[0], Tensor) else each[0] for each in zip(*map(_for_rules, rows))]
    return [stack(outputs) for outputs in zip(*[row.outputs for row in rows])], keeps


def _for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_for("alias clone detach dropout gelu masked_fill ndtr sample take_along_dim tensor to where")
@_for("tril triu safe_softmax attention_product one_hot")  # which mind only the last dimensions
@_for("linalg.cholesky")
def _elementwise(call: Batched) -> Results:
    rank = max([len(call.shape(at)) for at in call.tensors])
    changes = {at: call.padded(at, rank) for at in call.tensors}
    if call.op.name in ("dropout", "sample"):  # whose result has the shape of the first argument
        changes[0] = changes[0] if call.varies[0] else call.whole(0)
    return call.results(changes)


@_for("check")
def _checking(call: Batched) -> Results | None:
    try:
        return call.results({})
    except (ValueError, IndexError, RuntimeError):
        return None  # the loop finds the example at fault, if it was not the batch's shape


@_for("override")
def _overriding(call: Batched) -> Results:
    return call.results({0: call.whole(0), 1: call.whole(1)})


@_for("linalg.solve linalg.solve_triangular")
def _solving(call: Batched) -> Results | None:
    is_plain = len(call.tensors) == 2 and call.shape(0)[:-1] == call.shape(1)[:-1]
    return call.results({0: call.whole(0), 1: call.whole(1)}) if is_plain and call.varies[0] else None


@_for("copy_")
def _filling(call: Batched) -> Results:
    return call.results({0: call.whole(0), 1: call.padded(1, len(call.shape(0)))})


_SHIFTS: dict[str, Callable[[Any, int], Any]] = {
    **dict.fromkeys(["dim", "dim1", "dim2", "axis"], lambda dim, size: dim + 1),
    "dims": lambda dims, size: tuple([dim + 1 for dim in dims]),
    "axes": lambda axes, size: (0, *[axis + 1 for axis in axes]),
    "shape": lambda shape, size: (size, *shape),
    "key": lambda key, size: (_ALL, *key) if type(key) is tuple else (_ALL, key),
}


@_for("all amax amin any argmax argmin linalg.vector_norm logsumexp max mean min prod std sum var")
@_for("argsort cummax cumprod cumsum flip kthvalue log_softmax logcumsumexp roll softmax topk avg_pool")
@_for(
    "cat stack split unbind permute t transpose select slice slice_backward diagonal diag_embed unfold unfold_backward"
)
@_for("gather gather_backward scatter nll_loss_backward interpolate interpolate_backward mode sort")
def _along_dimensions(call: Batched) -> Results | None:
    changes: dict[int, Any] = {}
    for at, (name, arg) in enumerate(zip(call.names, call.args)):
        if name in _SHIFTS:
            if arg is None or (type(arg) is int and arg < 0):
                return None
            changes[at] = _SHIFTS[name](arg, call.size)
    ranks = {len(call.shape(at)) for at in call.tensors}
    if not changes or (0 in ranks and call.op.name not in ("stack", "slice_backward", "slice", "sum", "mean")):
        return None  # a 0-d tensor counts as having a dimension 0
    return call.results(changes | {at: call.whole(at) for at in call.tensors})


@_for("median nanmedian")
def _median(call: Batched) -> Results | None:
    return None if "dims" in call.names else _along_dimensions(call)


@_for("constant_pad_nd")
def _padding(call: Batched) -> Results:
    return call.results({1: [(0, 0), *call["margins"]]})


@_for("im2col col2im")
def _patches(call: Batched) -> Results:
    return [call.apart(call.again({0: call.merged(0)}).outputs[0])], ()


@_for("nll_loss")
def _labels(call: Batched) -> Results | None:
    """Several ops have this name: they pick by labels, check them, and count them."""
    if "axis" in call.names:
        return _along_dimensions(call)
    if "classes" in call.names:
        return _elementwise(call)
    counted = reshape(call.args[0] != _IGNORED, (call.size, math.prod(call.shape(0))))
    return [counted.sum(1, dtype=call["dtype"])], ()


@_for("view squeeze unsqueeze")
def _reshaping(call: Batched) -> Results | None:
    return ([reshape(call.args[0], (call.size, *call["shape"]))], ()) if "shape" in call.names else None


@_for("expand")
def _expanding(call: Batched) -> Results:
    return call.results({0: call.padded(0, len(call["shape"])), 1: (call.size, *call["shape"])})


@_for("mm bmm")
def _product(call: Batched) -> Results:
    rank = max(len(call.shape(0)), len(call.shape(1)))
    return [matmul(call.padded(0, rank), call.padded(1, rank))], (False,)


@_for("dot mv")
def _vector_product(call: Batched) -> Results:
    (a, b), first, second = call.args, call.shape(0), call.shape(1)
    if not call.varies[1]:
        return [matmul(a, b)], ()
    if not call.varies[0] and len(second) == 1:
        return [matmul(b, a.T if len(first) == 2 else a)], ()
    product = matmul(a.unsqueeze(-2) if len(first) == 1 else a, b.unsqueeze(-1) if len(second) == 1 else b)
    return [reshape(product, (call.size, *first[:-1], *second[1:]))], ()


@_for("linear")
def _linear(call: Batched) -> Results:
    if call.only(0):
        return call.results({})
    x, weight, shape = call.whole(0), call.args[1], call.shape(0)
    product = matmul(reshape(x, (call.size, x.numel() // max(1, call.size * shape[-1]), shape[-1])), weight.mT)
    result = reshape(product, (call.size, *shape[:-1], call.shape(1)[0]))
    return [result if call.args[2] is None else result + call.padded(2, len(shape))], ()


@_for("layer_norm rms_norm group_norm")
def _normalization(call: Batched) -> Results:
    plain = call.again({0: call.merged(0)} | ({} if call.only(0) else {1: None, 2: None}))
    result, rank = call.apart(plain.outputs[0]), len(call.shape(0))
    if not call.only(0):
        result = result if call.args[1] is None else result * call.padded(1, rank)
        result = result if call.args[2] is None else result + call.padded(2, rank)
    return [result], _for_rules(plain)


@_for("convolution convolution_input_grad convolution_weight_grad")
def _convolution(call: Batched) -> Results:
    """Where the filters are shared, the examples are further samples; else they are further groups."""
    size, kind, groups = call.size, call.op.name, call.names.index("groups")
    shape: Any = call["shape"] if "shape" in call.names else None
    if call.only(0) and kind != "convolution_weight_grad":
        changes: dict[int, Any] = {} if shape is None else {2: (size * shape[0], *shape[1:])}
        return [call.apart(call.again({0: call.merged(0), **changes}).outputs[0])], ()

    def as_channels(at: int) -> Tensor:
        return call.whole(at).transpose(0, 1).flatten(1, 2)

    changes = {0: as_channels(0), groups: size * call["groups"]}
    if kind == "convolution_weight_grad":
        changes |= {1: as_channels(1), 2: (size * shape[0], *shape[1:])}
        return [call.apart(call.again(changes).outputs[0])], ()
    changes[1] = call.merged(1)
    if shape is not None:
        changes[2] = (shape[0], size * shape[1], *shape[2:])
    elif call.args[2] is not None:
        changes[2] = call.merged(2)
    result = call.again(changes).outputs[0]
    return [result.unflatten(1, (size, result.shape[1] // size)).transpose(0, 1)], ()


@_for("max_pool max_pool_backward")
def _pooling(call: Batched) -> Results:
    """These take any number of leading dimensions. A pass has given `winners` as a bare array."""
    changes: dict[int, Any] = {at: call.whole(at) for at in call.tensors}
    if "winners" in call.names and (at := call.names.index("winners")) not in changes:
        winners = wrap(call.args[at], call.args[0]._device)
        changes[at] = broadcast(winners, (call.size, *winners.shape))
    if "shape" in call.names:
        changes[call.names.index("shape")] = (call.size, *call["shape"])
    return call.results(changes)


@_for("scaled_dot_product_attention")
def _attention(call: Batched) -> Results:
    changes: dict[int, Any] = {at: call.whole(at) for at in range(3)}
    return call.results(changes | {3: call.padded(3, len(call.shape(0)))})


@_for("cross_entropy")
def _cross_entropy(call: Batched) -> Results:
    ignored, reduction, target = call["ignore_index"], call["reduction"], call.whole(1)
    losses = call.apart(cross_entropy(call.merged(0), call.merged(1), ignore_index=ignored, reduction="none"))
    if reduction != "none":
        losses = losses.sum(1) / (target != ignored).sum(1) if reduction == "mean" else losses.sum(1)
    return [losses], (None,)


@_for("embedding")
def _lookup(call: Batched) -> Results | None:
    return call.results({}) if "by_frequency" in call.names and call.only(1) and not call["by_frequency"] else None


@_for("index index_backward")
def _indexing(call: Batched) -> Results | None:
    """For integer indices of neighbouring dimensions, whose dimensions take their place."""
    where = call.names.index("pattern")
    pattern, indices = call["pattern"], range(where + 1, len(call.args))
    indexed = [dim for dim, has_index in enumerate(pattern) if has_index]
    if any([call.args[at].dtype.kind == "b" for at in indices]) or indexed[-1] - indexed[0] >= len(indexed):
        return None
    changes = {0: call.whole(0), where: (False, *pattern)}
    if "shape" in call.names:
        changes[1] = (call.size, *call["shape"])
    if call.only(0):
        return call.results(changes)
    if not pattern[0]:
        return None
    rank = max([len(call.shape(at)) for at in indices])
    examples = arange(call.size, device=call.args[0]._device).reshape(call.size, *(1,) * rank)
    args = [changes.get(at, arg) for at, arg in enumerate(call.args[:where])]
    args += [(True, *pattern), examples, *[call.padded(at, rank) for at in indices]]
    return call.op.carry_out(OpCall(call.op, args, call.device)).outputs, ()
