"""Taking a stack apart, in a way that keeps the compilation short."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.branches import in_any_run

Tree = TypeVar("Tree")


def unstacked(stack: Tree) -> list[Tree]:
    """The entries of a pytree of floats along its arrays' first axis.

    On a CPU, XLA compiles alike loops only once. It would write a plain index into each loop that
    reads an entry, and so make them all differ. So the indices come out of a branch, whose two
    sides count the same places from either end.
    """
    first = jax.tree.leaves(stack)[0]
    height = len(first)

    def counting_from(start: int) -> list[Array]:
        return [jnp.int32(start + place) for place in range(height)]

    def through_a_branch() -> list[Array]:
        unforeseen = in_any_run(first.ravel()[0] < 0)
        return lax.cond(unforeseen, lambda: counting_from(-height), lambda: counting_from(0))

    def entry(place: Any) -> Tree:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, place, keepdims=False), stack)

    if height == 1:
        return [entry(0)]
    places = lax.platform_dependent(cpu=through_a_branch, default=lambda: counting_from(0))
    return list(map(entry, places))
