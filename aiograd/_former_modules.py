"""Pickles name a class or function by its module, so modules that a release had under another name keep that too."""

import importlib
import sys

_MOVED = {
    "_device": "_values.devices",
    "_dtypes": "_values.dtypes",
    "_engine": "_scheduler",
    "_engine.engine": "_scheduler.engine",
    "_engine.graph_task": "_backward.graph_task",
    "_engine.instruments": "_scheduler.instruments",
    "_engine.offload": "_scheduler.offloading",
    "_engine.participants": "_backward.participants",
    "_errors": "_values.errors",
    "_interrupt": "_values.interrupt",
}

sys.modules.update({f"aiograd.{old}": importlib.import_module(f"aiograd.{new}") for old, new in _MOVED.items()})
