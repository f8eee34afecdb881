"""Which axes learn a basis, and how the state stores them.

These rules decide the length of a saved state's `bases`, so they cannot change without a migration.
"""

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.basis import Basis, raveled
from rpropx._core.precision import widest_dtype
from rpropx._core.xla import unstacked

# The bases of one part, by the axis that each turns.
type Bases = dict[int, Basis]
# The bases of all parts by their length and rank. Those that share both are stacked.
type Stacks = dict[tuple[int, int], Basis]

_FULL_AXIS = 64  # An axis up to this long gets a full basis, if the memory allows.
_LEADING = 32  # A longer one learns at most this many leading directions.
# A leaf's bases may take this much memory, in equal shares. That keeps the whole state under 40
# bytes per parameter, also in half precision.
_FLOATS_PER_PARAMETER = 3.25
# An axis this many times longer than all the others together lists the rows of a table. Rows are
# seen one at a time, so they have little to say about each other.
_TABLE_RATIO = 32
_HUGE_AXIS = 2**14  # With a longer axis, a product would cost far more than the sparse gradient.


def ranks(shape: tuple[int, ...]) -> dict[int, int]:
    """How many directions each axis learns, for the axes that learn any."""
    size, lengths = math.prod(shape), {axis: n for axis, n in enumerate(shape) if n > 1}
    if len(lengths) < 2 or max(shape) > _HUGE_AXIS:
        return {}
    floats = int(_FLOATS_PER_PARAMETER * size) // len(lengths)

    def rank(length: int) -> int:
        # A full basis is two square arrays, and a partial one is three of `length` × rank.
        if length <= _FULL_AXIS and 2 * length**2 <= floats:
            return length
        if length > _TABLE_RATIO * (size // length):
            return 0
        return min(_LEADING, length // 2, floats // (3 * length))

    return {axis: rank(length) for axis, length in lengths.items() if rank(length)}


class Storage:
    """Converts between the bases of each part, their stacks, and one vector."""

    def __init__(self, parts: list[Array], *, learns: bool):
        self._dtype, self._count = widest_dtype(parts), len(parts)
        # For each stack, the part and the axis of each of its bases.
        self._owners: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for i, part in enumerate(parts if learns else []):
            for axis, rank in ranks(part.shape).items():
                self._owners[part.shape[axis], rank].append((i, axis))

    @property
    def parts_with_bases(self) -> list[int]:
        return sorted({i for owners in self._owners.values() for i, _ in owners})

    def first(self) -> Array:
        """The vector before any learning, when the bases of each part are its own axes."""
        return self.flattened(self._own_axes())

    def flattened(self, stacks: Stacks) -> Array:
        vector, _ = raveled(stacks, self._dtype)
        return vector

    def unflattened(self, vector: Array) -> Stacks:
        _, unravel = raveled(self._own_axes(), self._dtype)
        return unravel(vector)

    def by_part(self, stacks: Stacks) -> list[Bases]:
        bases: list[Bases] = [{} for _ in range(self._count)]
        for shape, owners in self._owners.items():
            for (i, axis), basis in zip(owners, unstacked(stacks[shape])):
                bases[i][axis] = basis
        return bases

    def stacked(self, bases: list[Bases]) -> Stacks:
        return {
            shape: jax.tree.map(lambda *xs: jnp.stack(xs), *(bases[i][axis] for i, axis in owners))
            for shape, owners in self._owners.items()
        }

    def _own_axes(self) -> Stacks:
        def stack(shape: tuple[int, int], height: int) -> Basis:
            return jax.vmap(lambda: Basis.identity(*shape, self._dtype), axis_size=height)()

        return {shape: stack(shape, len(owners)) for shape, owners in self._owners.items()}


def holds_any(vector: Array) -> bool:
    """Whether a stored vector has more in it than its spare 0."""
    return vector.size > 1
