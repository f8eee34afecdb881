"""What a model is told at each update: how the last trial went, and the point to step from.

Vectors are in the user's own units. The limited-memory model gets each as a list of blocks, and the
dense one as one flat array.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import ratio

type Vector = Any

# After a rejection the next step is between these shares of the rejected one.
_SHORTEST_RETRY, _LONGEST_RETRY = 0.14, 0.6
# After a step is accepted the next may be this many times as long, or more along a parabola.
_GROWTH, _QUADRATIC_GROWTH = 3.0, 10.0
_NEARLY_QUADRATIC = 0.1  # the largest `skew` that counts as a parabola
_CUBIC_LIMIT = 3.0  # The skew corrects a curvature by at most this factor.


class Trial(NamedTuple):
    """The point that was just evaluated, seen from the accepted point before it.

    Attributes:
        step: The step s that led to it, with 0 in the coordinates that were held.
        free: The coordinates that were not held.
        old_grad: The gradient at the start of the step.
        grad: The gradient at its end. If that is not `finite`, it repeats `old_grad`.
        old_slope: `old_grad`·s.
        slope: `grad`·s.
        rise: The change of the loss. Where `value` cannot tell it, it is the mean of the slopes.
        is_step: False on the first call, and when the accepted point was only rechecked.
        finite: Whether the loss and the gradient were usable.
        accepted: Whether it is now the accepted point.
        comparable: Whether it is a finite step with both ends on the same loss, to learn from.
        loss_changed: Whether it suggests that the loss has changed.
        is_drifting: Whether the loss changes at every call. `old_grad` is then kept up to date.
    """

    step: Vector
    free: Vector
    old_grad: Vector
    grad: Vector
    old_slope: Array
    slope: Array
    rise: Array
    is_step: Array
    finite: Array
    accepted: Array
    comparable: Array
    loss_changed: Array
    is_drifting: Array

    @property
    def skew(self) -> Array:
        """By what share the curvature at the end of the step exceeds its mean along the step.

        It comes from the cubic through both losses and slopes, and is 0 without upward curvature.
        """
        excess = 6 * (self.old_slope / 2 + self.slope / 2 - self.rise)
        return jnp.nan_to_num(ratio(excess, self.slope - self.old_slope))

    @property
    def curvature_correction(self) -> Array:
        """The curvature at the accepted end of the step, over its mean along the step."""
        correction = 1 + jnp.where(self.accepted, self.skew, -self.skew)
        return jnp.clip(correction, 1 / _CUBIC_LIMIT, _CUBIC_LIMIT)

    @property
    def is_quadratic(self) -> Array:
        """Whether the losses and slopes at both ends nearly fit an upright parabola."""
        return (self.slope > self.old_slope) & (jnp.abs(self.skew) <= _NEARLY_QUADRATIC)

    @property
    def trust(self) -> Array:
        """How long the next step may be, as a multiple of this one.

        After a rejection, it ends at the minimum of a parabola through both losses and the first
        slope.
        """
        share = ratio(-self.old_slope, 2 * (self.rise - self.old_slope))
        is_usable = self.finite & (share > _SHORTEST_RETRY)
        share = jnp.where(is_usable, jnp.minimum(share, _LONGEST_RETRY), _SHORTEST_RETRY)
        growth = jnp.where(self.is_quadratic, _QUADRATIC_GROWTH, _GROWTH)
        return jnp.where(self.is_step, jnp.where(self.accepted, growth, share), 1)


class Origin(NamedTuple):
    """The accepted point, from which the next step starts.

    Attributes:
        params: Its coordinates.
        grad: The gradient there.
        free: The coordinates that may move: neither a bound nor anything outside holds them.
        resolution: The shortest step that moves each coordinate.
        room_below: How far each coordinate may fall, as a negative number. `None` without bounds.
        room_above: Likewise how far it may rise.
        loss_size: The magnitude of the loss, or 0 if there is no `value` to believe.
    """

    params: Vector
    grad: Vector
    free: Vector
    resolution: Vector
    room_below: Vector | None
    room_above: Vector | None
    loss_size: Array
