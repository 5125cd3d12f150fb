"""Reading a safetensors file.

The library checks the file and parses its header. The bytes are then read here, because the library has no
bfloat16 or float8 for NumPy and keeps the GIL, and with it the loop, for as long as it copies a tensor.
"""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from aiograd._kernels import narrow_floats
from aiograd._values.dtypes import Array, as_dtype, float32
from aiograd._values.interrupt import check_cancelled
from aiograd.serialization._library import (
    CHUNK_BYTES,
    LENGTH_BYTES,
    LONGEST_HEADER,
    SIZE_LIMIT,
    check_shape,
    safetensors,
)

_DTYPES = {"BOOL": "?"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}
_NARROW_FLOATS = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_BEFORE_JSON = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte order marks and white space
START_BYTES = 32  # enough to tell other formats by
_CONVERT = "where PyTorch is installed, convert it with safetensors.torch.save_file(torch.load(path), new_path)"
_TORCH_ARCHIVE = "a zip archive, such as torch.save writes (.pt, .pth, .bin)"
_OTHER_FORMATS = {
    (b"PK\x03\x04",): f"is {_TORCH_ARCHIVE}, and aiograd never unpickles; {_CONVERT}. For .npz, use numpy.load",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"is a pickle, which aiograd never loads; {_CONVERT}",
    (b"version https://git-lfs",): "is a Git LFS pointer and not the weights; fetch them with `git lfs pull`",
    (b"\x93NUMPY",): "is a .npy file; use aiograd.from_numpy(numpy.load(path))",
    (b"GGUF",): "is a GGUF file; fetch the model's .safetensors files instead",
    (b"\x89HDF",): "is an HDF5 file, such as Keras writes; fetch the model's .safetensors files instead",
    (b"\x1f\x8b",): "is compressed with gzip; unpack it first",
}


def read_file(subject: str, path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays by name, and the metadata. Errors start with `subject`."""
    library = safetensors("load")
    while True:
        with path.open("rb") as file:
            try:
                with library.safe_open(path, "np") as header:
                    parts = {name: header.get_slice(name) for name in header.offset_keys()}
                    layout = {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
                    metadata = header.metadata() or {}
            except library.SafetensorError as error:
                raise RuntimeError(f"{subject} {_diagnosis(file.read(START_BYTES), error)}") from None
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                continue  # a save replaced the file between the two openings
            file.seek(LENGTH_BYTES + int.from_bytes(file.read(LENGTH_BYTES), "little"))
            # The format allows no gaps, so in the order of their offsets the tensors follow each other.
            return {name: _read_array(subject, file, name, *entry) for name, entry in layout.items()}, metadata


def is_json(start: bytes) -> bool:
    """A safetensors file may start with a brace too, but the upper half of its header's length is 0."""
    return len(start) >= LENGTH_BYTES and any(start[4:LENGTH_BYTES]) and start.lstrip(_BEFORE_JSON).startswith(b"{")


def _diagnosis(start: bytes, error: Exception) -> str:
    if is_json(start):
        return "is JSON; if it is the index of a sharded checkpoint, pass its path, so that the shards can be found"
    if start[LENGTH_BYTES : LENGTH_BYTES + 2] == b'{"':
        cause = str(error)
        if int.from_bytes(start[:LENGTH_BYTES], "little") > LONGEST_HEADER:
            cause += f"; the limit for a header is {LONGEST_HEADER} bytes"
        elif "overflow" in cause or "expected usize" in cause:
            cause += f"; {SIZE_LIMIT}"
        return f"is truncated or damaged ({cause}); download or copy it again"
    for signatures, problem in _OTHER_FORMATS.items():
        if start.startswith(signatures):
            return problem
    if len(start) < LENGTH_BYTES + 2:
        return f"is empty or truncated, with only {len(start)} bytes; download or copy it again"
    return f"is not a safetensors file, or is damaged: it starts with {start[:16]!r}"


def _read_array(subject: str, file: io.BufferedReader, name: str, dtype: str, shape: list[int]) -> Array:
    narrow = _NARROW_FLOATS.get(dtype)
    if narrow is None and dtype not in _DTYPES:
        raise RuntimeError(f"{subject} holds {name!r} as {dtype}, a dtype that aiograd lacks; convert it to float32")
    kind = float32 if narrow else np.dtype(_DTYPES[dtype])
    check_shape(subject, name, shape, kind.itemsize)
    array: Any = np.empty(shape, kind)
    elements, step = array.reshape(-1), CHUNK_BYTES // kind.itemsize
    for start in range(0, elements.size, step):
        check_cancelled()
        part = elements[start : start + step]
        chunk: Any = np.empty(part.size * narrow_floats.BYTES[narrow], np.uint8) if narrow else part.view(np.uint8)
        if file.readinto(chunk) < chunk.size:
            raise RuntimeError(f"{subject} was truncated while it was read; wait until it is complete")
        if narrow:
            part[:] = narrow_floats.widened(chunk, narrow)
    return array.astype(as_dtype(array.dtype, "load"), copy=False)
