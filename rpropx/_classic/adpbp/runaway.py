"""The limit that `adpbp90b` puts on a rate that has run away.

While a gradient fades without a flip, its rate grows without limit. A rise that `tolerance` lets
pass can then bring the gradient back, many powers of ten larger.
"""

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._classic.adpbp.state import Memory, with_rates
from rpropx._core.branches import when_on_cpu
from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast
from rpropx._core.rule import Part
from rpropx._core.vectors import max_abs

# A rate has run away if it has grown by this factor, which takes at least 76 steps by default,
_GROWTH = 1e6
# and if its step would be this many times as long as the largest parameter.
_STEP = 100


def without_runaways(
    parts: list[Part], memories: list[Memory], *, learning_rate: PyTree, is_due: Array
) -> list[Memory]:
    """`memories`, in which each rate that has run away is cut back if `is_due`."""

    def cut_back(rates: list[Array]) -> list[Array]:
        limit = _GROWTH * max_abs(cast(jax.tree.leaves(learning_rate), float))
        longest = _STEP * max_abs(memory.origin for memory in memories)
        return [
            _cut_back(rate, part.grad, limit=limit, longest=longest)
            for part, rate in zip(parts, rates)
        ]

    return with_rates(memories, when_on_cpu(is_due, cut_back, [memory.rate for memory in memories]))


@jax.jit
def _cut_back(rate: Array, grad: Array, *, limit: Array, longest: Array) -> Array:
    grad, limit, longest = cast((grad, limit, longest), rate.dtype)
    return jnp.where((rate > limit) & (rate * jnp.abs(grad) > longest), limit, rate)
