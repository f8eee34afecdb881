"""Factorizations that `vmap` applies to one matrix after the other, also in their derivatives.

On a CPU, jaxlib hands a batch to XLA's threads, and waits for them on one of those threads. So as
many batches at once as there are cores would wait for ever.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from rpropx._core.precision import matmul


@jax.custom_jvp
@sequential_vmap
def inverse(matrix: Array) -> Array:
    return jnp.linalg.inv(matrix)


inverse.defjvps(lambda change, result, _: -matmul(matmul(result, change), result))


@jax.custom_jvp
@sequential_vmap
def orthonormalized(columns: Array) -> Array:
    """The Q of a QR factorization."""
    return jnp.linalg.qr(columns).Q


def _change_of_q(change: Array, q: Array, columns: Array) -> Array:
    """Q moves freely outside its own span. Inside it turns so that R stays triangular."""
    moved = matmul(change, inverse(jnp.triu(matmul(q.T, columns))))
    inside = matmul(q.T, moved)
    below = jnp.tril(inside, -1)
    return moved + matmul(q, below - below.T - inside)


orthonormalized.defjvps(_change_of_q)
