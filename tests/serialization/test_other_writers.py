"""Weight files as other tools write and change them, and what makes a save last."""

import asyncio
import enum
import json
import os
import stat
import struct
import threading

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import aiograd as ag
from aiograd import nn

INDEX = "model.safetensors.index.json"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for number, (name, file) in enumerate(SHARDS.items()):
        save_file({name: np.array([number])}, folder / file)
    write_index(folder, SHARDS)
    return folder


def write_index(folder, places, encoding="utf-8"):
    (folder / INDEX).write_text(json.dumps({"weight_map": places}, indent=2), encoding, newline="\r\n")


def write_raw(path, dtype, shape, data=b""):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


def edit(path, tensors=None, metadata=None):
    with safe_open(path, "np") as file:
        old = file.metadata()
    save_file({name: x.copy() for name, x in load_file(path).items()} | (tensors or {}), path, old | (metadata or {}))


def listed(state):
    return {key: listed(x) if isinstance(x, dict) else x.tolist() for key, x in state.items()}


def tied():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_load_by_their_index_or_folder(folder, encoding):
    write_index(folder, SHARDS, encoding)
    assert listed(ag.load(folder)) == listed(ag.load(folder / INDEX)) == {"a": [0], "b": [1]}


def test_the_files_of_a_folder_may_be_links_as_in_a_cache(folder):
    for number, file in enumerate(list(folder.iterdir())):
        file.symlink_to(file.rename(folder.parent / f"blob{number}"))
    assert listed(ag.load(folder)) == {"a": [0], "b": [1]}


@pytest.mark.parametrize("name", ["../weights.safetensors", "sub/../../weights.safetensors", "..\\x", "C:x", None])
def test_an_index_cannot_leave_its_folder(folder, path, name):
    save_file({"a": np.ones(1)}, path)
    write_index(folder, {"a": name or str(path)})
    with pytest.raises(RuntimeError, match="outside its folder"):
        ag.load(folder)


def test_an_incomplete_checkpoint_says_what_is_missing(folder):
    write_index(folder, {**SHARDS, "c": SHARDS["a"]})
    with pytest.raises(RuntimeError, match=r"'c' in 'model-00001.*lacks it"):
        ag.load(folder)
    (folder / SHARDS["b"]).unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        ag.load(folder)
    (folder / INDEX).unlink()
    with pytest.raises(IsADirectoryError, match="no index"):
        ag.load(folder)


def test_a_folder_must_hold_one_checkpoint(path):
    with pytest.raises(IsADirectoryError, match=r"no \.safetensors"):
        ag.load(path.parent)
    ag.save([1], path)
    assert ag.load(path.parent) == [1]
    ag.save([2], path.with_stem("other"))
    with pytest.raises(IsADirectoryError, match="2 checkpoints"):
        ag.load(path.parent)


@pytest.mark.parametrize(
    "text, words",
    [('{"hidden_size": 1}', "weight_map"), ('{"weight_map": {', "truncated"), ('{"a":' * 10**5, "recursion limit")],
    ids=range(3),
)
def test_other_json_is_refused(path, text, words):
    path.write_text(text)
    with pytest.raises(RuntimeError, match=rf"weights\.safetensors.*{words}"):
        ag.load(path)


@pytest.mark.parametrize(
    "dtype, data, want",
    [
        ("F8_E4M3", b"\x30\xc0\x7e\x7f", [0.5, -2, 448, np.nan]),
        ("F8_E5M2", b"\x38\xc0\x7c\x01", [0.5, -2, np.inf, 2**-16]),
        ("F8_E4M3FNUZ", b"\x40\x80", [1, np.nan]),
        ("F8_E5M2FNUZ", b"\x40\x80", [1, np.nan]),
        ("F8_E8M0", b"\x7f\x80", [1, 2]),
        ("F8_E4M3", b"\x30", 0.5),
        ("BF16", b"\x80\x3f", 1),
    ],
)
def test_narrow_floats_become_float32(path, dtype, data, want):
    got = ag.load(write_raw(path, dtype, np.shape(want), data))["w"]
    np.testing.assert_array_equal(got.numpy(), np.array(want, "f4"), strict=True)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("key", ["0.weight", "1.weight"])
def test_a_tied_weight_may_come_once(key, assign):
    model = tied()
    assert not any(model.load_state_dict({key: ag.full((1, 1), 7.0)}, assign=assign))
    assert model[0].weight is model[1].weight and model[0].weight.item() == 7
    assert model.load_state_dict({}, strict=False).missing_keys == ["0.weight", "1.weight"]


def test_a_tie_that_the_metadata_notes_is_restored(path):
    save_file({"0.weight": np.ones(1)}, path, {"1.weight": "0.weight", "largest": "0.weight"})
    state = ag.load(path)
    assert list(state) == ["0.weight", "1.weight"] and state["0.weight"] is state["1.weight"]


async def test_a_scalar_buffer_takes_one_element():
    norm = nn.BatchNorm1d(1)
    await norm.load_state_dict_async({**norm.state_dict(), "num_batches_tracked": ag.tensor([5])})
    assert norm.num_batches_tracked.tolist() == 5
    norm.load_state_dict({**norm.state_dict(), "num_batches_tracked": ag.tensor([6])}, assign=True)
    assert norm.num_batches_tracked.tolist() == 6


def test_keys_that_differ_by_a_prefix_get_that_advice():
    inner = nn.Linear(1, 1)
    outer = nn.ModuleDict({"module": inner})
    for model, other, verb in (inner, outer, "remove"), (outer, inner, "add"):
        with pytest.raises(RuntimeError, match=rf"prefix 'module\.'; {verb}") as raised:
            model.load_state_dict(other.state_dict())
        assert "strict=False" not in str(raised.value)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda state: {"optimizer": {"state": {}}, "model": state}, "state['model']"),
        (lambda state: {key.replace("bert", "roberta"): x for key, x in state.items()}, "('roberta.', 'bert.')"),
        (lambda state: {key.replace(".", "._orig_mod."): x for key, x in state.items()}, "('_orig_mod.', '')"),
    ],
)
def test_nested_or_renamed_keys_get_that_advice(change, words):
    model = nn.ModuleDict({"bert": nn.Linear(1, 1)})
    with pytest.raises(RuntimeError) as raised:
        model.load_state_dict(change(model.state_dict()))
    assert words in str(raised.value) and "strict=False" not in str(raised.value)


@pytest.mark.parametrize("name", ["model.safetensors.index.fp16.json", "model.safetensors.fp16.index.json"])
def test_a_folder_may_hold_the_index_of_a_variant(folder, name):
    (folder / INDEX).rename(folder / name)
    assert listed(ag.load(folder)) == {"a": [0], "b": [1]}


def test_an_only_shard_needs_no_index(tmp_path):
    save_file({"a": np.ones(1)}, tmp_path / "model-00001-of-00001.safetensors")
    assert listed(ag.load(tmp_path)) == {"a": [1]}


@pytest.mark.parametrize("start, words", [(b"GGUF", "a GGUF"), (b"\x89HDF", "an HDF5")])
def test_other_formats_are_named(path, start, words):
    path.write_bytes(start + b" " * 20)
    with pytest.raises(RuntimeError, match=f"is {words}"):
        ag.load(path)


async def test_a_path_may_start_at_home(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    await ag.save_async([1], f"~/{path.name}")
    assert ag.load(path) == ag.load(f"~/{path.name}") == [1]


def test_what_another_tool_adds_or_changes_is_kept(path):
    x = ag.ones(1)
    ag.save({"model": {"a": x, "b": x, "c": x}}, path)
    edit(path, {"extra": np.ones(1, "f4"), "model.d.weight": np.array([3]), "model.c": np.array([4], "f4")})
    state = ag.load(path)
    assert listed(state) == {"model": {"a": [1], "b": [1], "c": [4], "d.weight": [3]}, "extra": [1]}
    assert state["model"]["a"] is state["model"]["b"]


def test_the_copy_of_a_tie_is_not_taken_for_an_addition(path):
    key, x = enum.Enum("Part", {"HEAD": "head"}, type=str).HEAD, ag.ones(1)
    ag.save({"a": x, key: x, 1: x, "1": x}, path)
    assert list(ag.load(path)) == ["a", "head", 1, "1"]


@pytest.mark.parametrize("state", [[1], {"extra": 1}])
def test_an_added_tensor_without_a_place_is_an_error(path, state):
    ag.save(state, path)
    edit(path, {"extra": np.ones(1)})
    with pytest.raises(RuntimeError, match="'extra' that was added"):
        ag.load(path)


@pytest.mark.parametrize("shape", [[0] * 65, [0] + [2**62] * 10**4, [0, 2**62], [0, 2**63], [2**62] * 2, [2**70]])
def test_an_absurd_shape_names_the_file_and_the_limit(path, shape):
    with pytest.raises(RuntimeError, match=r"weights\.safetensors.*limit"):
        ag.load(write_raw(path, "F32", shape))


def test_deep_nesting_names_the_file_and_the_limit(path):
    ag.save([], path)
    edit(path, metadata={"aiograd.outline": "[" * 10**5 + "]" * 10**5})
    with pytest.raises(RuntimeError, match=r"weights\.safetensors.*recursion limit of \d+"):
        ag.load(path)


def on_folder_sync(monkeypatch, action):
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: action() if stat.S_ISDIR(os.fstat(file).st_mode) else fsync(file))


async def test_the_folder_is_synced_after_the_rename_and_off_the_loop(path, monkeypatch):
    seen, here = [], threading.get_ident()
    on_folder_sync(monkeypatch, lambda: seen.append((ag.load(path), threading.get_ident() == here)))
    ag.save(1, path)
    await ag.save_async(2, path)
    assert seen == [(1, True), (2, False)]


@pytest.mark.parametrize("by_timeout", [False, True])
async def test_a_cancel_after_the_rename_comes_at_the_next_await(path, monkeypatch, by_timeout):
    loop, ended, steps, limit = asyncio.get_running_loop(), threading.Event(), [], asyncio.timeout(None)

    async def save():
        async with limit:
            await ag.save_async("new", path)
        steps.append("saved")
        await asyncio.sleep(0)
        steps.append("went on")

    task = asyncio.create_task(save())
    stop = (lambda: limit.reschedule(0)) if by_timeout else task.cancel
    on_folder_sync(monkeypatch, lambda: (loop.call_soon_threadsafe(stop), ended.wait()))
    await asyncio.wait([task])
    ended.set()
    assert (ag.load(path), task.cancelled()) == ("new", not by_timeout)
    assert steps == ["saved", "went on"][: 1 + by_timeout]
