"""What the gradient and the parameters say about the last step, besides the loss.

A rule that undoes whole steps takes two things for granted: that `value` is the loss of the
gradient, and that the parameters went where it sent them. These functions show when either fails.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.doubt import is_doubted, reviewed
from rpropx._core.precision import widen
from rpropx._core.rule import Part
from rpropx._core.safe_update import safe_update
from rpropx._core.step_size import automatic_floor
from rpropx._core.vectors import dot


class Suspicion(NamedTuple):
    """The doubt of a classic rule, which is slow to rise and is never given up.

    On an unchanged loss these rules must take their published steps, so a first streak of
    contradictions is put down to hills. All those rejections cost time and step size, which a run
    could not pay again at every change of the loss.

    Attributes:
        streak: The contradictions in a row that have been put down to hills.
        doubt: What `rpropx._core.doubt` makes of the further ones.
    """

    streak: Array
    doubt: Array

    def reviewed(
        self,
        *,
        contradicted: Array,
        fell: Array,
        hills: int,
        interrupted: Any = False,
        rose_in_place: Any = False,
        changed: Any = False,
    ) -> "Suspicion":
        """The suspicion after one more call.

        Args:
            contradicted: Whether the value rose, although the gradient still points onwards.
            fell: Whether the value fell, which clears it unless it is doubted already.
            hills: The length of a streak that is no evidence yet.
            interrupted: Whether the streak ends, although the value did not fall.
            rose_in_place: Whether the value rose at the same point, which no hill can explain.
            changed: Whether the loss is known to have changed.
        """
        doubt = reviewed(
            self.doubt,
            contradicted=(contradicted & (self.streak >= hills)) | rose_in_place,
            fell=fell,
            changed=changed | is_doubted(self.doubt),
        )
        longer = jnp.minimum(self.streak + contradicted.astype(self.streak.dtype), hills)
        return Suspicion(streak=jnp.where(fell | interrupted, 0, longer), doubt=doubt)


def slope(grads: Iterable[Array], steps: list[Array]) -> Array:
    """The derivative along a step. It is negative where the gradient points onwards."""
    # One partial derivative that is not finite must not silence all the others.
    finite = (jnp.where(jnp.isfinite(grad), grad, 0) for grad in grads)
    return dot(steps, finite)


@jax.jit
def was_displaced(part: Part, *, start: Array, move: Array) -> Array:
    """Where the parameter is not at the end of `move` from `start`, by more than rounding.

    Then the caller has moved it, as a projection, a mask or `optax.lookahead` does.
    """
    update = safe_update(move, part._replace(param=start.astype(part.param.dtype)))
    miss = widen(part.param) - (start + update.astype(start.dtype))
    return jnp.abs(miss) > automatic_floor(part.param, start.dtype)


def held_in_place(
    parts: list[Part], *, starts: list[Array], moves: Callable[[], list[Array]], known: Array
) -> list[Array]:
    """Where the caller has put a parameter back to its start, as if it pushed against a face.

    Args:
        parts: The parts. Without their parameters, nothing counts as held.
        starts: The points from which the last update moved them.
        moves: A function that computes those moves.
        known: Whether `starts` and `moves` describe the last update.
    """

    def nowhere() -> list[Array]:
        return [jnp.zeros_like(start, bool) for start in starts]

    def held() -> list[Array]:
        return [
            (widen(part.param) == start) & was_displaced(part, start=start, move=move)
            for part, start, move in zip(parts, starts, moves())
        ]

    if any(part.param is None for part in parts):
        return nowhere()
    # The branch also makes XLA finish this before it overwrites the state, which saves copies.
    return lax.cond(known, held, nowhere)
