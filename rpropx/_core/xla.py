"""Identities that steer XLA's CPU compiler. Each is explained in docs/performance.md."""

import jax.numpy as jnp
from jax import Array, lax


def computed_once(*flags: Array) -> tuple[Array, ...]:
    """Scalar flags, kept out of the loops over the parameters that read them.

    XLA would recompute them from their float operands inside each loop, and LLVM does not vectorize
    such a loop when its length does not divide evenly among the threads.
    """

    def through_a_branch() -> tuple[Array, ...]:
        return tuple(lax.cond(flag, lambda: True, lambda: False) for flag in flags)

    return lax.platform_dependent(cpu=through_a_branch, default=lambda: flags)


def after(x: Array, earlier: Array) -> Array:
    """`x`, computed only once `earlier`, which holds no NaN, is complete.

    A state array can be overwritten in place only when its readers are known to have finished.
    Otherwise XLA copies it first.
    """
    return jnp.where(jnp.isnan(earlier), 0, x)
