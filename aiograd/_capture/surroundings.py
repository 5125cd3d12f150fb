"""The Python state that a function can reach, noted so that a replay can tell in microseconds that it is unchanged.

The walk goes through closures, containers and modules in full. Of globals, classes and other objects it takes only the
names that some code on the way mentions. It reads no code of the standard library, and of installed packages only those
that the function itself or one of its modules comes from. Nor does it read aiograd's, so distributions, which that code
computes with, are taken in full too.
"""

from __future__ import annotations

import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import chain
from operator import call, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ref

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._graph.hooks import Hooks
from aiograd._values.interrupt import check_cancelled

_KNOWN_PACKAGES = sys.stdlib_module_names | {"aiograd", "numpy"}
_IMPLIED_NAMES = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__wrapped__")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_READ_BY = {"get_last_lr": "_last_lr"}  # what methods of aiograd's objects return
_LEAVES = frozenset({type(None), bool, int, float, str, bytes})
MOST_ITEMS = 1_000  # of one container; a longer one is watched by its length alone
MOST_OBJECTS = 20_000  # the nearest come first
MOST_ARRAY_BYTES = 1 << 16  # unless the function makes tensors from arrays, a larger one is watched by identity
_MISSING = object()


def _package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def _is_installed(package: str) -> bool:
    return "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")


def _is_of_distributions(kind: type) -> bool:
    """A distribution, a transform or a constraint."""
    return any([str(base.__module__).startswith("aiograd.distributions") for base in kind.__mro__])


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as for `getattr`
            yield constant


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_numpy_generator(value: object) -> bool:
    if "numpy.random" not in sys.modules:  # then there is none, and asking would load it
        return False
    return isinstance(value, np.random.Generator | np.random.RandomState | np.random.BitGenerator)


def _state_of(source: Any) -> object:
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.RandomState):
        return repr(source.get_state(legacy=False))  # the legacy form exists only for MT19937
    return repr(getattr(source, "bit_generator", source).state)


class Logs:
    """What the function itself changes, such as a list that it appends to. It is not watched."""

    def __init__(self) -> None:
        self.keys: dict[int, set[object]] = {}  # by the container's id; for a dict, which of its keys
        self._kept: dict[int, object] = {}  # so that no other container gets such an id

    def add(self, container: object, keys: Iterable[object]) -> None:
        self._kept[id(container)] = container
        self.keys[id(container)] = {*self.keys.get(id(container), ()), *keys}


class Surroundings:
    """A snapshot of what can be reached from `roots`."""

    def __init__(self, roots: Iterable[object], logs: Logs, *, all_arrays: bool = False) -> None:
        self._logs, self._all_arrays = logs, all_arrays
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []  # what they gave
        self._reader_names: list[str] = []
        self._containers: list[tuple[Any, list[object]]] = []  # with their items
        self._tables: set[int] = set()  # the containers that are a module's attributes
        self._sized: list[Collection[object]] = []
        self._attributes: list[tuple[dict[str, object], frozenset[str]]] = []  # of objects, with the names they had
        self._arrays: list[tuple[Any, bytes]] = []
        self._random_sources: list[Any] = [random.random.__self__]  # type: ignore[attr-defined]
        if "numpy.random" in sys.modules:
            self._random_sources.append(np.random.rand.__self__)  # type: ignore[attr-defined]
        self.reached: dict[int, object] = {}
        self._walk(roots)
        self._views = [view for container, _ in self._containers for view in _views_of(container)]
        self._expected = [*self._values, *chain.from_iterable(items for _, items in self._containers)]
        self._sizes = list(map(len, self._sized))

    def hold(self) -> bool:
        """Whether nothing has changed."""
        try:
            found = [*map(call, self._readers), *chain.from_iterable(self._views)]
        except ValueError:  # a variable of a closure has been deleted
            return False
        if not all(map(is_, found, self._expected)) or [*map(len, self._sized)] != self._sizes:
            return False
        return not self._arrays or all([array.tobytes() == content for array, content in self._arrays])

    def random_states(self) -> list[object]:
        return list(map(_state_of, self._random_sources))

    def change(self) -> str | None:
        """What has changed that is no mere log. The logs that it finds are added to those known."""
        for name, read, value in zip(self._reader_names, self._readers, self._values):
            with suppress(ValueError):
                if read() is value:
                    continue
            return name
        for attributes, names in self._attributes:
            if added := attributes.keys() - names:
                return str(added.pop())
        for container, items in self._containers:
            now = _items_of(container)
            if len(now) == len(items) and all(map(is_, now, items)):
                continue
            keys = _changed_keys(items, now) if isinstance(container, dict) else []
            if id(container) in self._tables:
                return f"a module's {keys[0] if keys else 'attributes'}"
            if any(isinstance(item, TensorBase) for item in (*items, *now)):
                return f"a {type(container).__name__} of tensors"
            self._logs.add(container, keys)
        return next(("a NumPy array" for array, content in self._arrays if array.tobytes() != content), None)

    def _walk(self, roots: Iterable[object]) -> None:
        self._unvisited = deque(roots)
        self._unvisited.extend([part for root in self._unvisited for part in _wrapped_by(root)])
        self._names = set(_IMPLIED_NAMES)
        self._named_classes: list[Any] = []
        self._own_packages = {_package_of(getattr(root, "__module__", None)) for root in self._unvisited}
        self._spaces: list[tuple[Any, set[str]]] = []  # objects' attributes, and those of them not yet watched
        while self._unvisited and len(self.reached) < MOST_OBJECTS:
            while self._unvisited and len(self.reached) < MOST_OBJECTS:
                value = self._unvisited.popleft()
                if type(value) not in _LEAVES and id(value) not in self.reached:
                    self.reached[id(value)] = value
                    self._visit(value)
                    check_cancelled()
            for get, unwatched in self._spaces:
                for name in unwatched & self._names:
                    unwatched.remove(name)
                    self._watch(name, partial(get, name, _MISSING))
            if not self._unvisited:
                self._unvisited.extend(self._constructors())
        del self._unvisited, self._names, self._spaces, self._named_classes

    def _watch(self, name: str, read: Callable[[], object]) -> None:
        self._reader_names.append(name)
        self._readers.append(read)
        self._values.append(value := read())
        self._unvisited.append(value)
        if isinstance(value, type):
            self._named_classes.append(value)

    def _constructors(self) -> list[object]:
        """Of the classes that code names, and so may call.

        Where an instance is reached, the name is more likely there for `super()`, and the constructor would bring in
        all that the instance has, such as its counters.
        """
        named, self._named_classes = self._named_classes, []
        at_hand = {id(base) for kind in {*map(type, self.reached.values())} for base in kind.__mro__} if named else ()
        return [kind.__init__ for kind in named if id(kind) not in at_hand]

    def _reads_code_of(self, module_name: object) -> bool:
        package = _package_of(module_name)
        return package not in _KNOWN_PACKAGES and (package in self._own_packages or not _is_installed(package))

    def _visit(self, value: Any) -> None:
        if isinstance(value, TensorBase):
            return
        if isinstance(value, tuple | frozenset):
            self._unvisited.extend(value if len(value) <= MOST_ITEMS else ())
        elif isinstance(value, list | dict | set | deque):
            self._visit_container(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, np.ndarray):
            if self._all_arrays or value.nbytes <= MOST_ARRAY_BYTES:
                self._arrays.append((value, value.tobytes()))
        elif isinstance(value, ContextVar):
            self._watch(value.name, partial(value.get, _MISSING))
        elif isinstance(value, random.Random) or _is_numpy_generator(value):
            if not isinstance(value, random.SystemRandom):  # which has no state
                self._random_sources.append(value)
        elif isinstance(value, ModuleType | type):
            self._visit_namespace(value)
        else:
            self._unvisited.extend(_wrapped_by(value))
            self._visit_object(value)

    def _visit_container(self, container: Any) -> None:
        if (changing := self._logs.keys.get(id(container))) is not None:
            for key in list(container)[:MOST_ITEMS] if isinstance(container, dict) else ():
                if key not in changing:
                    self._watch(repr(key), partial(container.get, key, _MISSING))
            return
        self._sized.append(container)
        if len(container) <= MOST_ITEMS or id(container) in self._tables:
            self._containers.append((container, items := _items_of(container)))
            self._unvisited.extend(items)

    def _visit_function(self, function: FunctionType) -> None:
        self._unvisited.append(vars(function).get("__wrapped__"))
        if not self._reads_code_of(function.__globals__.get("__name__")):  # a decorator still leads to the user's
            self._unvisited.extend(filter(callable, map(_contents, function.__closure__ or ())))
            return
        names = set(_names_in(function.__code__))
        self._names |= names | {_READ_BY[name] for name in names & _READ_BY.keys()}
        for name in names & function.__globals__.keys():
            self._watch(name, partial(function.__globals__.get, name, _MISSING))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            is_empty = _contents(cell) is _MISSING
            self._watch(name, partial(_contents, cell) if is_empty else partial(getattr, cell, "cell_contents"))
        self._spaces.append((vars(function).get, set(vars(function))))
        self._unvisited.extend([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])

    def _visit_namespace(self, space: ModuleType | type) -> None:
        if self._reads_code_of(space.__module__ if isinstance(space, type) else vars(space).get("__name__")):
            self._spaces.append((vars(space).get, set(vars(space))))
            self._unvisited.extend(space.__bases__ if isinstance(space, type) else ())
            if isinstance(space, type) and _is_of_distributions(space):  # whose bases call methods such as `_inverse`
                self._unvisited.extend(each for each in vars(space).values() if callable(each) or _wrapped_by(each))

    def _visit_object(self, value: Any) -> None:
        kind, attributes = type(value), vars(value) if type(value).__dictoffset__ else {}
        if "_modules" in attributes:
            hooks = [each.by_key for each in attributes.values() if isinstance(each, Hooks)]
            self._tables.update(map(id, [attributes, *hooks, *map(attributes.get, _MODULE_TABLES)]))
            self._own_packages.add(_package_of(kind.__module__))
            self._unvisited.extend([attributes, *hooks, kind])
        elif _is_of_distributions(kind):
            self._watch_names_of(attributes)
            for name, each in list(attributes.items()):
                if not isinstance(each, ref):  # a transform's inverse is made again whenever it has died
                    self._watch(name, partial(attributes.get, name, _MISSING))
            self._unvisited.append(kind)
        elif kind in (SimpleNamespace, Namespace) or _package_of(kind.__module__) not in _KNOWN_PACKAGES:
            self._watch_names_of(attributes)
            self._spaces.append((attributes.get, set(attributes)))
            members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
            slots = {name for name, member in members if isinstance(member, MemberDescriptorType)}
            self._spaces.append((partial(getattr, value), slots))
            self._unvisited.append(kind)
        else:
            self._unvisited.append(attributes.get("__wrapped__"))
            if _package_of(kind.__module__) == "aiograd":
                public = {name for name in attributes if not name.startswith("_") or name in _READ_BY.values()}
                # Each step changes an optimizer's `state`, and code that has that word nearly always means another.
                self._spaces.append((attributes.get, public - {"state"}))

    def _watch_names_of(self, attributes: dict[str, object]) -> None:
        self._sized.append(attributes)
        self._attributes.append((attributes, frozenset(attributes)))


def _wrapped_by(value: object) -> Iterable[object]:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, *value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, cached_property):
        return (value.func,)
    return (value.fget,) if isinstance(value, property) else ()


def _views_of(container: Any) -> list[Iterable[object]]:
    return [container, container.values()] if isinstance(container, dict) else [container]


def _items_of(container: Any) -> list[object]:
    return [*chain.from_iterable(_views_of(container))]


def _changed_keys(before: list[object], after: list[object]) -> list[object]:
    """From a dict's keys and then its values, at two times."""

    def as_dict(items: list[object]) -> Mapping[object, object]:
        return dict(zip(items, items[len(items) // 2 :]))

    old, new = as_dict(before), as_dict(after)
    return [key for key in {**old, **new} if old.get(key, _MISSING) is not new.get(key, _MISSING)]
