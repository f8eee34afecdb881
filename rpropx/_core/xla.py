"""Identities that steer XLA's CPU compiler. tests/test_compiler_hints.py shows what each buys."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Flags = TypeVar("Flags")


def computed_once(flags: Flags) -> Flags:
    """A pytree of scalar flags, kept out of the loops over the parameters that read them.

    XLA would recompute them from their float operands inside each loop, and LLVM does not vectorize
    such a loop when its length does not divide evenly among the threads. XLA fuses nothing across a
    branch, so each flag passes through one.
    """

    def through_branches() -> Flags:
        return jax.tree.map(lambda flag: lax.cond(flag, lambda: True, lambda: False), flags)

    return lax.platform_dependent(cpu=through_branches, default=lambda: flags)


def after(x: Array, earlier: Array) -> Array:
    """`x`, computed only once `earlier`, which holds no NaN, is complete.

    A state array can be overwritten in place only when its readers are known to have finished.
    Otherwise XLA copies it first.
    """
    return jnp.where(jnp.isnan(earlier), 0, x)
