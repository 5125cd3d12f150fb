"""Each way to read weights against each way to write them, and writers against each other.

The first is stopped at a line and the second run there. What both return, and the weights afterwards, must be as if
they had run one after the other, in some order. A reader may also end in the "modified" error if the writer works in
place. `--every-line` tries all lines; without it, each pair takes its own sample of them.
"""

import asyncio
import copy
import io
import itertools
import pickle
import zlib

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim, stochastic
from aiograd.autograd import forward_ad
from aiograd.autograd.graph import saved_tensors_hooks
from aiograd.library import custom_op
from aiograd.nn import functional as F
from aiograd.utils.checkpoint import checkpoint
from tests.atomic.interleaving import interleave

STRIDE, LONG_STRIDE = 61, 211
MODIFIED = "modified"


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.v = nn.Parameter(ag.tensor([[2.0], [3.0]])), nn.Parameter(ag.tensor([7.0]))
        self.x = ag.tensor([[1.0], [1.0]], requires_grad=True)


class Table(nn.Embedding):
    def __init__(self):
        super().__init__(3, 1, sparse=True, _weight=ag.tensor([[2.0], [3.0], [4.0]]))
        self.x = ag.ones(3, 1, requires_grad=True)

    w = property(lambda self: self.weight)


class Statistics(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(1, momentum=None, affine=False)
        self.num_batches_tracked += 1


def values(state):
    return {name: np.round(tensor.detach().double().numpy(), 4).tolist() for name, tensor in state.items()}


def finishes(coroutine):
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


# Readers. A value comes with its gradient, which no order can tell apart from it unless the weights were the same.


def with_gradient(forward):
    def read(m):
        y = forward(m.x, m.w)
        return y.tolist(), ag.autograd.grad(y.sum(), m.x)[0].tolist()

    read.__name__ = forward.__name__
    return read


def product(x, w):
    return x * w


def product_of_general_code(x, w):
    return x.double() * w


def product_with_a_view(x, w):
    return w.T @ x


def product_in_place(x, w):
    return x.clone().mul_(w)


def pack_hook_that_copies(x, w):
    with saved_tensors_hooks(ag.clone, lambda kept: kept):
        return x * w


def unpack_hook_that_copies(x, w):
    with saved_tensors_hooks(lambda tensor: [tensor], lambda kept: kept[0]):
        return x * w


def checkpoint_of_a_closure(x, w):
    return checkpoint(lambda x: x * w * w, x)


def checkpoint_of_an_argument_under_hooks(x, w):
    with saved_tensors_hooks(ag.clone, lambda kept: kept):
        return checkpoint(lambda x, w: x * w * w.detach(), x, w)


class Saving(ag.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x * ag.from_numpy(w.numpy()) * w

    @staticmethod
    def backward(ctx, grad):
        (w,) = ctx.saved_tensors
        return grad * w * w, None


def function(x, w):
    return Saving.apply(x, w)


def function_under_hooks(x, w):
    with saved_tensors_hooks(ag.clone, lambda kept: kept):
        return Saving.apply(x, w)


def function_of_a_closure(x, w):
    class Closing(Saving):
        forward = staticmethod(lambda ctx, x, _: (x * w * w, ctx.save_for_backward(w))[0])

    return Closing.apply(x, None)


multiply = custom_op("multiply", lambda x, w: x * w)
multiply.register_autograd(
    lambda ctx, grad: (grad * ctx.saved_tensors[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


def custom(x, w):
    return multiply(x, w)


def reentrant_checkpoint(m):
    y = checkpoint(lambda x: x * m.w.detach() * m.w.data, m.x, use_reentrant=True)
    y.sum().backward()
    return y.tolist(), m.x.grad.tolist()


def second_order(m):
    y = (m.x * m.x * m.w).sum()
    (slope,) = ag.autograd.grad(y, m.x, create_graph=True)
    return y.item(), slope.tolist(), ag.autograd.grad(slope.sum(), m.x)[0].tolist()


def forward_mode(m):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(m.x, ag.ones(2, 1))
        return [each.tolist() for each in forward_ad.unpack_dual(dual * m.w)]


def sample(m):
    drawn = stochastic.normal(m.x, m.w, generator=ag.Generator().manual_seed(0))
    drawn.reinforce(1.0)
    return drawn.tolist(), ag.autograd.grad(drawn, m.x)[0].tolist()


def save(m):
    ag.save(m.state_dict(keep_vars=True), file := io.BytesIO())
    return values(ag.load(io.BytesIO(file.getvalue())))


def deep_copy(m):
    return values(copy.deepcopy(m).state_dict())


def as_vector(m):
    return nn.utils.parameters_to_vector(m.parameters()).tolist()


def pickle_one(m):
    return pickle.loads(pickle.dumps(m.w)).tolist()


def evaluate(m):
    return F.batch_norm(ag.ones(2, 1), m.running_mean, m.running_var).tolist()


@ag.no_grad()
def snapshot(m):
    with ag.snapshot():
        view = m.w.T
        return (m.w * 1).tolist(), (view @ m.x).tolist(), m.w.tolist(), values(copy.deepcopy(m).state_dict())


def snapshot_with_gradient(m):
    with ag.snapshot():
        return with_gradient(lambda x, w: checkpoint(lambda x: x * w, x * w))(m)


def snapshot_of_rows(m):
    with ag.snapshot():
        return [m(ag.tensor(rows)).tolist() for rows in ([0, 1], [1, 2], [0])]


def snapshot_of_statistics(m):
    with ag.snapshot():
        return evaluate(m), m.num_batches_tracked.item(), evaluate(m)


def transaction_that_reads(m):
    async def main():
        async with optim.transaction(optim.SGD([m.x], lr=1)):
            (m.x * m.w.detach().clone() * m.w.detach().sum()).sum().backward()

    finishes(main())
    return m.x.tolist()


FORWARDS = [product, product_of_general_code, product_with_a_view, product_in_place, pack_hook_that_copies]
FORWARDS += [unpack_hook_that_copies, checkpoint_of_a_closure, checkpoint_of_an_argument_under_hooks, function]
FORWARDS += [function_under_hooks, function_of_a_closure, custom]
READERS = [*map(with_gradient, FORWARDS), reentrant_checkpoint, second_order, forward_mode, sample, save, deep_copy]
READERS += [as_vector, pickle_one]
NEVER_FAILING = [snapshot, transaction_that_reads]
ROW_READERS = [*READERS[:3], save, deep_copy, pickle_one, snapshot_with_gradient, snapshot_of_rows, *NEVER_FAILING]

# Writers. Few of them commute, and those show a lost update all the same.


def step_async(m):
    finishes(optim.SGD([m.w, m.v], lr=0.5, weight_decay=1).step_async([-8 * ag.ones_like(m.w), ag.ones_like(m.v)]))


def assign_data(m):
    nn.utils.vector_to_parameters(ag.tensor([11.0, 12.0, 13.0]), [m.w, m.v])


def convert(m):
    m.double()


def step(m):
    optim.SGD([m.w, m.v], lr=0.25, weight_decay=1).step()


@ag.no_grad()
def clamp(m):
    m.w.clamp_(2.5, 5.25)


@ag.no_grad()
def set_a_row(m):
    m.w[1] = 17


@ag.no_grad()
def add_to_rows(m):
    m.w.index_add_(0, ag.tensor([1, 1]), ag.ones(2, 1))


def limit_norms(m):
    with ag.no_grad():
        F.embedding(ag.tensor([1]), m.w, max_norm=1.5)


double_it = custom_op("double_it", lambda w: w.__imul__(2)[:0].copy(), mutates_args=["w"])


@ag.no_grad()
def mutating_custom_op(m):
    double_it(m.w)


def load(m):
    m.load_state_dict({name: ag.full_like(tensor, 9) for name, tensor in m.state_dict().items()})


def load_async(m):
    finishes(m.load_state_dict_async({name: ag.full_like(each, 8) for name, each in m.named_parameters()}))


def transaction(m):
    async def main():
        async with optim.transaction(optim.SGD([m.w], lr=0.5, weight_decay=0.5), optim.SGD([m.v], lr=1)):
            (m.w.sum() * 3 + m.v.sum()).backward()

    finishes(main())


def rows_of(m, rows):
    return ag.autograd.grad(m(ag.tensor(rows)).sum(), m.w)


def row_step_async(m):
    finishes(optim.SGD([m.w], lr=8).step_async(rows_of(m, [0, 1, 1])))


def row_step(m):
    (m.w.grad,) = rows_of(m, [1, 2])
    optim.SGD([m.w], lr=16).step()


def row_transaction(m):
    async def main():
        async with optim.transaction(optim.SGD([m.w], lr=32)):
            m(ag.tensor([1, 2])).sum().backward()

    finishes(main())


def train_in_a_transaction(m):
    async def main():
        async with optim.transaction(optim.SGD([ag.zeros(1, requires_grad=True)])):
            m(ag.tensor([[3.0], [9.0]]))

    finishes(main())


def train(m):
    m(ag.tensor([[1.0], [5.0]]))


def train_on_others(m):
    F.batch_norm(ag.tensor([[2.0], [8.0]]), m.running_mean, m.running_var, training=True, momentum=0.5)


def reset(m):
    m.reset_running_stats()


REPLACING = [step_async, assign_data]
IN_PLACE = [step, clamp, set_a_row, add_to_rows, limit_norms, mutating_custom_op, load]
AWAITED = [transaction, load_async]
ON_ROWS = [row_step_async, row_transaction]
TRACKING = [train, train_on_others, reset, load]


def pairs(kind, firsts, seconds):
    return [pytest.param(kind, a, b, id=f"{a.__name__}-{b.__name__}") for a, b in itertools.product(firsts, seconds)]


def both_ways(kind, some, others):
    return [*pairs(kind, some, others), *pairs(kind, others, some)]


PAIRS = [
    *pairs(Weights, READERS, [*REPLACING, step, clamp]),
    *pairs(Weights, [*REPLACING, step, clamp, load], READERS),
    *pairs(Weights, [*REPLACING, *IN_PLACE], [*REPLACING, *IN_PLACE]),
    *pairs(Weights, [convert], [step_async, clamp, load]),
    *pairs(Statistics, [evaluate, save, deep_copy, *TRACKING], TRACKING),
    *pairs(Statistics, TRACKING, [evaluate, save, deep_copy]),
    *both_ways(Weights, NEVER_FAILING, [step_async, step, load, *AWAITED]),
    *both_ways(Weights, [READERS[0], save, deep_copy, step_async, step, clamp, assign_data], AWAITED),
    *pairs(Weights, AWAITED, AWAITED),
    *pairs(Weights, [snapshot_with_gradient], [step_async, transaction]),
    *both_ways(Table, [*ROW_READERS, row_step, clamp, load, load_async], [row_step_async]),
    *both_ways(Table, [snapshot, snapshot_of_rows], [row_step, row_transaction]),
    *pairs(Table, ON_ROWS, ON_ROWS),
    *both_ways(Statistics, [evaluate, save, train, reset], [train_in_a_transaction]),
    *both_ways(Statistics, [snapshot_of_statistics], [train, train_in_a_transaction]),
]


def made(kind):
    module = kind()
    for parameter in module.parameters():
        parameter.grad = ag.full_like(parameter, -2)
    return module


def caught(call, module):
    def run():
        try:
            return call(module)
        except RuntimeError as error:
            return MODIFIED if MODIFIED in str(error) else repr(error)

    return run


def in_order(kind, first, second):
    module = made(kind)
    return first(module), second(module), values(module.state_dict())


@pytest.mark.parametrize(("kind", "first", "second"), PAIRS)
def test_the_outcome_is_that_of_some_order(kind, first, second, request):
    if save in (first, second):
        pytest.importorskip("safetensors")
    later, earlier, weights = in_order(kind, second, first)
    allowed = [in_order(kind, first, second), (earlier, later, weights)]
    if first in READERS and second in IN_PLACE:
        allowed.append((MODIFIED, None, weights))
    if second in READERS and first in IN_PLACE:
        allowed.append((None, MODIFIED, weights))
    is_long = kind is Table or first in (*AWAITED, *NEVER_FAILING, train_in_a_transaction)
    stride = 1 if request.config.getoption("--every-line") else LONG_STRIDE if is_long else STRIDE
    for line in itertools.count(zlib.crc32(request.node.name.encode()) % min(stride, 20), stride):
        module = made(kind)
        if (results := interleave(caught(first, module), caught(second, module), line)) is None:
            break
        assert (*results, values(module.state_dict())) in allowed, f"stopped at line {line}"
    assert line >= min(stride, 20), "it was never stopped"


def test_a_lost_update_is_found():
    def read_then_write(m):
        doubled = m.w.detach() * 2
        m.w.data = doubled

    def outcome(line):
        m = made(Weights)
        return interleave(lambda: read_then_write(m), lambda: step_async(m), line) and m.w[0].item()

    in_some_order = {10, 6}
    assert set(itertools.takewhile(bool, map(outcome, itertools.count(0, 5)))) - in_some_order == {4}
