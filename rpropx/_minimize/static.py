"""Passing anything through `jit`: arrays and floats are traced, and all else is static."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rpropx._core.leaves import PyTree

_TRACED = (float, complex, np.ndarray, np.generic, Array)


class _StaticLeaf(NamedTuple):
    value: Any
    value_type: type  # With it, 1 and True compile separately.


class Static(NamedTuple):
    """The hashable half of a tree. `leaves` has `None` in the place of each traced leaf."""

    treedef: Any
    leaves: tuple[_StaticLeaf | None, ...]


def partition(tree: PyTree) -> tuple[list[Any], Static]:
    """The traced leaves, with `None` in the place of each static one, and all the rest."""
    leaves, treedef = jax.tree.flatten(tree)
    traced = [leaf if isinstance(leaf, _TRACED) else None for leaf in leaves]
    static = tuple(None if isinstance(leaf, _TRACED) else _hashable(leaf) for leaf in leaves)
    return traced, Static(treedef, static)


def combine(traced: list[Any], static: Static) -> PyTree:
    """The inverse of `partition`."""
    leaves = [leaf if fixed is None else fixed.value for leaf, fixed in zip(traced, static.leaves)]
    return static.treedef.unflatten(leaves)


def _hashable(leaf: Any) -> _StaticLeaf:
    if callable(leaf) and not isinstance(leaf, Hashable):
        leaf = functools.partial(leaf)  # A partial is hashed by its identity.
    return _StaticLeaf(value=leaf, value_type=type(leaf))
