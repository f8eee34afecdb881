"""Which coordinates are held: by `bounds`, or by something outside the optimizer.

A training loop may project the parameters after each update, or mask some of them. A model that
counts on such a coordinate to move sends the others the wrong way, and the run stalls. So a
coordinate that was meant to move and did not is *stuck*, and is held as a bound would hold it. It
is still pushed downhill a little at each step, and is released as soon as it gives way.
"""

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.point import Point
from rpropx._core.box import Box

# What an update planned for a coordinate.
FREE = 0  # It takes part in the step, but moves too little to be sure that it does.
MOVING = 1
AT_BOUND = 2
PUSHED = 3

_SURE_MOVE_IN_RESOLUTIONS = 2


def is_stuck(plan: Array, x: Array, origin: Array) -> Array:
    """Where something outside undid the planned move from `origin`."""
    return ((plan == MOVING) | (plan == PUSHED)) & (x == origin)


def took_part(plan: Array, x: Array, origin: Array) -> Array:
    """Where the step from `origin` to `x` was the model's own."""
    return (plan == FREE) | (plan == MOVING) & (x != origin)


def is_at_bound(box: Box, origin: Array, grad: Array) -> Array:
    """Where `origin` is on a face, and the gradient does not lead away from it."""
    held = jnp.zeros_like(origin, bool)
    if box.lower is not None:
        held |= (origin <= box.lower) & (grad >= 0)
    if box.upper is not None:
        held |= (origin >= box.upper) & (grad <= 0)
    return held


def sure_moves(point: Point, origins: list[Array]) -> list[Array]:
    """Steps from `origins` that outlast the rounding of the update, and of adding that."""
    pairs = list(zip(origins, point.params))
    of_sums = point.resolution([jnp.maximum(jnp.abs(origin), jnp.abs(x)) for origin, x in pairs])
    of_updates = point.update_resolution([origin - x for origin, x in pairs])
    return [
        _SURE_MOVE_IN_RESOLUTIONS * (of_sum + of_update) + at_zero
        for of_sum, of_update, at_zero in zip(of_sums, of_updates, point.shortest_steps)
    ]


def planned(step: Array, sure: Array, *, stuck: Array, at_bound: Array) -> Array:
    """The plan for each coordinate, given its `step` and the `sure` move."""
    plan = jnp.where(jnp.abs(step) > sure, MOVING, FREE)
    return jnp.where(at_bound, AT_BOUND, jnp.where(stuck, PUSHED, plan)).astype(jnp.int8)
