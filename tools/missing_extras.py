"""Run where aiograd has no extras: each feature that needs one must name the install command."""

import asyncio
import importlib

import aiograd

model = aiograd.nn.Linear(1, 1)
FEATURES = {
    "safetensors": lambda: aiograd.save({"x": aiograd.ones(1)}, "unused.safetensors"),
    "serving": lambda: aiograd.serving.Learner(model, aiograd.optim.SGD(model.parameters()), abs, checkpoint="unused"),
    "dask": lambda: importlib.import_module("aiograd.distributed"),
    "threads": lambda: aiograd.blas_threads(1),
    "cuda": lambda: aiograd.ones(1).to("cuda"),
    "otel": lambda: importlib.import_module("aiograd.diagnostics.otel"),
}

for extra, use in FEATURES.items():
    try:
        use()
    except (ImportError, RuntimeError) as error:
        assert f"pip install '.[{extra}]'" in str(error), error
    else:
        raise AssertionError(f"{extra} is not installed, yet its feature did not say so")

fast = aiograd.capture(model)
asyncio.run(fast.warm_up(aiograd.ones(1)))
fast(aiograd.ones(1))
assert "pip install '.[native]'" in str(fast.statistics().numpy_reasons), fast.statistics()
