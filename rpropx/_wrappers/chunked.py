"""A mean loss over many rows, evaluated a chunk at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core import checks
from rpropx._core.leaves import PyTree
from rpropx._core.precision import widen
from rpropx._core.sharding import on_mesh_of, row_shards


def chunked(fun: Callable[..., Any], chunk_size: int) -> Callable[..., Array]:
    """The mean loss `fun(params, *data)`, evaluated `chunk_size` rows at a time.

    The loss and its gradient then hold the activations of only one chunk, at the cost of computing
    each chunk's forward pass twice. The last chunk may be shorter. The data stays on the device,
    and is not copied; to stream it from the host, use `accumulate`.

    Args:
        fun: A mean over the rows of `data`, plus any term of the parameters alone. Each array in
            `data` has the rows on its first axis.
        chunk_size: The number of rows to evaluate at once. Of sharded data, each device takes an
            equal share of them, and at least one.

    Examples:
        >>> import jax.numpy as jnp, rpropx
        >>> loss = rpropx.chunked(lambda x, rows: ((x - rows) ** 2).mean(), chunk_size=4)
        >>> print(f"{rpropx.minimize(loss, 0.0, args=(jnp.arange(10.0),)).params:.2f}")
        4.50
    """
    chunk_size = checks.count("chunk_size", chunk_size, at_least=1)

    def loss(params: PyTree, *data: PyTree) -> Array:
        rows = _count_rows(data)
        data = jax.tree.map(jnp.asarray, data)
        # A chunk has rows of each device, so that no row has to travel.
        shards = math.gcd(rows, math.lcm(*map(row_shards, jax.tree.leaves(data))))
        length = max(chunk_size // shards, 1)
        full_chunks, rest = divmod(rows // shards, length)

        def share_of_mean(start: Any, length: int) -> Array:
            def rows_of(x: Array) -> Array:
                by_shard = x.reshape(shards, rows // shards, *x.shape[1:])
                chunk = lax.dynamic_slice_in_dim(by_shard, start, length, axis=1)
                return chunk.reshape(shards * length, *x.shape[1:])

            return widen(fun(params, *jax.tree.map(rows_of, data))) * (shards * length / rows)

        # The gradient slices and evaluates each chunk again, and so stores nothing but its start.
        share = jax.checkpoint(share_of_mean, static_argnums=1)
        if full_chunks == 0:
            return share(0, rest)
        # The loop starts from zeros of its result's type, which includes the sharding.
        zero = jnp.zeros_like(jax.eval_shape(lambda: share(0, length)))
        total = lax.fori_loop(
            0,
            full_chunks,
            lambda i, total: total + share(i * length, length),
            on_mesh_of((params, data), zero),
        )
        return total + share(full_chunks * length, rest) if rest else total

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
