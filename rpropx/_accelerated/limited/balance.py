"""Units for a large problem whose parameters are on very different scales.

A basis mixes the coordinates of a block, which works only if they are roughly alike. The size of a
coordinate's gradient differences shows its scale. So where those sizes are far apart at the start,
as with features in raw units, the units keep adapting until they are close. A network's sizes drift
apart only later, as some of its neurons saturate, and evening that out would slow it down.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.blocks import is_main_vector
from rpropx._accelerated.limited.secant import Memory
from rpropx._core.vectors import all_of, dot, total

# A coordinate is quiet if the logarithm of its size is this far below their mean. In a network that
# comes from a rare feature or a symmetry, and says nothing about the others.
_QUIET = 2.0
# A problem is uneven if the logarithms of the other sizes have this standard deviation, or if it
# has outliers, which differ by this factor from the typical size in their member of a block.
_UNEVEN_DEVIATION, _UNEVEN_OUTLIER = 1.25, 1e3
# A few high outliers are better left to the basis, which also finds any valley between them, as
# between a year and an intercept. It separates them up to this share of the digits.
_FEW, _SEPARABLE_DIGITS = 8, 0.75
# Sizes between these multiples of the typical one are left alone. A matrix gets more room, because
# it may be a network's.
_TOLERATED_IN_VECTORS, _TOLERATED_IN_MATRICES = (0.3, 3.0), (0.05, 5.0)
_FASTEST_SHRINKING, _FASTEST_GROWTH = 10.0, 3.0  # of a unit, at once


class Imbalance(NamedTuple):
    """For each block, the logarithm of each coordinate's size over the typical one.

    The typical size is the geometric mean of those that are `counted`: all but the quiet ones. A
    coordinate whose derivative has not changed at all has 0.
    """

    logs: list[Array]
    counted: list[Array]
    member_ndims: list[int]

    @classmethod
    def of(cls, memory: Memory, member_ndims: list[int]) -> Self:
        logs, counted, weights = [], [], jnp.unstack(memory.equal_weights)
        for slots, ndim in zip(zip(*memory.differences), member_ndims):
            squares = jnp.asarray(sum((weight * y) ** 2 for weight, y in zip(weights, slots)))
            changed = squares > 0
            log = jnp.log(jnp.where(changed, squares, 1)) / 2
            counts = changed & (log > _mean(log, changed, ndim) - _QUIET)
            logs.append(jnp.where(changed, log - _mean(log, counts, ndim), 0))
            counted.append(counts.astype(log.dtype))
        return cls(logs, counted, member_ndims)

    @property
    def is_uneven(self) -> Array:
        squares = dot(self.counted, [log**2 for log in self.logs])
        is_spread = squares > _UNEVEN_DEVIATION**2 * dot(self.counted, self.counted)

        outlier, size = math.log(_UNEVEN_OUTLIER), sum(log.size for log in self.logs)
        vast = -_SEPARABLE_DIGITS * math.log(jnp.finfo(squares.dtype).eps)
        has_many_high = total(log > outlier for log in self.logs) > _FEW
        has_vast = ~all_of(log <= vast for log in self.logs)
        # In a network, a low outlier is only a rare feature.
        has_low = ~all_of(x >= -outlier for x in self.logs if is_main_vector(x.shape, size))
        return is_spread | has_many_high | has_vast | has_low

    @property
    def unit_factors(self) -> list[Array]:
        """The factors on the units that bring the sizes closer together."""
        factors = []
        for log, ndim in zip(self.logs, self.member_ndims):
            low, high = _TOLERATED_IN_VECTORS if ndim == 1 else _TOLERATED_IN_MATRICES
            excess = log - jnp.clip(log, math.log(low), math.log(high))
            factors.append(jnp.clip(jnp.exp(-excess), 1 / _FASTEST_SHRINKING, _FASTEST_GROWTH))
        return factors


def _mean(x: Array, where: Array, member_ndim: int) -> Array:
    """The mean within each member of a block."""
    axes = tuple(range(-member_ndim, 0))
    count = jnp.sum(where, axes, x.dtype, keepdims=True)
    return jnp.sum(x, axes, where=where, keepdims=True) / jnp.maximum(count, 1)
