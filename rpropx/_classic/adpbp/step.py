"""Steps 2 to 5 under "AdpBP" in docs/algorithms.md: what each coordinate does after the verdict."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._classic.adpbp.state import Memory
from rpropx._core.precision import cast, clip, clip_to_finite, widen
from rpropx._core.recovery import Recovery, input_failed
from rpropx._core.rule import Part
from rpropx._core.step_size import Adaptation, compare_signs, longest_step
from rpropx._core.xla import after


class Verdict(NamedTuple):
    """What is decided about the current point, for all coordinates at once.

    Attributes:
        loss_failed: Whether its loss is NaN or +inf.
        rejected: Whether its loss rose, so that the step to it is undone.
        waits: Whether no new step follows that undo, until the gradient at the origin is known.
        follows_undo: Whether the update that led to the point contained an undo.
        follows_wait: Whether it contained nothing else.
        has_origin: Whether there is a point to go back to. On the first call there is none.
    """

    loss_failed: Array
    rejected: Array
    waits: Array
    follows_undo: Array
    follows_wait: Array
    has_origin: Array


class Outcome(NamedTuple):
    move: Array
    memory: Memory


@jax.jit
def step(
    part: Part, last: Memory, verdict: Verdict, *, adapt: Adaptation, momentum: Any
) -> Outcome:
    x, grad, momentum = cast((part.param, part.grad, momentum), last.rate.dtype)
    failed = input_failed(grad, verdict.loss_failed, needs_finite_grad=True)

    # 2. Choose the origin. An undo is rounded when it is added to a far-away point, so after one
    # the current point is taken to be where that update aimed, and not where it landed.
    aim = last.origin + jnp.where(verdict.follows_wait, 0, last_step(part, last))
    goes_back = (verdict.rejected | failed) & verdict.has_origin
    origin = jnp.where(goes_back, last.origin, jnp.where(verdict.follows_undo, aim, x))

    # A failure leaves a remembered gradient of 0. So does a coordinate that coasts on its velocity,
    # but that one has left its origin.
    coasted = (x != origin) & ~verdict.follows_undo
    recovery = Recovery(failed=failed, moved=(last.prev_grad != 0) | coasted)

    # 3. Adapt the rate.
    projected_grad = part.box.projected_gradient(x, grad)
    signs = compare_signs(projected_grad, last.prev_grad)
    shrink = recovery.shrink(otherwise=signs.flip)
    rate = adapt(last.rate, grow=signs.agree & ~failed, shrink=shrink)

    # 4. Update the velocity, with 0 where it would push the origin against a face.
    velocity = clip_to_finite(grad + momentum * last.velocity, grad.dtype)
    velocity = part.box.projected_gradient(origin, velocity)
    velocity = recovery.zero_where_failed(jnp.where(verdict.waits, last.velocity, velocity))
    # These two overwrite what `origin` and `rate` have to read first.
    velocity = after(velocity, origin)
    prev_grad = after(recovery.zero_where_failed(projected_grad), rate)

    # 5. Go to the origin, and step from there.
    descent = _descend(part, origin=origin, rate=rate, velocity=velocity)
    move = (origin - x) + jnp.where(verdict.waits, 0, descent)
    return Outcome(move, Memory(rate=rate, prev_grad=prev_grad, velocity=velocity, origin=origin))


@jax.jit
def step_as_taken(part: Part, last: Memory) -> Array:
    """As much of the last step as the caller let stand, and none of the caller's own moves."""
    planned = last_step(part, last)
    return clip(widen(part.param) - last.origin, jnp.minimum(planned, 0), jnp.maximum(planned, 0))


@jax.jit
def last_step(part: Part, last: Memory) -> Array:
    return _descend(part, origin=last.origin, rate=last.rate, velocity=last.velocity)


def _descend(part: Part, *, origin: Array, rate: Array, velocity: Array) -> Array:
    """d = −η·v from `origin`, too short to overflow, and cut by the bounds."""
    longest = longest_step(part.param.dtype)
    return part.box.cut(origin, clip(-rate * velocity, -longest, longest))
