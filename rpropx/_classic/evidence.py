"""What the gradient and the parameters say about the last step, besides the loss.

A rule that undoes whole steps takes two things for granted: that `value` is the loss of the
gradient, and that the parameters went where it sent them. These functions show when either fails.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import when_on_cpu
from rpropx._core.doubt import is_doubted, reviewed
from rpropx._core.precision import widen
from rpropx._core.rule import Part
from rpropx._core.safe_update import safe_update
from rpropx._core.step_size import automatic_floor
from rpropx._core.vectors import total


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
    ) -> Self:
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
        return self._replace(streak=jnp.where(fell | interrupted, 0, longer), doubt=doubt)

    def excuses(self, contradicted: Array) -> Array:
        """Whether a rise of the value is to be ignored."""
        return contradicted & is_doubted(self.doubt)


def only_if(condition: Array, finding: Callable[[], Any], otherwise: Any = False) -> Any:
    """A `finding` that reads every coordinate, and so is made only if `condition` holds."""
    return when_on_cpu(condition, lambda _: finding(), jax.tree.map(jnp.asarray, otherwise))


def slope(grads: Iterable[Array], steps: Iterable[Array]) -> Array:
    """The derivative along a step. It is negative where the gradient points onwards."""
    # One partial derivative that is not finite must not silence all the others.
    return total(
        jnp.where(jnp.isfinite(grad), grad.astype(step.dtype) * step, 0)
        for grad, step in zip(grads, steps)
    )


def was_displaced(part: Part, *, start: Array, move: Array) -> Array:
    """Where the parameter is not at the end of `move` from `start`, by more than rounding.

    Then the caller has moved it, as a projection, a mask or `optax.lookahead` does.
    """
    update = safe_update(move, part._replace(param=start.astype(part.param.dtype)))
    return is_visible(widen(part.param) - (start + update.astype(start.dtype)), part)


def is_visible(distance: Array, part: Part) -> Array:
    """Where a `distance` from the parameter is more than rounding."""
    return jnp.abs(distance) > automatic_floor(part.param, distance.dtype)
