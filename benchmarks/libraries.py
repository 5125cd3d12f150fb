"""Published models through transformers and peft, on aiograd beside PyTorch, each side in a process of its own.

    python libraries.py PYTHON_WITH_TORCH      with a Python that has the libraries

lora       a step of AdamW on LoRA adapters of MiniLM: batch 8, 64 tokens
saliency   the gradient of ResNet-50's best logit by one 224 x 224 image

The cancel is the longest of several, at different moments of the step: from `cancel()` until the work has stopped.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import time

import numpy as np
from child_process import environment_for_child


def lora(torch, transformers):
    import peft  # noqa: PLC0415

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["query", "value"])).eval()
    ids = torch.tensor(np.random.default_rng(0).integers(1000, 9000, (8, 64)))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
    return lambda: model(input_ids=ids).last_hidden_state[:, 0, 0].square().mean(), optimizer


def saliency(torch, transformers):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").requires_grad_(False)
    image = torch.tensor(np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32), requires_grad=True)
    return lambda: model(pixel_values=image).logits.max(), None


async def measure(library, name):
    if library == "aiograd":
        import aiograd  # noqa: PLC0415

        aiograd.compat.install()
    forward, optimizer = globals()[name](__import__("torch"), __import__("transformers"))

    async def step():
        if library == "aiograd":
            await (loss := await aiograd.offload(forward)).backward_async()
            if optimizer is not None:
                await optimizer.step_async()
        else:
            (loss := forward()).backward()
            if optimizer is not None:
                optimizer.step()
                optimizer.zero_grad()
        return loss.item()

    first, times, cancels = await step(), [], [0.0]
    for _ in range(9):
        start = time.perf_counter()
        await step()
        times.append(time.perf_counter() - start)
    for share in np.linspace(0.1, 0.8, 8) if library == "aiograd" else ():
        task = asyncio.create_task(step())
        await asyncio.sleep(share * min(times))
        start = time.perf_counter()
        task.cancel()
        await asyncio.wait([task])
        cancels.append(time.perf_counter() - start)
    return first, statistics.median(times), max(cancels)


def in_process(python, library, name):
    paths = os.pathsep.join(
        [os.path.dirname(os.path.dirname(os.path.abspath(__file__))), sysconfig.get_path("purelib")]
    )
    environment = environment_for_child()
    environment |= {"PYTHONPATH": paths, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    return json.loads(subprocess.check_output([python, __file__, "--child", library, name], env=environment))


if __name__ == "__main__":
    if sys.argv[1] == "--child":
        print(json.dumps(asyncio.run(measure(*sys.argv[2:]))))
        sys.exit()
    for name in sys.argv[2:] or ["lora", "saliency"]:
        ours, theirs = in_process(sys.executable, "aiograd", name), in_process(sys.argv[1], "torch", name)
        np.testing.assert_allclose(ours[0], theirs[0], 1e-3)
        print(
            f"{name:9} aiograd {ours[1] * 1e3:6.1f} ms   torch {theirs[1] * 1e3:6.1f} ms   "
            f"time ratio {ours[1] / theirs[1]:.2f}   cancel {ours[2] * 1e3:.1f} ms",
            flush=True,
        )
