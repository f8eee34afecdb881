"""The size of an array, found without squaring numbers that could overflow."""

import jax.numpy as jnp
from jax import Array

from rpropx._core.precision import smallest_normal

_ROOT_GUARD = 1e-30  # It keeps the derivative of a root finite for a leaf of zeros.


def over_largest(x: Array) -> Array:
    """`x` in units of its largest entry."""
    largest = jnp.abs(x).max()
    return x / jnp.where(largest > smallest_normal(x.dtype), largest, 1)


def root_mean_square(x: Array) -> Array:
    return jnp.abs(x).max() * jnp.sqrt(jnp.mean(over_largest(x) ** 2) + _ROOT_GUARD)
