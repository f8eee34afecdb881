"""The last probes of a check: the model's minimum, and points on the way there."""

import jax.numpy as jnp

from rpropx._core.branches import either
from rpropx._minimize.check import faces
from rpropx._minimize.check.noise import with_irregularity
from rpropx._minimize.check.state import Check, Sample, Site, Stage

_MOST_TRIES = 8
_SHORTENING = 1 / 4
# The gradient confirms the model if no more than this share of the slope is left at its minimum.
# The loss then contradicts it if it shows no more than this share of the predicted fall.
_SMALL_SHARE = 1 / 4


def start(site: Site, check: Check) -> Check:
    # A parameter that the loss does not use stays where the user put it.
    probe = jnp.where(check.influence == 0, 0, check.model.newton_step)
    return check.entering(
        jnp.where(check.model.gain > 0, int(Stage.NEWTON), int(Stage.DONE)), probe=probe
    )


def absorb(site: Site, check: Check, sample: Sample) -> Check:
    """Learn from one probe. Then try a shorter step, or end the check."""
    # The gradient of an adaptive solver ignores how its steps follow the parameters. So it vanishes
    # a little way from where the loss is lowest, and their disagreement is noise.
    is_confirmed = jnp.abs(sample.last_slope) < -_SMALL_SHARE * sample.first_slope
    is_contradicted = sample.change > -_SMALL_SHARE * check.model.gain
    disagree = (check.tries == 0) & is_confirmed & is_contradicted
    noise = with_irregularity(check.noise, jnp.where(disagree, sample.misfit, 0))
    had_promised = check.promises_a_fall
    check = check._replace(noise=noise)
    # Conjugate gradients stop early for a promised fall. If that was noise, they have to go on.
    resumes = had_promised & ~check.promises_a_fall & (not site.is_small)

    fell = sample.change < jnp.where(check.promises_a_fall, -noise.level, -4 * noise.level)
    check = check.noting(fell=fell)._replace(is_candidate=sample.is_usable, tries=check.tries + 1)
    is_over = fell | ~check.promises_a_fall | (check.tries >= _MOST_TRIES)
    failed = is_over & check.promises_a_fall & ~sample.is_usable
    check = check._replace(signs=check.signs.adding(non_finite=failed))

    shorter = check._replace(probe=_SHORTENING * check.probe)
    then = jnp.where(resumes & ~fell, int(Stage.CHOOSE), int(Stage.DONE))
    ended = either(is_over, check.entering(then), shorter)
    if not site.has_bounds:
        return ended
    # A step that a face has bent goes next as far as it can go straight. If the loss does not fall
    # on the way, that face blocks it.
    room = faces.room(site, check.model.newton_step).min()
    is_bent = ~is_over & (room < 1)
    straight = check._replace(probe=jnp.minimum(room, 1) * check.model.newton_step)
    is_level = sample.is_usable & (sample.change < 2 * noise.level) & ~check.signs.rough
    after_straight = either(is_level, faces.blocked(site, check, check.model.newton_step), ended)
    bent = either(check.tries == 1, straight, either(check.tries == 2, after_straight, ended))
    return either(is_bent, bent, ended)
