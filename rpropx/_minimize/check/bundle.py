"""A `Check` as the loop carries it, with all its scalars in one vector.

XLA's CPU compiler builds a kernel for each array that a loop carries, and repeats in each the
arithmetic that they share. One vector needs one kernel, which shortens a first call by a second.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rpropx._minimize.check.state import Check, blank


class Bundle(NamedTuple):
    """The scalar leaves of a `Check`, as floats, and its other leaves. The first is the probe."""

    scalars: Array
    arrays: list[Array]

    @classmethod
    def of(cls, check: Check) -> Self:
        leaves, dtype = jax.tree.leaves(check), check.probe.dtype
        numbers = [leaf.astype(dtype) for leaf in leaves if leaf.ndim == 0]
        # `jnp.stack` would compute each of its entries in a kernel of its own.
        scalars = jnp.zeros(len(numbers), dtype)
        for is_place, number in zip(np.eye(len(numbers), dtype=bool), numbers):
            scalars = jnp.where(is_place, number, scalars)
        return cls(scalars, [leaf for leaf in leaves if leaf.ndim > 0])

    def opened(self) -> Check:
        scalars, arrays = iter(jnp.unstack(self.scalars)), iter(self.arrays)
        return jax.tree.map(
            lambda like: next(arrays) if like.ndim else next(scalars).astype(like.dtype),
            jax.eval_shape(blank, self.arrays[0]),
        )
