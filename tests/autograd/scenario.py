"""A scenario is a function of the library, written once, with the value that it must return beside it."""

import importlib
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

_SAME = object()


class Scenario(NamedTuple):
    function: Any
    expected: Any
    in_pytorch: Any

    def run(self, library):
        with warnings.catch_warnings():
            # PyTorch warns about much that the scenarios do on purpose.
            warnings.simplefilter("ignore" if library.__name__ == "torch" else "error")
            return plain(self.function(library))


def gives(expected, *, pytorch=_SAME):
    """Declare a scenario. `pytorch` is for the deliberate differences, which docs/pytorch.md lists."""
    return lambda function: Scenario(function, expected, expected if pytorch is _SAME else pytorch)


def all_scenarios():
    found = {}
    for path in sorted(Path(__file__).parent.glob("scenarios_*.py")):
        members = vars(importlib.import_module(f"tests.autograd.{path.stem}"))
        topic = path.stem.removeprefix("scenarios_")
        found |= {f"{topic}.{name}": each for name, each in members.items() if isinstance(each, Scenario)}
    return found


def plain(value):
    """Tensors and tuples as lists, and floats to four places, so that both libraries' results compare with ==."""
    if hasattr(value, "requires_grad"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, float):
        return str(value) if not math.isfinite(value) else int(value) if value == int(value) else round(value, 4)
    return value


def fails(action, *words):
    """The name of the exception that action() raises, whose message must have all the words; else "ok"."""
    try:
        action()
    except Exception as error:
        missing = [word for word in words if word.lower() not in str(error).lower()]
        return f"{type(error).__name__} without {missing}: {error}" if missing else type(error).__name__
    return "ok"


def leaf(torch, *values, **options):
    return torch.tensor([float(value) for value in values or (1, 2)], requires_grad=True, **options)


def name(node):
    return None if node is None else type(node).__name__


def dtype_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def function(torch, forward, backward=None, **others):
    """A Function named Custom, from plain functions."""
    methods = {"forward": forward, "backward": backward, **others}
    namespace = {key: staticmethod(method) for key, method in methods.items() if method is not None}
    return type("Custom", (torch.autograd.Function,), namespace)


def on_backward(torch, action, x):
    """Identity on x, whose backward returns action(grad)."""
    return function(torch, lambda ctx, x: x.clone(), lambda ctx, grad: action(grad)).apply(x)


def noting(log, label):
    """A hook that logs its label and its arguments as they are at the time."""
    return lambda *args: log.append([label, *plain(args)])
