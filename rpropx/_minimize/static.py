"""Passing anything through `jit`: arrays and floats are traced, and all else is static."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rpropx._core.leaves import PyTree


class Static(NamedTuple):
    """The half of a tree that is not traced. `leaves` has `None` in place of each traced leaf."""

    treedef: Any
    leaves: list[Any]


def partition(tree: PyTree) -> tuple[list[Any], Static]:
    """The traced leaves, with `None` in the place of each static one, and all the rest."""
    leaves, treedef = jax.tree.flatten(tree)
    traced = [leaf if _is_traced(leaf) else None for leaf in leaves]
    return traced, Static(treedef, [leaf if t is None else None for leaf, t in zip(leaves, traced)])


def combine(traced: list[Any], static: Static) -> PyTree:
    """The inverse of `partition`."""
    leaves = [fixed if leaf is None else leaf for leaf, fixed in zip(traced, static.leaves)]
    return static.treedef.unflatten(leaves)


def has_tracers(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_traced(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype == bool or jax.dtypes.issubdtype(leaf.dtype, np.number)
    return isinstance(leaf, float | complex | Array)
