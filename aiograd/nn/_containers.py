"""Modules that hold other modules, or parameters, in order or by name."""

from __future__ import annotations

import inspect
import operator
from collections import OrderedDict
from collections.abc import Awaitable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar, overload

from aiograd._tensor import Tensor
from aiograd.nn._module import Module
from aiograd.nn.parameter import Parameter

T = TypeVar("T")
NamedTensors: TypeAlias = "Mapping[str, Tensor | None] | Iterable[tuple[str, Tensor | None]] | ParameterDict"


class _Container(Module, Generic[T]):
    """A module whose items are the entries of one of its own tables."""

    _table_name: ClassVar[str] = "_modules"

    @property
    def _items(self) -> dict[str, T]:
        return self._table(self._table_name)

    def __len__(self) -> int:
        return len(self._items)


class _List(_Container[T]):
    """A list whose items are registered under their positions."""

    def _checked(self, item: Any) -> Any:
        if item is not None and not isinstance(item, Module):
            raise TypeError(f"{type(self).__name__}: each item must be a Module, got {type(item).__name__}")
        return item

    def _holding(self, items: dict[str, T]) -> Self:
        return type(self)(list(items.values()))

    def _key(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(self)} items")
        return list(self._items)[index]

    def _renumber(self, items: list[T]) -> None:
        vars(self)[self._table_name] = {str(position): item for position, item in enumerate(items)}

    def __iter__(self) -> Iterator[T]:
        return iter(self._items.values())

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> T | Self:
        if isinstance(index, slice):
            return self._holding(dict(list(self._items.items())[index]))
        return self._items[self._key(index)]

    def __setitem__(self, index: int, item: T) -> None:
        self._items[self._key(index)] = self._checked(item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __add__(self, other: Iterable[T]) -> Self:
        # Not the user's subclass, whose constructor may want other arguments.
        container = next(kind for kind in type(self).__mro__ if _List in kind.__bases__)
        return container().extend([*self, *other])  # type: ignore[no-any-return]

    def __iadd__(self, other: Iterable[T]) -> Self:
        return self.extend(other)

    def append(self, item: T) -> Self:
        """Add an item at the end."""
        return self.extend([item])

    def extend(self, items: Iterable[T]) -> Self:
        """Add items at the end."""
        if isinstance(items, Tensor) or not isinstance(items, Iterable):
            raise TypeError(f"{type(self).__name__}: expected an iterable, got a {type(items).__name__}; pass a list")
        for item in [self._checked(item) for item in items]:
            position = len(self)
            while str(position) in self._items:  # a slice of a Sequential keeps its names
                position += 1
            self._items[str(position)] = item
        return self

    def insert(self, index: int, item: T) -> Self:
        """Add an item before `index`."""
        items = list(self)
        items.insert(index, self._checked(item))
        self._renumber(items)
        return self

    def pop(self, index: int = -1) -> T:
        """Remove an item and return it."""
        item = self[index]
        del self[index]
        return item


class Sequential(_List[Module]):
    """Calls its modules one after another. Give them as arguments, or as one dict of them by name.

    If one of them has an `async def forward`, await the call.
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)  # type: ignore[arg-type]

    def _holding(self, items: dict[str, Module]) -> Self:
        return type(self)(items)

    def forward(self, input: Any) -> Any:
        modules = iter(self)
        for module in modules:
            input = module(input)
            if not isinstance(input, Tensor) and inspect.isawaitable(input):
                return _finish(input, modules)
        return input


async def _finish(pending: Awaitable[Any], modules: Iterator[Module]) -> Any:
    value = await pending
    for module in modules:
        value = module(value)
        if inspect.isawaitable(value):
            value = await value
    return value


class ModuleList(_List[Module]):
    """A list of modules, which unlike a plain list registers them."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)


def _as_parameter(item: Any) -> Parameter | None:
    return item if item is None or isinstance(item, Parameter) else Parameter(item)


def _described(parameters: Mapping[str, Parameter | None]) -> str:
    return "\n".join(
        f"({key}): " + ("None" if item is None else f"{item.dtype} of shape {tuple(item.shape)}")
        for key, item in parameters.items()
    )


class ParameterList(_List[Parameter]):
    """A list of parameters. A plain tensor put in it becomes a `Parameter`."""

    _table_name = "_parameters"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)  # type: ignore[arg-type]

    def _checked(self, item: Any) -> Parameter | None:
        return _as_parameter(item)

    def extra_repr(self) -> str:
        return _described(self._parameters)


class _Dict(_Container[T]):
    """A dict whose items are registered under their keys."""

    def __getitem__(self, key: str) -> T:
        return self._items[key]

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._items.keys()

    def values(self) -> ValuesView[T]:
        """The items."""
        return self._items.values()

    def items(self) -> ItemsView[str, T]:
        """The names with their items."""
        return self._items.items()

    def pop(self, key: str) -> T:
        """Remove an item and return it."""
        return self._items.pop(key)

    def clear(self) -> None:
        """Remove all items."""
        self._items.clear()


class ModuleDict(_Dict[Module]):
    """A dict of modules, which unlike a plain dict registers them."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.update(modules)

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add or replace modules."""
        for key, module in dict(modules).items():
            self[key] = module


class ParameterDict(_Dict[Parameter]):
    """A dict of parameters. A plain tensor put in it becomes a `Parameter`."""

    _table_name = "_parameters"

    def __init__(self, parameters: NamedTensors | None = None) -> None:
        super().__init__()
        if parameters is not None:
            self.update(parameters)

    def __setitem__(self, key: str, value: Tensor | None) -> None:
        self.register_parameter(key, _as_parameter(value))

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._items)

    def __or__(self, other: NamedTensors) -> ParameterDict:
        return self.copy().__ior__(other)

    def __ror__(self, other: NamedTensors) -> ParameterDict:
        return ParameterDict(other) | self

    def __ior__(self, other: NamedTensors) -> Self:
        self.update(other)
        return self

    def update(self, parameters: NamedTensors) -> None:
        """Add or replace parameters: those of a plain dict by sorted key, as in PyTorch, and others in their order."""
        given: dict[str, Tensor | None] = dict(parameters)
        is_plain = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        for key in sorted(given) if is_plain else given:
            self[key] = given[key]

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter of that name, or `default`."""
        return self._items.get(key, default)

    def setdefault(self, key: str, default: Tensor | None = None) -> Parameter:
        """The parameter of that name, after adding `default` if there is none."""
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Parameter]:
        """Remove the last parameter, and return it with its name."""
        return self._items.popitem()

    def copy(self) -> ParameterDict:
        """A new dict of the same parameters."""
        return ParameterDict(self)

    def fromkeys(self, keys: Iterable[str], default: Tensor | None = None) -> ParameterDict:
        """A new dict with `default` under each key."""
        return ParameterDict((key, default) for key in keys)

    def extra_repr(self) -> str:
        return _described(self._parameters)
