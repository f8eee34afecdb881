"""Pickles that name only public classes, and so stay readable when private code moves or changes.

Pickle would store a NamedTuple as the path of its class and its fields by position. Here each one
is stored as a call of `_unpickle` on a public class, with the fields by name. If a later release
has no class with that name and those fields, the call returns the fields as a dict, which `upgrade`
reads as it reads any other checkpoint. Released pickles call `_unpickle`, so it keeps its name.
"""

import copyreg
import sys
from collections.abc import Iterable
from typing import Any

from rpropx._accelerated.state import AcceleratedState

# Each class that is pickled by its fields, under its name and the names of those fields.
_CLASSES: dict[tuple[str, frozenset[str]], type] = {}


def register(exports: Iterable[Any]) -> None:
    """Give the exported classes their public paths, and pickle all NamedTuples by field name."""
    public = [export for export in exports if isinstance(export, type)]
    for cls in public:
        cls.__module__ = "rpropx"
        cls._unpickle = classmethod(_unpickle)  # type: ignore[attr-defined]
    # The private ones are found, not listed, so that a new one inside a state cannot be forgotten.
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("rpropx.")]
    private = [
        cls
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == module.__name__
    ]
    for cls in public + private:
        if fields := getattr(cls, "_fields", None):
            _CLASSES[cls.__name__, frozenset(fields)] = cls
            copyreg.pickle(cls, _reduce)


def _reduce(record: Any) -> tuple[Any, tuple[str, dict[str, Any]]]:
    cls = type(record)
    # A private class borrows the method of the public class that most of them are part of.
    public: Any = cls if cls.__module__ == "rpropx" else AcceleratedState
    return public._unpickle, (cls.__name__, record._asdict())


def _unpickle(_: type, name: str, fields: dict[str, Any]) -> Any:
    return _CLASSES.get((name, frozenset(fields)), dict)(**fields)
