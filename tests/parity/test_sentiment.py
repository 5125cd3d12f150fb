"""The sentiment example against `transformers`, on the published model."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import aiograd

pytestmark = pytest.mark.one_loop

TEXTS = [
    "A slow start, but a wonderful film.",
    "I didn't think it'd be this unwatchably dull... 2/10, $15 wasted!",
    "Amélie's NAÏVE café charm \u2014 “très bien” 😀, 很好看 and 좋아요",
    "tabs\tand\nlines, zero\u200bwidth, no\u00a0break, bell\x07, \ufffd \ue000 a\u2260b ΟΔΟΣ İstanbul ﬁne e\u0301 "
    + "x" * 101,
]


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("explain_sentiment")


@pytest.fixture(scope="module")
def ours(example):
    return example.load_model(example.DEFAULT_MODEL)


@pytest.fixture(scope="module")
def theirs(example):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(example.DEFAULT_MODEL)
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(example.DEFAULT_MODEL)


def assert_close(actual, expected):
    actual, expected = actual.detach().numpy(), expected.detach().numpy()
    assert np.abs(actual - expected).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
async def test_tokens_logits_and_gradients(ours, theirs, text):
    (model, tokenizer), (reference, reference_tokenizer) = ours, theirs
    ids = tokenizer.encode(tokenizer.words(text))
    assert ids == reference_tokenizer(text)["input_ids"]
    vectors = model.embed(ids).unsqueeze(0).requires_grad_()
    reference_vectors = reference.get_input_embeddings()(torch.tensor([ids])).requires_grad_()
    logits, expected = model(vectors), reference(inputs_embeds=reference_vectors).logits
    assert_close(logits, reference(torch.tensor([ids])).logits)
    (grad,) = await aiograd.autograd.grad_async(logits[0, 1] - logits[0, 0], vectors)
    assert_close(grad, *torch.autograd.grad(expected[0, 1] - expected[0, 0], reference_vectors))


async def test_the_telling_word_gets_the_largest_share(example, ours):
    result = await example.explain(*ours, "The film is wonderful.", steps=32)
    assert (result.label, max(result.words, key=lambda word: word[1])[0]) == ("POSITIVE", "wonderful")
    assert result.completeness_error < 0.05 * abs(result.expected_sum)
