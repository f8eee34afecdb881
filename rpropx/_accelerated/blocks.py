"""Which parts share a block, and how many directions each axis learns.

These rules decide the shapes in a saved state, so they cannot change without a migration.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rpropx._core.precision import widest_dtype
from rpropx._core.sharding import keep_whole, replicate
from rpropx._core.xla import splitter

SMALL_PROBLEM = 128  # Up to this many coordinates share one full basis, whatever their tree.
_SHORT_VECTOR = 1024  # Vectors and scalars up to this length are joined into one block.
# At least so many parts of one shape are stacked, so that they compile as one. That costs copies at
# each step, so parts with more than so many entries stay alone.
_FEWEST_STACKED, _LARGEST_STACKED = 4, 2**16
_FULL_AXIS = 32  # An axis up to this long gets a full basis.
_LEADING = 16  # A longer one learns at most this many leading directions.

type Shape = tuple[int, ...]


class Blocks:
    """Parts regrouped into a few blocks of one dtype.

    A block is one large part, a *stack* of parts of one shape, or all the short parts joined. Each
    *member* of a stack, and each other block, has bases of its own.

    Attributes:
        groups: For each block but the joined one, the indices of its parts.
        joined: The indices of the joined parts.
        members: For each block, its own shape or that of its members.
        shapes: The shape of each block.
    """

    def __init__(self, parts: list[Any]):
        self.part_shapes = [part.shape for part in parts]
        self.total = sum(part.size for part in parts)
        self.dtype = widest_dtype(parts)
        self.joined = [
            index
            for index, part in enumerate(parts)
            if part.size == max(part.shape, default=1) <= _SHORT_VECTOR
            or self.total <= SMALL_PROBLEM
        ]
        if [parts[index].ndim for index in self.joined] == [1]:
            self.joined = []  # A lone vector keeps its sharding.

        by_shape: dict[Shape, list[int]] = {}
        for index in sorted(set(range(len(parts))) - set(self.joined)):
            by_shape.setdefault(parts[index].shape, []).append(index)
        self.groups: list[list[int]] = []
        for shape, indices in by_shape.items():
            is_stack = len(indices) >= _FEWEST_STACKED and math.prod(shape) <= _LARGEST_STACKED
            self.groups += [indices] if is_stack else [[index] for index in indices]
        self.groups.sort()

        self.members = [parts[group[0]].shape for group in self.groups]
        self.shapes = [
            (len(group), *member) if len(group) > 1 else member
            for group, member in zip(self.groups, self.members)
        ]
        if self.joined:
            self.members.append((sum(parts[index].size for index in self.joined),))
            self.shapes.append(self.members[-1])

    def gather(self, parts: list[Array], dtype: Any = None) -> list[Array]:
        """The blocks of `parts`, in `dtype` or else in the blocks' own."""
        parts = [x.astype(dtype or self.dtype) for x in parts]
        blocks = [
            _concatenated([parts[index] for index in group]).reshape(shape)
            for group, shape in zip(self.groups, self.shapes)
        ]
        short = [replicate(parts[index]).ravel() for index in self.joined]
        return [*blocks, _concatenated(short)] if short else blocks

    def scatter(self, blocks: list[Array]) -> list[Array]:
        """The inverse of `gather`, except that the dtype stays."""
        pieces: dict[int, Array] = {}
        for indices, split, member, block in zip(
            [*self.groups, self.joined], self._splitters, self.members, blocks
        ):
            pieces.update(zip(indices, split(block.reshape(-1, *member[1:]))))
        return [pieces[index].reshape(shape) for index, shape in enumerate(self.part_shapes)]

    @functools.cached_property
    def _splitters(self) -> list[Callable[[Array], Sequence[Array]]]:
        rows = [[member[0]] * len(group) for group, member in zip(self.groups, self.members)]
        entries = [math.prod(self.part_shapes[index]) for index in self.joined]
        return list(map(splitter, [*rows, entries]))

    def ranks(self, member: Shape) -> list[int]:
        """How many directions each axis of a member learns. Memory stays linear in its size."""
        size = math.prod(member)
        if is_main_vector(member, self.total):
            return [min(size, SMALL_PROBLEM**2 // size) if size > 1 else 0]
        return [
            0 if n == 1 else n if n <= _FULL_AXIS else min(_LEADING, max(size // n // 8, 4096 // n))
            for n in member
        ]


def is_main_vector(member: Shape, total: int) -> bool:
    """Whether a member is a vector that is most of the problem, as in a regression."""
    return len(member) == 1 and 2 * member[0] > total


def flattened(blocks: list[Array]) -> Array:
    """All blocks as one vector."""
    return jnp.concatenate([keep_whole(replicate(block).ravel()) for block in blocks])


def unflattened(vector: Array, shapes: list[Shape]) -> list[Array]:
    """The inverse of `flattened`."""
    pieces = jnp.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [keep_whole(piece).reshape(shape) for piece, shape in zip(pieces, shapes)]


def _concatenated(pieces: list[Array]) -> Array:
    return pieces[0] if len(pieces) == 1 else lax.concatenate(list(map(replicate, pieces)), 0)
