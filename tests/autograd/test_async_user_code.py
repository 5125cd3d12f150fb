"""Hooks, unpacking and Functions that are `async def`, and what varies from pass to pass."""

import asyncio
import contextlib
import contextvars
import gc
import threading
import weakref

import pytest

import aiograd as ag
from aiograd._ops.core.inplace import inplace
from aiograd.autograd import graph
from tests.autograd.scenario import function
from tests.helpers import PATIENCE, Gate, leaf, unrelated_thread


def on_the_loop(log, label, result=lambda *args: None):
    loop = asyncio.get_running_loop()

    async def hook(*args):
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is loop
        log.append(label)
        return result(*args)

    return hook


async def test_hooks_of_every_kind_are_awaited_in_order():
    x, log = leaf(1, 2), []
    y = x * 2
    y.grad_fn.register_hook(on_the_loop(log, "post", lambda inputs, outputs: (inputs[0] * 7, None)))
    y.grad_fn.register_prehook(on_the_loop(log, "pre", lambda grads: (grads[0] * 5,)))
    y.register_hook(on_the_loop(log, "tensor", lambda grad: grad * 3))
    later = on_the_loop(log, "awaitable", lambda grad: grad + 1)
    y.register_hook(lambda grad: later(grad))
    x.register_post_accumulate_grad_hook(on_the_loop(log, "accumulated"))
    graph.register_multi_grad_hook((x, y), on_the_loop(log, "all", lambda grads: "ignored"))
    graph.register_multi_grad_hook((x, y), on_the_loop(log, "any"), mode="any")
    await y.sum().backward_async()
    assert log == ["tensor", "awaitable", "any", "pre", "post", "all", "accumulated"]
    assert x.grad.tolist() == [280, 280]


async def test_a_def_hook_runs_off_the_loop():
    x, threads = leaf(1), []
    x.register_hook(lambda grad: threads.append(threading.current_thread()))
    await (x * 2).backward_async()
    assert threads[0] is not threading.current_thread()


async def test_blocking_backward_refuses_an_async_hook_on_an_unused_output():
    x, log = leaf(1, 2), []
    a, b = x.unbind()
    a.register_hook(log.append)
    b.register_hook(on_the_loop(log, "unused"))
    with pytest.raises(RuntimeError, match="backward_async"):
        a.backward()
    assert not log


def test_blocking_backward_runs_async_hooks_when_no_loop_is_running():
    async def doubled(grad):
        await asyncio.sleep(0)
        return grad * 2

    x = leaf(1)
    x.register_hook(doubled)
    (x * 3).backward()
    assert x.grad.tolist() == [6]


class Store:
    """Keeps activations as lists, and gives them back only when awaited."""

    def __init__(self):
        self.fetched = 0

    def hooks(self):
        return graph.saved_tensors_hooks(lambda tensor: tensor.tolist(), self.fetch)

    async def fetch(self, values):
        await asyncio.sleep(0)
        self.fetched += 1
        return ag.tensor(values, dtype=ag.float64)


def saving_square(ctx, x):
    ctx.save_for_backward(x)
    return x * x


async def test_async_unpack_serves_ops_and_functions_to_second_order():
    x, store = leaf(1, 2), Store()
    with store.hooks():
        y = function(ag, saving_square, lambda ctx, grad: grad * 2 * ctx.saved_tensors[0]).apply(x) * x
    with pytest.raises(RuntimeError, match="async"):
        _ = y.grad_fn._saved_self
    (first,) = await ag.autograd.grad_async(y.sum(), x, create_graph=True)
    assert (first.tolist(), store.fetched) == ([3, 12], 3)
    assert (await ag.autograd.grad_async(first.sum(), x))[0].tolist() == [6, 12]


def test_an_async_pack_hook_is_refused():
    with pytest.raises(TypeError, match="starts a task"):
        graph.saved_tensors_hooks(Store().fetch, Store().fetch)


@pytest.mark.parametrize("through", ["op", "function"])
def test_hooks_that_keep_the_tensor_give_back_the_array_that_was_saved(through):
    x = leaf(1, 2)
    square = function(ag, saving_square, lambda ctx, grad: grad * 2 * ctx.saved_tensors[0]).apply
    with graph.saved_tensors_hooks(lambda tensor: [tensor], lambda kept: kept[0]):
        y = x * x if through == "op" else square(x)
    x.data = ag.zeros(2, dtype=ag.float64)
    y.sum().backward()
    assert x.grad.tolist() == [2, 4]


class Cube(ag.autograd.Function):
    @staticmethod
    async def forward(ctx, x):
        await asyncio.sleep(0)
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    async def backward(ctx, grad):
        await asyncio.sleep(0)
        return grad * 3 * ctx.saved_tensors[0] ** 2


async def test_an_async_function_reaches_second_order():
    x = leaf(1, 2)
    with pytest.raises(RuntimeError, match="apply_async"):
        Cube.apply(x)
    (first,) = await ag.autograd.grad_async((await Cube.apply_async(x)).sum(), x, create_graph=True)
    await first.sum().backward_async()
    assert (first.tolist(), x.grad.tolist()) == ([3, 12], [6, 12])


async def test_gradcheck_async_tells_right_from_wrong():
    class Wrong(Cube):
        @staticmethod
        async def backward(ctx, grad):
            return grad * 2

    assert await ag.autograd.gradcheck_async(Cube.apply_async, leaf(1, 2))
    with pytest.raises(ag.autograd.GradcheckError, match="Jacobian mismatch"):
        await ag.autograd.gradcheck_async(Wrong.apply_async, leaf(1, 2))
    with pytest.raises(TypeError, match="gradcheck_async"):
        ag.autograd.gradcheck(Cube.apply_async, leaf(1, 2))


async def test_an_async_backward_can_be_once_differentiable():
    class Once(Cube):
        backward = staticmethod(ag.autograd.function.once_differentiable(Cube.backward))

    x = leaf(2)
    (first,) = await ag.autograd.grad_async(await Once.apply_async(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        await first.backward_async()


@pytest.mark.parametrize("change", ["write", "replace"])
async def test_an_input_that_changes_while_forward_awaits(change):
    gate, x = Gate(), leaf(2)

    async def forward(ctx, x):
        y = saving_square(ctx, x)
        await gate()
        return y

    custom = function(ag, forward, lambda ctx, grad: grad * 2 * ctx.saved_tensors[0])
    call = asyncio.create_task(custom.apply_async(x))
    await gate.wait_reached()
    assert ag.is_grad_enabled()
    if change == "write":
        x.detach().add_(1)
    else:
        x.data = x.data + 1
    gate.release.set()
    y = await call
    if change == "write":
        with pytest.raises(RuntimeError, match="modified"):
            await y.backward_async()
    else:
        await y.backward_async()
        assert x.grad.tolist() == [4]


async def test_overlapping_passes_each_see_their_own_needs():
    both_inside, seen = asyncio.Barrier(2), []

    async def backward(ctx, grad):
        await asyncio.wait_for(both_inside.wait(), PATIENCE)
        seen.append(ctx.needs_input_grad)
        return grad * 2, grad * 3

    a, b = leaf(1), leaf(1)
    y = function(ag, lambda ctx, a, b: a * 2 + b * 3, backward).apply(a, b)
    found = await asyncio.gather(*(ag.autograd.grad_async(y, each, retain_graph=True) for each in (a, b)))
    assert sorted(seen) == [(False, True), (True, False)]
    assert [grads[0].item() for grads in found] == [2, 3]


async def test_overlapping_passes_each_fill_their_own_multi_grad_hook():
    both_inside, seen, a, b = asyncio.Barrier(2), [], leaf(1), leaf(1)

    async def meet(grad):
        await asyncio.wait_for(both_inside.wait(), PATIENCE)

    graph.register_multi_grad_hook((a, b), lambda grads: seen.append([each.item() for each in grads]))
    late = a * 1
    late.register_hook(meet)
    await asyncio.gather(*(((late + b) * scale).backward_async(retain_graph=True) for scale in (2, 3)))
    assert sorted(seen) == [[2, 2], [3, 3]]


@pytest.mark.parametrize("saved_by", ["function", "op"])
async def test_a_write_from_another_thread_while_the_node_computes(saved_by):
    x, factor = leaf(1, 2), ag.ones(2, dtype=ag.float64)

    def write_meanwhile(value):
        writer = unrelated_thread(factor.mul_, 2)
        writer.start()
        writer.join()
        return value

    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x * factor

    if saved_by == "function":
        y = function(ag, forward, lambda ctx, g: (write_meanwhile(g * ctx.saved_tensors[0]), None)).apply(x, factor)
    else:
        with graph.saved_tensors_hooks(lambda tensor: tensor, write_meanwhile):
            y = x * factor
    with pytest.raises(RuntimeError, match="modified"):
        await y.sum().backward_async()
    assert x.grad is None


async def test_a_write_that_has_begun_but_not_ended():
    begun, finish = threading.Event(), threading.Event()

    @ag.library.custom_op(mutates_args=["array"])
    def slow_write(array):
        begun.set()
        finish.wait(PATIENCE)

    x, factor = leaf(1, 2), ag.ones(2, dtype=ag.float64)
    before = (x * factor).sum()
    writer = asyncio.create_task(asyncio.to_thread(slow_write, factor))
    await asyncio.to_thread(begun.wait, PATIENCE)
    during = (x * factor).sum()
    with pytest.raises(RuntimeError, match="modified"):
        await before.backward_async()
    finish.set()
    await writer
    with pytest.raises(RuntimeError, match="modified"):
        await during.backward_async()
    assert factor._version == 1


def test_blocking_passes_nest_a_thousand_deep():
    bottom = leaf(1)

    def root(depth):
        def backward(ctx, grad):
            root(depth - 1).backward()
            return grad

        with ag.enable_grad():
            return function(ag, lambda ctx, x: x * 1, backward).apply(leaf(1)) if depth else bottom * 3

    root(1000).backward()
    asyncio.run(root(1000).backward_async())
    assert bottom.grad.item() == 6


@pytest.mark.one_loop
async def test_awaited_passes_nest_a_thousand_deep():
    bottom = leaf(1)

    def root(depth):
        async def backward(ctx, grad):
            await root(depth - 1).backward_async()
            return grad

        with ag.enable_grad():
            return function(ag, lambda ctx, x: x * 1, backward).apply(leaf(1)) if depth else bottom * 3

    await root(1000).backward_async()
    assert bottom.grad.item() == 3


@pytest.mark.parametrize("commits", [1, 2])
def test_an_in_place_op_on_a_grad_loses_no_commit_of_another_thread(commits):
    x, remaining = leaf(1), list(range(commits))
    x.backward()

    def doubled(grad):
        result = grad * 2
        if remaining:
            remaining.pop()
            other = unrelated_thread(x.backward)
            other.start()
            other.join()
        return result

    inplace(doubled)(x.grad)
    assert x.grad.item() == 2 * (1 + commits)


async def test_once_differentiable_covers_a_def_that_returns_an_awaitable():
    async def times_two(grad):
        return grad.detach() * 2

    class Double(ag.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(ag.autograd.function.once_differentiable(lambda ctx, grad: times_two(grad)))

    x = leaf(3)
    (first,) = await ag.autograd.grad_async(Double.apply(x) ** 2, x, create_graph=True)
    assert first.tolist() == [24]
    with pytest.raises(RuntimeError, match="differentiated twice"):
        await first.backward_async()


async def test_gradcheck_reports_a_bad_call_at_its_caller():
    with pytest.raises(TypeError, match=r"gradcheck: unexpected keyword 'epsilon'.*eps"):
        await ag.autograd.gradcheck_async(ag.sin, leaf(1), epsilon=1)
    with pytest.warns(UserWarning, match="not float64") as caught:
        await ag.autograd.gradcheck_async(ag.sin, ag.ones(1, requires_grad=True), raise_exception=False)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("fails", [False, True])
async def test_a_context_that_outlives_a_backward_keeps_no_graph(fails):
    contexts = []  # as a pooled connection's callbacks do

    class Pooled(ag.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        async def backward(ctx, grad):
            contexts.append(contextvars.copy_context())
            return grad * ctx.saved_tensors[int(fails)]

    x = ag.tensor(1.0, requires_grad=True)
    y = Pooled.apply(x)
    references = weakref.ref(x), weakref.ref(y.grad_fn)
    with pytest.raises(IndexError) if fails else contextlib.nullcontext():
        await y.backward_async()
    del x, y
    await asyncio.sleep(0)
    gc.collect()
    assert contexts and [each() for each in references] == [None, None]
