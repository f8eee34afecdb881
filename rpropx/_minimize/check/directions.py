"""Which direction the check probes next, and when it has probed enough.

With few parameters each coordinate gives one direction, so that the model is complete. With many,
the directions are those of conjugate gradients. In both cases random directions follow, because a
saddle can hide from the gradient and from each single coordinate.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._minimize.check.faces import faces
from rpropx._minimize.check.model import conjugated
from rpropx._minimize.check.scatter import scatter
from rpropx._minimize.check.state import Check, Site, nonzero

# A conjugated coordinate is softer than the coordinate alone, so its first probe is longer.
_FIRST_LENGTH = 4.0
# Conjugate gradients end once the residual promises this share of the noise, by bytes per number.
# A valley could still hide only if it is softer than the rest by more than the inverse.
_LAST_SHARE = {4: 1e-6, 8: 1e-10}
# Once directions are being forgotten, that takes long. After one part of the budget, these will do.
_LATE_SHARE, _PARTS_OF_BUDGET = {4: 1e-4, 8: 1e-6}, 4
# This share is enough if the budget is spent, or if it is a share of a fall that is to come anyway.
_ROUGH_SHARE = 1e-4
# The random residual starts near 1 in each coordinate. At this squared length, no direction is left
# that it could have missed.
_LAST_DECOY = 1e-2
# Once directions are being forgotten, the random ones get this share of the budget.
_DECOYS_PER_BUDGET = 1 / 16


class Choice(NamedTuple):
    """The next line, which is to be probed only if `is_needed`."""

    is_needed: Array
    direction: Array
    length: Array
    check: Check


def choose(site: Site, check: Check, budget: Array) -> Choice:
    """The next line. With many parameters, about `budget` directions may be spent in all."""
    choice = _by_coordinates(site, check) if site.is_small else _by_residuals(site, check, budget)
    return choice._replace(direction=conjugated(check.model, choice.direction))


def _by_coordinates(site: Site, check: Check) -> Choice:
    units = check.noise.units(site)
    is_at_face, is_pressed = faces(site, check)
    # Whether a face holds a coordinate shows only once the others are at their minimum. So those
    # with the least room come last.
    room = jnp.minimum(site.x - site.lower, site.upper - site.x) / nonzero(units)
    priority = jnp.where(check.is_explored | is_pressed, 0, jnp.where(is_at_face, 1, 2 + room))
    has_coordinate = (priority > 0).any()
    is_next = has_coordinate & (jnp.arange(units.size) == jnp.argmax(priority))

    is_incomplete = check.model.size < check.is_explored.sum(dtype=jnp.int32)
    wants_decoy = ~has_coordinate & is_incomplete & ~((check.decoys > 0) & check.line.is_level)
    decoy = jnp.where(check.is_explored, scatter(site, check.probes), 0)
    inward = jnp.where(site.upper - site.x < site.x - site.lower, -1, 1).astype(units.dtype)
    return Choice(
        is_needed=has_coordinate | wants_decoy,
        direction=units * jnp.where(has_coordinate, jnp.where(is_next, inward, 0), decoy),
        length=jnp.asarray(_FIRST_LENGTH, units.dtype),
        check=check._replace(
            is_explored=check.is_explored | is_next,
            decoys=jnp.where(wants_decoy, check.decoys + 1, check.decoys),
        ),
    )


def _by_residuals(site: Site, check: Check, budget: Array) -> Choice:
    model, noise, units = check.model, check.noise, check.noise.units(site)
    is_pressed = faces(site, check).is_pressed
    forgets = len(model.steps) < units.size
    goal = _goal(check, is_late=(model.size >= budget // _PARTS_OF_BUDGET) & forgets)
    # A face that has blocked a coordinate lets it go only at the minimum of the others, and once.
    blocks = jnp.abs(check.blocked_side)
    is_free = check.is_explored | ~is_pressed & (blocks == 0)
    is_free |= ~is_pressed & (blocks == 1) & (_promise(check, units, is_free) <= goal)
    is_complete = (model.size >= is_free.sum(dtype=jnp.int32)) & (not forgets)

    promise = _promise(check, units, is_free)
    follows_gradient = (check.decoys == 0) & ~check.line.is_level & (promise > goal)
    is_spent = (model.size >= budget) & forgets
    unfinished = follows_gradient & is_spent & (promise > _ROUGH_SHARE * noise.level)
    follows_gradient &= ~is_spent

    decoy = jnp.where(is_free, model.decoy * units, 0)
    most_decoys = _DECOYS_PER_BUDGET * budget.astype(units.dtype) if forgets else units.size
    wants_decoy = (
        ~follows_gradient
        & ~check.promises_a_fall
        & ~unfinished
        & ~((check.decoys > 0) & check.line.is_level)
        & ((decoy**2).sum() > _LAST_DECOY)
        & (check.decoys.astype(units.dtype) < most_decoys)
    )
    direction = jnp.where(follows_gradient, _slopes(check, units, is_free), decoy)
    direction = direction / nonzero(jnp.abs(direction).max())
    direction = direction / nonzero(jnp.sqrt((direction**2).sum()))
    return Choice(
        is_needed=(follows_gradient | wants_decoy) & ~is_complete,
        direction=units * direction,
        length=jnp.where((model.size > 0) & ~check.line.is_level, check.line.length, 1),
        check=check._replace(
            is_explored=is_free,
            decoys=jnp.where(wants_decoy, check.decoys + 1, check.decoys),
            signs=check.signs.adding(unfinished=unfinished),
        ),
    )


def _slopes(check: Check, units: Array, is_free: Array) -> Array:
    """The residual, in units in which each coordinate has a curvature of about 1."""
    return jnp.where(is_free, check.model.residual * units / check.noise.rise, 0)


def _promise(check: Check, units: Array, is_free: Array) -> Array:
    """The further fall of the loss, if the coordinates were independent."""
    return (_slopes(check, units, is_free) ** 2).sum() / 2 * check.noise.rise


def _goal(check: Check, *, is_late: Array) -> Array:
    """The promise at which conjugate gradients end."""
    width, level = check.probe.dtype.itemsize, check.noise.level
    last = jnp.where(is_late, _LATE_SHARE[width] * level, _LAST_SHARE[width] * level)
    return jnp.where(check.promises_a_fall, _ROUGH_SHARE * check.model.gain, last)
