"""Saving to and loading from file objects."""

import asyncio
import gzip
import io
import json
import pickle
import tempfile

import pytest
import safetensors.numpy

import aiograd as ag
from aiograd.serialization._library import CHUNK_BYTES
from tests.helpers import Blocker, turns

STATE = {"w": ag.tensor([1.0, 2.0]), "epoch": (7,)}


@pytest.fixture(autouse=True)
def leaves_no_temporary_file(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not list(folder.iterdir())


def saved(state):
    file = io.BytesIO()
    ag.save(state, file)
    return file.getvalue()


def is_the_state(loaded):
    return (loaded["w"].tolist(), loaded["epoch"]) == ([1, 2], (7,))


def holding(data):
    file = io.BytesIO()
    file.write(data)
    return file


class Trickle(io.RawIOBase):
    """Cannot seek, and moves three bytes a call."""

    def __init__(self, data=b""):
        self.inner = io.BytesIO(data)

    def write(self, data):
        return self.inner.write(data[:3])

    def read(self, size):
        return self.inner.read(min(size, 3))


async def test_the_format_is_that_of_a_path(tmp_path):
    path = tmp_path / "state"
    with path.open("wb") as file:
        await ag.save_async(STATE, file)
        assert is_the_state(ag.load(path))
    ag.save(STATE, path)
    with path.open("rb") as file:
        assert (await ag.load_async(file, "cpu:1"))["w"].device == ag.device("cpu:1")
        assert not file.closed
    assert safetensors.numpy.load(saved(STATE))["w"].tolist() == [1, 2]


def test_saves_follow_each_other_in_one_file():
    file = holding(b"before")
    for state in (STATE, "no tensors", ag.ones(CHUNK_BYTES)):
        ag.save(state, file)
    file.write(b"after")
    file.seek(6)
    assert is_the_state(ag.load(file))
    assert (ag.load(file), ag.load(file).sum().item(), file.read()) == ("no tensors", CHUNK_BYTES, b"after")


def test_files_that_cannot_seek_or_move_little_at_a_time(tmp_path):
    ag.save(STATE, file := Trickle())
    assert is_the_state(ag.load(Trickle(file.inner.getvalue())))
    with gzip.open(tmp_path / "state.gz", "wb") as file:
        ag.save(STATE, file)
    with gzip.open(tmp_path / "state.gz") as file:
        assert is_the_state(ag.load(file))


def test_bytes_cut_anywhere_are_called_truncated():
    whole = saved(STATE)
    for length in range(1, len(whole)):
        with pytest.raises(RuntimeError, match=r"load: the BytesIO .*truncated"):
            ag.load(io.BytesIO(whole[:length]))
    with pytest.raises(RuntimeError, match=r"seek\(0\)"):
        ag.load(holding(whole))


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (pickle.dumps({"w": [1.0] * 9}), "is a pickle"),
        (b"<!doctype html><title>404</title>", "not a safetensors file.*doctype"),
        ((2**40).to_bytes(8, "little") + b'{"', "damaged"),
        (with_header({"w": {"data_offsets": [0, float("inf")]}}), "damaged"),
        (with_header({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 4]}}), "damaged"),
        (with_header([]), "damaged"),
    ],
)
def test_other_bytes_are_named_and_not_read_to_their_end(start, words):
    file = io.BytesIO(start + bytes(1000))
    with pytest.raises(RuntimeError, match=words):
        ag.load(file)
    assert file.tell() < 200


def test_what_is_not_a_blocking_binary_file_is_refused(tmp_path):
    class Async:
        async def read(self, size): ...
        async def write(self, data): ...

    class NotReady(io.RawIOBase):
        read = write = lambda self, argument: None

    closed = io.BytesIO()
    closed.close()
    cases = [(io.StringIO(), TypeError, "holds text"), (Async(), TypeError, "is async"), (3, TypeError, "a path")]
    for file, error, words in [*cases, (closed, ValueError, "is closed"), (NotReady(), BlockingIOError, "blocks")]:
        with pytest.raises(error, match=words):
            ag.save(STATE, file)
        with pytest.raises(error, match=words):
            ag.load(file)
    with pytest.raises(TypeError, match=r"wrap it in io\.BytesIO"):
        ag.load(saved(STATE))
    with (tmp_path / "state").open("wb") as file, pytest.raises(OSError, match="not readable; open it with 'rb'"):
        ag.load(file)


def test_a_failed_write_is_cut_off_again():
    class Full(io.BytesIO):
        def write(self, data):
            super().write(data[:5])
            raise OSError("no space left")

    file = Full(b"old")
    file.seek(3)
    with pytest.raises(OSError, match="no space"):
        ag.save(STATE, file)
    assert (file.getvalue(), file.tell()) == (b"old", 3)


async def test_a_cancel_at_any_turn_tells_the_truth():
    for delay in range(1000):
        file = holding(b"old")
        task = asyncio.create_task(ag.save_async(STATE, file))
        await turns(delay if delay < 8 else delay**2)
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            break
        assert (file.getvalue(), file.tell()) == (b"old", 3)
    assert is_the_state(ag.load(io.BytesIO(file.getvalue()[3:])))


@pytest.mark.parametrize("size", [1, CHUNK_BYTES], ids=["in_the_last_write", "in_an_earlier_write"])
async def test_a_cancel_while_writing_is_cut_off_again(size):
    class Held(io.BytesIO):
        def write(self, data):
            blocker()
            return super().write(data)

    blocker, file = Blocker(), Held()
    task = asyncio.create_task(ag.save_async(ag.ones(size), file))
    await blocker.wait_entered()
    task.cancel()
    blocker.release.set()
    await asyncio.wait([task])
    assert (task.cancelled(), file.getvalue()) == (True, b"")


def test_nothing_is_written_of_a_tensor_that_changes_meanwhile(monkeypatch):
    weight, file, write = ag.zeros(1_000_000), Trickle(), safetensors.numpy.save_file
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda *args: (weight.add_(1), write(*args)))
    with pytest.raises(RuntimeError, match="modified in place"):
        ag.save(weight, file)
    assert file.inner.getvalue() == b""
