"""Modules that hold other modules, or parameters, in order or by name."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Awaitable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from aiograd._tensor import Tensor
from aiograd.nn._module import Module
from aiograd.nn.parameter import Parameter

T = TypeVar("T")


class _List(Module, Generic[T]):
    """A list whose items are registered under their positions."""

    _table: ClassVar[str] = "_modules"

    @property
    def _items(self) -> dict[str, T]:
        return vars(self)[self._table]  # type: ignore[no-any-return]

    def _checked(self, item: Any) -> Any:
        if item is not None and not isinstance(item, Module):
            raise TypeError(f"{type(self).__name__}: each item must be a Module, got {type(item).__name__}")
        return item

    def _holding(self, items: dict[str, T]) -> Self:
        return type(self)(list(items.values()))  # type: ignore[call-arg]

    def _key(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(self)} items")
        return list(self._items)[index]

    def _renumber(self, items: list[T]) -> None:
        vars(self)[self._table] = {str(position): item for position, item in enumerate(items)}

    def __len__(self) -> int:
        return len(self._items)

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


class ParameterList(_List[Parameter]):
    """A list of parameters. A plain tensor put in it becomes a `Parameter`."""

    _table = "_parameters"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)  # type: ignore[arg-type]

    def _checked(self, item: Any) -> Parameter | None:
        return item if item is None or isinstance(item, Parameter) else Parameter(item)

    def extra_repr(self) -> str:
        return "\n".join(
            f"({key}): " + ("None" if item is None else f"{item.dtype} of shape {tuple(item.shape)}")
            for key, item in self._parameters.items()
        )


class ModuleDict(Module):
    """A dict of modules, which unlike a plain dict registers them."""

    _modules: dict[str, Module]  # type: ignore[assignment]

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)

    def __getitem__(self, key: str) -> Module:
        return self._modules[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        del self._modules[key]

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __contains__(self, key: object) -> bool:
        return key in self._modules

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._modules.keys()

    def values(self) -> ValuesView[Module]:
        """The modules."""
        return self._modules.values()

    def items(self) -> ItemsView[str, Module]:
        """The names with their modules."""
        return self._modules.items()

    def pop(self, key: str) -> Module:
        """Remove a module and return it."""
        return self._modules.pop(key)

    def clear(self) -> None:
        """Remove all modules."""
        self._modules.clear()

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add or replace modules."""
        for key, module in dict(modules).items():
            self[key] = module
