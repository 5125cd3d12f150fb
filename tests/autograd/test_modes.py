"""Modes belong to the task, and decorate all four kinds of function."""

import asyncio
import inspect

import pytest

import aiograd as ag
from aiograd.autograd import forward_ad
from tests.helpers import Gate, leaf


def packs():
    return (leaf(1).sin().grad_fn._saved_self == 7).item()


MODES = {
    "no_grad": (ag.no_grad, lambda: not ag.is_grad_enabled()),
    "set_grad_enabled": (lambda: ag.set_grad_enabled(False), lambda: not ag.is_grad_enabled()),
    "inference_mode": (ag.inference_mode, ag.is_inference_mode_enabled),
    "detect_anomaly": (ag.autograd.detect_anomaly, ag.is_anomaly_enabled),
    "set_detect_anomaly": (lambda: ag.autograd.set_detect_anomaly(True), ag.is_anomaly_enabled),
    "saved_tensors_hooks": (lambda: ag.autograd.graph.saved_tensors_hooks(lambda t: t * 7, lambda t: t), packs),
}
every_mode = pytest.mark.parametrize(("switch", "is_on"), MODES.values(), ids=MODES)


@every_mode
async def test_decorating_each_kind_of_function(switch, is_on):
    @switch()
    def plain():
        return is_on()

    @switch()
    async def coroutine():
        await asyncio.sleep(0)
        return is_on()

    @switch()
    def generator():
        yield is_on()
        yield is_on()

    @switch()
    async def async_generator():
        yield is_on()
        await asyncio.sleep(0)
        yield is_on()

    assert inspect.iscoroutinefunction(coroutine) and inspect.isasyncgenfunction(async_generator)
    assert [plain(), await coroutine(), is_on()] == [True, True, False]
    assert [(inside, is_on()) for inside in generator()] == [(True, False)] * 2
    assert [(inside, is_on()) async for inside in async_generator()] == [(True, False)] * 2


@every_mode
async def test_a_block_that_awaits_leaves_other_tasks_alone(switch, is_on):
    gate = Gate()

    async def inside():
        with switch():
            await gate()
            return is_on(), await ag.offload(is_on)

    task = asyncio.create_task(inside())
    await gate.wait_reached()
    assert not is_on()
    gate.release.set()
    assert await task == (True, True)


async def test_tasks_share_one_switch_and_leave_it_in_any_order():
    shared, gates = ag.no_grad(), (Gate(), Gate())

    async def use(gate, before):
        ag.set_grad_enabled(before)
        with shared:
            await gate()
        return ag.is_grad_enabled()

    tasks = [asyncio.create_task(use(gate, before)) for gate, before in zip(gates, (True, False))]
    for gate in gates:
        await gate.wait_reached()
    for gate in gates:
        gate.release.set()
    assert await asyncio.gather(*tasks) == [True, False]


async def test_an_async_generator_gets_values_errors_and_its_close_in_the_mode_from_any_task():
    log = []

    @ag.no_grad()
    async def generator():
        try:
            log.append((yield))
            yield
        except KeyError:
            yield ag.is_grad_enabled()
        finally:
            log.append(ag.is_grad_enabled())

    running = generator()
    steps = running.asend(None), running.asend("sent"), running.athrow(KeyError()), running.aclose()
    assert [await asyncio.ensure_future(step) for step in steps] == [None, None, False, None]
    assert log == ["sent", False]


def test_decorating_a_class_is_refused():
    with pytest.raises(TypeError, match="methods"):
        ag.no_grad()(dict)


async def test_each_task_has_its_own_dual_level():
    async def slope(direction, gate):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(ag.ones(1), ag.full((1,), direction))
            await gate()
            return forward_ad.unpack_dual(x * 2).tangent.item()

    gates = Gate(), Gate()
    tasks = [asyncio.create_task(slope(direction, gate)) for direction, gate in zip((1.0, 5.0), gates)]
    await gates[1].wait_reached()
    for gate, task, expected in zip(gates, tasks, (2, 10)):
        gate.release.set()
        assert await task == expected


async def test_anomaly_mode_shows_the_forward_line_in_an_awaited_pass():
    with ag.autograd.detect_anomaly():
        culprit = leaf(0).sqrt()
        with pytest.raises(RuntimeError, match="SqrtBackward0 returned nan") as caught:
            await (culprit * 0).backward_async()
    assert "culprit = leaf(0).sqrt()" in "".join(caught.value.__notes__)
