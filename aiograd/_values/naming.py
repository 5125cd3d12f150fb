"""What errors call the objects of other libraries, none of which is imported to find out."""

from __future__ import annotations


def comes_from(value: object, *packages: str) -> bool:
    """Whether its class, or a base of it, is defined in one of them."""
    return any(str(kind.__module__).partition(".")[0] in packages for kind in type(value).__mro__)


def is_pytorch_tensor(value: object) -> bool:
    return hasattr(type(value), "__array__") and comes_from(value, "torch")


def type_name(value: object) -> str:
    """The name of its class, told apart from ours where that is Tensor or Parameter too."""
    kind = type(value)
    if is_pytorch_tensor(value):
        return f"PyTorch {kind.__name__} (torch.Tensor)"
    is_namesake = kind.__name__ in ("Tensor", "Parameter") and not comes_from(value, "aiograd")
    return f"{kind.__module__}.{kind.__name__}" if is_namesake else kind.__name__
