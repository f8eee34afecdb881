"""Which parts share a basis, and how many directions each axis learns.

These rules decide the shapes in a saved state, so they cannot change without a migration.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rpropx._core.sharding import keep_whole, replicate

SMALL_PROBLEM = 128  # Up to this many coordinates share one full basis, whatever their tree.
_SHORT_VECTOR = 1024  # Vectors and scalars up to this length are joined into one block.
_FULL_AXIS = 32  # An axis up to this long gets a full basis.
_LEADING = 16  # A longer one learns at most this many leading directions.


class Blocks:
    """Parts regrouped into blocks of one dtype: each large one alone, the small ones joined."""

    def __init__(self, parts: list[Any]):
        self.shapes = [part.shape for part in parts]
        self.total = sum(part.size for part in parts)
        self.dtype = jnp.dtype(f"float{max(32, *(8 * part.dtype.itemsize for part in parts))}")
        is_short = [part.size == max(part.shape, default=1) <= _SHORT_VECTOR for part in parts]
        self.is_joined = [short or self.total <= SMALL_PROBLEM for short in is_short]
        if [part.ndim for part, j in zip(parts, self.is_joined) if j] == [1]:
            self.is_joined = [False] * len(parts)  # A lone vector keeps its sharding.

    def gather(self, parts: list[Array], dtype: Any = None) -> list[Array]:
        """The blocks of `parts`, in `dtype` or else in the blocks' own."""
        parts = [x.astype(dtype or self.dtype) for x in parts]
        alone = [x for x, j in zip(parts, self.is_joined) if not j]
        small = [replicate(x).ravel() for x, j in zip(parts, self.is_joined) if j]
        return [*alone, jnp.concatenate(small)] if small else alone

    def scatter(self, blocks: list[Array]) -> list[Array]:
        """The inverse of `gather`, except that the dtype stays."""
        sizes = [math.prod(shape) for shape, j in zip(self.shapes, self.is_joined) if j]
        alone = iter(blocks)
        small = iter(jnp.split(blocks[-1], np.cumsum(sizes)[:-1]) if sizes else [])
        return [
            next(small).reshape(shape) if j else next(alone)
            for shape, j in zip(self.shapes, self.is_joined)
        ]

    def ranks(self, block: Array) -> list[int]:
        """How many directions each axis learns. Memory stays linear in the block's size."""
        if block.ndim == 1 and 2 * block.size > self.total:
            return [min(block.size, SMALL_PROBLEM**2 // block.size) if block.size > 1 else 0]
        return [
            0
            if n == 1
            else n
            if n <= _FULL_AXIS
            else min(_LEADING, max(block.size // n // 8, 4096 // n))
            for n in block.shape
        ]


def flattened(blocks: list[Array]) -> Array:
    """All blocks as one vector."""
    return jnp.concatenate([keep_whole(replicate(block).ravel()) for block in blocks])


def unflattened(vector: Array, like: list[Array]) -> list[Array]:
    """The inverse of `flattened`."""
    pieces = jnp.split(vector, np.cumsum([block.size for block in like])[:-1])
    return [keep_whole(piece).reshape(block.shape) for piece, block in zip(pieces, like)]
