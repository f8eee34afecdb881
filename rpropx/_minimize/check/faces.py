"""The faces of the box: which coordinates they hold, and which moves they stop.

A valley can run into a face from well inside the box. If the loss does not fall on the way there,
the face might as well be at the site. The coordinate is then marked as blocked, and the model is
built again without it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from rpropx._core.branches import either
from rpropx._minimize.check.state import Check, Site, Stage, nonzero

_MOST_BLOCKS = 24


class Faces(NamedTuple):
    """Which coordinates are at a face, and which of those the model presses against it."""

    is_at_face: Array
    is_pressed: Array


def faces(site: Site, check: Check) -> Faces:
    """A coordinate is at a face if the way there is too short to change the loss beyond noise."""
    noise, residual = check.noise, check.model.residual
    by_slope = noise.level / nonzero(jnp.abs(site.grad))
    by_units = jnp.minimum(noise.units(site), site.scale) * (noise.level / noise.rise)
    nearby = jnp.maximum(jnp.minimum(by_slope, by_units), site.resolution)
    at_lower, at_upper = site.x - site.lower <= nearby, site.upper - site.x <= nearby
    is_blocked = check.blocked_side != 0
    is_pressed = at_lower & (residual > 0) | at_upper & (residual < 0) | site.is_pinned
    is_pressed |= is_blocked & (check.blocked_side * jnp.sign(residual) <= 0)
    return Faces(is_at_face=at_lower | at_upper | is_blocked, is_pressed=is_pressed)


def room(site: Site, move: Array) -> Array:
    """For each coordinate, the multiple of `move` that takes it to a face."""
    way = jnp.where(move > 0, site.upper - site.x, site.x - site.lower)
    return jnp.where(move == 0, jnp.inf, way / nonzero(jnp.abs(move)))


def blocked(site: Site, check: Check, move: Array) -> Check:
    """`check`, once the loss has stayed level along `move` up to the first face."""
    rooms, model = room(site, move), check.model
    blocks = rooms <= rooms.min()
    sides = jnp.sign(move) * (jnp.abs(check.blocked_side) + 1)
    is_in_model = (blocks[None] & (model.steps != 0)).any() | (not site.is_small)
    # The random gradient has been used up by the same directions as the true one.
    decoy = jnp.where(blocks, 0, jnp.sign(model.decoy)) / nonzero(check.noise.units(site))
    emptied = optax.tree.zeros_like(model)._replace(residual=site.grad, decoy=decoy)
    return check.entering(
        Stage.CHOOSE,
        blocked_side=jnp.where(blocks, sides, check.blocked_side),
        blocks=check.blocks + 1,
        model=either(is_in_model, emptied, model),
        is_explored=check.is_explored & ~blocks & ~is_in_model,
        decoys=jnp.zeros_like(check.decoys),
        signs=check.signs.adding(rough=check.blocks >= _MOST_BLOCKS),
    )
