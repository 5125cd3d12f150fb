"""Writes docs/api.md from the package. A test compares the two, so a changed name or signature is always seen."""

import importlib
import inspect
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API reference

Every public name, with its signature. A name that PyTorch also has means the same here, except as listed in
[Coming from PyTorch](pytorch.md). `**options` on a factory is `dtype`, `device` and `requires_grad`.
`make api` writes this page.
"""


def public_modules():
    paths = (path.relative_to(ROOT).with_suffix("").parts for path in (ROOT / "aiograd").rglob("*.py"))
    names = {parts[:-1] if parts[-1] == "__init__" else parts for parts in paths}
    public = [".".join(parts) for parts in sorted(names) if not any(part.startswith("_") for part in parts)]
    return [importlib.import_module(name) for name in public]


def signature_of(function, drop_first=False):
    try:
        parameters = list(inspect.signature(function).parameters.values())[drop_first:]
    except (ValueError, TypeError):
        return ""
    plain = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    return re.sub(r"<[^<>]* at 0x[0-9a-f]+>", "...", str(inspect.Signature(plain)))


def summary_of(value):
    text = inspect.getdoc(value) or ""
    return " ".join(text.split("\n\n")[0].split())


def entry(name, value, indent="", method=False):
    if isinstance(value, property):
        # One that overrides a base class's `False` or `0` inherits the docstring of that type.
        summary = "" if inspect.getdoc(value) in map(inspect.getdoc, (bool, int)) else summary_of(value)
        return f"{indent}- `{name}`: {summary}".rstrip(": ")
    if not callable(value):
        return f"{indent}- `{name}`"
    if inspect.isclass(value) and not value.__module__.startswith("aiograd"):  # its docstring is not ours to pin
        return f"{indent}- `class {name}`: the same as `{value.__module__}.{value.__name__}`."
    kind = "async " if inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value) else ""
    if inspect.isclass(value):
        own = next(vars(each) for each in value.__mro__ if {"__init__", "__new__"} & vars(each).keys())
        constructor = own.get("__init__") or value.__new__
        ours = getattr(constructor, "__module__", None) not in (None, "typing", "builtins")
        kind, signature = "class ", signature_of(constructor, True) if ours or hasattr(value, "_fields") else ""
    else:
        signature = signature_of(value, method)
    return f"{indent}- `{kind}{name}{signature}`: {summary_of(value)}".rstrip(": ")


def members(cls, listed):
    """Its own, and those of bases that have no entry of their own."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("aiograd") and not any(
            issubclass(each, base) for each in listed & {*cls.__mro__[1:]}
        ):
            found |= {name: value for name, value in vars(base).items() if not name.startswith("_")}
    for name, value in sorted(found.items()):
        if isinstance(value, property) or inspect.isroutine(value) or callable(value):
            yield entry(name, getattr(cls, name), "    ", method=not isinstance(value, staticmethod | classmethod))


def render():
    modules = public_modules()
    exported = [(module, name, getattr(module, name)) for module in modules for name in sorted(module.__all__)]
    classes = {value for _, _, value in exported if inspect.isclass(value)}
    lines, first_seen = [INTRODUCTION], {}
    for module in modules:
        lines += [f"## {module.__name__}", "", summary_of(module), ""]
        for _, name, value in (each for each in exported if each[0] is module and not inspect.ismodule(each[2])):
            if callable(value) and id(value) in first_seen:
                lines.append(f"- `{name}`: the same as `{first_seen[id(value)]}`.")
                continue
            first_seen[id(value)] = f"{module.__name__}.{name}"
            lines.append(entry(name, value))
            if inspect.isclass(value):
                lines += members(value, classes)
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
