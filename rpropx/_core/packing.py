"""One float per coordinate holds all that an elementwise Rprop remembers.

    sign bit         the direction of the last move
    last two bits    the kind of that move
    the other bits   its length, which is also the step size

The update is then a function of the new word alone, so XLA works in place and copies nothing. The
price is a step size that is rounded to 22 significant bits in float32, and to 51 in float64.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

RESTED = 0  # did not move
STEPPED = 1  # moved against the gradient
BACKTRACKED = 2  # took a step back after a flip; the shrink is still due
RETREATED = 3  # took a move back after non-finite input; the shrink is still due


class Move(NamedTuple):
    size: Array
    downward: Array
    kind: Array

    @classmethod
    def at_rest(cls, size: Array) -> "Move":
        return cls(size, jnp.array(False), jnp.array(RESTED))

    @property
    def grad_sign(self) -> Array:
        """The remembered sign of the gradient. Only a step leaves one."""
        one = jnp.ones_like(self.size)
        return jnp.where(self.kind == STEPPED, jnp.where(self.downward, one, -one), 0)

    @property
    def shrink_due(self) -> Array:
        return self.kind >= BACKTRACKED


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


@jax.jit
def pack(move: Move) -> Array:
    return _pack(*move)


def unpack(word: Array) -> Move:
    return Move(jnp.abs(_signed_size(word)), _bits(word) < 0, _bits(word) & 3)


def displacement(word: Array) -> Array:
    return jnp.where(_bits(word) & 3 == RESTED, 0, _signed_size(word))


# Bit casts have no derivative, so both directions spell theirs out.
@jax.custom_jvp
def _pack(size: Array, downward: Array, kind: Array) -> Array:
    bits = _bits(size)
    word = lax.bitcast_convert_type((bits + 1) & ~3 | kind.astype(bits.dtype), size.dtype)
    # End on an operation of two arrays. After a bit cast XLA would repeat the whole rule inside
    # the loop that moves the parameters, and copy the old state for it.
    return jnp.where(downward, -word, word)


@_pack.defjvp
def _pack_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _pack(*primals), jnp.where(primals[1], -tangents[0], tangents[0])


@jax.custom_jvp
def _signed_size(word: Array) -> Array:
    return lax.bitcast_convert_type(_bits(word) & ~3, word.dtype)


_signed_size.defjvps(lambda tangent, result, word: tangent)
