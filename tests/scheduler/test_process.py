"""Imports, signals, forks, exits and loops that go away."""

import asyncio
import gc
import threading
import weakref

import pytest

import aiograd as ag
from tests.helpers import PATIENCE, Blocker, calling, chain, grad_of, leaf, run_program, turns, until

PRELUDE = """
        import asyncio, os, signal, threading, aiograd as ag
        from tests.helpers import Blocker, awaiting, calling, chain, leaf
"""


def test_import_starts_no_thread_and_loads_no_extra():
    program = """
        import sys, threading, aiograd
        print(threading.active_count(), {"torch", "scipy", "safetensors", "dask", "cupy", "uvloop"} & set(sys.modules))
    """
    assert run_program(program) == "1 set()"


@pytest.mark.parametrize(
    "run",
    [
        "calling(interrupt, deep).sum().backward()",
        "awaiting(interrupt_and_wait, deep).sum().backward()",
        "asyncio.run(calling(interrupt, deep).sum().backward_async())",
        "asyncio.run(awaiting(interrupt_and_wait, deep).sum().backward_async())",
    ],
)
def test_ctrl_c_changes_no_gradient_and_the_engine_goes_on(run):
    program = f"""
        x, y = leaf(1.0), leaf(1.0)
        deep = chain(x, 20_000) + y
        def interrupt():
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                ag.check_cancelled()
        async def interrupt_and_wait():
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Event().wait()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            {run}
        except KeyboardInterrupt:
            print(x.grad, y.grad, end=" ")
        asyncio.run(y.sum().backward_async())
        print(y.grad.item(), ag.current_engine().statistics().running)
    """
    assert run_program(PRELUDE + program) == "None None 1.0 0"


def test_exit_waits_for_no_stuck_user_code():
    program = """
        stuck = threading.Event()
        async def main():
            global task
            task = calling(lambda: (stuck.set(), threading.Event().wait()), leaf(1.0)).sum().start_backward()
            while not stuck.is_set():
                await asyncio.sleep(0.001)
        asyncio.new_event_loop().run_until_complete(main())
        print("leaving")
    """
    assert run_program(PRELUDE + program) == "leaving"


def test_fork_works_after_and_during_a_pass():
    program = """
        def use_engine_in_child():
            if not (child := os.fork()):
                def train():
                    x = ag.ones(300_000, requires_grad=True)
                    asyncio.run(calling(lambda: None, x * x).sum().backward_async())
                    os._exit(0 if x.grad[0] == 2 and ag.current_engine().statistics().running == 0 else 1)
                signal.alarm(30)
                threading.Thread(target=train).start()
                threading.Event().wait()
            return os.waitpid(child, 0)[1]
        async def main():
            await calling(lambda: None, ag.ones(300_000, requires_grad=True) * 2).sum().backward_async()
            after, blocker = use_engine_in_child(), Blocker()
            task = calling(blocker, leaf(1.0)).sum().start_backward()
            await blocker.wait_entered()
            during = use_engine_in_child()
            blocker.release.set()
            await task
            print(after, during, task.committed)
        asyncio.run(main())
    """
    assert run_program(PRELUDE + program) == "0 0 True"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("where", ["on the loop", "on a thread"])
def test_a_loop_closed_under_a_pass_commits_nothing_and_frees_its_slot(where):
    x, blocker, loop = leaf(1.0), Blocker(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # it reports the tasks that were left pending

    async def start():
        loss = (chain(x, 20_000) if where == "on the loop" else calling(blocker, x)).sum()
        loss.start_backward()
        await (turns(5) if where == "on the loop" else blocker.wait_entered())

    with ag.Engine(max_passes=1).use() as engine:
        loop.run_until_complete(start())
        loop.close()
        blocker.release.set()
        asyncio.run(asyncio.wait_for((x * 5.0).sum().backward_async(), PATIENCE))
    assert grad_of(x) == [5.0] and engine.statistics().running == 0
    gc.collect()


def test_a_finished_loop_is_not_kept_alive():
    async def main():
        x = ag.ones(300_000, requires_grad=True)
        await asyncio.gather(*(x.sum().backward_async() for _ in range(3)))
        return weakref.ref(asyncio.get_running_loop())

    with ag.Engine().use() as engine:
        loop = asyncio.run(main())
    asyncio.run(engine.aclose())
    gc.collect()
    assert loop() is None


def test_a_child_forked_inside_offload_or_during_a_write_can_run_passes():
    program = """
        from aiograd._ops.core.inplace import write_in_place
        x, blocker = leaf(1.0), Blocker()
        x.sum().backward()
        def write_slowly():
            write_in_place("test", [x.grad], lambda _: blocker())
        threading.Thread(target=write_slowly).start()
        blocker.entered.wait()
        def fork():
            if not (child := os.fork()):
                signal.alarm(30)
                awaiting(lambda: asyncio.sleep(0), x).sum().backward()
                os._exit(int(x.grad.item() != 2))
            return os.waitpid(child, 0)[1]
        print(asyncio.run(ag.offload(fork)))
        blocker.release.set()
    """
    assert run_program(PRELUDE + program) == "0"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_offloaded_code_stops_when_its_loop_is_closed():
    started, stopped, loop = threading.Event(), threading.Event(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)

    def train_for_ever():
        started.set()
        try:
            while True:
                ag.check_cancelled()
        finally:
            stopped.set()

    with ag.Engine().use():
        task = loop.create_task(ag.offload(train_for_ever))
    loop.run_until_complete(until(started.is_set))
    loop.close()
    assert stopped.wait(PATIENCE) and not task.done()
    del task
    gc.collect()
