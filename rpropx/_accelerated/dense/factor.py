"""A dense inverse Hessian H = J·Jᵀ, kept as its factor J.

Whatever the rounding, H stays positive definite, and it can have the square of the condition number
that its dtype could hold directly. A step is s = J·z, and z is its *whitened* form, in which the
model is a round bowl. The BFGS update replaces the direction z of J by the step, scaled to unit
curvature, and makes the other directions conjugate to it.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import bounded, largest, norm, ratio, root

# Products of two entries, summed over a row, stay finite in float32.
_LARGEST_ENTRY = 1e15
# Removing all of a direction would leave only the rounding errors of the subtraction.
_MOST_REMOVED = 0.999


class Step(NamedTuple):
    """A step s = J·z, as `plain` = s and `whitened` = z."""

    plain: Array
    whitened: Array

    def times(self, factor: Array) -> Self:
        return self._replace(plain=factor * self.plain, whitened=factor * self.whitened)


class Change(NamedTuple):
    """A change of J to diag(`rows`)·(J + Σ u·vᵀ) + diag(`diagonal`), over the (u, v) of `products`.

    It gathers all changes of one update, so that they take one pass over J.
    """

    rows: Array
    products: list[tuple[Array, Array]]
    diagonal: Array

    def of(self, factor: Array) -> Array:
        change = jax.tree.map(_finite, self)
        for left, right in change.products:
            factor += left[:, None] * right[None]
        factor = jnp.clip(change.rows[:, None] * factor, -_LARGEST_ENTRY, _LARGEST_ENTRY)
        return jnp.where(jnp.eye(len(factor), dtype=bool), factor + change.diagonal[None], factor)


def bfgs_change(
    planned: Step, step: Array, whitened_change: Array, *, curvature: Array, scale: Array
) -> Change:
    """The BFGS update of `scale`·H.

    Args:
        planned: The step as it was proposed.
        step: The step s as it was made. A bound or rounding may have changed it.
        whitened_change: Jᵀ·y, for the change y of the gradient. With zeros, only the length of the
            direction z changes.
        curvature: s·y, which is positive.
        scale: The factor on H before the update.
    """
    direction = planned.times(ratio(1, norm(planned.whitened)))
    overlaps = ratio(whitened_change, curvature)
    conjugated = direction.plain - step * (overlaps @ direction.whitened)
    replacement = ratio(step, root(scale * curvature))
    return Change(
        rows=jnp.broadcast_to(root(scale), step.shape),
        products=[(-step, overlaps), (replacement - conjugated, direction.whitened)],
        diagonal=jnp.zeros_like(step),
    )


def newton_step(factor: Array, grad: Array, free: Array) -> Step:
    """The minimum of the model in the `free` coordinates, outside of which `grad` is 0."""
    whitened = _finite(-(grad @ factor))
    return Step(jnp.where(free, factor @ whitened, 0), whitened)


def damped(factor: Array, step: Step, free: Array, reach: Array) -> Step:
    """`step`, with less of the flat directions that carry it beyond `reach`.

    Shortening all of it would let one coordinate that hardly matters hold the others back. This
    takes one step of steepest descent on |J·z|², as a cheap stand-in for Levenberg's damping.
    """
    longest = largest(step.plain)
    shape = ratio(step.plain, longest)
    flat = shape @ factor
    flat = ratio(flat, largest(flat))
    image = jnp.where(free, factor @ flat, 0)

    # Along `image`, go to where the step is short enough, or else to where it is shortest.
    overlap = ratio(shape @ image, norm(image))
    excess = (shape @ shape) * (1 - ratio(reach, longest) ** 2)
    removed = jnp.minimum(overlap - root(overlap**2 - excess), _MOST_REMOVED * overlap)
    amount = longest * ratio(removed, norm(image))
    return Step(step.plain - amount * image, step.whitened - amount * flat)


def _finite(x: Array) -> Array:
    return bounded(x, _LARGEST_ENTRY)
