"""From a gradient to a direction of about unit size, and the bases in which that is measured."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.basis import Basis
from rpropx._core.precision import cast, clip, largest_finite, smallest_normal
from rpropx._core.recovery import input_failed
from rpropx._minibatch.bases import Bases
from rpropx._minibatch.scale import over_largest

# The RMS spans the last quarter of a young run, to forget the large gradients of the start,
# and ever more of an older one. With a fixed span it would fall as fast as the gradients of a model
# that fits its data, and the weights would keep moving at full speed, at last on rounding errors.
_FIRST_RECENCY = 4
_YOUTH = 1000  # After about this many steps, all further gradients count alike.
_OUTLIER = 10  # In the RMS, a gradient counts for at most this many times the RMS before it.
# The RMS is at least the gradient over this. So it remembers how large a rare gradient is, and the
# next one counts in proportion. Clipping them all alike would fit the median, not the mean.
_LARGEST_DIRECTION = 5
# In a basis, an RMS this far below the leaf's largest may be only the products' rounding error.
_DAMPING = 1e-5
_COVARIANCE_DECAY = 0.7  # This much of the gradients' covariance is kept at each refresh.
# A gradient within this factor of overflowing counts as infinite, and of underflowing as 0. That
# leaves room for the sums and products that it goes into.
_HEADROOM = 2.0**20


class Statistics(NamedTuple):
    """What one part has learned from its gradients. `rms` is measured in the `bases`."""

    rms: Array
    bases: Bases


@jax.jit
def normalized(grad: Array, old: Statistics, *, count: Array) -> tuple[Array, Statistics]:
    """The direction of update number `count`, and the statistics with this gradient in them."""
    grad, count = cast((grad, count), old.rms.dtype)
    grad = jnp.where(input_failed(grad), 0, grad)
    if not old.bases:
        direction, rms = _over_rms(grad, old.rms, count)
        return direction, old._replace(rms=rms)

    grad = _finite(grad, old.rms.max())
    bases = cast(old.bases, grad.dtype)
    direction, rms = _over_rms(_per_axis(Basis.into, bases, grad), old.rms, count)
    shares = over_largest(rms)
    direction = _per_axis(Basis.out_of, bases, direction * shares / (shares + _DAMPING))

    # Each gradient has the same say in the covariance, whatever its scale.
    sample = over_largest(grad)
    bases = {axis: basis.observing(sample, axis) for axis, basis in bases.items()}
    return direction, Statistics(rms=rms, bases=_in_dtypes_of(old.bases, bases))


def is_refresh_due(count: Array) -> Array:
    """Whether the integer `count` is a square. The covariance changes ever more slowly."""
    root = jnp.round(jnp.sqrt(count.astype(jnp.float32))).astype(count.dtype)
    return root * root == count


@jax.jit
def refreshed(old: Statistics) -> Statistics:
    """Turn the bases towards the covariance's eigenvectors, and carry the RMS along."""
    bases, squares = {}, over_largest(old.rms) ** 2
    for axis, basis in cast(old.bases, squares.dtype).items():
        bases[axis] = basis.turned(_COVARIANCE_DECAY)
        squares = bases[axis].inherit(basis, squares, axis)
    shares = jnp.sqrt(jnp.maximum(squares, _DAMPING**2))
    return Statistics(rms=old.rms.max() * shares, bases=_in_dtypes_of(old.bases, bases))


def _over_rms(grad: Array, rms: Array, count: Array) -> tuple[Array, Array]:
    """`grad` over the updated RMS, and that RMS. Neither is squared, so any scale works."""
    # An RMS of 0 has seen no gradient yet, and starts from the first one.
    negligible = _HEADROOM * smallest_normal(rms.dtype)
    first = jnp.where(jnp.abs(grad) < _largest_gradient(grad), jnp.abs(grad), 1)
    known = jnp.where(rms > negligible, rms, first)
    size = jnp.minimum(jnp.abs(grad), _OUTLIER * known)

    recency = 1 + (_FIRST_RECENCY - 1) / (1 + count / _YOUTH)
    weight = recency / (count + _FIRST_RECENCY)
    ratio = size / jnp.where(known > negligible, known, 1)
    rms = known * jnp.sqrt(1 - weight + weight * ratio**2)
    rms = clip(rms, size / _LARGEST_DIRECTION, _largest_gradient(grad))

    largest = _LARGEST_DIRECTION * rms
    return clip(grad, -largest, largest) / jnp.where(rms > negligible, rms, 1), rms


def _finite(grad: Array, rms: Array) -> Array:
    """`grad` with an ordinary outlier for each infinity, which a basis would spread as NaN."""
    outlier = jnp.sign(grad) * jnp.where(rms > 0, _OUTLIER * rms, 1)
    return jnp.where(jnp.abs(grad) < _largest_gradient(grad), grad, outlier)


def _largest_gradient(like: Array) -> float:
    return largest_finite(like.dtype) / _HEADROOM


def _per_axis(method: Callable[[Basis, Array, int], Array], bases: Bases, x: Array) -> Array:
    for axis, basis in bases.items():
        x = method(basis, x, axis)
    return x


def _in_dtypes_of(stored: Bases, bases: Bases) -> Bases:
    return jax.tree.map(lambda like, x: x.astype(like.dtype), stored, bases)
