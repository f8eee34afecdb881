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
# Conjugate gradients end once the residual promises this share of the noise, or of a fall that is
# to come anyway. A valley that is softer than the rest by more than the inverse is for the decoy.
_LAST_SHARE = 1e-4
# While every direction is remembered they are cheap, and go on to this share, by bytes per number.
_FINE_SHARE = {4: 1e-6, 8: 1e-10}
# The decoy's residual starts near 1 along each direction, and conjugate gradients cannot shrink it
# along one that is level or curves down. So at this squared length it has missed none.
_LAST_DECOY = 1e-4


class Choice(NamedTuple):
    """The next line, which is to be probed only if `is_needed`."""

    is_needed: Array
    direction: Array
    length: Array
    check: Check


def choose(site: Site, check: Check, budget: Array) -> Choice:
    """The next line. With many parameters, about `budget` probes may be spent in all."""
    choice = _by_coordinates(site, check) if site.is_small else _by_residuals(site, check, budget)
    return choice._replace(direction=conjugated(check.model, choice.direction))


def _by_coordinates(site: Site, check: Check) -> Choice:
    units = check.noise.units(site)
    is_at_face, is_pressed = faces(site, check)
    # Whether a face holds a coordinate shows only once the others are at their minimum. So those
    # with the least room come last. So do the softest for their size, which make poor pivots.
    room = jnp.minimum(jnp.minimum(site.x - site.lower, site.upper - site.x), site.scale)
    room /= nonzero(units)
    priority = jnp.where(check.is_explored | is_pressed, 0, jnp.where(is_at_face, 1, 2 + room))
    has_coordinate = (priority > 0).any()
    is_next = has_coordinate & (jnp.arange(units.size) == jnp.argmax(priority))

    is_incomplete = check.model.size < check.is_explored.sum(dtype=jnp.int32)
    wants_decoy = ~has_coordinate & is_incomplete & ~((check.decoys > 0) & check.line.is_floor)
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
    model, units = check.model, check.noise.units(site)
    is_pressed = faces(site, check).is_pressed
    forgets = len(model.steps) < units.size
    share = _LAST_SHARE if forgets else _FINE_SHARE[units.dtype.itemsize]
    goal = jnp.where(check.promises_a_fall, _LAST_SHARE * model.gain, share * check.noise.level)
    # A face that has blocked a coordinate lets it go only at the minimum of the others, and once.
    blocks = jnp.abs(check.blocked_side)
    is_free = check.is_explored | ~is_pressed & (blocks == 0)
    is_free |= ~is_pressed & (blocks == 1) & (_promise(check, units, is_free) <= goal)
    is_complete = (model.size >= is_free.sum(dtype=jnp.int32)) & (not forgets)

    is_unsolved = _promise(check, units, is_free) > goal
    follows_gradient = (check.decoys == 0) & ~check.line.is_floor & is_unsolved
    decoy = jnp.where(is_free, model.decoy * units, 0)
    # The decoy leads to the softest directions. Once it has reached a floor, none is softer.
    wants_decoy = (
        ~follows_gradient
        & ~check.promises_a_fall
        & ~((check.decoys > 0) & check.line.is_floor)
        & ((decoy**2).sum() > _LAST_DECOY)
    )
    is_needed = (follows_gradient | wants_decoy) & ~is_complete
    unfinished = is_needed & (check.probes >= budget) & forgets

    direction = jnp.where(follows_gradient, _slopes(check, units, is_free), decoy)
    direction = direction / nonzero(jnp.abs(direction).max())
    direction = direction / nonzero(jnp.sqrt((direction**2).sum()))
    return Choice(
        is_needed=is_needed & ~unfinished,
        direction=units * direction,
        length=jnp.where((model.size > 0) & ~check.line.is_floor, check.line.length, 1),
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
