"""Rprop's sign rule, applied to the fast iterate's net movement over a window of steps."""

import jax.numpy as jnp
from jax import Array

from rpropx._core.packing import RESTED, STEPPED, Step
from rpropx._core.step_size import Adaptation, compare_signs
from rpropx._minibatch.state import is_running

ADAPTATION = Adaptation(eta_minus=0.75, eta_plus=1.3)
RELATIVE_LIMIT = 0.08  # A step size may be this share of its leaf's root mean square.
_FIRST_LENGTH = 70
_LENGTH_GROWTH = 0.03  # A window is longer than the first by this share of the steps so far.
_SHARING = 0.7  # The whole leaf's evidence has this weight against the coordinate's own.
_STEADY_SPEED = 0.5  # Noise alone does not move a coordinate by this share of a step at every step.
_STEADY_GAIN = 3  # The step size of a coordinate that moved faster grows by this factor.
# A leaf rattles if its net movement over a window is below this share of its longest single steps.
# Noise would take it several times as far. Its steps are then far too long, and shrink faster.
_RATTLE_SHARE, _RATTLE_CUT = 1 / 3, 0.5
# After about this many steps the limit falls as 1/√t. Noise adds the square of each step to the
# squared weights, so steps in a fixed proportion to the weights would let both grow exponentially.
_LIMIT_ONSET = 10_000


def is_over(*, length: Array, count: Array) -> Array:
    """Whether a window of `length` steps ends after `count` steps of the run."""
    return length >= _FIRST_LENGTH + _LENGTH_GROWTH * count


def adapted(
    last: Step, speed: Array, *, peak: Array, scale: Array, length: Array, count: Array
) -> Step:
    """The step after a window.

    Args:
        last: The step during the window.
        speed: The fast iterate's mean descent in it, in units of the step size.
        peak: Each coordinate's largest direction in it.
        scale: The root mean square of the part.
        length: The number of steps in the window.
        count: The number of steps in the run.
    """
    rattles = length**2 * jnp.sum(speed**2) < _RATTLE_SHARE**2 * jnp.sum(peak**2)
    factor = jnp.where(
        jnp.abs(speed) > _STEADY_SPEED, _STEADY_GAIN, _sign_rule(speed, last.grad_sign)
    )
    size = last.size * jnp.where(rattles & (speed != 0), _RATTLE_CUT * factor, factor)

    # Any slow drift makes windows agree, as that of weight decay does. Without a limit it would
    # grow the steps until their noise wrecks the leaf.
    limit = RELATIVE_LIMIT * scale / jnp.sqrt(1 + count / _LIMIT_ONSET)
    # A step size above the limit comes down to it no faster than flips would bring it.
    size = jnp.minimum(size, jnp.maximum(limit, ADAPTATION.eta_minus * last.size))

    kind = jnp.where(is_running(last), jnp.where(speed != 0, STEPPED, RESTED), last.kind)
    return Step(size=size, downward=speed > 0, kind=kind)


def _sign_rule(speed: Array, last_sign: Array) -> Array:
    """The factor for each step size: a geometric mean of its own verdict and its leaf's."""
    signs = compare_signs(speed, last_sign)
    own = jnp.log(ADAPTATION(jnp.ones_like(speed), grow=signs.agree, shrink=signs.flip))
    return jnp.exp(own + jnp.where(speed != 0, _SHARING * (own.mean() - own), 0))
