"""Probing one direction, until it shows its curvature or proves to have none.

A probe that is too short is lost in the noise, and one that is too long leaves the region where
the loss is quadratic. One that climbs the wall of a valley is steered back to the floor.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either
from rpropx._minimize.check import faces, model
from rpropx._minimize.check.model import Secant
from rpropx._minimize.check.noise import with_irregularity
from rpropx._minimize.check.state import Check, Line, Sample, Site, Stage, nonzero

# A line gets so many probes, but fewer if none of them finds the floor.
_MOST_TRIES, _MOST_STEERS = 20, 8
# A curvature counts within these multiples of the rise that a probe aims for. A probe that fits a
# parabola may have gone farther.
_LEAST_RISE, _MOST_RISE, _MOST_PARABOLIC_RISE = 1 / 16, 16, 1024
# A cubic misses its parabola by a sixth of its curvature, and a quartic by a quarter.
_PARABOLA_SLACK = 1 / 16
# A probe is off the floor if the wall gives more than this share of its curvature. In a curved
# valley the share is a half.
_WALL_SHARE = 1 / 8
# A first probe that is this many times too far up the wall has left the model's region.
_WILD_WALL = 1e6
# Steering leaves about a hundredth of the error, and a longer probe magnifies what is left.
_MOST_GROWTH = 256
_SHRINK_AFTER_FAILURE = 1 / 16
# In a convex loss, a probe that rises by the aim pulls on a coordinate by about one of its units.
_STRONG_PULL = 1024
# A direction is level if the loss stays so for this multiple of the parameters' size.
_FULL_EXTENT = 4
# It is followed farther while the gradients at both ends agree on a slope, to within this share.
_SLOPING_EXTENT, _STEADY_SLACK = 4096, 1 / 4
# Out there, the change of the loss has to fit the slopes to within this share, or else a curvature
# has to be this many times the noise for each multiple of the parameters' size.
_FAR_SLACK, _FAR_RISE = 1 / 64, 16
# A level floor that curves cannot be followed so far. Then so many times sqrt(eps) are enough.
_CURVED_EXTENT = 16
# A direction that is so many times softer than its coordinates, and in which only terms of higher
# order raise the loss, follows a floor that curves away.
_SOFT = 1e4
# Such a floor may go on far beyond the probe, so over that it may fall by only this share of noise.
_FLOOR_SLOPE = 1 / 8
# The probes for a dip begin at the mirror image, and then change sides as they shrink.
_DIP_PROBES, _DIP_SHRINK = 4, 1 / 2
# A bound has cut a probe if it took off more than this share.
_CUT_SHARE = 1 / 1024


def start(site: Site, check: Check, direction: Array, length: Array) -> Check:
    """Begin a line along `direction`, or against it if that is downhill."""
    direction = jnp.where((check.model.residual * direction).sum() > 0, -direction, direction)
    length = jnp.minimum(length, 1 / nonzero(jnp.abs(direction / site.far).max()))
    if site.has_bounds:
        # A random direction has no downhill worth the name, and takes the side with more room.
        is_cramped = faces.room(site, direction).min() < faces.room(site, -direction).min()
        direction = jnp.where((check.decoys > 0) & is_cramped, -direction, direction)
    zero, no = jnp.zeros_like(length), jnp.zeros((), bool)
    line = Line(
        direction=direction,
        length=length,
        too_short=zero,
        too_long=zero + jnp.inf,
        level_extent=zero,
        wall=zero + jnp.inf,
        is_confined=no | site.is_small,
        met_non_finite=no,
        is_floor=no,
    )
    line = _confined(site, line)
    return check.entering(Stage.LINE, line=line, probe=line.length * direction)


class _Reading(NamedTuple):
    """What one probe shows.

    Attributes:
        rise: The curvature along it, or more if the values show a hill on the way.
        extent: Its length, relative to the size of the parameters.
        is_parabola: Whether the change of the loss fits the two slopes.
        is_measured: Whether the curvature can go into the model.
        too_long, too_short: Whether it cannot, because of the length.
        on_wall: Whether it cannot, because the probe is off the floor of a valley.
        is_cut: Whether a face has bent the probe.
        fell: Whether the loss is lower there, beyond its noise.
        is_far: Whether a loss that is level up to there counts as level.
    """

    rise: Array
    extent: Array
    is_parabola: Array
    is_measured: Array
    too_long: Array
    too_short: Array
    on_wall: Array
    is_cut: Array
    fell: Array
    is_far: Array


def absorb(site: Site, check: Check, sample: Sample) -> Check:
    """Learn from one probe. Then try the line again, or end it."""
    secant = model.new_secant(check.model, sample)
    reading = _read(site, check, sample, secant)
    line = _next_try(site, check, sample, secant, reading)

    is_blocked = reading.too_short & _is_at_face(site, check.line) & ~reading.is_far
    stopped_falling = check.signs.fell & (sample.change > check.lowest_change)
    ends = reading.too_short & (reading.is_far | is_blocked | stopped_falling)
    ends |= _is_lost(check, secant, reading) & _is_level_enough(site, line)
    ends |= check.tries + 1 >= jnp.where(
        reading.on_wall & (line.too_short == 0), _MOST_STEERS, _MOST_TRIES
    )

    check = check.noting(fell=reading.fell)
    again = check._replace(line=line, probe=line.length * line.direction, tries=check.tries + 1)
    unmeasured = either(ends, _without_curvature(site, again, sample, reading, is_blocked), again)
    if site.has_bounds:
        # A floor that was level all the way to the face hides nothing behind it. If it counted as
        # blocked, the coordinates that the data do not identify would block one another in turn.
        is_held = is_blocked & ~check.signs.fell & ~_is_floor(site, again, sample, secant)
        unmeasured = either(is_held, faces.blocked(site, check, check.line.direction), unmeasured)
    measured = _with_curvature(site, check, sample, reading.is_parabola)
    # The curvature along a level floor is only what steering has left, and would mislead the model.
    is_level = measured.line.is_floor & jnp.isfinite(measured.doubt)
    measured = measured._replace(signs=measured.signs.adding(level=is_level))
    check = either(reading.is_measured, measured, unmeasured)
    extends = reading.is_measured & ~is_level
    return check._replace(model=model.extended(check.model, secant, where=extends))


def _read(site: Site, check: Check, sample: Sample, secant: Secant) -> _Reading:
    aim, level, units = check.noise.rise, check.noise.level, _units(site, check)
    extent = _size(check.probe, units) / jnp.maximum(_size(site.scale, units), 1)
    rise = jnp.maximum(secant.curvature, 2 * (sample.change - sample.first_slope) - secant.wall)
    # The noise of a sum of squares grows with the root of its height.
    blur = level + jnp.sqrt(level) * jnp.sqrt(jnp.abs(secant.curvature)) / 2
    is_parabola = sample.misfit <= _PARABOLA_SLACK * secant.curvature + blur

    is_cut = _is_cut(site, check.probe, units)
    on_wall = secant.wall > _WALL_SHARE * jnp.maximum(secant.curvature, _LEAST_RISE * aim)
    # Steering cannot help against a face, so there the curvature need only stand out.
    on_wall &= ~(is_cut & (secant.curvature > _WALL_SHARE * secant.wall))
    most = jnp.where(is_parabola, _MOST_PARABOLIC_RISE * aim, _MOST_RISE * aim)
    failed = ~sample.is_usable | ~jnp.isfinite(rise)
    too_long = failed | ~on_wall & (rise > most)
    # A face may stop a random direction short of the aim. A curvature above the noise then has to
    # do, since the search must go on to the softer directions.
    is_stopped = _is_at_face(site, check.line) & (check.decoys > 0)
    least = jnp.where(is_stopped, level, _LEAST_RISE * aim)
    is_measured = ~too_long & ~on_wall & (secant.curvature >= least)
    # Taking the known directions out of a quadratic only lowers its curvature. If that has raised
    # it, the probe has left the model's region.
    is_measured &= secant.curvature <= 2 * (sample.last_slope - sample.first_slope)
    # The noise grows with the parameters, and so with the extent. Far out on a level floor it can
    # look like a curvature or a slope, but then the values do not bear the gradients out.
    is_exact = sample.misfit <= level + _FAR_SLACK * jnp.abs(sample.first_slope)
    is_measured &= is_exact | (secant.curvature >= _FAR_RISE * level * extent)
    # A curvature that is of higher order cannot balance a strong pull on other coordinates. This is
    # a saddle, as of x⁴ + xy + y², and the direction is left for the random ones to come.
    pull = _size(jnp.where(check.is_explored, 0, secant.grad_change) * units, aim)
    is_deferred = is_measured & ~is_parabola & (pull > _STRONG_PULL)
    # So is a coordinate that curves only beyond the parameters' size, as where two components of a
    # model coincide. As a pivot it would swamp every later direction, and make each look level.
    is_deferred |= is_measured & (extent > 1) & (check.decoys == 0) & site.is_small
    is_measured &= ~is_deferred

    slack = -_STEADY_SLACK * sample.first_slope
    is_sloping = jnp.abs(sample.last_slope - sample.first_slope) < slack
    is_steady = is_sloping & is_exact & (jnp.abs(sample.change - sample.first_slope) < slack)
    # A loss that does not respond at all gives no hint of its units.
    is_blind = (secant.curvature == 0) & (sample.first_slope == 0) & (sample.change == 0)
    is_blind_and_far = is_blind & (_size(check.probe, site.far) >= 1 / 2)
    extent = jnp.where(is_blind_and_far | is_deferred, _FULL_EXTENT, extent)
    return _Reading(
        rise=jnp.where(failed, jnp.inf, rise),
        extent=extent,
        is_parabola=is_parabola,
        is_measured=is_measured,
        too_long=too_long,
        too_short=~too_long & ~on_wall & ~is_measured,
        on_wall=on_wall & ~too_long,
        is_cut=is_cut,
        fell=sample.change < -2 * level * jnp.where(is_steady, 1, 1 + extent),
        is_far=extent >= jnp.where(is_sloping, _SLOPING_EXTENT, _FULL_EXTENT),
    )


def _next_try(site: Site, check: Check, sample: Sample, secant: Secant, reading: _Reading) -> Line:
    line, aim = check.line, check.noise.rise
    is_lost = _is_lost(check, secant, reading)
    steers = reading.on_wall & ~reading.is_cut & ~is_lost
    # A probe that is only a little way up the wall can be steered and lengthened at once.
    keeps_length = reading.on_wall & ~is_lost & (reading.is_cut | (secant.wall >= aim))
    keeps_direction = reading.too_long | reading.is_cut | is_lost | (secant.wall == 0)
    line = line._replace(
        too_short=jnp.where(reading.too_short, line.length, line.too_short),
        too_long=jnp.where(reading.too_long, line.length, line.too_long),
        level_extent=jnp.maximum(
            line.level_extent, jnp.where(reading.too_short, reading.extent, 0)
        ),
        wall=jnp.where(steers & keeps_length, secant.wall, jnp.inf),
        is_confined=line.is_confined | reading.is_cut & ~reading.too_long,
        met_non_finite=line.met_non_finite | ~sample.is_usable,
    )
    length = _next_length(line, jnp.maximum(reading.rise, secant.wall), aim, reading.extent)
    line = line._replace(
        # Steering starts from the rounded step, because that is whose wall was measured.
        direction=jnp.where(keeps_direction, line.direction, secant.step / nonzero(line.length)),
        length=jnp.where(keeps_length, line.length, length),
    )
    return _confined(site, line)


def _is_lost(check: Check, secant: Secant, reading: _Reading) -> Array:
    """Whether the probe is so far up the wall that the model cannot steer it back."""
    is_wild = (check.line.too_short == 0) & (secant.wall > _WILD_WALL * check.noise.rise)
    return reading.on_wall & ~reading.is_cut & (is_wild | (secant.wall >= check.line.wall))


def _is_level_enough(site: Site, line: Line) -> Array:
    return line.level_extent >= jnp.minimum(_CURVED_EXTENT * jnp.sqrt(site.eps.min()), 1)


def _is_floor(site: Site, check: Check, sample: Sample, secant: Secant) -> Array:
    """Whether a probe has gone some way, and has found neither a curvature nor a slope."""
    is_straight = jnp.abs(secant.curvature) < check.noise.level
    has_no_slope = _slope_left(check, sample) < _FLOOR_SLOPE * check.noise.level
    return _is_level_enough(site, check.line) & is_straight & has_no_slope


def _slope_left(check: Check, sample: Sample) -> Array:
    """The size of the slope along a probe that the known directions leave over."""
    return jnp.abs((check.model.residual * sample.step).sum())


def absorb_dip(site: Site, check: Check, sample: Sample) -> Check:
    """Look for a dip along a line that is no parabola, as x³ and x⁴ - x² have beside 0."""
    check = check.noting(fell=sample.change < -2 * check.noise.level)
    again = check._replace(probe=-_DIP_SHRINK * check.probe, tries=check.tries + 1)
    is_over = check.is_candidate | (again.tries >= _DIP_PROBES)
    return either(is_over, check.entering(Stage.CHOOSE), again)


def _units(site: Site, check: Check) -> Array:
    """The units of `Noise`, but from the model where it knows a coordinate's own curvature."""
    if not site.is_small:
        return check.noise.units(site)
    known = (check.model.grad_changes**2).sum(axis=0)
    stiffness = jnp.where(check.is_explored & (known > 0), known, check.noise.stiffness)
    return check.noise._replace(stiffness=stiffness).units(site)


def _doubt(
    site: Site, check: Check, sample: Sample, *, is_doubtful: Array, is_floor: Array
) -> Array:
    """`check.doubt`, raised to the slope that is left along a probe."""
    slope = _slope_left(check, sample)
    # An exact fit has nowhere left to fall, and what seems a slope there is the model's error.
    may_fall = is_floor & (jnp.abs(site.value) > check.noise.level)
    slope = jnp.where(may_fall & (slope > _FLOOR_SLOPE * check.noise.level), jnp.inf, slope)
    return jnp.maximum(check.doubt, jnp.where(is_doubtful, slope, 0))


def _size(vector: Array, units: Array) -> Array:
    return jnp.abs(vector / nonzero(units)).max()


def _confined(site: Site, line: Line) -> Line:
    if not site.has_bounds:
        return line
    room = jnp.where(line.is_confined, faces.room(site, line.direction).min(), jnp.inf)
    return line._replace(length=jnp.minimum(line.length, room))


def _is_at_face(site: Site, line: Line) -> Array:
    if not site.has_bounds:
        return jnp.zeros((), bool)
    room = faces.room(site, line.direction).min()
    return line.is_confined & (line.length >= (1 - _CUT_SHARE) * room)


def _is_cut(site: Site, probe: Array, units: Array) -> Array:
    if site.is_small or not site.has_bounds:
        return jnp.zeros((), bool)
    beyond = probe - jnp.clip(probe, site.lower - site.x, site.upper - site.x)
    return _size(beyond, units) > _CUT_SHARE * _size(probe, units)


def _next_length(line: Line, rise: Array, aim: Array, extent: Array) -> Array:
    """The length at which a parabola rises by `aim`, or else the middle of the bracket."""
    factor = jnp.sqrt(aim) / jnp.sqrt(nonzero(rise))
    factor = jnp.minimum(
        factor, jnp.clip(_FULL_EXTENT / nonzero(extent), _FULL_EXTENT, _MOST_GROWTH)
    )
    factor = jnp.where(rise < jnp.inf, factor, _SHRINK_AFTER_FAILURE)
    length = factor * line.length
    is_bracketed = (line.too_short > 0) & (line.too_long < jnp.inf)
    middle = jnp.sqrt(line.too_short) * jnp.sqrt(jnp.where(is_bracketed, line.too_long, 0))
    # A parabola's guess that has missed on both sides would close the bracket only slowly.
    return jnp.where(is_bracketed, middle, length)


def _with_curvature(site: Site, check: Check, sample: Sample, is_parabola: Array) -> Check:
    influence = jnp.abs(sample.grad_change) * jnp.maximum(site.far, jnp.abs(sample.step))
    # The next line starts at the length that would have suited this one.
    curvature = nonzero(sample.last_slope - sample.first_slope)
    length = check.line.length * jnp.sqrt(check.noise.rise) / jnp.sqrt(curvature)
    is_floor = ~is_parabola & (((check.probe / check.noise.units(site)) ** 2).sum() > _SOFT)
    return check.entering(
        jnp.where(is_parabola, int(Stage.CHOOSE), int(Stage.DIP)),
        probe=-check.probe,
        line=check.line._replace(length=length, is_floor=is_floor),
        noise=with_irregularity(check.noise, sample.unexplained),
        doubt=_doubt(site, check, sample, is_doubtful=~is_parabola, is_floor=is_floor),
        influence=jnp.maximum(check.influence, influence),
    )


def _without_curvature(
    site: Site, check: Check, sample: Sample, reading: _Reading, is_blocked: Array
) -> Check:
    line = check.line
    # A floor that curves too sharply to be followed is level if it starts without a slope.
    is_near = sample.last_slope < _MOST_PARABOLIC_RISE * check.noise.rise
    is_curved = reading.on_wall & is_near & ~_is_level_enough(site, line)
    is_level = (_is_level_enough(site, line) | is_blocked | is_curved) & ~check.signs.fell
    signs = check.signs.adding(
        level=is_level & ~is_blocked, rough=~is_level, non_finite=~is_level & line.met_non_finite
    )
    return check.entering(
        Stage.CHOOSE,
        signs=signs,
        line=line._replace(is_floor=is_level),
        doubt=_doubt(site, check, sample, is_doubtful=is_curved, is_floor=is_curved),
    )
