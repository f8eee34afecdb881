"""Lists of parts, treated as one long vector."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from rpropx._core.precision import widen


def dot(a: Iterable[Array], b: Iterable[Array]) -> Array:
    """The inner product. It is no matrix product, so that no device lowers its precision."""
    return total(x * y.astype(x.dtype) for x, y in zip(map(widen, a), b))


def total(parts: Iterable[Array]) -> Array:
    """The sum of all entries."""
    return _stack(map(jnp.sum, parts)).sum()


def max_abs(parts: Iterable[Array]) -> Array:
    """The largest magnitude of any entry, or 0 if there are no parts."""
    return _stack(jnp.max(jnp.abs(widen(x))) for x in parts).max()


def all_of(conditions: Iterable[Array]) -> Array:
    """Whether every entry of every part is true."""
    return functools.reduce(jnp.logical_and, map(jnp.all, conditions), jnp.ones((), bool))


def scaled(factor: Array, parts: Iterable[Array]) -> list[Array]:
    """Each part times `factor`, in the part's working dtype."""
    return [factor.astype(x.dtype) * x for x in map(widen, parts)]


def _stack(scalars: Iterable[Array]) -> Array:
    """One scalar from each part, as an array of the widest of their dtypes."""
    values = list(scalars) or [jnp.zeros((), jnp.float32)]
    widest = max((value.dtype for value in values), key=lambda dtype: dtype.itemsize)
    return jnp.stack([value.astype(widest) for value in values])
