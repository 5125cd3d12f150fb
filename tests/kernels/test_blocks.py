"""Large arrays share blocks of memory over time, and never at the same time."""

import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiograd as ag
from aiograd._kernels import blocks
from aiograd._kernels.blocks import HUGE_PAGE, MOST_KEPT, host_array

SIZE = 100_000


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(blocks, "_shelves", blocks._Shelves())
    monkeypatch.setattr(blocks, "monotonic", lambda: now[0])
    return now


def block_of(array):
    return weakref.ref(array.base)


def test_a_freed_block_is_used_again_and_zeroed_on_request():
    first = host_array((SIZE,), ag.float32)
    first.fill(1)
    block = block_of(first)
    del first
    second = host_array((SIZE - 10,), ag.int32, zeroed=True)
    assert second.base is block() and not second.any()


HOLDERS = {
    "view": lambda tensor: tensor[5:],
    "array": lambda tensor: tensor.numpy()[::2],
    "buffer": lambda tensor: memoryview(tensor.numpy()),
    "dlpack": lambda tensor: np.from_dlpack(tensor.numpy()),
    "strided": lambda tensor: tensor.unfold(0, 2, 2),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_block_is_not_used_again_while_anything_refers_to_it(holder):
    held = HOLDERS[holder](ag.ones(SIZE) * 2)
    others = [ag.ones(SIZE) * 3 for _ in range(3)]
    assert (np.asarray(held) == 2).all() and all(other.min() == 3 for other in others)


def test_threads_never_get_one_block():
    def work(number):
        return all((ag.ones(SIZE) * number + 1).unique().tolist() == [number + 1] for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_what_is_kept_is_bounded():
    arrays = [host_array((1 << 20,), ag.uint8) for _ in range(100)]
    kept = list(map(block_of, arrays))
    del arrays
    assert sum(block() is not None for block in kept) == MOST_KEPT >> 20


@pytest.mark.parametrize("later", [blocks.let_go_of_unused_blocks, lambda: host_array((3 * SIZE,), ag.float32)])
def test_a_block_that_is_no_longer_asked_for_is_let_go(clock, later):
    block = block_of(host_array((SIZE,), ag.float32))
    later()
    assert block() is not None
    clock[0] += 2
    kept = later(), later()
    assert block() is None, kept


def test_nothing_is_kept_while_memory_is_traced():
    tracemalloc.start()
    try:
        block = block_of(host_array((SIZE,), ag.float32))
    finally:
        tracemalloc.stop()
    assert block() is None


@pytest.mark.parametrize("pages", [1, 1.24, 1.26, 1.74, 1.76, 2.25, 3])
def test_a_huge_array_is_aligned_and_in_a_block_of_bounded_size(pages):
    array = host_array((int(pages * HUGE_PAGE) // 4,), ag.float32)
    assert array.ctypes.data % HUGE_PAGE == 0 and array.flags.writeable
    assert array.base.nbytes <= array.nbytes + 2.5 * HUGE_PAGE


@pytest.mark.parametrize("rows", [2_000, 20_000])
@pytest.mark.parametrize("is_let_go", [False, True])
def test_a_grad_in_a_block_is_still_seen_through_its_views(clock, rows, is_let_go):
    table, some = ag.ones(rows, 64, requires_grad=True), ag.arange(100)
    table[some].sum().backward()
    seen = table.grad[0]
    clock[0] += 2 * is_let_go
    blocks.let_go_of_unused_blocks()
    table[some].sum().backward()
    assert seen[0].item() == 2 and table.grad.sum().item() == 2 * 100 * 64
