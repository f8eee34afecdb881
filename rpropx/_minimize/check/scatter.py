"""Numbers without a pattern, the same on every run."""

import jax.numpy as jnp
from jax import Array

from rpropx._minimize.check.state import Site

# The constants of MurmurHash3's finalizer. It fuses into the loop that reads it, whereas
# `jax.random` would take longer than a cheap loss, both to compile and to run.
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
_SEED_STRIDE, _NUMBERS_PER_SEED = 0x9E3779B9, 1021


def scatter(site: Site, number: Array) -> Array:
    """A vector of random signs times magnitudes between 0.5 and 1, another for each `number`."""
    like, seed = site.x, site.seed * _NUMBERS_PER_SEED + number
    offset = (seed.astype(jnp.uint32) + 1) * jnp.uint32(_SEED_STRIDE)
    bits = jnp.arange(like.size, dtype=jnp.uint32) + offset
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    uniform = bits.astype(like.dtype) / 2.0**32
    return jnp.where(uniform < 0.5, uniform - 1, uniform)
