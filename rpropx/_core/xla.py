"""Identities that steer XLA's CPU compiler. tests/test_compiler_hints.py shows what each buys."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.varying import varying_like

Flags = TypeVar("Flags")


def computed_once(flags: Flags) -> Flags:
    """A pytree of up to eight scalar flags, kept out of the loops that read them.

    XLA would recompute them from their float operands inside each loop, and LLVM does not vectorize
    such a loop when its length does not divide evenly among the threads. XLA fuses nothing across a
    branch, so the flags pass through one, as the bits of a byte.
    """
    flags = varying_like(flags, flags)

    def through_a_branch() -> Flags:
        treedef: Any
        (first, *others), treedef = jax.tree.flatten(flags)
        bits = [flag.astype(jnp.uint8) << i for i, flag in enumerate(others, start=1)]
        byte = sum(bits, jnp.uint8(0))
        byte = lax.cond(first, lambda: byte | 1, lambda: byte)
        return treedef.unflatten(byte & (1 << i) != 0 for i in range(treedef.num_leaves))

    return lax.platform_dependent(cpu=through_a_branch, default=lambda: flags)


def after(x: Array, earlier: Array) -> Array:
    """`x`, computed only once `earlier`, which holds no NaN, is complete.

    A state array can be overwritten in place only when its readers are known to have finished.
    Otherwise XLA copies it first.
    """
    return jnp.where(jnp.isnan(earlier), 0, x)
