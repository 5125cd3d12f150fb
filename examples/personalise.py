"""A service that keeps a LoRA adapter for each tenant, over one language model that they all share.

    python examples/personalise.py --adapters adapters            # a demo: two tenants learn at once
    python examples/personalise.py --adapters adapters --serve    # and it stays up afterwards

The model and the adapters are transformers' and peft's own, and PyTorch need not be installed. Each request runs the
one model with its tenant's weights, which no other task sees, and a request that runs out of time teaches nothing.

The default model is distilbert/distilgpt2, distilled from OpenAI's GPT-2 by Hugging Face and published under the Apache
2.0 licence.
"""

import argparse
import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import Annotated

import httpx
from fastapi import FastAPI, HTTPException
from fastapi import Path as InPath
from loopback import run, serving
from pydantic import BaseModel, Field
from tqdm import tqdm

import aiograd as ag
from aiograd import nn
from aiograd.asgi import CancelOnDisconnect

ag.compat.install()

import peft  # noqa: E402
import transformers  # noqa: E402

DEFAULT_MODEL = "distilbert/distilgpt2"
MOST_TOKENS, MOST_TENANTS = 128, 256

Tenant = Annotated[str, InPath(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]  # it becomes a folder's name
Text = Annotated[str, Field(min_length=1, max_length=4000)]
Seconds = Annotated[float, Field(ge=0, le=600)]


class Lesson(BaseModel):
    texts: list[Text] = Field(min_length=1, max_length=16)
    deadline: Seconds = 30


class Prompt(BaseModel):
    text: Text
    tokens: int = Field(12, ge=1, le=MOST_TOKENS)
    deadline: Seconds = 30


class Generating(nn.Module):
    """`functional_call` calls a module, so `generate` is made one."""

    def __init__(self, model):
        super().__init__()
        self.base_model = model.base_model  # under the name that it has in `model`

    def forward(self, **arguments):
        return self.base_model.generate(**arguments)


class Adapter:
    def __init__(self, weights):
        self.weights = {name: nn.Parameter(each.detach().clone()) for name, each in weights.items()}
        self.optimizer = ag.optim.Adam(self.weights.values(), lr=5e-3)
        self.saving = asyncio.Lock()


class Tenants:
    def __init__(self, name, folder):
        self.folder, self.adapters = Path(folder), {}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
        self.model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), settings).eval()
        self.untrained = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        for file in self.folder.glob("*/adapter_model.safetensors"):
            saved = ag.load(file)
            self.adapters[file.parent.name] = Adapter({x: saved[x.replace(".default.", ".")] for x in self.untrained})

    def ids_of(self, text, least):
        ids = self.tokenizer.encode(text)
        if not least <= len(ids) <= MOST_TOKENS:
            raise HTTPException(422, f"a text must have {least} to {MOST_TOKENS} tokens, and this one has {len(ids)}")
        return ag.tensor(ids)

    async def learn(self, tenant, texts):
        """One step, whole or not at all."""
        labels = nn.utils.rnn.pad_sequence([self.ids_of(each, 2) for each in texts], True, padding_value=-100)
        if tenant not in self.adapters:
            if len(self.adapters) >= MOST_TENANTS:
                raise HTTPException(507, f"this service keeps at most {MOST_TENANTS} adapters")
            self.adapters[tenant] = Adapter(self.untrained)
        adapter = self.adapters[tenant]
        batch = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
        async with ag.optim.transaction(adapter.optimizer):
            loss = (await ag.offload(ag.func.functional_call, self.model, adapter.weights, (), batch)).loss
            await loss.backward_async()
        return loss.item()

    async def generate(self, tenant, text, tokens):
        """A tenant that has learned nothing gets the shared model's words."""
        ids, weights = self.ids_of(text, 1)[None], self.adapters[tenant].weights if tenant in self.adapters else {}
        options = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": self.tokenizer.eos_token_id}
        options |= {"input_ids": ids, "attention_mask": ag.ones_like(ids)}
        with ag.snapshot(), ag.no_grad():  # every token by the same weights, whatever steps land meanwhile
            output = await ag.offload(ag.func.functional_call, Generating(self.model), weights, (), options)
        return self.tokenizer.decode(output[0, ids.shape[1] :].tolist())

    async def save(self, tenant):
        """As a folder that `peft.PeftModel.from_pretrained` loads, on PyTorch too."""
        if tenant not in self.adapters:
            raise HTTPException(404, f"{tenant} has learned nothing yet")
        adapter, folder = self.adapters[tenant], self.folder / tenant
        async with adapter.saving:
            await ag.offload(self.model.peft_config["default"].save_pretrained, str(folder))
            weights = {name.replace(".default.", "."): each for name, each in adapter.weights.items()}
            await ag.save_async(weights, folder / "adapter_model.safetensors")
        return str(folder)


@contextlib.asynccontextmanager
async def within(seconds):
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise HTTPException(504, f"the deadline of {seconds} s passed, and nothing has changed") from None


def create_app(tenants):
    app = FastAPI()
    app.add_middleware(CancelOnDisconnect)

    @app.post("/{tenant}/learn")
    async def learn(tenant: Tenant, lesson: Lesson):
        async with within(lesson.deadline):
            return {"loss": await tenants.learn(tenant, lesson.texts)}

    @app.post("/{tenant}/generate")
    async def generate(tenant: Tenant, prompt: Prompt):
        async with within(prompt.deadline):
            return {"text": await tenants.generate(tenant, prompt.text, prompt.tokens)}

    @app.post("/{tenant}/save")
    async def save(tenant: Tenant):
        return {"folder": await tenants.save(tenant)}

    return app


PROMPT = "Our shop sells"
LESSONS = {
    "bakery": [f"{PROMPT} warm bread and cinnamon buns every morning."],
    "garage": [f"{PROMPT} winter tyres and brake pads for every car."],
}


async def demo(url, steps):
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:

        async def ask(path, **body):
            return (await client.post(path, json=body)).raise_for_status().json()

        async def teach(tenant):
            for _ in range(steps):
                loss = (await ask(f"/{tenant}/learn", texts=LESSONS[tenant]))["loss"]
                bar.update()
            return loss

        with tqdm(total=steps * len(LESSONS), desc="learning", unit="step", leave=False) as bar:
            losses = await asyncio.gather(*map(teach, LESSONS))
        late = await client.post("/bakery/learn", json={"texts": LESSONS["garage"], "deadline": 0.001})
        print(f"A lesson with a deadline of 1 ms: {late.status_code}, {late.json()}")
        for tenant in ("newcomer", *LESSONS):
            print(f"{tenant}: {PROMPT + (await ask(f'/{tenant}/generate', text=PROMPT, tokens=9))['text']!r}")
        for tenant, loss in zip(LESSONS, losses):
            print(f"{tenant}: loss {loss:.2f}, saved in {(await ask(f'/{tenant}/save'))['folder']}")


async def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a GPT-2 model: a folder, or a name on the hub")
    parser.add_argument("--adapters", help="the folder that they are saved in and resumed from; else a temporary one")
    parser.add_argument("--steps", type=int, default=12, help="for each of the demo's tenants (default: 12)")
    parser.add_argument("--serve", action="store_true", help="stay up after the demo")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    with tempfile.TemporaryDirectory() as temporary:
        tenants = await ag.offload(Tenants, options.model, options.adapters or temporary)
        async with serving(create_app(tenants)) as url:
            await demo(url, options.steps)
            if options.serve:
                print(f"Serving on {url}; its API is at {url}/docs. Ctrl-C stops it.")
                await asyncio.Event().wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        run(main())
