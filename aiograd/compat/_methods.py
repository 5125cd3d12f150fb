"""What tensors and modules gain under the facade. This changes aiograd's own classes, for the whole process."""

from __future__ import annotations

import enum
from typing import Any

from aiograd import Tensor, device, nn
from aiograd.compat import _extras, _former, _storage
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
    "histc": _extras.histc,
    "unique_consecutive": _extras.unique_consecutive,
    **{name: getattr(_former, name) for name in ("cholesky", "qr", "svd")},
    **{name: _former.taking_scale_first(getattr(Tensor, name), "alpha", 1) for name in ("add", "add_", "sub", "sub_")},
    **{name: _former.taking_scale_first(getattr(Tensor, name), "value", 2) for name in ("addcdiv_", "addcmul_")},
    "view": _storage.view,
    "untyped_storage": lambda self: _storage.UntypedStorage.of(self),
    "storage_offset": _storage.storage_offset,
}


def add_to_classes() -> None:
    for name, member in _TENSOR.items():
        setattr(Tensor, name, member)
    for name in ("hpu", "mlu", "mps", "npu", "xla", "xpu"):  # which libraries make to compare with
        device._named(name)
    nn.Module.bfloat16 = _as_bfloat16  # type: ignore[attr-defined]
