"""Inside `shard_map`, an array's type names the mesh axes over whose devices it may differ.

JAX requires the two sides of a branch, and the two ends of a loop's body, to agree in that. It has
no stable way to read or set these axes, but any operation gives its result those of all operands.
Outside `shard_map` these functions do nothing, and with `check_vma=False` all arrays vary.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rpropx._core.leaves import PyTree

type Axes = frozenset[Any]


def manual_axes() -> tuple[Any, ...]:
    """The axes of the `shard_map` that is being traced, in the order of its mesh."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def in_mesh_order(axes: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(sorted(axes, key=manual_axes().index))


def varying_axes(tree: PyTree) -> Axes:
    """The axes over which any array of `tree` varies. A shape description serves as an array."""
    if not manual_axes():
        return frozenset()
    flag = jnp.zeros((), bool)
    for leaf in filter(_is_array, jax.tree.leaves(tree)):
        flag |= jnp.zeros_like(leaf, bool, shape=())
    return frozenset(
        axis for axis in manual_axes() if jax.typeof(varying_over([axis], flag)) == jax.typeof(flag)
    )


def varying_over[Tree](axes: Iterable[Any], tree: Tree) -> Tree:
    """`tree` with the same values, typed as varying over `axes` too."""
    names = in_mesh_order(axes)
    if not names:
        return tree
    # XLA removes a choice between two equal arrays.
    is_first = lax.axis_index(names) == 0
    return jax.tree.map(lambda x: jnp.where(is_first, x, x) if _is_array(x) else x, tree)


def varying_like[Tree](others: PyTree, tree: Tree) -> Tree:
    """`tree`, in which each array varies over all the axes over which any of `others` does."""
    return varying_over(varying_axes(others), tree)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype != jax.dtypes.float0
