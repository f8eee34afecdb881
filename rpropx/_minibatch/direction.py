"""From a gradient to a direction of about unit size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.basis import Basis, along_each_axis
from rpropx._core.precision import cast, clip, largest_finite, smallest_normal
from rpropx._core.recovery import input_failed
from rpropx._minibatch.bases import Bases
from rpropx._minibatch.forgetting import seeing

# The RMS spans the last quarter of a young run, to forget the large gradients of the start,
# and ever more of an older one. With a fixed span it would fall as fast as the gradients of a model
# that fits its data, and the weights would keep moving at full speed, at last on rounding errors.
_FIRST_RECENCY = 4
_YOUTH = 1000  # After about this many steps, all further gradients count alike.
_OUTLIER = 10  # In the RMS, a gradient counts for at most this many times the RMS before it.
# The RMS is at least the gradient over this. So it remembers how large a rare gradient is, and the
# next one counts in proportion. Clipping them all alike would fit the median, not the mean.
LARGEST_DIRECTION = 5
# A gradient within this factor of overflowing counts as infinite, and of underflowing as 0. That
# leaves room for the sums and products that it goes into.
_HEADROOM = 2.0**20


class Statistics(NamedTuple):
    """What one part has learned from its gradients, measured in its bases."""

    rms: Array
    peak: Array


@jax.jit
def normalized(
    grad: Array, old: Statistics, bases: Bases, *, count: Array
) -> tuple[Array, Statistics]:
    """The direction of update number `count`, and the statistics with this gradient in them.

    Where the gradient is NaN the direction means nothing, and the statistics count it as 0.
    """
    grad, count, bases = cast((grad, count, bases), old.rms.dtype)
    if bases:
        grad = along_each_axis(Basis.into, bases.items(), usable(grad))
    rms = _updated_rms(old.rms, grad, count)

    # The peak has a division of its own, because XLA would store a shared one in a new array.
    divisor, largest = jnp.where(rms > _negligible(rms), rms, 1), LARGEST_DIRECTION * rms
    direction = clip(grad, -largest, largest) / divisor
    peak = seeing(old.peak, _capped(jnp.abs(grad), largest), over=divisor)
    direction = along_each_axis(Basis.out_of, bases.items(), direction)
    return direction, Statistics(rms=rms, peak=peak)


def usable(grad: Array) -> Array:
    """`grad` with 0 for a NaN, and without an infinity, which a basis would spread as NaN."""
    largest = _largest_gradient(grad)
    return clip(jnp.where(input_failed(grad), 0, grad), -largest, largest)


def _updated_rms(rms: Array, grad: Array, count: Array) -> Array:
    """`rms` with `grad` in it. Neither is squared, so any scale works."""
    # An RMS of 0 has seen no gradient yet, and starts from the first one.
    size, largest = jnp.abs(grad), _largest_gradient(grad)
    first = jnp.where(size >= largest, 1, _capped(size, largest))
    known = jnp.where(rms > _negligible(rms), rms, first)
    # The first gradient had none before it to show that it was an outlier, so the second does.
    known = jnp.where((count == 2) & (size > 0) & (_OUTLIER * size < known), _OUTLIER * size, known)
    size = _capped(size, _OUTLIER * known)

    recency = 1 + (_FIRST_RECENCY - 1) / (1 + count / _YOUTH)
    weight = recency / (count + _FIRST_RECENCY)
    ratio = size / jnp.where(known > _negligible(rms), known, 1)
    rms = known * jnp.sqrt(1 - weight + weight * ratio**2)
    return clip(rms, size / LARGEST_DIRECTION, largest)


def _capped(size: Array, cap: Array | float) -> Array:
    """The smaller of the two, or 0 if `size` is NaN."""
    return jnp.where(size <= cap, size, jnp.where(size > cap, cap, 0))


def _negligible(like: Array) -> float:
    return _HEADROOM * smallest_normal(like.dtype)


def _largest_gradient(like: Array) -> float:
    return largest_finite(like.dtype) / _HEADROOM
