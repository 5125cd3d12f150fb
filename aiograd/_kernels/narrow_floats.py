"""Reading the float formats that checkpoints use and NumPy lacks. float32 holds each of their values exactly."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from aiograd._values.dtypes import Array, float32


class _Format(NamedTuple):
    """A float of one byte."""

    fraction_bits: int
    bias: int
    nan_codes: tuple[int, ...]
    infinite_codes: tuple[int, ...] = ()

    def values(self) -> Array:
        codes = np.arange(256)
        exponent, fraction = np.divmod(codes & 0x7F, 1 << self.fraction_bits)
        magnitudes = np.ldexp(
            (exponent > 0) + fraction / (1 << self.fraction_bits), np.maximum(exponent, 1) - self.bias
        )
        magnitudes[[*self.infinite_codes]], magnitudes[[*self.nan_codes]] = np.inf, np.nan
        return np.where(codes & 0x80, -magnitudes, magnitudes).astype(float32)


_FORMATS = {
    "float8_e4m3fn": _Format(3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": _Format(3, 8, (0x80,)),
    "float8_e5m2": _Format(2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), (0x7C, 0xFC)),
    "float8_e5m2fnuz": _Format(2, 16, (0x80,)),
}
BYTES = {"bfloat16": 2, "float8_e8m0fnu": 1, **dict.fromkeys(_FORMATS, 1)}


def widened(bits: Array, name: str) -> Array:
    """The memory of a row-major array, read as that format."""
    if name == "bfloat16":
        return np.asarray(bits.view(np.uint16).astype(np.uint32) << 16).view(float32)
    if name == "float8_e8m0fnu":  # only an exponent
        return np.asarray(np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(float32)[bits.view(np.uint8)])
    return np.asarray(_FORMATS[name].values()[bits.view(np.uint8)])
