"""The sentiment example, on tiny models with random weights and on the published one."""

import asyncio
import importlib
from html.parser import HTMLParser
from pathlib import Path

import pytest
import transformers

import aiograd as ag
from tests.helpers import Blocker

pytestmark = pytest.mark.one_loop

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "good", "film", "##s", "cafe", "<", ">", "b", "!", "好", "[MASK]"]
CONFIG = {
    "model_type": "distilbert",
    "activation": "gelu",
    "dim": 8,
    "hidden_dim": 16,
    "n_heads": 2,
    "n_layers": 2,
    "max_position_embeddings": 32,
    "vocab_size": len(PIECES),
    "id2label": {0: "<i>BAD</i>", 1: "<i>GOOD</i>"},
}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("explain_sentiment")


@pytest.fixture
def folder(example, tmp_path):
    ag.manual_seed(0)
    return saved(tmp_path, **CONFIG)


def saved(folder, kind=transformers.AutoModelForSequenceClassification, **config):
    model = kind.from_config(transformers.AutoConfig.for_model(**config))
    for parameter in model.parameters():
        ag.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder)
    transformers.BertTokenizer(dict(zip(PIECES, range(99)))).save_pretrained(folder)
    return folder


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.tags[-1:] == ["span"] and data.strip():
            self.words.append(data)


def test_words_keep_their_spelling_and_lose_control_characters(example, folder):
    ids, words = example.words_of(example.load_model(folder)[1], "Good\u00a0CAFÉS!好 fi\x1blm\tgoodx")
    assert [(word, [PIECES[ids[at]] for at in positions]) for word, positions in words] == [
        ("Good", ["good"]),
        ("CAFÉS", ["cafe", "##s"]),
        ("!", ["!"]),
        ("好", ["好"]),
        ("film", ["film"]),
        ("goodx", ["[UNK]"]),
    ]


async def test_attributions_add_up_and_weights_get_no_gradient(example, folder):
    model, tokenizer = example.load_model(folder)
    progress = []
    result = await example.explain(model, tokenizer, "a good films!", steps=100, on_progress=progress.append)
    assert [word for word, _ in result.words] == ["a", "good", "films", "!"]
    assert result.completeness_error < 0.01 * abs(result.expected_sum)
    assert result.steps_done == sum(progress) == 100
    assert not any(parameter.requires_grad for parameter in model.parameters())


async def test_a_deadline_gives_the_estimate_so_far(example, folder, monkeypatch):
    model, tokenizer = example.load_model(folder)
    timeout, blocker, calls = asyncio.timeout(None), Blocker(), iter(range(99))
    monkeypatch.setattr(asyncio, "timeout_at", lambda when: timeout)
    model.register_forward_pre_hook(lambda *args: blocker() if next(calls) == 3 else None)  # in the third batch
    task = asyncio.create_task(example.explain(model, tokenizer, "a good film", deadline=1000))
    await blocker.wait_entered()
    timeout.reschedule(0)
    blocker.release.set()
    result = await task
    assert result.steps_done == 16
    assert 0 < result.completeness_error < 0.2 * abs(result.expected_sum)
    assert "16 of 64 steps (stopped by the deadline)" in result.summary()


async def test_a_deadline_that_has_passed_still_gives_the_verdict(example, folder):
    result = await example.explain(*example.load_model(folder), "a good film", deadline=0)
    assert (result.steps_done, result.completeness_error) == (0, abs(result.expected_sum))
    assert result.probability >= 0.5
    assert Page(example.as_html(result)).words == ["a", "good", "film"]


async def test_the_command_prints_the_words_and_writes_a_page_in_which_text_stays_text(example, folder, capsys):
    page = folder / "page.html"
    await example.main(['<b>good & \x1b"', "--model", str(folder), "--steps", "4", "--html", str(page)])
    printed, source = capsys.readouterr().out, page.read_text(encoding="utf-8")
    assert "good(" in printed and "4 of 4 steps" in printed and "\x1b" not in printed
    assert Page(source).words == ["<", "b", ">", "good", "&", '"']
    assert ">&lt;</span>" in source and "<i>" not in source


@pytest.mark.parametrize(
    ("text", "spoil", "words"),
    [
        (" ", lambda folder: None, "no words"),
        ("a " * 31, lambda folder: None, "33 tokens"),
        ("a", lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        ("a", lambda folder: saved(folder, transformers.AutoModel, **CONFIG), "no trained classifier"),
        ("a", lambda folder: (folder / "model.safetensors").write_bytes(b""), "could not be loaded"),
    ],
)
async def test_bad_input_ends_with_a_message(example, folder, text, spoil, words):
    spoil(folder)
    with pytest.raises(SystemExit, match=words):
        await example.main([text, "--model", str(folder)])


SIZES = {"vocab_size": len(PIECES), "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "roberta", "intermediate_size": 8, "pad_token_id": 0, "num_labels": 3},
        {"model_type": "llama", "intermediate_size": 8, "pad_token_id": 0},
    ],
    ids=lambda config: config["model_type"],
)
async def test_other_architectures(example, tmp_path, config):
    ag.manual_seed(0)
    result = await example.explain(*example.load_model(saved(tmp_path, **SIZES, **config)), "a good film", steps=200)
    assert result.completeness_error < 0.05 * abs(result.expected_sum)


async def test_on_the_published_model_the_telling_word_gets_the_largest_share(example):
    result = await example.explain(*example.load_model(example.DEFAULT_MODEL), "The film is wonderful.", steps=32)
    assert (result.label, max(result.words, key=lambda word: word[1])[0]) == ("POSITIVE", "wonderful")
    assert result.completeness_error < 0.05 * abs(result.expected_sum)
