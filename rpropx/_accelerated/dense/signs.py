"""Sign steps, with which a dense model opens, and starts over after a stall.

They find each coordinate's own scale. Nothing here compares two coordinates, except by what they do
to the loss, so the units of the parameters drop out. The one exception is `are_alike`.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import bounded, largest, ratio
from rpropx._accelerated.trial import Origin, Trial
from rpropx._core.step_size import compare_signs, longest_step

# A parameter may matter on a far finer scale than its magnitude, as a year, a frequency or the
# place of a peak does. Then a bold step leaps to another valley, unnoticed among the gains of the
# others. So the first one is only this share of a bold one, unless the parameters are alike.
_CAUTION = 0.003
BOLD_SHARE = 0.17  # of a parameter's magnitude
_ZERO_SHARE = 0.3  # of the loss, or of what another parameter does to it

_ETA_MINUS, _ETA_PLUS = 0.5, 1.2  # as in Rprop
# A step size may grow faster than by η⁺: as far as would change its derivative by this share.
_WANTED_CHANGE = 0.45
# A derivative can be steady by chance, so growth has a ceiling. That is multiplied by the
# acceleration for as long as growth reaches it, and otherwise falls back.
_ACCELERATION, _FIRST_CEILING, _LOW_CEILING, _HIGHEST_CEILING = 3.0, 30.0, 3.0, 1e3
_NO_GROWTH = 1.0  # the ceiling of a step that is barred after an overshoot
# On the way out of a plateau a derivative grows exponentially. Steps that let it grow by more than
# this power of e would leap across the slope, onto the plateau beyond.
_STEEPENING = 4.0
_INNOCENT_CHANGE = 0.3  # A derivative that changed by less did not cause an overshoot.
_GUESS_POWER = 3.0  # The step size of a parameter at 0 can be wrong by any factor: it shrinks fast.
# Its derivative may even have been all rounding, as that of an intercept is on centred data. Such a
# wild guess does this many times more to the loss than all steps were meant to. It is no reason to
# shorten the steps that did less than the next share as much.
_WILD_GUESS, _BYSTANDER_SHARE = 100.0, 1e-3

# Among many parameters that start at random, some are small by chance. Their start shows nothing
# about their units, and a model would take about as many steps as parameters to unlearn it.
_MANY = 20
_SMALL_PARAM, _MOST_SMALL_PARAMS = 0.1, 0.2  # of the mean magnitude, and their share
_SMALL_DERIVATIVE, _MOST_SMALL_DERIVATIVES = 0.003, 0.6  # of the largest, and their share


def are_alike(origin: Origin) -> Array:
    """Whether there are many parameters, whose sizes and derivatives suggest one common unit."""
    magnitudes, slopes = jnp.abs(origin.params), jnp.abs(origin.grad)
    if magnitudes.size < _MANY:
        return jnp.zeros((), bool)
    is_small = (magnitudes > 0) & (magnitudes < _SMALL_PARAM * magnitudes.mean())
    is_weak = slopes <= _SMALL_DERIVATIVE * largest(slopes)
    return (is_small.mean() <= _MOST_SMALL_PARAMS) & (is_weak.mean() <= _MOST_SMALL_DERIVATIVES)


def first_step_sizes(origin: Origin, alike: Array) -> Array:
    """A share of each parameter's magnitude, or of their mean if they are `alike`.

    A parameter at 0 has none, and gets a step that does about as much to the loss as the others. If
    its derivative is 0 too, so is its step size, for the time being.
    """
    magnitudes, slopes = jnp.abs(origin.params), jnp.abs(origin.grad)
    effect, loss = largest(slopes * magnitudes), origin.loss_size
    both_known = (effect > 0) & (loss > 0)
    effect = jnp.where(both_known, jnp.minimum(effect, loss), jnp.maximum(effect, loss))

    magnitudes = jnp.where(alike, magnitudes.mean(), magnitudes)
    slopes = jnp.where(alike, slopes.sum(), slopes)
    guess = ratio(_ZERO_SHARE * jnp.where(effect > 0, effect, 1), slopes)
    sizes = jnp.where(magnitudes != 0, BOLD_SHARE * magnitudes, guess)
    return bounded(jnp.where(alike, sizes, _CAUTION * sizes), longest_step(sizes.dtype))


def relative_change(trial: Trial) -> Array:
    """By what share each derivative changed along the step."""
    return ratio(jnp.abs(trial.grad - trial.old_grad), jnp.abs(trial.old_grad), otherwise=1)


class SignSteps(NamedTuple):
    """Each coordinate's step size Δ, and the largest factor by which that may next grow."""

    sizes: Array
    ceilings: Array

    @classmethod
    def start(cls, sizes: Array) -> Self:
        return cls(sizes, ceilings=jnp.full_like(sizes, _FIRST_CEILING))

    def adapted(self, trial: Trial, origin: Origin) -> Self:
        """Rprop's sign rule, with faster growth where a derivative hardly changed."""
        change = relative_change(trial)
        ceilings = jnp.maximum(self.ceilings, _LOW_CEILING)
        at_ceiling = change * ceilings <= _WANTED_CHANGE
        wanted = jnp.maximum(ratio(_WANTED_CHANGE, change), _ETA_PLUS)
        growth = jnp.where(at_ceiling, ceilings, wanted)
        growth = jnp.clip(ratio(_STEEPENING, jnp.log1p(change), growth), _ETA_MINUS, growth)
        signs = compare_signs(trial.old_grad, trial.grad)
        if_accepted = jnp.where(signs.flip, _ETA_MINUS, jnp.where(signs.agree, growth, 1))

        # A rejection shrinks the steps of those coordinates that may have caused it.
        overshot = trial.finite & (trial.slope > 0)
        is_innocent = change < _INNOCENT_CHANGE
        if_rejected = jnp.where(
            overshot & is_innocent,
            jnp.where(at_ceiling, growth, jnp.sqrt(trial.trust)),
            jnp.where(origin.params == 0, trial.trust**_GUESS_POWER, trial.trust),
        )
        if_rejected = jnp.where(_are_bystanders(trial, origin), 1, if_rejected)
        # One that may have caused an overshoot keeps shrinking until a step is accepted. Otherwise
        # many coordinates can take turns at running into their walls, and no step ever is.
        is_barred = ~trial.accepted & ((self.ceilings == _NO_GROWTH) | overshot & ~is_innocent)
        if_rejected = jnp.where(is_barred & (if_rejected > 1), jnp.sqrt(trial.trust), if_rejected)

        factors = jnp.where(trial.free, jnp.where(trial.accepted, if_accepted, if_rejected), 1)
        higher = jnp.minimum(_ACCELERATION * ceilings, _HIGHEST_CEILING)
        ceilings = jnp.where(at_ceiling & (factors > 1), higher, _LOW_CEILING)
        ceilings = jnp.where(is_barred, _NO_GROWTH, ceilings)
        return self._replace(sizes=self.sizes * factors, ceilings=ceilings)

    def at_least(self, floor: Array) -> Self:
        """The steps within their limits. One on the `floor` causes no overshoot, and may grow."""
        unbarred = jnp.maximum(self.ceilings, _LOW_CEILING)
        return self._replace(
            sizes=jnp.clip(self.sizes, floor, longest_step(floor.dtype)),
            ceilings=jnp.where(self.sizes <= floor, unbarred, self.ceilings),
        )


def _are_bystanders(trial: Trial, origin: Origin) -> Array:
    """Which coordinates did next to nothing to the loss, beside a wild guess for one at 0."""
    effects = jnp.abs((trial.grad - trial.old_grad) * trial.step)
    of_guesses = largest(jnp.where(origin.params == 0, effects, 0))
    is_wild = of_guesses > _WILD_GUESS * jnp.abs(trial.old_slope)
    return is_wild & (effects < _BYSTANDER_SHARE * of_guesses)
