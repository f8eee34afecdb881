"""Forgetting large gradients that are over: of a bad start, a burst or a loss in other units.

The RMS has a long memory, so after such gradients the directions would stay short for good. A
coordinate's *peak* is its largest direction in a window. The *level* is the root mean square of all
peaks, and is 2 or 3 while the RMS fits the gradients.

The level also falls when a model fits its data. Then it must stay low, or the weights would grow at
full speed for ever. Such a fit lowers the gradients only by growing the weights. So the level has a
*floor*, which sinks as the weights grow, and the RMS forgets whatever holds the level below that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.precision import cast, smallest_normal
from rpropx._minibatch.scale import root

PEAK_DTYPE = jnp.float16  # A peak needs few digits, and there is one for each parameter.

# The floor falls as this power of the weights' scale. Even a level that stays on the floor then
# lets the weights grow only as the hundredth root of the time.
_GROWTH_POWER = 100
_SLACK = 10  # The floor follows the level to within this factor, which noise alone rarely spans.
# A mean direction above this share of the level is a slope, where a fit leaves mostly noise. It is
# followed at full speed, even if that grows the weights.
_SLOPE = 0.2
# On its own, a coordinate's RMS falls no faster than this power of the time. So it remembers a rare
# gradient that keeps coming back.
_FASTEST_FALL = 10


class Verdict(NamedTuple):
    """The `factor` for the RMS of every coordinate, and the `floor` for the next window."""

    factor: Array
    floor: Array


def seeing(peak: Array, size: Array, *, over: Array) -> Array:
    """`peak` after a direction of `size / over`. It stays 0 only while the gradient does."""
    size = jnp.where(size > 0, size + smallest_normal(PEAK_DTYPE) * over, 0)
    return jnp.maximum(peak, lax.stop_gradient(size / over).astype(PEAK_DTYPE).astype(peak.dtype))


def verdict(peaks: list[Array], *, floor: Array, growth: Array, squared_speeds: Array) -> Verdict:
    """What the whole model forgets at the end of a window.

    Args:
        peaks: The peaks of each part.
        floor: The floor during this window.
        growth: The logarithm of the factor by which the weights have grown in it.
        squared_speeds: The sum of the squares of all coordinates' mean directions.
    """
    peaks = cast(peaks, floor.dtype)
    active = jnp.maximum(sum(jnp.sum(peak > 0, dtype=floor.dtype) for peak in peaks), 1)
    squares = sum(jnp.sum(peak**2) for peak in peaks)
    level = jnp.where(squares > 0, root(squares / active), 1)

    log_floor = jnp.log(floor + smallest_normal(floor.dtype)) - _GROWTH_POWER * growth
    is_slope = squared_speeds > _SLOPE**2 * squares
    floor = jnp.where(is_slope, 1, jnp.exp(jnp.minimum(log_floor, 0)))

    # The slack closes as the level nears 1, so that an ordinary run has a floor of 1.
    restored = jnp.clip(level, floor, 1)
    following = jnp.maximum(floor, restored * jnp.maximum(restored, 1 / _SLACK))
    return Verdict(factor=level / jnp.maximum(level, floor), floor=following)


@jax.jit
def factors(peak: Array, whole: Verdict, *, share_of_run: Array) -> Array:
    """The factor for each RMS of a part: the model's, and less if the peak is still too low."""
    peak = peak.astype(whole.floor.dtype)
    own = jnp.clip(peak / (whole.factor * whole.floor), jnp.exp(-_FASTEST_FALL * share_of_run), 1)
    return whole.factor * jnp.where(peak > 0, own, 1)
