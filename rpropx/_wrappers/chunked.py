"""A mean loss over many rows, evaluated a chunk at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._core import checks
from rpropx._core.leaves import PyTree
from rpropx._core.precision import widen


def chunked(fun: Callable[..., Any], chunk_size: int) -> Callable[..., Array]:
    """The mean loss `fun(params, *data)`, evaluated `chunk_size` rows at a time.

    The loss and its gradient then hold the activations of only one chunk, at the cost of computing
    each chunk's forward pass twice. It wraps `optax.microbatch`, and adds a shorter last chunk. The
    data stays on the device; to stream it from the host, use `accumulate`.

    Args:
        fun: A mean over the rows of `data`, plus any term of the parameters alone. Each array in
            `data` has the rows on its first axis.
        chunk_size: The number of rows to evaluate at once.

    Examples:
        >>> import jax.numpy as jnp, rpropx
        >>> loss = rpropx.chunked(lambda x, rows: ((x - rows) ** 2).mean(), chunk_size=4)
        >>> print(f"{rpropx.minimize(loss, 0.0, args=(jnp.arange(10.0),)).params:.2f}")
        4.50
    """
    chunk_size = checks.count("chunk_size", chunk_size, at_least=1)

    def loss(params: PyTree, *data: PyTree) -> Array:
        rows = _count_rows(data)
        in_full_chunks = rows - rows % chunk_size

        # The checkpoint makes the gradient recompute a chunk's activations, and not store them all.
        @jax.checkpoint
        def share_of_mean(chunk: PyTree) -> Array:
            return widen(fun(params, *chunk)) * (_count_rows(chunk) / rows)

        sum_over_chunks = optax.microbatch(share_of_mean, argnums=0, microbatch_size=chunk_size)
        shares = []
        if in_full_chunks > 0:
            shares.append(sum_over_chunks(jax.tree.map(lambda x: x[:in_full_chunks], data)))
        if in_full_chunks < rows:
            shares.append(share_of_mean(jax.tree.map(lambda x: x[in_full_chunks:], data)))
        return functools.reduce(jnp.add, shares)

    return loss


def _count_rows(data: PyTree) -> int:
    """The length of the first axis, which all arrays in `data` must share."""
    lengths = {len(x) if jnp.ndim(x) > 0 else 0 for x in jax.tree.leaves(data)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "Every array after `params` must have the same rows, at least one, on its first "
            f"axis, but got shapes {jax.tree.map(jnp.shape, data)}. Close over other arguments."
        )
    return lengths.pop()
