"""What the dense model learns from a trial: curvature, units, and how far to trust itself."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import bounded, largest, norm, ratio, root
from rpropx._accelerated.dense.factor import Change, Step, bfgs_change
from rpropx._accelerated.dense.model import LARGEST, RETREAT, SIGNS, Dense
from rpropx._accelerated.dense.signs import relative_change
from rpropx._accelerated.dense.stages import staged
from rpropx._accelerated.trial import Origin, Trial
from rpropx._core.precision import largest_finite, smallest_normal
from rpropx._core.step_size import longest_step

# Sign steps end when one leaves less than this share of its first slope, and has changed each
# derivative by at least the next share. Until then some coordinate has not shown its scale.
_CURVED, _UNSEEN_CHANGE = 0.75, 0.002
_WILD = 25.0  # An overshoot by this factor says little about the curvature near the accepted point.
# A step that descends by less than this share of the plan has been shortened: by a bound, or by a
# transformation later in a chain. The loss would otherwise seem flatter than it is.
_SHORTENED = 0.7
_STRETCH = 9.0  # of the model, along a step that found no upward curvature

# Self-scaling. If the loss was flatter than modelled, so are the other directions: they grow by a
# power of the same factor. They shrink only while most of them are unexplored, and only if the
# first matrix rests on a guess for each coordinate.
_SELF_SCALING, _EARLY_SHRINKING = 0.85, 0.35
_LEAST_FLATNESS, _MOST_FLATNESS = 0.1, 30.0
# BFGS soon corrects a direction that is too long, but hardly one that is too short. So all grow at
# each step, by at most this share. Fewer coordinates than this are soon revisited, and grow less.
_MOST_INFLATION, _FEW_COORDINATES = 0.02, 20
# Each step learns one direction, so a large model has to forget slowly. It grows by this share, and
# by this power of e in as many steps as it has coordinates.
_LEAST_INFLATION, _INFLATION_PER_SWEEP = 0.004, 3.0
# That makes the model's own step too long, so a running share of it is taken.
_SHARE_DECAY = 0.6
_LOG_SHARE_LIMITS = -10.0, 1.0

_UNIT_IN_STEPS = 4.0  # A unit is at least this many sign steps.
_TOO_SHORT = 1e-3  # Sign steps below this share of a unit, as after a stall, leave the unit alone.
_UNIT_GROWTH = 2.0  # per secant step, until a unit is its parameter's magnitude
_UNIT_DECAY = 0.95  # per move, so that a unit follows a parameter that shrinks
_LEAST_EFFECT = 4e-3  # A weaker derivative, against the largest, gets a shorter first secant step.
# A coordinate that had settled has next to no sign step, but must still follow the others.
_LEAST_SHARE = 0.03  # of the longest sign step, in units
_WAKING_SHARE = 0.03  # of the largest effect on the loss, for a parameter's first step away from 0
# A coordinate is starved if it is negligible to the model, though its derivative changes by less
# than this share. Its unit and its steps then grow.
_STEADY_CHANGE, _FEEDING = 0.4, 1.6

_LARGEST_RADIUS = 1.0  # in units
# Where the slope steepens, steps grow only as far as lets it steepen by this power of e, and at
# least by this factor.
_STEEPENING, _SLOWEST_GROWTH = 1.3, 1.3


class _Pair(NamedTuple):
    """The last step s and the change y of the gradient over it, in the model's units.

    Attributes:
        step: s.
        grad_change: y, scaled so that s·y is the curvature at the accepted end of the step.
        curvature: That s·y.
        made: The share of the proposed step that was made, or 1 if that is nearly all.
        planned: The proposed step, shortened to that share.
        slope_left: The slope at the end of the step, as a share of that at its start.
        usable: Whether it was a step along the model's own direction, on one loss.
        curved: Whether it is usable, and the loss curved upwards along it, but not wildly.
    """

    step: Array
    grad_change: Array
    curvature: Array
    made: Array
    planned: Step
    slope_left: Array
    usable: Array
    curved: Array


def learned(model: Dense, trial: Trial, origin: Origin) -> Dense:
    """`model` after `trial`. A rejected trial teaches as much as an accepted one."""
    pair = _pair(model, trial)
    change, log_share = _secant_change(model, trial, pair)
    found_curvature = trial.accepted & pair.curved & (pair.slope_left < _CURVED)
    found_curvature &= ~jnp.any(trial.free & (relative_change(trial) < _UNSEEN_CHANGE))
    new = staged(model, trial, origin, found_curvature=found_curvature)
    new = _remeasured(new, change, trial, origin, pair)
    return new._replace(
        radius=_radius(model, trial, pair),
        log_share=log_share,
        active=jnp.where(origin.grad != 0, 1, model.active),
        pairs=jnp.where(new.stage == SIGNS, 0, model.pairs + pair.curved.astype(jnp.int32)),
    )


def _pair(model: Dense, trial: Trial) -> _Pair:
    step = bounded(ratio(trial.step, model.units), LARGEST)
    old_grad = model.in_units(trial.old_grad, trial.free)
    grad_change = model.in_units(trial.grad, trial.free) - old_grad
    descent, curvature = -(old_grad @ step), grad_change @ step

    is_own = (model.stage != RETREAT) & jnp.any(model.planned.whitened != 0)
    usable = trial.comparable & is_own & jnp.any(step != 0)
    made = ratio(descent, -(old_grad @ model.planned.plain), otherwise=1)
    made = jnp.where((made > 0) & (made < _SHORTENED), made, 1)
    is_tame = trial.accepted | (curvature <= _WILD * descent)
    return _Pair(
        step=step,
        grad_change=trial.curvature_correction * grad_change,
        curvature=trial.curvature_correction * curvature,
        made=made,
        planned=model.planned.times(made),
        slope_left=1 - ratio(curvature, descent, otherwise=1),
        usable=usable,
        curved=usable & is_tame & (curvature > smallest_normal(step.dtype) ** 0.5),
    )


def _secant_change(model: Dense, trial: Trial, pair: _Pair) -> tuple[Change, Array]:
    """The self-scaled BFGS update of the factor, and the next `log_share`."""
    is_first = model.stage == SIGNS
    whitened_change = jnp.where(pair.curved, pair.grad_change @ model.factor, 0)
    length = norm(pair.planned.whitened)
    flatness = jnp.where(pair.curved, bounded(ratio(length**2, pair.curvature), LARGEST), 1)

    size = model.units.size
    unexplored = jnp.maximum(1 - model.pairs.astype(length.dtype) / size, 0)
    shrinking = jnp.where(model.alike > 0, 0, _EARLY_SHRINKING * unexplored)
    power = jnp.where(flatness > 1, _SELF_SCALING, shrinking)
    scale = _inflation(size) * jnp.clip(flatness, _LEAST_FLATNESS, _MOST_FLATNESS) ** power
    # The first pair sets the scale: the geometric mean of those that fit its s and its y.
    scale = jnp.where(is_first, ratio(length, norm(whitened_change), otherwise=1), scale)
    scale = jnp.where(pair.curved, scale, 1)

    best_share = jnp.clip(jnp.log(ratio(flatness, scale) + 1 / LARGEST), *_LOG_SHARE_LIMITS)
    log_share = _SHARE_DECAY * model.log_share + (1 - _SHARE_DECAY) * best_share
    log_share = jnp.where(is_first, 0, jnp.where(pair.curved, log_share, model.log_share))

    # The rows of held coordinates stay as they are, ready for when those are released.
    planned = pair.planned._replace(plain=jnp.where(trial.free, pair.planned.plain, 0))
    curvature = jnp.where(pair.curved, pair.curvature, length**2 / _STRETCH)
    change = bfgs_change(planned, pair.step, whitened_change, curvature=curvature, scale=scale)
    learns = pair.curved | pair.usable & trial.accepted
    return change._replace(
        rows=jnp.where(is_first | trial.free & (model.active > 0), change.rows, 1),
        products=[(jnp.where(learns, left, 0), right) for left, right in change.products],
    ), log_share


def _inflation(size: int) -> float:
    most = _MOST_INFLATION * min(size / _FEW_COORDINATES, 1) ** 2
    return 1 + min(most, _LEAST_INFLATION + _INFLATION_PER_SWEEP / size)


def _remeasured(model: Dense, change: Change, trial: Trial, origin: Origin, pair: _Pair) -> Dense:
    """`model`, which has its next stage, with its units adapted and `change` made to its factor."""
    by_signs, sizes = model.stage == SIGNS, model.signs.sizes
    dtype, longest = sizes.dtype, longest_step(sizes.dtype)
    progressed = trial.accepted & pair.usable & (model.idle == 0)
    is_steady = relative_change(trial) < _STEADY_CHANGE * pair.made
    starved = progressed & (model.negligible > 0) & is_steady
    old_units = jnp.where(starved, jnp.minimum(_FEEDING * model.units, longest), model.units)
    units = jnp.where(progressed & (trial.step != 0), _UNIT_DECAY, 1) * old_units
    shows_unit = by_signs & (_UNIT_IN_STEPS * sizes > _TOO_SHORT * units)
    units = jnp.where(shows_unit, _UNIT_IN_STEPS * sizes, units)
    magnitudes = jnp.abs(origin.params)
    least = jnp.where(by_signs, _TOO_SHORT * magnitudes, _UNIT_GROWTH * old_units)
    units = jnp.maximum(units, jnp.minimum(least, magnitudes))

    grad = jnp.where(origin.free, jnp.abs(origin.grad), 0)
    effect = jnp.minimum(largest(grad * units), largest_finite(dtype))
    grad_unit = jnp.where(effect >= smallest_normal(dtype), effect, model.grad_unit)

    # A parameter at 0 gets its unit when it first has a derivative.
    woken = (units == 0) & (grad != 0)
    sizes = jnp.where(woken, jnp.minimum(ratio(_WAKING_SHARE * grad_unit, grad), longest), sizes)
    new = model._replace(
        signs=model.signs._replace(sizes=sizes),
        units=jnp.where(woken, _UNIT_IN_STEPS * sizes, units),
        grad_unit=grad_unit,
    )

    # During sign steps the factor is diagonal, such that a Newton step would be about a sign step.
    shares = ratio(sizes, new.units)
    shares = jnp.where(shares > 0, jnp.maximum(shares, _LEAST_SHARE * largest(shares)), 0)
    effects = jnp.abs(new.in_units(origin.grad)) * shares
    effects += _LEAST_EFFECT * largest(jnp.where(origin.free, effects, 0))
    diagonal = jnp.where(by_signs | woken, ratio(shares, root(effects)), 0)
    # Parameters that are alike share one curvature, as their derivatives differ by chance.
    shared = ratio(jnp.mean(diagonal * new.units), new.units)
    diagonal = jnp.where(by_signs & (model.alike > 0), shared, diagonal)
    rows = change.rows * ratio(old_units, new.units) * (root(grad_unit) / root(model.grad_unit))
    change = change._replace(rows=jnp.where(by_signs, 0, rows), diagonal=diagonal)
    return new._replace(factor=change.of(model.factor))


def _radius(model: Dense, trial: Trial, pair: _Pair) -> Array:
    steepening = jnp.log(jnp.maximum(pair.slope_left, 1))
    cautious = jnp.maximum(ratio(_STEEPENING, steepening, trial.trust), _SLOWEST_GROWTH)
    length = largest(model.planned.plain)
    is_own = trial.is_step & (model.stage != RETREAT) & (length > 0)
    radius = jnp.where(is_own, length * jnp.minimum(trial.trust, cautious), model.radius)
    radius = jnp.where(trial.loss_changed, _LARGEST_RADIUS, radius)
    return jnp.clip(radius, smallest_normal(radius.dtype) ** 0.5, _LARGEST_RADIUS)
