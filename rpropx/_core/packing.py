"""A *packed step*: one float per coordinate with all that an Rprop remembers of its last move.

    sign bit         the direction of the move
    last two bits    its kind
    the other bits   its length, which is also the step size

The update is then a function of the new packed step alone, so XLA works in place and copies
nothing. The price is a step size that is rounded to 22 significant bits in float32, and to 51 in
float64. Checkpoints hold packed steps, so the meaning of these bits cannot change.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.leaves import PyTree, by_parts
from rpropx._core.step_size import Signs
from rpropx._core.tpu import unless_on_tpu

# The two kinds that all rules share. A rule may give 2 and 3 meanings of its own.
RESTED = 0  # The coordinate did not move, and remembers no sign.
STEPPED = 1  # It moved against the gradient, and so remembers the gradient's sign.

_KIND_BITS = 0b11


class Step(NamedTuple):
    """An unpacked step.

    Attributes:
        size: The step size Δ, which is positive.
        downward: Whether the move lowers the parameter, as a positive gradient asks for.
        kind: What the move was: `RESTED`, `STEPPED`, or a kind of the rule's own.
    """

    size: Array
    downward: Array
    kind: Array

    @classmethod
    def at_rest(cls, size: Array) -> Self:
        return cls(size=size, downward=jnp.array(False), kind=jnp.array(RESTED))

    @property
    def grad_sign(self) -> Array:
        """The remembered sign of the gradient, which is 0 unless the kind is `STEPPED`."""
        one = jnp.ones_like(self.size)
        return jnp.where(self.kind == STEPPED, jnp.where(self.downward, one, -one), 0)

    def compared_with(self, grad: Array) -> Signs:
        """Where `grad` has the remembered sign, and where the other. A NaN has neither."""
        along = grad * self.grad_sign  # A product with ±1 cannot underflow.
        return Signs(agree=along > 0, flip=along < 0)


@jax.jit
def pack(step: Step) -> Array:
    return _pack(step.size, step.downward, step.kind)


def unpack(packed: Array) -> Step:
    return Step(size=jnp.abs(_signed_size(packed)), downward=_bits(packed) < 0, kind=_kind(packed))


def displacement(packed: Array) -> Array:
    """How far the step moves its parameter: ±Δ, or 0 at rest."""
    return jnp.where(_kind(packed) == RESTED, 0, _signed_size(packed))


def step_sizes_of(packed: PyTree) -> PyTree:
    """The step sizes in a state's tree of packed steps."""
    return by_parts(lambda part: unpack(part).size, packed)


def grad_signs_of(packed: PyTree) -> PyTree:
    """The remembered signs in a state's tree of packed steps."""
    return by_parts(lambda part: unpack(part).grad_sign, packed)


def width_mark(parts: list[Array]) -> Array:
    """Zeros, as many as the widest of `parts` has bytes, for a state to keep.

    A cast to another dtype scrambles the kinds of packed steps, and `jit` and Orbax narrow float64
    in silence. The shape of this array survives that, and then no longer fits the packed steps.
    """
    return jnp.zeros(max((part.dtype.itemsize for part in parts), default=1), jnp.int8)


def _bits(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{jnp.finfo(x.dtype).bits}"))
    return unless_on_tpu(bits) if x.dtype == jnp.float64 else bits


def _kind(packed: Array) -> Array:
    return _bits(packed) & _KIND_BITS


# Bit casts have no derivative, so both directions spell theirs out.
@jax.custom_jvp
def _pack(size: Array, downward: Array, kind: Array) -> Array:
    bits = _bits(size)
    # Adding 1 before the last two bits are cleared rounds to the nearest size, and ties down.
    size_bits = (bits + 1) & ~_KIND_BITS
    magnitude = lax.bitcast_convert_type(size_bits | kind.astype(bits.dtype), size.dtype)
    # The sign is set last, and by a select. After a final bit cast XLA would repeat the whole rule
    # inside the loop that moves the parameters, and copy the old state for it.
    return jnp.where(downward, -magnitude, magnitude)


@_pack.defjvp
def _pack_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    step, tangent = Step(*primals), Step(*tangents)
    return _pack(*step), jnp.where(step.downward, -tangent.size, tangent.size)


@jax.custom_jvp
def _signed_size(packed: Array) -> Array:
    return lax.bitcast_convert_type(_bits(packed) & ~_KIND_BITS, packed.dtype)


_signed_size.defjvps(lambda tangent, result, packed: tangent)
