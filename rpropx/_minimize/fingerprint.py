"""A digest of all that a traced function could have read, to tell when its program is stale.

`jax.jit` knows a function by its identity, and so misses a new value in a global, a closure or an
attribute. Here pickle walks through all of those, and its output goes straight into a hash. What
cannot change, or cannot be pickled, is known by its identity.
"""

import dis
import functools
import hashlib
import os
import pickle
import site
import sys
import sysconfig
import types
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jax

# The globals and classes of installed code are taken to stay as they are.
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        str(Path(__file__).parents[1]),
    )
)
_JITTED = type(jax.jit(abs))
_PROTOCOL = 5  # It hands over NumPy's buffers without copying them.


class Fingerprint(NamedTuple):
    """The digest is valid only while the `identities` live, since Python reuses their `id`."""

    digest: bytes
    identities: list[Any]


def fingerprint(tree: Any) -> Fingerprint:
    digest = hashlib.sha256()
    walker = _Walker(types.SimpleNamespace(write=digest.update), _PROTOCOL)
    walker.identities = []
    try:
        walker.dump(tree)
    except RecursionError:  # What is too deep to compare is never taken to be the same.
        digest.update(uuid.uuid4().bytes)
    return Fingerprint(digest.digest(), walker.identities)


class _Walker(pickle.Pickler):
    identities: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        """Pickle's hook for all but numbers, strings and built-in containers."""
        if obj is tuple:
            return NotImplemented
        if isinstance(obj, types.FunctionType):
            return self._standing_for(obj.__code__, _read_by(obj))
        if isinstance(obj, types.MethodType):
            return tuple, (), (obj.__func__, obj.__self__)
        if isinstance(obj, type):
            return self._standing_for(obj, _attributes(obj))
        if isinstance(obj, property):
            return tuple, (), (obj.fget,)
        if isinstance(obj, staticmethod | classmethod):
            return tuple, (), (obj.__func__,)
        if isinstance(obj, jax.Array | _JITTED | types.ModuleType):
            return self._standing_for(obj)
        try:
            recipe = obj.__reduce_ex__(_PROTOCOL)
        except Exception:  # An object may refuse to be pickled with an error of any type.
            return self._standing_for(obj, getattr(obj, "__dict__", None))
        if isinstance(recipe, str):
            return self._standing_for(obj)
        # Nothing is ever unpickled, so the type can stand in for the constructor.
        _, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        return tuple, (), (type(obj), arguments, state, list(items or ()), list(pairs or ()))

    def _standing_for(self, identity: Any, contents: Any = None) -> Any:
        """Pickle reads the third entry only after it has noted the object, so cycles end."""
        self.identities.append(identity)
        return tuple, (), (id(identity), contents)


def _read_by(function: Any) -> list[Any]:
    """The defaults, the closure and the globals of a function."""
    found = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # A cell is empty until its variable is assigned.
            found.append(cell.cell_contents)
    if _is_installed(function.__globals__.get("__name__")):
        return found
    namespace, code = function.__globals__, function.__code__
    found += [namespace[name] for name in _names(code, "LOAD_GLOBAL") if name in namespace]
    names = _names(code, "LOAD_ATTR")
    modules = [module for module in found if isinstance(module, types.ModuleType)]
    own = [vars(module) for module in modules if not _is_installed(module.__name__)]
    return found + [settings[name] for settings in own for name in names if name in settings]


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType, operation: str) -> list[str]:
    """The names that `code` loads with `operation`, also in its inner functions."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname == operation]
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return own + [name for function in inner for name in _names(function, operation)]


def _attributes(cls: type) -> list[Any]:
    """The methods and settings of a user's class. Of the special ones, a loss runs only a few."""
    return [
        attribute
        for base in cls.__mro__
        if not _is_installed(base.__module__)
        for name, attribute in vars(base).items()
        if not name.startswith("__") or name in ("__call__", "__getitem__")
    ]


@functools.cache
def _is_installed(module_name: str | None) -> bool:
    if module_name is None or module_name == "__main__" or module_name not in sys.modules:
        return False
    if file := getattr(sys.modules[module_name], "__file__", None):
        return file.startswith(_LIBRARIES)
    # A module inside a compiled extension has no file of its own.
    parent, _, _ = module_name.rpartition(".")
    return module_name in sys.builtin_module_names or _is_installed(parent)
