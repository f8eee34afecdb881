"""Factorizations that `vmap` applies to one matrix after the other, also in their derivatives.

On a CPU, jaxlib hands a batch to XLA's threads, and waits for them on one of those threads. So as
many batches at once as there are cores would wait for ever.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
@sequential_vmap
def inverse(matrix: Array) -> Array:
    return jnp.linalg.inv(matrix)


inverse.defjvps(lambda change, result, _: -_matmul(_matmul(result, change), result))


@jax.custom_jvp
@sequential_vmap
def orthonormalized(columns: Array) -> Array:
    """The Q of a QR factorization."""
    return jnp.linalg.qr(columns).Q


def _change_of_q(change: Array, q: Array, columns: Array) -> Array:
    """Q moves freely outside its own span. Inside it turns so that R stays triangular."""
    moved = _matmul(change, inverse(jnp.triu(_matmul(q.T, columns))))
    inside = _matmul(q.T, moved)
    below = jnp.tril(inside, -1)
    return moved + _matmul(q, below - below.T - inside)


orthonormalized.defjvps(_change_of_q)
