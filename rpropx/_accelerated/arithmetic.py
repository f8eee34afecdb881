"""Arithmetic whose results and derivatives stay finite at zero and at extreme scales."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def ratio(numerator: Any, denominator: Array, otherwise: Any = 0) -> Array:
    """The quotient where `denominator` is positive, and `otherwise` elsewhere."""
    positive = denominator > 0
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), otherwise)


def root(x: Array) -> Array:
    """The square root where `x` is positive, and 0 elsewhere."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def largest(x: Array) -> Array:
    """The largest magnitude of any entry."""
    return jnp.max(jnp.abs(x))


def norm(x: Array) -> Array:
    """The Euclidean length of a vector whose squares might overflow or underflow."""
    unit = largest(x)
    return unit * root(jnp.sum(ratio(x, unit) ** 2))


def bounded(x: Array, limit: float) -> Array:
    """`x` within ±`limit`, and 0 where it is NaN."""
    return jnp.clip(jnp.where(jnp.isnan(x), 0, x), -limit, limit)


def masked(mask: list[Array], vector: list[Array]) -> list[Array]:
    """The blocks of `vector`, with 0 where `mask` is false."""
    return [jnp.where(keep, block, 0) for keep, block in zip(mask, vector)]
