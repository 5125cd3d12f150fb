"""Names that libraries import, subclass or test instances against, for what aiograd does not have."""

from __future__ import annotations

from typing import Any, NoReturn

from aiograd.compat._answers import unchanged


class _Absent(type):
    """A class that nothing is an instance of. It fails when it, or a subclass, is called."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"aiograd, standing in for PyTorch, has no {cls._missing}: the name exists only to be imported. "  # type: ignore[attr-defined]
            "Turn off the feature that uses it"
        )

    def __getitem__(cls, _: object) -> type:
        return cls


def absent(names: str) -> dict[str, type]:
    return {name: _Absent(name, (), {"_missing": name, "__module__": __name__}) for name in names.split()}


def absent_op(name: str, function: Any = None, **options: Any) -> Any:
    """`library.custom_op`, which libraries call as they are imported. Its rules are for PyTorch's dispatcher."""
    members = {"_missing": f"custom op {name}", **unchanged("register_autograd register_fake register_kernel")}
    op = _Absent("CustomOp", (), members)
    return op if function is not None else lambda _: op
