"""Which leaves the weight decay applies to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from rpropx._core.leaves import Layout, PyTree, spread


def check_mask(mask: Any) -> PyTree:
    """A user's `mask` as a pytree that `jit` accepts: of booleans, or a `Partial`."""
    # A tree of booleans may be callable too, if it has the class of an Equinox model.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        return Partial(mask)
    return mask if isinstance(mask, Partial) else _booleans(True if mask is None else mask)


def decay_rates(weight_decay: Any, mask: PyTree, layout: Layout, params: list[Array]) -> list[Any]:
    """The weight decay of each part of the parameters, or `None` where there is none."""
    if not params:
        return []
    tree = layout.join(params)
    flags = _booleans(mask(tree)) if isinstance(mask, Partial) else mask
    return [
        None if flag is None or weight_decay is None else jnp.where(flag, weight_decay, 0)
        for flag in layout.split(spread("mask", flags, tree))
    ]


def _booleans(mask: PyTree) -> PyTree:
    for flag in jax.tree.leaves(mask):
        is_boolean = isinstance(flag, bool) or getattr(flag, "dtype", None) == jnp.bool_
        if not is_boolean:
            raise TypeError(
                f"`mask` must hold booleans, but got {flag!r}. Pass True for each leaf that is to "
                "decay, or a function such as `lambda p: jax.tree.map(lambda x: x.ndim > 1, p)`."
            )
    return mask
