"""The class that a module has while any of its tensors is parametrized, so that other modules pay nothing."""

from __future__ import annotations

import copyreg
import types
import weakref
from typing import Any, ClassVar, SupportsIndex

from aiograd.nn._module import Module
from aiograd.nn.parameter import Parameter
from aiograd.nn.utils._cache import value_of


def chains_of(module: Module) -> dict[str, Any]:
    """Each `ParametrizationList` by the name of its tensor."""
    holder = vars(module).get("_modules", {}).get("parametrizations") if isinstance(module, Parametrized) else None
    return {} if holder is None else holder._modules


class Parametrized(Module):
    """Answers for the tensors in `self.parametrizations`. The class knows no names, so copies are independent."""

    _plain_class: ClassVar[type[Module]]

    def __getattr__(self, name: str) -> Any:
        chain = chains_of(self).get(name)
        if chain is None or name in self._table("_buffers"):  # where `functional_call` puts the tensor itself
            return super().__getattr__(name)
        return value_of(chain)

    def __setattr__(self, name: str, value: Any) -> None:
        chain = chains_of(self).get(name)
        if chain is None:
            super().__setattr__(name, value)
        elif isinstance(value, Parameter | Module):
            raise KeyError(
                f"{type(self).__name__}: {name!r} is parametrized, so no {type(value).__name__} can take its place; "
                "assign a plain tensor, or call remove_parametrizations first"
            )
        else:
            chain.right_inverse(value)

    def __delattr__(self, name: str) -> None:
        if name in chains_of(self):
            raise AttributeError(f"{type(self).__name__}: {name!r} is parametrized; call remove_parametrizations first")
        super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *chains_of(self)})

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """No name leads to this class, so a pickle names the plain one."""
        reduced: Any = super().__reduce_ex__(4)
        make, arguments, *rest = reduced
        if make is not copyreg.__newobj__:  # type: ignore[attr-defined]
            return reduced
        return _new_parametrized, (self._plain_class, *arguments[1:]), *rest

    def _former_keys(self) -> dict[str, str]:
        return super()._former_keys() | {
            name + suffix: f"parametrizations.{name}.original{number}"
            for name, chain in chains_of(self).items()
            for number, suffix in enumerate(getattr(chain[0], "_former_suffixes", ()))
        }


_classes: weakref.WeakValueDictionary[type[Module], type[Module]] = weakref.WeakValueDictionary()


def parametrized_class(plain: type[Module]) -> type[Module]:
    if issubclass(plain, Parametrized):
        return plain
    if (made := _classes.get(plain)) is None:
        # By `__module__`, `capture` decides whether to read the code of a class and its bases.
        members = {"_plain_class": plain, "__module__": plain.__module__, "__doc__": plain.__doc__}
        bases = (Parametrized,) if plain is Module else (plain, Parametrized)
        made = types.new_class(f"Parametrized{plain.__name__}", bases, exec_body=lambda body: body.update(members))
        _classes[plain] = made
    return made


def _new_parametrized(plain: type[Module], *arguments: Any) -> Module:
    made = parametrized_class(plain)
    return made.__new__(made, *arguments)
