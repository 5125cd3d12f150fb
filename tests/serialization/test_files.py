"""Saving and loading: round trips, atomic replacement, and files that are not what they should be."""

import asyncio
import contextlib
import json
import os
import pickle
import stat
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import aiograd as ag
from aiograd import nn, optim
from tests.helpers import Blocker, run_program, turns

LARGE = 1_000_000  # elements; more than a save copies at its start


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def held_writer(monkeypatch):
    """Holds a save just before its bytes are written."""
    blocker, write = Blocker(), safetensors.numpy.save_file
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda *args: (blocker(), write(*args)))
    return blocker


def plain(value):
    """Comparable with ==, types included."""
    if isinstance(value, ag.Tensor):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    return type(value), [plain(item) for item in value] if isinstance(value, list | tuple) else value


def write_raw(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_nested_state_round_trips(path):
    grid = ag.tensor(np.arange(6).reshape(2, 3))
    state = {
        "dtypes": [grid.to(dtype=dtype) for dtype in ("bool", "uint8", "int16", "uint64", "float16", "float64")],
        "layouts": (
            grid.T,
            grid[:, ::2],
            grid[:1].expand(4, 3),
            grid[1, 1],
            grid[:0],
            ag.from_numpy(grid.numpy()[::-1]),
        ),
        "a.b": grid + 1,
        "a": {"b": grid + 2, 0: None, "0": [True, 1, 1.0, float("inf"), "é\n<", (), {}], "tensor": "text"},
        "__metadata__": grid + 3,
    }
    ag.save(state, path)
    assert plain(ag.load(path)) == plain(state)
    assert ag.load(str(path), map_location="cpu:1")["a.b"].device == ag.device("cpu:1")


def test_numpy_scalars_are_plain_values_also_as_keys(path):
    ag.save(dict(zip(np.array([3, 5]), np.array([0.5, 1], np.float32))), path)
    assert plain(ag.load(path)) == plain({3: 0.5, 5: 1.0})


def test_an_array_that_no_tensor_can_hold_is_refused_by_its_path(path):
    with pytest.raises(TypeError, match=r"save: obj\['classes'\] is an array of <U3.*tolist"):
        ag.save({"classes": np.array(["cat", "dog"])}, path)


def test_a_model_is_a_file_that_other_libraries_read_and_ties_come_back(path):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    ag.save(model.state_dict(), path)
    foreign = safetensors.numpy.load_file(path)
    assert foreign["0.weight"].tolist() == foreign["1.weight"].tolist() == model[0].weight.tolist()
    loaded = ag.load(path)
    loaded["0.weight"].zero_()
    assert not loaded["1.weight"].numpy().any()


async def test_training_resumes_from_one_file(path):
    def build():
        model = nn.Linear(2, 1)
        optimizer = optim.AdamW(model.parameters(), lr=0.1)
        return {"model": model, "optimizer": optimizer, "schedule": optim.lr_scheduler.StepLR(optimizer, 2)}

    async def train(parts):
        for _ in range(3):
            await (parts["model"](ag.ones(2)) ** 2).sum().backward_async()
            await parts["optimizer"].step_async()
            parts["schedule"].step()

    first, second = build(), build()
    await train(first)
    await ag.save_async({name: part.state_dict() for name, part in first.items()}, path)
    for name, state in (await ag.load_async(path)).items():
        second[name].load_state_dict(state)
    await asyncio.gather(train(first), train(second))
    for name in first:
        assert plain(second[name].state_dict()) == plain(first[name].state_dict())


def test_a_file_of_format_1_still_loads():
    expected = {
        "model": {"weight": ag.tensor([[1.0, 2.0]]), "tied": ag.tensor([[1.0, 2.0]])},
        "optimizer": {"state": {0: {"step": ag.tensor(3.0)}}, "param_groups": [{"betas": (0.9, 0.999), "fused": None}]},
        "epoch": 7,
    }
    loaded = ag.load(Path(__file__).parent / "format_1.safetensors")
    assert plain(loaded) == plain(expected)
    assert loaded["model"]["weight"].data_ptr() == loaded["model"]["tied"].data_ptr()


def sparse_gradient():
    table = nn.Embedding(6, 2, sparse=True)
    (table(ag.tensor([4, 1, 4])) * ag.tensor([1.0, 2.0])).sum().backward()
    return table.weight.grad


def test_a_sparse_tensor_loads_as_it_was_saved_now_and_in_a_file_of_format_2(path):
    ag.save({"grads": [sparse_gradient()], "epoch": 7}, path)
    for file in path, Path(__file__).parent / "format_2.safetensors":
        loaded = ag.load(file)
        (grad,) = loaded["grads"]
        assert (loaded["epoch"], grad.shape, grad.dtype) == (7, (6, 2), ag.float32)
        assert (grad.indices().tolist(), grad.values().tolist()) == ([[1, 4]], [[1, 2], [2, 4]])


def test_only_a_file_with_a_sparse_tensor_needs_format_2(path):
    for value, version in (sparse_gradient().to_dense(), "1"), (sparse_gradient().zero_(), "2"):
        ag.save({"grad": value}, path)
        assert ag.load(path)["grad"].to_dense().tolist() == value.to_dense().tolist()
        with safetensors.safe_open(path, "numpy") as file:
            assert file.metadata()["aiograd.version"] == version


def test_sparse_rows_outside_their_shape_are_refused(path):
    path.write_bytes((Path(__file__).parent / "format_2.safetensors").read_bytes().replace(b"[[6,", b"[[4,"))
    with pytest.raises(RuntimeError, match="do not fit its shape"):
        ag.load(path)


def test_bfloat16_loads_as_float32_beside_other_dtypes(path):
    header = {
        "late": {"dtype": "I8", "shape": [], "data_offsets": [6, 7]},
        "early": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]},
    }
    write_raw(path, header, bytes.fromhex("803f 20c0 807f ff"))
    assert plain(ag.load(path)) == [("early", ("float32", (3,), [1, -2.5, np.inf])), ("late", ("int8", (), -1))]


def test_a_file_cut_at_any_byte_is_called_truncated(path):
    ag.save({"w": ag.ones(2)}, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(RuntimeError, match=r"weights\.safetensors.*truncated"):
            ag.load(path)


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (write_zip, r"torch\.save.*never unpickles"),
        (lambda path: path.write_bytes(pickle.dumps({"w": [1.0] * 9})), "is a pickle"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("<!doctype html><title>404</title>"), "not a safetensors file.*doctype"),
        (lambda path: write_raw(path, {"__metadata__": {"aiograd.version": "3"}}), "format '3'.*upgrade"),
        (lambda path: write_raw(path, {"__metadata__": {"aiograd.version": "1"}}), "does not describe"),
        (
            lambda path: write_raw(path, {"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}, b"0"),
            "'w'.*F4",
        ),
    ],
)
def test_other_files_get_an_error_that_names_the_cause(path, write, words):
    write(path)
    with pytest.raises(RuntimeError, match=words):
        ag.load(path)


def test_what_only_pickle_could_store_is_refused(path):
    loop = []
    loop.append(loop)
    with pytest.raises(TypeError, match=r"obj\['model'\] is a Linear.*state_dict\(\)"):
        ag.save({"model": nn.Linear(1, 1)}, path)
    with pytest.raises(TypeError, match="key"):
        ag.save({(1, 2): 3}, path)
    with pytest.raises(ValueError, match="contains itself"):
        ag.save(loop, path)
    assert not list(path.parent.iterdir())


def test_paths_that_cannot_be_used(path):
    with pytest.raises(FileNotFoundError):
        ag.load(path)
    with pytest.raises(FileNotFoundError, match="folder"):
        ag.save({}, path / "inner")
    with pytest.raises(IsADirectoryError):
        ag.save({}, path.parent)
    with pytest.raises(TypeError, match="path"):
        ag.save(path.name, {})
    assert not list(path.parent.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="permissions and links")
def test_a_save_keeps_permissions_and_links(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest")
    ordinary.touch()
    ag.save(1, path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    ag.save(2, link)
    assert (link.is_symlink(), ag.load(path), stat.S_IMODE(path.stat().st_mode)) == (True, 2, 0o640)


def test_without_the_library_the_error_gives_the_command(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    for call in (lambda: ag.save({}, path), lambda: ag.load(path)):
        with pytest.raises(ImportError, match=r"pip install '\.\[safetensors\]'"):
            call()


def test_a_crash_while_saving_leaves_the_old_file(path):
    ag.save("old", path)
    program = (
        f"import os, aiograd; os.fsync = lambda file: os._exit(0); aiograd.save('new', {str(path)!r}); print('end')"
    )
    assert run_program(program) == ""
    assert ag.load(path) == "old"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(file):
        raise OSError("no space left")

    ag.save("old", path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        ag.save("new", path)
    assert (ag.load(path), list(path.parent.iterdir())) == ("old", [path])


async def test_a_cancel_at_any_turn_tells_the_truth_and_leaves_no_litter(path):
    ag.save("old", path)
    for delay in range(1000):
        task = asyncio.create_task(ag.save_async("new", path))
        await turns(delay if delay < 8 else delay**2)
        task.cancel()
        await asyncio.wait([task])
        assert (ag.load(path), list(path.parent.iterdir())) == ("old" if task.cancelled() else "new", [path])
        if not task.cancelled():
            break
    assert 1 < delay < 999


async def test_a_cancel_during_the_write_leaves_the_old_file(path, held_writer):
    path.write_bytes(b"old")
    task = asyncio.create_task(ag.save_async(ag.ones(2), path))
    await held_writer.wait_entered()
    task.cancel()
    held_writer.release.set()
    await asyncio.wait([task])
    assert (task.cancelled(), path.read_bytes(), list(path.parent.iterdir())) == (True, b"old", [path])


async def test_a_save_is_a_snapshot_whatever_steps_and_running_statistics_do(path, held_writer):
    weight, statistic = ag.zeros(LARGE, requires_grad=True), ag.zeros(3)
    task = asyncio.create_task(ag.save_async([weight, statistic], path))
    await held_writer.wait_entered()
    await optim.SGD([weight], lr=1).step_async([ag.ones_like(weight)])
    statistic += 1
    held_writer.release.set()
    await task
    assert not any(tensor.numpy().any() for tensor in ag.load(path))


async def test_a_large_tensor_written_in_place_fails_the_save(path, held_writer):
    weight = ag.zeros(LARGE)
    task = asyncio.create_task(ag.save_async({"weight": weight}, path))
    await held_writer.wait_entered()
    weight += 1
    held_writer.release.set()
    with pytest.raises(RuntimeError, match="'weight' was modified in place"):
        await task
    assert not list(path.parent.iterdir())


def test_a_save_waits_for_a_small_write_that_has_begun(path, monkeypatch):
    statistic = ag.zeros(2)

    def finish_write(seconds):
        statistic.numpy()[:] = 1
        statistic._writes.ended += 1

    statistic._writes.begun += 1
    monkeypatch.setattr(time, "sleep", finish_write)
    ag.save(statistic, path)
    assert ag.load(path).tolist() == [1, 1]


def test_a_load_that_a_save_overtakes_gives_one_whole_file(path, monkeypatch):
    ag.save(ag.zeros(2), path)
    safe_open, saves = safetensors.safe_open, [lambda: ag.save({"longer": ag.ones(5)}, path)]
    monkeypatch.setattr(safetensors, "safe_open", lambda *args: (saves and saves.pop()(), safe_open(*args))[1])
    assert ag.load(path)["longer"].tolist() == [1] * 5


@pytest.mark.parametrize("newer_fails", [False, True])
@pytest.mark.parametrize("through_link", [False, True])
async def test_of_saves_to_one_path_the_one_started_last_remains(path, monkeypatch, through_link, newer_fails):
    blocker, write, link = Blocker(), safetensors.numpy.save_file, path.with_name("link")
    link.symlink_to(path)
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda *args: (blocker(), write(*args)))
    older = [asyncio.create_task(ag.save_async({"step": 1}, each)) for each in (path, path.with_name("other"))]
    await blocker.wait_entered()
    monkeypatch.undo()
    with pytest.raises(TypeError) if newer_fails else contextlib.nullcontext():
        ag.save({"step": print if newer_fails else 2}, link if through_link else path)
    blocker.release.set()
    await asyncio.gather(*older)
    assert ag.load(path) == {"step": 1 if newer_fails else 2} and ag.load(path.with_name("other")) == {"step": 1}
    assert sorted(each.name for each in path.parent.iterdir()) == ["link", "other", path.name]


async def test_long_and_nested_plain_values_are_saved_as_they_were_at_the_call(path):
    def state():
        return {"losses": [0.5] * 3000, "log": [{"at": n, "tags": ["a"]} for n in range(300)], "t": (np.int8(1), [2])}

    given = state()
    saving = asyncio.create_task(ag.save_async(given, path))
    await turns(1)
    given["losses"].append(1), given["log"][0]["tags"].clear(), given["t"][1].clear()
    await saving
    assert ag.load(path) == state()


@pytest.mark.parametrize("nest", [lambda inner: {"a": inner}, lambda inner: (inner,)])
@pytest.mark.parametrize("depth", [600, 5_000])
def test_a_state_that_is_nested_too_deeply_is_refused(path, nest, depth):
    state = 1
    for _ in range(depth):
        state = nest(state)
    with pytest.raises(ValueError, match="nested too deeply"):
        ag.save(state, path)
    assert not list(path.parent.iterdir())
