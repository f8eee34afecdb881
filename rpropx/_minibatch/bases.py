"""Which axes learn a basis, and how the state stores them.

These rules decide the length of a saved state's `bases`, so they cannot change without a migration.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from rpropx._core.basis import Basis
from rpropx._core.sharding import keep_whole

# The bases of one part, by the axis that each turns.
Bases = dict[int, Basis]

_FULL_AXIS = 64  # An axis up to this long gets a full basis, if the memory allows.
_LEADING = 32  # A longer one learns at most this many leading directions.
_FLOATS_PER_PARAMETER = 4  # A leaf's bases may take this much memory, in equal shares.
# An axis this many times longer than all the others together lists the rows of a table. Rows are
# seen one at a time, so they have little to say about each other.
_TABLE_RATIO = 32
_HUGE_AXIS = 2**14  # With a longer axis, a product would cost far more than the sparse gradient.


def ranks(shape: tuple[int, ...]) -> dict[int, int]:
    """How many directions each axis learns, for the axes that learn any."""
    size, lengths = math.prod(shape), {axis: n for axis, n in enumerate(shape) if n > 1}
    if len(lengths) < 2 or max(shape) > _HUGE_AXIS:
        return {}
    floats = _FLOATS_PER_PARAMETER * size // len(lengths)

    def rank(length: int) -> int:
        # A full basis is two square arrays, and a partial one is three of `length` × rank.
        if length <= _FULL_AXIS and 2 * length**2 <= floats:
            return length
        if length > _TABLE_RATIO * (size // length):
            return 0
        return min(_LEADING, length // 2, floats // (3 * length))

    return {axis: rank(length) for axis, length in lengths.items() if rank(length)}


class Storage:
    """Converts between the bases of all parts and one vector.

    To `optax.tree.map_params`, a field is either shaped like the parameters or a single array. The
    vector ends in a spare 0, because Orbax refuses empty arrays.

    Attributes:
        first: The bases of each part before any learning, which are its own axes.
    """

    def __init__(self, parts: list[Array], *, learns: bool):
        self._dtype = jnp.dtype(f"float{8 * max([4, *(part.dtype.itemsize for part in parts)])}")
        self.first = [self._own_axes(part.shape) if learns else {} for part in parts]

    def flattened(self, bases: list[Bases]) -> Array:
        return keep_whole(ravel_pytree(self._with_spare(bases))[0])

    def unflattened(self, vector: Array) -> list[Bases]:
        first, unravel = ravel_pytree(self._with_spare(self.first))
        if vector.shape != first.shape:
            raise ValueError(
                "This state was made with another `basis`. Pass the same one to `minibatch_rprop`."
            )
        return unravel(keep_whole(vector))[0]

    def _own_axes(self, shape: tuple[int, ...]) -> Bases:
        return {
            axis: Basis.identity(shape[axis], rank, self._dtype)
            for axis, rank in ranks(shape).items()
        }

    def _with_spare(self, bases: list[Bases]) -> tuple[list[Bases], Array]:
        return bases, jnp.zeros((), self._dtype)


def holds_any(vector: Array) -> bool:
    """Whether a stored vector has more in it than its spare 0."""
    return vector.size > 1
