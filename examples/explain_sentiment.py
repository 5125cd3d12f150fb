"""Which words made a published transformer give a text its label?

    python examples/explain_sentiment.py "A slow start, but a wonderful film." --html explanation.html

The answer is by integrated gradients (Sundararajan et al., 2017). Nothing holds the event loop, so `explain` can be
awaited in a request handler as it is, and under a deadline it returns the estimate so far.

The model and its tokenizer are transformers' own, and may be any sequence classifier. PyTorch need not be installed.
The default model is distilbert/distilbert-base-uncased-finetuned-sst-2-english: DistilBERT, fine-tuned by Hugging
Face on the Stanford Sentiment Treebank and published under the Apache 2.0 licence.
"""

import argparse
import asyncio
import html
import math
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

import aiograd
from aiograd import Tensor

aiograd.compat.install()

import transformers  # noqa: E402
from transformers import PreTrainedModel, PreTrainedTokenizerBase  # noqa: E402

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Bounds the memory of one pass, and the work that a deadline throws away.
TOKENS_PER_BATCH = 256
MOST_POINTS_PER_BATCH = 8
FOR, AGAINST = (0, 114, 178), (213, 94, 0)  # blue and orange, which colour-blind readers can tell apart

_vectors: ContextVar[Tensor] = ContextVar("vectors")  # what the model is to see in place of its tokens' own


@dataclass
class Explanation:
    label: str
    probability: float
    words: list[tuple[str, float]]  # each word, and how much it adds to the label's log-odds
    expected_sum: float  # the log-odds of the text, minus those of a text of padding
    steps_done: int
    steps: int

    @property
    def completeness_error(self) -> float:
        """How far the attributions are from adding up to what they explain. It falls as steps are added."""
        return abs(sum(score for _, score in self.words) - self.expected_sum)

    def summary(self) -> str:
        stopped = " (stopped by the deadline)" if self.steps_done < self.steps else ""
        return (
            f"{self.label} with probability {self.probability:.4f}. {self.steps_done} of {self.steps} steps{stopped}; "
            f"completeness error {self.completeness_error:.3f} on log-odds of {self.expected_sum:.3f}."
        )


def load_model(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """From a folder, or by its name on the Hugging Face hub."""
    try:
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, dtype="float32", use_safetensors=True, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise ValueError(f"{name} could not be loaded: {error}") from error
    if missing := report["missing_keys"]:  # which transformers would fill with random numbers
        raise ValueError(f"{name} is no trained classifier: it lacks {', '.join(sorted(missing)[:3])}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} lacks its tokenizer's files, such as tokenizer.json or vocab.txt")
    if model.config.num_labels < 2:
        raise ValueError(f"{name} has one output; this example explains a choice between labels")
    if model.config.pad_token_id is None:  # a decoder then takes no batch
        model.config.pad_token_id = tokenizer.eos_token_id
    model.get_input_embeddings().register_forward_hook(_vectors_instead)
    return model.requires_grad_(False), tokenizer  # so that a pass computes the input's gradient only


def _vectors_instead(table: aiograd.nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
    """Not every model takes `inputs_embeds`, and some find their last token by its id. So ids go in, and this swaps."""
    return _vectors.get(None)


def words_of(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[list[int], list[tuple[str, list[int]]]]:
    """The text's ids, and each word as it is spelt with the positions of its tokens."""
    encoded, positions = tokenizer(text), {}
    for position, word in enumerate(encoded.word_ids()):
        if word is not None:
            positions.setdefault(word, []).append(position)
    spelt = ["".join(filter(str.isprintable, text[slice(*encoded.word_to_chars(word))])).strip() for word in positions]
    return encoded["input_ids"], [(word, tokens) for word, tokens in zip(spelt, positions.values()) if word]


def log_odds(logits: Tensor, label: int) -> Tensor:
    others = [number for number in range(logits.shape[1]) if number != label]
    return logits[:, label] - logits[:, others].logsumexp(1)


def spread_out(steps: int) -> list[float]:
    """The midpoints of `steps` equal parts of the path, ordered so that the first few already cover all of it."""
    order = sorted(range(steps), key=lambda index: f"{index:0{steps.bit_length()}b}"[::-1])
    return [(index + 0.5) / steps for index in order]


def integrate(samples: dict[float, np.ndarray]) -> np.ndarray:
    """The integral from 0 to 1, with each sample standing for the stretch that is nearest to it."""
    points = np.array(sorted(samples))
    widths = np.diff([0, *(points[1:] + points[:-1]) / 2, 1])
    return widths @ np.array([samples[point] for point in points])


async def explain(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    steps: int = 64,
    deadline: float | None = None,
    on_progress: Callable[[int], object] = lambda steps: None,
) -> Explanation:
    """Attribute the model's verdict to the words of `text`, in `deadline` seconds or the time of one prediction."""
    stop_at = None if deadline is None else asyncio.get_running_loop().time() + deadline
    ids, words = await aiograd.offload(words_of, tokenizer, text)
    if not words:
        raise ValueError("the text has no words to explain")
    longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", math.inf))
    if len(ids) > longest:
        raise ValueError(f"the text is {len(ids)} tokens long, and the model reads {longest}; shorten it")
    padded = aiograd.tensor(ids)
    padded[[position for _, positions in words for position in positions]] = model.config.pad_token_id
    vectors, baseline = (model.get_input_embeddings()(each) for each in (aiograd.tensor(ids), padded))

    def classify(inputs: Tensor) -> Tensor:
        batch = aiograd.tensor([ids] * len(inputs))
        _vectors.set(inputs)  # for this offloaded call alone
        return model(batch, attention_mask=aiograd.ones_like(batch)).logits

    logits = await aiograd.offload(classify, aiograd.stack([vectors, baseline]))
    label = int(logits[0].argmax())

    def score_along_path(points: list[float]) -> tuple[Tensor, Tensor]:
        inputs = baseline + aiograd.tensor(points).view(-1, 1, 1) * (vectors - baseline)
        return log_odds(classify(inputs.requires_grad_()), label).sum(), inputs

    slopes: dict[float, np.ndarray] = {}  # by point on the path, each token's share of the score's slope there
    points, size = spread_out(steps), max(1, min(MOST_POINTS_PER_BATCH, TOKENS_PER_BATCH // len(ids)))
    try:
        async with asyncio.timeout_at(stop_at) as timeout:
            for start in range(0, steps, size):
                batch = points[start : start + size]
                (grads,) = await aiograd.autograd.grad_async(*await aiograd.offload(score_along_path, batch))
                slopes.update(zip(batch, (grads * (vectors - baseline)).sum(2).numpy()))
                on_progress(len(batch))
    except TimeoutError:
        if not timeout.expired():
            raise

    by_token = integrate(slopes) if slopes else np.zeros(len(ids))
    by_word = [(word, float(by_token[positions].sum())) for word, positions in words]
    of_text, of_baseline = log_odds(logits, label).tolist()
    probability = logits[0].softmax(0)[label].item()
    return Explanation(model.config.id2label[label], probability, by_word, of_text - of_baseline, len(slopes), steps)


def shaded(explanation: Explanation) -> list[tuple[str, float, tuple[int, ...]]]:
    """Each word with its score and a background, from white to the full colour."""
    largest = max(abs(score) for _, score in explanation.words) or 1

    def colour(score: float) -> tuple[int, ...]:
        strength = 0.7 * abs(score) / largest  # light enough for black text
        return tuple(round(255 + strength * (channel - 255)) for channel in (FOR if score > 0 else AGAINST))

    return [(word, score, colour(score)) for word, score in explanation.words]


def as_terminal_text(explanation: Explanation, colours: bool) -> str:
    if colours:
        words = [f"\x1b[30;48;2;{r};{g};{b}m{word}\x1b[0m" for word, _, (r, g, b) in shaded(explanation)]
        legend = f"Blue words speak for {explanation.label}, and orange ones against."
    else:
        words = [f"{word}({score:+.2f})" for word, score in explanation.words]
        legend = f"Words above 0 speak for {explanation.label}, and those below against."
    return "\n".join([" ".join(words), legend, explanation.summary()])


def as_html(explanation: Explanation) -> str:
    words = "\n".join(
        f'<span style="background: rgb{colour}" title="{score:+.3f}">{html.escape(word)}</span>'
        for word, score, colour in shaded(explanation)
    )
    label = html.escape(explanation.label)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Why {label}?</title>
<style>
body {{ font: 1rem/1.5 system-ui, sans-serif; max-width: 45rem; margin: 2rem auto; padding: 0 1rem }}
.text {{ font-size: 1.5rem; line-height: 2; overflow-wrap: anywhere }}
span {{ color: black; padding: 0.15em; border-radius: 0.2em }}
</style>
<h1>Why {label}?</h1>
<p class="text">
{words}
</p>
<p>Blue words speak for {label}, and orange ones against. Point at a word for its share of the log-odds.</p>
<p>{html.escape(explanation.summary())}</p>
</html>
"""


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", help="the sentence to explain")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--steps", type=int, default=64, help="points at which to take the gradient (default: 64)")
    parser.add_argument("--deadline", type=float, help="seconds, once the model is loaded, after which to stop")
    parser.add_argument("--html", type=Path, help="also write the result to this page")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    if arguments.deadline is not None and not 0 <= arguments.deadline < math.inf:
        parser.error(f"--deadline must be 0 or more seconds, got {arguments.deadline}")
    return arguments


async def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    try:
        model, tokenizer = await aiograd.offload(load_model, arguments.model)
        with tqdm(total=arguments.steps, desc="gradients", unit="step", leave=False) as bar:
            result = await explain(model, tokenizer, arguments.text, arguments.steps, arguments.deadline, bar.update)
        print(as_terminal_text(result, colours=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
        if arguments.html is not None:
            arguments.html.write_text(as_html(result), encoding="utf-8")
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    asyncio.run(main())
