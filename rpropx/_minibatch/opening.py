"""The step sizes of the first window, which start short and grow as the parameters travel.

Full steps from the start would wreck parameters that are small, or that are trained already.
"""

import jax.numpy as jnp
from jax import Array

from rpropx._core.precision import cast
from rpropx._minibatch.scale import mean_log, over_largest
from rpropx._minibatch.windows import RELATIVE_LIMIT

_FIRST_SHARE = 0.1  # The first step size is this share of the full one.
_ZEROS_SHARE = 0.025  # A leaf of zeros starts lower still, because its scale is a guess.
# Noise takes a coordinate √t steps far in t steps. The step size follows this many times the
# distance over √t, as in DoG (Ivgi et al., 2023). So it grows fast on a slope, slowly on noise, and
# not at all where the loss pulls the parameters back.
_DISTANCE_GAIN = 1.4
# The rows of a table move only in the steps that see them, so t counts those, down to this share.
_LEAST_DENSITY = 0.125
_ORDINARY_SCALE = 0.25  # From this scale up to 1, the full step size is the learning rate itself.
_BIAS_RATIO = 3  # A bias adds to a sum over many weights, and so is larger than one of them.
# With tiny inputs that bias would swamp the sum, and switch its units off. So its scale may do at
# most this many times as much to the loss as that of any matrix does.
_LARGEST_EFFECT = 10


def guessed_scales(scales: Array, slopes: Array, parts: list[Array]) -> Array:
    """For each of the `parts`, the scale that it is taken to have if it starts at zero.

    Args:
        scales: Their root mean squares at the start.
        slopes: The mean magnitudes of their gradients. One that is not finite says nothing.
    """
    typical = jnp.exp(mean_log(scales, parts, where=scales > 0))
    by_size = jnp.where((scales > 0).any(), _BIAS_RATIO * typical, _ORDINARY_SCALE)

    lengths = {length for x in parts if x.ndim > 1 for length in x.shape}
    is_matrix = jnp.array([x.ndim > 1 for x in parts])
    is_bias = jnp.array([x.ndim == 1 and x.size in lengths for x in parts])
    slopes = over_largest(jnp.where(jnp.isfinite(slopes), slopes, 0))
    allowed = _LARGEST_EFFECT * jnp.where(is_matrix, scales * slopes, 0).max()
    is_too_large = is_bias & (allowed > 0) & (by_size * slopes > allowed)
    return jnp.where(is_too_large, allowed / jnp.where(is_too_large, slopes, 1), by_size)


def step_sizes(
    last: Array,
    *,
    rate: Array,
    first_scale: Array,
    scale: Array,
    guess: Array,
    distance: Array,
    grad: Array,
    count: Array,
) -> Array:
    """A part's step sizes after `count` steps.

    Args:
        last: Its step sizes so far. Before the first step they are its learning rates.
        rate: The largest of its learning rates.
        first_scale: Its root mean square at the start.
        scale: Its root mean square now.
        guess: The scale that stands in for a `first_scale` of 0.
        distance: How far its fast iterate is from the start, in steps of size `last`.
        grad: Its gradient.
        count: The number of steps so far.
    """
    rate, guess = cast((rate, guess), last.dtype)
    has_scale = first_scale > 0
    full = _full_size(rate, jnp.where(has_scale, scale, jnp.maximum(scale, guess)))
    density = jnp.maximum(jnp.mean(grad != 0, dtype=last.dtype), _LEAST_DENSITY)
    earned = _DISTANCE_GAIN * distance / jnp.sqrt(density * (count + 1))
    # Beside large weights, a zero may well be a logarithm. It has to earn steps of their size.
    first = jnp.where(has_scale, _FIRST_SHARE * full, _ZEROS_SHARE * jnp.minimum(full, rate))
    longest = last.max()
    grown = jnp.maximum(longest, jnp.minimum(earned * longest, full))
    return last / longest * jnp.where(count == 0, first, grown)


def _full_size(rate: Array, scale: Array) -> Array:
    """`rate`, but for the default rate no less than 2% of `scale` and no more than 8%."""
    lowest = jnp.minimum(rate, RELATIVE_LIMIT)
    highest = jnp.maximum(rate / _ORDINARY_SCALE, RELATIVE_LIMIT)
    return jnp.clip(rate, lowest * scale, highest * scale)
