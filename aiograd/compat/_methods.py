"""What tensors and modules gain under the facade. This changes aiograd's own classes, for the whole process."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

from aiograd import Tensor, device, nn
from aiograd.compat import _composed, _extras, _former, _storage
from aiograd.compat._dtypes import BY_NAME, BY_NUMPY

layout = enum.Enum("layout", "strided sparse_coo sparse_csr sparse_csc jagged")
_NEVER = "is_mkldnn is_mps is_nested is_quantized is_sparse_csr is_xla is_xpu"


def _as_bfloat16(self: Any) -> Any:
    return self.to(BY_NAME["bfloat16"])


def _itself(self: Any) -> Any:
    return self


_TENSOR = {
    "dtype": property(lambda self: BY_NUMPY[self._data.dtype]),
    "layout": property(lambda self: layout.sparse_coo if self.is_sparse else layout.strided),
    "is_cpu": property(lambda self: self.device.type == "cpu"),
    **dict.fromkeys(_NEVER.split(), False),
    **dict.fromkeys(["is_conj", "is_neg", "is_pinned", "is_shared"], lambda self: False),
    **dict.fromkeys(["conj", "resolve_conj", "resolve_neg"], _itself),
    "real": property(_itself),
    "H": Tensor.T,
    "mH": Tensor.mT,
    "get_device": lambda self: self.device.index if self.is_cuda else -1,
    "bfloat16": _as_bfloat16,
    "adjoint": lambda self: self.mT,
    "fix": Tensor.trunc,
    "ger": Tensor.outer,
    "is_nonzero": Tensor.__bool__,
    "heaviside": _composed.heaviside,
    "msort": _composed.msort,
    "histc": _extras.histc,
    "unique_consecutive": _extras.unique_consecutive,
    **{name: getattr(_former, name) for name in ("cholesky", "qr", "svd")},
    **{name: _former.taking_scale_first(getattr(Tensor, name), "alpha", 1) for name in ("add", "add_", "sub", "sub_")},
    **{name: _former.taking_scale_first(getattr(Tensor, name), "value", 2) for name in ("addcdiv_", "addcmul_")},
    "view": _storage.view,
    "untyped_storage": lambda self: _storage.UntypedStorage.of(self),
    "storage_offset": _storage.storage_offset,
}
_PLACED = """BatchNorm1d Bilinear Conv1d ConvTranspose1d Embedding EmbeddingBag GRUCell GroupNorm InstanceNorm1d
LayerNorm Linear MultiheadAttention PReLU RMSNorm RNNCell Transformer TransformerEncoderLayer"""
_FLAGGED = """BCELoss BCEWithLogitsLoss CosineEmbeddingLoss CrossEntropyLoss HingeEmbeddingLoss KLDivLoss MSELoss
MarginRankingLoss MultiLabelSoftMarginLoss NLLLoss PoissonNLLLoss SmoothL1Loss TripletMarginLoss"""


def taking_layout(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Models copy `layout` from another tensor, as they do `dtype` and `device`."""

    @functools.wraps(factory)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        given = kwargs.pop("layout", None), kwargs.pop("pin_memory", False)
        if given[0] not in (None, layout.strided) or given[1]:
            raise NotImplementedError(
                f"aiograd's {factory.__name__} makes plain tensors; leave out layout={given[0]}, pin_memory={given[1]}"
            )
        return factory(*args, **kwargs)

    return call


def _wrap_constructors(names: str, wrapper: Callable[[Any], Any]) -> None:
    """Each in the class that defines it, so that one name stands for all layers with that constructor."""
    owners = {next(base for base in getattr(nn, name).__mro__ if "__init__" in vars(base)) for name in names.split()}
    for owner in owners:
        owner.__init__ = wrapper(owner.__init__)


def add_to_classes() -> None:
    for name, member in _TENSOR.items():
        setattr(Tensor, name, member)
    for name in ("hpu", "mlu", "mps", "npu", "xla", "xpu"):  # which libraries make to compare with
        device._named(name)
    nn.Module.bfloat16 = _as_bfloat16  # type: ignore[attr-defined]
    nn.Module.compile = lambda self, *args, **options: None  # type: ignore[attr-defined]
    _wrap_constructors(_PLACED, _former.taking_placement_last)
    _wrap_constructors(_FLAGGED, _former.taking_size_average)
