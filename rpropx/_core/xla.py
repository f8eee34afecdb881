"""Hints that steer XLA's CPU compiler. tests/test_compiler_hints.py shows what each buys."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rpropx._core.varying import varying_like

_MANY_PIECES = 4


def computed_once[Flags](flags: Flags) -> Flags:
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


def splitter(lengths: list[int]) -> Callable[[Array], Sequence[Array]]:
    """`lax.split` along the first axis, in a form that compiles quickly for many pieces.

    XLA would compile a kernel for each piece, with all the arithmetic that leads to the whole. If
    it sees neither that arithmetic nor where a piece starts, pieces of one length share a kernel.
    """
    if len(lengths) < _MANY_PIECES:
        return functools.partial(lax.split, sizes=lengths)
    starts = _hidden([jnp.uint32(start) for start in np.cumsum([0, *lengths[:-1]])])

    def split(whole: Array) -> list[Array]:
        whole = _hidden(whole)
        return [lax.dynamic_slice_in_dim(whole, *piece) for piece in zip(starts, lengths)]

    return split


def unstacked[Tree](stack: Tree) -> list[Tree]:
    """The entries of a pytree along its arrays' first axis, whose readers can share a kernel."""
    places = [jnp.uint32(place) for place in range(len(jax.tree.leaves(stack)[0]))]

    def entry(place: Array) -> Tree:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, place, keepdims=False), stack)

    return list(map(entry, places if len(places) == 1 else _hidden(places)))


def _hidden(tree: Any) -> Any:
    """`tree`, from a branch that is always taken, although XLA cannot tell."""

    def through_a_branch(tree: Any) -> Any:
        negated = functools.partial(jax.tree.map, jnp.negative)
        return lax.cond(lax.optimization_barrier(True), lambda tree: tree, negated, tree)

    return lax.platform_dependent(tree, cpu=through_a_branch, default=lambda tree: tree)
