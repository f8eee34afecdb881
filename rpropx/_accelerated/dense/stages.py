"""When the dense model takes sign steps, and with which sizes it starts them over."""

import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated.blocks import SMALL_PROBLEM
from rpropx._accelerated.dense.model import RETREAT, SECANT, SIGNS, Dense
from rpropx._accelerated.dense.signs import BOLD_SHARE, SignSteps
from rpropx._accelerated.trial import Origin, Trial
from rpropx._core.precision import smallest_normal

# A run has stalled after this many steps without a move, and one more for every few coordinates.
_PATIENCE, _COORDINATES_PER_STEP = 10, 8
_LOST_LOG_SHARE = -5.0  # The model's own steps are then about 150 times too long.
_SHARE_AFTER_CHANGE = 1e-3  # of a unit: the least sign step after the loss has changed


def staged(model: Dense, trial: Trial, origin: Origin, *, found_curvature: Array) -> Dense:
    """`model` with its next stage and sign steps. Those end once a step has `found_curvature`."""
    eps = float(jnp.finfo(model.units.dtype).eps)
    shortest = jnp.maximum(origin.resolution, eps * model.units)  # The resolution vanishes at 0.
    moved = trial.accepted & jnp.any(jnp.abs(trial.step) > shortest)
    by_signs = model.stage == SIGNS
    idle = jnp.where(moved | trial.loss_changed | by_signs, 0, model.idle + 1)
    stalled = idle >= _PATIENCE + model.units.size // _COORDINATES_PER_STEP
    stalled |= _is_lost(model)
    escaped = (model.stage == RETREAT) & trial.is_step & trial.accepted
    stage = jnp.where(jnp.where(by_signs, ~found_curvature, stalled | escaped), SIGNS, SECANT)

    # After a stall the sign steps start at the resolution, so as not to disturb a solved fit.
    magnitudes = jnp.where(origin.params != 0, jnp.abs(origin.params), model.units)
    anew = SignSteps.start(jnp.where(escaped, BOLD_SHARE * magnitudes, eps * model.units))
    adapted = optax.tree.where(trial.is_step, model.signs.adapted(trial, origin), model.signs)
    signs = optax.tree.where(by_signs, adapted, anew)

    # Only the first step sizes may be too short to move a parameter, if the user says so.
    above_zero = jnp.where(signs.sizes > 0, smallest_normal(model.units.dtype) / eps, 0)
    floor = jnp.where(trial.is_step | ~by_signs, origin.resolution + above_zero, 0)
    floor = jnp.maximum(floor, jnp.where(trial.loss_changed, _SHARE_AFTER_CHANGE * model.units, 0))
    return model._replace(stage=stage.astype(jnp.int32), idle=idle, signs=signs.at_least(floor))


def _is_lost(model: Dense) -> Array:
    """Whether the model is so far off that a new one is learned sooner than it is corrected.

    That happens where curvatures change by many powers of ten on the way, as they do when a scale
    is fitted from a poor start. A large model has too much to learn again. The weights of a network
    are alike, and make good progress on a small share of their steps.
    """
    is_small = model.units.size <= SMALL_PROBLEM
    return is_small & (model.alike == 0) & (model.log_share < _LOST_LOG_SHARE)
