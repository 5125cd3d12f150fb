"""A Learner's file."""

import asyncio
import shutil
from pathlib import Path

import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.serving import Learner
from aiograd.serving._checkpoint import Checkpoint
from tests.helpers import PATIENCE
from tests.serving.models import counter, counts_of, learner_of, line, squared_error

pytest.importorskip("filelock")
pytest.importorskip("safetensors")
pytestmark = pytest.mark.one_loop


def with_every_kind_of_state(path):
    ag.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
    optimizers = optim.Adam(model[:3].parameters(), lr=0.1), optim.SGD(model[3].parameters(), lr=0.1, momentum=0.9)
    schedules = [optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]
    return Learner(model, optimizers, squared_error, min_batch=2, schedules=schedules, checkpoint=path)


async def teach(learner, steps):
    return [
        await asyncio.gather(*(learner.learn([x + 0.5 * n], x, key=(n, int(x))) for x in (1.0, 2.0))) for n in steps
    ]


def state_of(learner):
    return {name: value.tolist() for name, value in learner.model.state_dict().items()}, learner.statistics()


async def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path):
    async with with_every_kind_of_state(tmp_path / "unbroken") as unbroken:
        losses = await teach(unbroken, range(6))
    async with with_every_kind_of_state(tmp_path / "stopped") as stopped:
        await teach(stopped, range(3))
    async with with_every_kind_of_state(tmp_path / "stopped") as resumed:
        assert await teach(resumed, range(6)) == losses
    assert state_of(resumed) == state_of(unbroken)


async def test_a_checkpoint_of_format_1_opens_whole(tmp_path):
    path = shutil.copy(Path(__file__).with_name("learner_format_1.safetensors"), tmp_path)
    saved = ag.load(path)
    async with with_every_kind_of_state(path) as learner:
        assert await teach(learner, range(1)) == [saved["learner"]["answers"][:2]]
        assert learner.statistics()[:2] == (3, 6)
        assert state_of(learner)[0] == {name: value.tolist() for name, value in saved["model"].items()}
    assert repr(ag.load(path)) == repr(saved)


async def test_each_periodic_save_is_of_one_step_while_learning_goes_on(tmp_path):
    path, seen = tmp_path / "counts", set()
    async with counter(5_000, checkpoint=path, checkpoint_seconds=0.001) as learner, asyncio.timeout(PATIENCE):
        number = 0
        while len(seen) < 3:
            await learner.learn(number % 5_000, 1.0, key=number)
            number += 1
            if path.exists():
                saved = ag.load(path)
                assert saved["model"]["weight"].sum().item() == saved["learner"]["examples"]
                assert saved["learner"]["keys"] == list(range(saved["learner"]["examples"]))
                seen.add(saved["learner"]["examples"])


async def test_a_block_that_raises_still_saves_and_unlocks(tmp_path):
    with pytest.raises(KeyError):
        async with counter(2, checkpoint=tmp_path / "counts") as learner:
            await learner.learn(1, 1.0)
            raise KeyError
    async with counter(2, checkpoint=tmp_path / "counts") as learner:
        assert counts_of(learner) == [0, 1]


async def test_a_second_learner_is_refused_also_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    async with counter(2, checkpoint=tmp_path / "counts"):
        with pytest.raises(RuntimeError, match=r"another Learner.*counts"):
            await counter(2, checkpoint=tmp_path / "link" / "counts").__aenter__()


def another_model(path):
    ag.save({**ag.load(path), "model": {"weight": ag.ones(2, 2)}}, path)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (another_model, "shape"),
        (lambda path: ag.save({**ag.load(path), "aiograd.learner": 2}, path), "upgrade"),
        (lambda path: ag.save(line().state_dict(), path), "not a Learner's"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "truncated|damaged|incomplete"),
    ],
)
async def test_a_file_that_does_not_fit_changes_nothing_and_is_kept(tmp_path, spoil, message):
    async with learner_of(line(), checkpoint=(path := tmp_path / "line")) as learner:
        await learner.learn([1.0], 2.0)
    spoil(path)
    before, optimizer = path.read_bytes(), optim.SGD((model := line(7.0)).parameters(), lr=0.125)
    for _ in range(2):  # the lock is free again
        with pytest.raises(RuntimeError, match=message):
            await Learner(model, optimizer, squared_error, checkpoint=path).__aenter__()
    assert (model.weight.item(), optimizer.param_groups[0]["lr"], path.read_bytes()) == (7, 0.125, before)


async def test_a_missing_folder_is_found_on_entry(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        await counter(2, checkpoint=tmp_path / "nowhere" / "counts").__aenter__()


@pytest.mark.parametrize("stem", ["short[1]", "a-name-that-is-much-longer-than-that-of-its-drafts-may-be"])
async def test_the_drafts_that_a_crash_left_are_removed_but_not_a_neighbours(tmp_path, monkeypatch, stem):
    def draft_left_by_saving(path):
        earlier = set(tmp_path.iterdir())
        with monkeypatch.context() as crashing:
            crashing.setattr("os.replace", lambda *paths: None)
            ag.save({}, path)
        (draft,) = set(tmp_path.iterdir()) - earlier
        return draft

    own, neighbours = draft_left_by_saving(tmp_path / f"{stem}-1"), draft_left_by_saving(tmp_path / f"{stem}-2")
    async with with_every_kind_of_state(tmp_path / f"{stem}-1"):
        assert not own.exists() and neighbours.exists()


async def test_extra_state_is_saved_as_it_was_between_the_steps(tmp_path):
    class Noting(nn.Linear):
        def get_extra_state(self):
            return self.notes

    model = Noting(1, 1)
    model.notes = {"seen": [1]}
    taken = Checkpoint(tmp_path / "file", model, [], []).take({})
    model.notes["seen"].append(2)
    await taken.save()
    assert ag.load(tmp_path / "file")["model"]["_extra_state"] == {"seen": [1]}
