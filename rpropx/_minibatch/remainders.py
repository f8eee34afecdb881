"""The state's `remainders`, which only half-precision leaves use.

`optax.tree.map_params` needs an array at every leaf, so the others hold zeros of one byte.
"""

import jax
import jax.numpy as jnp

from rpropx._core.leaves import Layout, PyTree
from rpropx._core.precision import is_half

_UNUSED = jnp.int8


def zeros(layout: Layout) -> PyTree:
    """The first remainders, from the layout of the parameters."""
    return jax.tree.map(
        lambda x: jnp.zeros_like(x, jnp.float32 if is_half(x.dtype) else _UNUSED),
        layout.treedef.unflatten(layout.leaves),
    )


def in_use(stored: PyTree) -> PyTree:
    """`stored`, with `None` at the leaves that have no remainder."""
    return jax.tree.map(lambda x: None if x.dtype == _UNUSED else x, stored)


def filled(used: PyTree, *, like: PyTree) -> PyTree:
    """The inverse of `in_use`. The unused leaves are those of `like`."""
    return jax.tree.map(lambda unused, x: unused if x is None else x, like, used)
