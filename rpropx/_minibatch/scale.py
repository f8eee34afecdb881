"""The sizes of arrays, found without squaring numbers that could overflow."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.precision import smallest_normal

_ROOT_GUARD = 1e-30  # It keeps the derivative of a root finite at 0.


def root(x: Array) -> Array:
    return jnp.sqrt(x + _ROOT_GUARD)


def over_largest(x: Array) -> Array:
    """`x` in units of its largest entry."""
    largest = jnp.abs(x).max()
    return x / jnp.where(largest > smallest_normal(x.dtype), largest, 1)


@jax.jit
def root_mean_square(x: Array) -> Array:
    return jnp.abs(x).max() * root(jnp.mean(over_largest(x) ** 2))


def mean_log(scales: Array, parts: list[Array], *, where: Any = True) -> Array:
    """The mean over all parameters of the logarithm of their part's scale, or 0 if none counts."""
    weights = jnp.where(where, jnp.array([float(x.size) for x in parts], scales.dtype), 0)
    logs = jnp.log(jnp.maximum(scales, smallest_normal(scales.dtype)))
    return (weights * logs).sum() / jnp.maximum(weights.sum(), 1)
