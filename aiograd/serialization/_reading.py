"""Reading a safetensors file.

The library checks the file and parses its header. The bytes are then read here, because the library has no
bfloat16 for NumPy and keeps the GIL, and with it the loop, for as long as it copies a tensor.
"""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from aiograd._values.dtypes import Array, as_dtype
from aiograd._values.interrupt import check_cancelled
from aiograd.serialization._library import CHUNK_BYTES, LENGTH_BYTES, safetensors

_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}
START_BYTES = 32  # enough to tell other formats by
_CONVERT = "where PyTorch is installed, convert it with safetensors.torch.save_file(torch.load(path), new_path)"
_TORCH_ARCHIVE = "a zip archive, such as torch.save writes (.pt, .pth, .bin)"
_OTHER_FORMATS = {
    (b"PK\x03\x04",): f"is {_TORCH_ARCHIVE}, and aiograd never unpickles; {_CONVERT}",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"is a pickle, which aiograd never loads; {_CONVERT}",
    (b"version https://git-lfs",): "is a Git LFS pointer and not the weights; fetch them with `git lfs pull`",
    (b"\x93NUMPY",): "is a .npy file; use aiograd.from_numpy(numpy.load(path))",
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


def _diagnosis(start: bytes, error: Exception) -> str:
    if start[LENGTH_BYTES : LENGTH_BYTES + 2] == b'{"':
        return f"is truncated or damaged ({error}); download or copy it again"
    for signatures, problem in _OTHER_FORMATS.items():
        if start.startswith(signatures):
            return problem
    if len(start) < LENGTH_BYTES + 2:
        return f"is empty or truncated, with only {len(start)} bytes; download or copy it again"
    return f"is not a safetensors file, or is damaged: it starts with {start[:16]!r}"


def _read_array(subject: str, file: io.BufferedReader, name: str, dtype: str, shape: list[int]) -> Array:
    if dtype not in _DTYPES:
        raise RuntimeError(f"{subject} holds {name!r} as {dtype}, a dtype that aiograd lacks; convert it to float32")
    array: Any = np.empty(shape, _DTYPES[dtype])
    memory = array.reshape(-1).view(np.uint8)
    for start in range(0, memory.size, CHUNK_BYTES):
        check_cancelled()
        chunk = memory[start : start + CHUNK_BYTES]
        if file.readinto(chunk) < chunk.size:
            raise RuntimeError(f"{subject} was truncated while it was read; wait until it is complete")
    if dtype == "BF16":  # the upper half of a float32
        array = array.astype(np.uint32)
        array <<= 16
        array = array.view(np.float32)
    return array.astype(as_dtype(array.dtype, "load"), copy=False)
