"""Units for a large problem whose parameters are on very different scales.

A basis mixes the coordinates of a block, which works only if they are roughly alike. The size of a
coordinate's gradient differences shows its scale. So where those sizes are far apart at the start,
as with features in raw units, the units keep adapting until they are close. A network's sizes drift
apart only later, as some of its neurons saturate, and evening that out would slow it down.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.limited.secant import Memory
from rpropx._core.vectors import dot

# A problem is uneven if the logarithms of the sizes have this standard deviation, or if one size is
# this many times the typical one of its block.
_UNEVEN_DEVIATION, _UNEVEN_OUTLIER = 2.2, 1e3
# Sizes between these multiples of the typical one are left alone. Small ones may be saturated.
_LOWEST_TOLERATED, _HIGHEST_TOLERATED = 0.05, 5.0
_FASTEST_SHRINKING, _FASTEST_GROWTH = 10.0, 3.0  # of a unit, at once


class Imbalance(NamedTuple):
    """For each block, the logarithm of each coordinate's size over their geometric mean.

    A coordinate whose derivative has not changed is not `counted`, and has 0.
    """

    logs: list[Array]
    counted: list[Array]

    @classmethod
    def of(cls, memory: Memory) -> "Imbalance":
        logs, counted, weights = [], [], memory.equal_weights**2
        for differences in memory.differences:
            squares = jnp.tensordot(weights, differences**2, 1)
            log = jnp.log(jnp.where(squares > 0, squares, 1)) / 2
            counts = (squares > 0).astype(log.dtype)
            logs.append(counts * (log - log.sum() / jnp.maximum(counts.sum(), 1)))
            counted.append(counts)
        return cls(logs, counted)

    @property
    def is_uneven(self) -> Array:
        count = dot(self.counted, self.counted)
        is_spread = dot(self.logs, self.logs) > _UNEVEN_DEVIATION**2 * count
        highest = jnp.stack([log.max() for log in self.logs]).max()
        return is_spread | (highest > math.log(_UNEVEN_OUTLIER))

    @property
    def unit_factors(self) -> list[Array]:
        """The factors on the units that bring the sizes closer together."""
        low, high = math.log(_LOWEST_TOLERATED), math.log(_HIGHEST_TOLERATED)
        excesses = [log - jnp.clip(log, low, high) for log in self.logs]
        return [jnp.clip(jnp.exp(-x), 1 / _FASTEST_SHRINKING, _FASTEST_GROWTH) for x in excesses]
