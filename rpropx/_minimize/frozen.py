"""The `frozen` argument. A whole leaf is set aside, and a single entry gets a box without room."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._core.bounds import spread_bounds
from rpropx._core.leaves import PyTree, dtype_of, is_none, is_trainable
from rpropx._minimize.variables import Variables


class Frozen(NamedTuple):
    """Which entries of a run's parameters are frozen, and at what. Other leaves have `None`."""

    masks: PyTree
    values: PyTree

    def zeroed(self, grad: PyTree) -> PyTree:
        """`grad`, with 0 at the frozen entries, even if it is NaN there."""
        return jax.tree.map(
            lambda mask, leaf: leaf if mask is None else jnp.where(mask, 0, leaf),
            self.masks,
            grad,
            is_leaf=is_none,
        )


def spread_frozen(frozen: PyTree, x0: PyTree) -> PyTree:
    """For each leaf of `x0`: `True`, `None` if nothing in it is frozen, or a boolean array."""
    if frozen is None:
        return None
    for path, leaf in jax.tree.leaves_with_path(frozen):
        if not (isinstance(leaf, bool) or getattr(leaf, "dtype", None) == np.dtype(bool)):
            raise TypeError(
                f"`frozen{jax.tree_util.keystr(path)}` must be True, False or a boolean array, but "
                f"got {leaf!r}. For example, write `frozen={{'a': True, 'b': False}}`."
            )
    try:
        # Lists, tuples and arrays stand for each other here, as they do in one side of `bounds`.
        flags, _ = spread_bounds((frozen, None), x0)
    except ValueError:
        raise ValueError(
            f"`frozen` does not fit `x0`, which has the shapes {jax.tree.map(np.shape, x0)}. Give "
            "True or False for each leaf or subtree, or an array that broadcasts to the leaf, "
            f"but got {frozen!r}."
        ) from None
    return jax.tree.map(_simplified, flags)


def frozen_entries(flags: PyTree, params: PyTree, variables: Variables) -> Frozen | None:
    """What `variables` has not set aside already. `params` is the packed `x0`."""
    if flags is None:
        return None
    if not any(map(is_trainable, jax.tree.leaves(params))):
        raise ValueError("`frozen` is true for every parameter, so there is nothing to optimize.")
    masks = variables.pack(flags, blank=False)
    if not jax.tree.leaves(masks):
        return None
    values = jax.tree.map(lambda m, x: None if m is None else x, masks, params, is_leaf=is_none)
    return Frozen(masks, values)


def _simplified(flag: Any) -> Any:
    if isinstance(flag, bool | np.bool_):
        return True if flag else None
    return flag if dtype_of(flag) == np.dtype(bool) else flag > 0  # A list may hold `None`.
