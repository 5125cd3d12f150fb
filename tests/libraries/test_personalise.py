import asyncio
import importlib
import os
from pathlib import Path

import httpx
import pytest
import transformers

import aiograd as ag
from tests.helpers import Blocker

pytestmark = pytest.mark.one_loop

GENERATE = """
import sys, peft, transformers as T
name, folder, prompt = sys.argv[1:]
tokenizer, model = T.AutoTokenizer.from_pretrained(name), T.AutoModelForCausalLM.from_pretrained(name)
model = peft.PeftModel.from_pretrained(model, folder)
output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=9)
print(repr(tokenizer.decode(output[0])))
"""


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("personalise")


@pytest.fixture
def tiny(example, tmp_path):
    ag.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)).save_pretrained(tmp_path / "m")
    transformers.AutoTokenizer.from_pretrained(example.DEFAULT_MODEL).save_pretrained(tmp_path / "m")
    return lambda: example.Tenants(tmp_path / "m", tmp_path / "adapters")


def weights_of(tenants, name):
    return [each.tolist() for each in tenants.adapters[name].weights.values()]


@pytest.mark.timeout(600)
async def test_each_tenant_learns_its_own_words_and_peft_on_pytorch_says_the_same(example, run, tmp_path, capsys):
    await example.main(["--adapters", str(tmp_path)])
    printed = capsys.readouterr().out
    said = dict(line.split(": ", 1) for line in printed.splitlines() if ": '" in line)
    assert "bread" in said["bakery"] and "tyres" in said["garage"] and "504" in printed
    assert "bread" not in said["newcomer"] + said["garage"]
    theirs = run(os.environ["ORACLE"], "-c", GENERATE, example.DEFAULT_MODEL, tmp_path / "bakery", example.PROMPT)
    assert theirs.strip() == said["bakery"]


async def test_tenants_that_learn_at_once_learn_what_they_would_alone_and_resume(tiny):
    tenants, texts = tiny(), ["one text here", "and a longer one there"]
    await asyncio.gather(tenants.learn("a", texts), tenants.learn("b", ["other words"]))
    await tenants.learn("alone", texts)
    assert weights_of(tenants, "a") == weights_of(tenants, "alone") != weights_of(tenants, "b")
    assert all(each.grad is None for each in tenants.model.parameters())
    await tenants.save("a")
    assert weights_of(tiny(), "a") == weights_of(tenants, "a")


async def test_a_lesson_that_is_cancelled_in_its_backward_pass_teaches_nothing(tiny):
    tenants, blocker = tiny(), Blocker()
    await tenants.learn("a", ["one text here"])
    before = weights_of(tenants, "a")
    tenants.model.transformer.h[0].mlp.register_full_backward_hook(lambda *args: blocker() and None)
    task = asyncio.create_task(tenants.learn("a", ["one text here"]))
    await blocker.wait_entered()
    task.cancel()
    blocker.release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert weights_of(tenants, "a") == before
    assert all(each.grad is None for each in tenants.adapters["a"].weights.values())


async def test_bad_requests_are_refused(example, tiny):
    transport = httpx.ASGITransport(example.create_app(tiny()))
    async with httpx.AsyncClient(transport=transport, base_url="http://service") as client:
        for path, body in [("/a.b/learn", ["two words"]), ("/a/learn", ["a"]), ("/a/learn", ["a " * 200])]:
            assert (await client.post(path, json={"texts": body})).status_code == 422
        assert (await client.post("/a/save")).status_code == 404
