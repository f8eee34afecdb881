"""Lists of parts, treated as one long vector."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from rpropx._core.leaves import widen


def _stacked(scalars: Iterable[Array]) -> Array:
    values = [*scalars] or [jnp.zeros((), jnp.float32)]
    widest = max((value.dtype for value in values), key=lambda dtype: dtype.itemsize)
    return jnp.stack([value.astype(widest) for value in values])


def dot(a: Iterable[Array], b: Iterable[Array]) -> Array:
    """A sum of products and no matrix product, so that no device lowers its precision."""
    return _stacked(jnp.sum(x * y.astype(x.dtype)) for x, y in zip(map(widen, a), b)).sum()


def max_abs(parts: Iterable[Array]) -> Array:
    return _stacked(jnp.max(jnp.abs(widen(x))) for x in parts).max()


def all_of(conditions: Iterable[Array]) -> Array:
    return functools.reduce(jnp.logical_and, map(jnp.all, conditions), jnp.ones((), bool))


def scaled(factor: Array, parts: Iterable[Array]) -> list[Array]:
    return [factor.astype(x.dtype) * x for x in map(widen, parts)]
