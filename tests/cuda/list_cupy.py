"""Writes `stand_in/listing.txt`, the part of NumPy's API that CuPy has. It needs CuPy, but no GPU.

python tests/cuda/list_cupy.py
"""

import inspect
import re
from pathlib import Path

import cupy
import numpy as np


def parameters(function):
    """Their names, with Python's markers. Compiled functions give their signature in the docstring."""
    try:
        text = str(inspect.signature(function))
    except ValueError:
        text = (function.__doc__ or "").partition("\n")[0].replace("\\*", "*")
    if "(" not in text:
        return None
    text = text.partition("(")[2].partition(" -> ")[0].rpartition(")")[0]
    text = re.sub(r"'[^']*'|\([^()]*\)|<[^<>]*>", "", text)
    names = [re.split("[:=]", part)[0].split()[-1] for part in text.split(",") if part.strip()]
    return [name for name in names if name not in ("self", "/")]


def has_method(ufunc, method):
    try:
        getattr(ufunc, method)(*[None] * (2 if method in ("at", "reduceat") else 1))
    except NotImplementedError:
        return False
    except AttributeError:  # it went on to use its argument as an array
        pass
    return True


def functions():
    for prefix, theirs, numpys in (("", cupy, np), ("linalg.", cupy.linalg, np.linalg)):
        for name in sorted(set(numpys.__all__) & set(dir(theirs))):
            function, original = getattr(theirs, name), getattr(numpys, name)
            if function is original or not callable(function) or isinstance(function, type) or name[0] == "_":
                continue
            if isinstance(function, cupy.ufunc):
                methods = [each for each in ("accumulate", "at", "reduce", "reduceat") if has_method(function, each)]
                if name == original.__name__ and isinstance(original, np.ufunc):
                    yield "ufunc", name, [*methods, "outer"] if function.nin == 2 else methods
                elif not isinstance(original, np.ufunc):
                    yield "function", name, ["x", "out"]
            elif (names := parameters(function)) is not None:
                yield "function", prefix + name, names


def members():
    for name in dir(cupy.ndarray):
        if name[0] != "_" and hasattr(np.ndarray, name):
            member = getattr(cupy.ndarray, name)
            yield ("method", name, parameters(member)) if callable(member) else ("attribute", name, [])


def main():
    entries = [
        ("version", cupy.__version__, []),
        ("flags", "ndarray", [name for name in dir(cupy._core.flags.Flags) if name[0] != "_"]),
        ("keywords", "ufunc", [name for name in parameters(cupy.add) if name not in ("x1", "x2", "*")]),
        *(("keywords", f"ufunc.{name}", parameters(getattr(cupy.add, name))) for name in ("reduce", "accumulate")),
        *members(),
        *functions(),
    ]
    lines = [" ".join([kind, name, *words]) for kind, name, words in entries]
    header = "# Written by ../list_cupy.py. Each line has a kind, a name, and its parameters or a ufunc's methods."
    (Path(__file__).parent / "stand_in" / "listing.txt").write_text("\n".join([header, *lines, ""]))


if __name__ == "__main__":
    main()
