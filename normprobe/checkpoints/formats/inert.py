"""Reads a pickle as data.

Nothing that a pickle names is imported or called, torch's own functions included. Each name
becomes a class that only remembers what was done to it, so there is no allow-list to get wrong.
"""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any, ClassVar, Self


class Inert:
    """The record of a call to `name`, or of an instance of it."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    #: What was stored in it as in a dict, or by position as in a list.
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, {}
        return self

    def __call__(self, *args: Any) -> Self:
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))

    def add(self, value: Any) -> None:
        self.extend([value])


@dataclass(frozen=True, slots=True)
class Reference:
    """A pointer out of the pickle. torch uses one for each storage."""

    fields: Any


def load_inert(stream: IO[bytes], references: list[Any] | None = None) -> Any:
    """The next pickle in `stream`. The fields of its references are added to `references`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type[Inert]:
            return type("Inert", (Inert,), {"name": f"{module}.{name}"})

        def persistent_load(self, fields: Any) -> Any:
            if references is not None:
                references.append(fields)
            # Before torch 1.6, the class of a module saved whole was a reference too.
            return fields[1] if fields[0] == "module" else Reference(fields)

    return Unpickler(stream, encoding="latin-1").load()
