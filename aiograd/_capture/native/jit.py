"""LLVM, and what is known of the host. Each function is compiled once for the process, whatever uses it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm  # type: ignore[import-untyped]
import numpy as np

from aiograd._capture.native.ir import DATA_OFFSET, ITEMS_OFFSET
from aiograd._capture.native.statements import Buffer
from aiograd._kernels.forks import between_forks
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import address

MOST_FUNCTIONS = 20_000  # LLVM gives no memory back
_FUNCTIONS_AT_ONCE = 4  # a cancel or a fork waits for so many


class Unavailable(Exception):
    """There will be no native code for a program. The message says why."""


class Function(Protocol):
    """A hashable description of some code."""

    def source(self, name: str) -> tuple[str, set[str]]:
        """Its IR, and the declarations that this needs."""


class Place(NamedTuple):
    """An argument that the memory plan turns into an address."""

    buffer: Buffer
    offset: int  # in bytes


class Launch(NamedTuple):
    """One call of a kernel. Among its `words` are `Place`s, and functions, which stand for their addresses."""

    kernel: Function
    words: list[Any]
    items: int
    cost: float  # about nanoseconds on one thread
    is_ordered: bool  # its items must run one after the other
    label: str

    def buffers(self) -> list[Buffer]:
        return [word.buffer for word in self.words if type(word) is Place]


class Host(NamedTuple):
    """The CPU that code is made for."""

    cpu: str
    features: str
    vector_bytes: int
    registers: int


@cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on every system
        features = llvm.FeatureMap()
    size, registers = (64, 32) if features.get("avx512f") else (32, 16) if features.get("avx") else (16, 16)
    return Host(llvm.get_host_cpu_name(), features.flatten(), size, 32 if features.get("neon") else registers)


def _word_at(place: int) -> int:
    return ctypes.c_size_t.from_address(place).value


@cache
def check_host() -> None:
    """Kernels read the addresses of arrays out of a Python list, where ctypes would take microseconds for each."""
    probe = [np.zeros(1)]
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != 8 or sys.byteorder != "little":
        raise Unavailable("native code needs a 64-bit, little-endian CPython")
    if _word_at(id(probe[0]) + DATA_OFFSET) != address(probe[0]) or list.__basicsize__ != ITEMS_OFFSET + 16:
        raise Unavailable("this Python or NumPy lays out its objects in a way that native code does not know")
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise Unavailable(f"this host refuses executable memory ({error})") from None


_addresses: dict[tuple[Host, type, Function], int] = {}  # with the type, since tuples of two classes can be equal
_engines: dict[Host, Any] = {}


def address_of(function: Function) -> int:
    return _addresses[host(), type(function), function]


def ensure_compiled(functions: Iterable[Function]) -> None:
    """Only one thread at a time may call this."""
    wanted: dict[tuple[Host, type, Function], None] = {}
    for function in functions:
        check_cancelled()
        wanted[host(), type(function), function] = None
    missing = [key for key in wanted if key not in _addresses]
    if len(_addresses) + len(missing) > MOST_FUNCTIONS:
        raise Unavailable(f"this process has compiled its limit of {MOST_FUNCTIONS} kernels")
    while missing:
        check_cancelled()
        keys, missing = missing[:_FUNCTIONS_AT_ONCE], missing[_FUNCTIONS_AT_ONCE:]
        names = [f"aiograd_{len(_addresses) + number}" for number in range(len(keys))]
        sources = [function.source(name) for (*_, function), name in zip(keys, names)]
        declarations = sorted(set().union(*[declared for _, declared in sources]))
        between_forks(_compile, "\n".join([*declarations, *[text for text, _ in sources]]), dict(zip(keys, names)))


def _compile(text: str, names: dict[Any, str]) -> None:
    """The IR is written as it is meant to run, so no pass goes over it but those of the code generator."""
    if (engine := _engines.get(here := host())) is None:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            here.cpu, here.features, 2, jit=True
        )
        engine = _engines[here] = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    module = llvm.parse_assembly(text)
    module.verify()
    engine.add_module(module)
    engine.finalize_object()
    _addresses.update({key: engine.get_function_address(name) for key, name in names.items()})
    engine.remove_module(module)
