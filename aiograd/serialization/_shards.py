"""Checkpoints in several files: a JSON index whose `weight_map` gives each tensor's file, and folders that hold one."""

from __future__ import annotations

import errno
import json
import re
from pathlib import Path, PureWindowsPath

from aiograd._values.dtypes import Array
from aiograd.serialization._library import LONGEST_HEADER, safetensors, too_deep
from aiograd.serialization._reading import START_BYTES, is_json, read_file
from aiograd.serialization._structure import dropped_ties

_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")  # one of several
# The first that matches decides. The second is for variants, as in `model.safetensors.index.fp16.json`.
_WANTED = ("*.safetensors.index.json", "*.safetensors.*index*.json", "*.safetensors", "*.index.json")


def read_path(subject: str, path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """As `read_file`, for a file, an index or a folder."""
    safetensors("load")  # its absence is the first thing to say
    if path.is_dir():
        path = _chosen_in(subject, path)
        subject = f"{subject}: {path.name!r}"
    with path.open("rb") as file:
        text = file.read(START_BYTES)
        text += file.read(LONGEST_HEADER) if is_json(text) else b""
    if not is_json(text[:START_BYTES]):
        return read_file(subject, path)
    return _read_shards(subject, path.parent, _weight_map(subject, text))


def _chosen_in(subject: str, folder: Path) -> Path:
    names: list[str] = []
    for pattern in _WANTED:
        names = names or sorted(each.name for each in folder.glob(pattern) if not each.name.startswith("."))
    if not names:
        problem = "no .safetensors file or index; give the path of the file"
    elif any(_SHARD.search(name) and name.endswith(".safetensors") for name in names):
        problem = "shards but no index, so some may be missing; fetch its .safetensors.index.json too"
    elif len(names) > 1:
        problem = f"{len(names)} checkpoints, such as {names[0]!r} and {names[1]!r}; give the path of one"
    else:
        return folder / names[0]
    raise IsADirectoryError(errno.EISDIR, f"{subject} is a folder with {problem}")


def _weight_map(subject: str, text: bytes) -> dict[str, str]:
    if len(text) > LONGEST_HEADER:
        raise RuntimeError(f"{subject} is JSON, and longer than an index's limit of {LONGEST_HEADER} bytes")
    try:
        places = json.loads(text).get("weight_map")
    except RecursionError:
        raise RuntimeError(f"{subject} is {too_deep()}; download or copy it again") from None
    except ValueError as error:
        raise RuntimeError(f"{subject} is truncated or invalid JSON ({error}); download or copy it again") from None
    if not isinstance(places, dict) or not places or not all(isinstance(file, str) for file in places.values()):
        raise RuntimeError(
            f"{subject} is JSON with no 'weight_map' from tensors to files, so it is not a safetensors file or an "
            "index of them; pass the .safetensors file, its index or their folder"
        )
    return places


def _check_shard(subject: str, folder: Path, file: str) -> None:
    # By its name, and not by where a link leads: in the Hugging Face cache every file is a link out of its folder.
    name = PureWindowsPath(file)  # which knows both kinds of separator
    if name.anchor or ".." in name.parts:
        raise RuntimeError(f"{subject} names {file!r}, which is outside its folder; put the shards beside the index")
    if not (folder / file).is_file():
        raise FileNotFoundError(errno.ENOENT, f"{subject} names a shard that is missing; fetch it", str(folder / file))


def _read_shards(subject: str, folder: Path, places: dict[str, str]) -> tuple[dict[str, Array], dict[str, str]]:
    files = dict.fromkeys(places.values())
    for file in files:
        _check_shard(subject, folder, file)
    arrays: dict[str, Array] = {}
    ties: dict[str, str] = {}
    for file in files:
        shard, metadata = read_file(f"{subject}: its shard {file!r}", folder / file)
        ties |= dropped_ties(shard, metadata)
        for name, array in shard.items():
            if name in arrays and name not in places:
                raise RuntimeError(f"{subject} does not say which of two shards has {name!r}; add it to 'weight_map'")
            if places.get(name, file) == file:
                arrays[name] = array
    for name, file in places.items():
        if name not in arrays and ties.get(name) not in arrays:
            raise RuntimeError(f"{subject} puts {name!r} in {file!r}, which lacks it; fetch both from one revision")
    return arrays, ties
