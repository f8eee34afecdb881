"""When the accepted point is evaluated again, to find out whether the loss has changed.

A rejection may only mean that what is remembered of the accepted point is out of date. Accepting
the trial on that suspicion could give up a lower point. Instead the accepted point is *rechecked*:
the next update goes back there, and takes no step. If the loss has changed, a second recheck tells
whether it keeps changing, and measures that *drift*.
"""

import jax.numpy as jnp
from jax import Array

# A recheck follows this many rejections in a row, or fewer if the slopes do not explain them.
_RECHECK_EVERY, _RECHECK_UNEXPLAINED_EVERY = 5, 2
# The way back from a far trial is rounded, and may miss the accepted point. A second try lands on
# it, unless something outside moves the parameters. A third makes up for what `followers` can
# measure of that, and then the point where it lands has to do.
RETURNS = 3
# A drift is measured anew after this many calls. That is soon enough to keep the value doubted.
_DRIFT_CALLS = 12
_DRIFT_CALLS_WITHOUT_VALUE = 40  # Nothing else would show that a drift has begun.
# If a recheck after two jumps down finds the same loss, they were false alarms: the gradient
# understates the slope, as a clipped one does. The count of jumps then stays at this number.
FALSE_ALARMS = 3


def next_jumps(
    jumps: Array, *, jumped: Array, counts: Array, rechecked: Array, changed: Array
) -> Array:
    """The number of steps in a row whose loss has jumped, up to 2, or else `FALSE_ALARMS`.

    A jump upwards is no step that `counts`, because any cliff gives one at each try.
    """
    counted = jnp.where(jumped, jnp.minimum(jumps + 1, 2), 0)
    jumps = jnp.where(counts & (jumps < FALSE_ALARMS), counted, jumps)
    return jnp.where(changed, 0, jnp.where(rechecked & (jumps == 2), FALSE_ALARMS, jumps))


def next_drift_clock(
    clock: Array,
    *,
    accepted: Array,
    rechecked: Array,
    asks_again: Array,
    is_doubted: Array,
    has_value: bool,
) -> Array:
    """The number of calls until a recheck measures the drift, or 0 if none is planned.

    A doubted value may drift, so it gets a recheck from time to time. Only two evaluations in a row
    measure a drift, so that recheck follows an accepted step.
    """
    ticks = (clock > 2) | (clock == 2) & accepted
    clock = jnp.where(rechecked, asks_again.astype(jnp.int32), clock - ticks.astype(jnp.int32))
    clock = jnp.where((clock == 0) & is_doubted, _DRIFT_CALLS, clock)
    return clock if has_value else jnp.where(clock == 0, _DRIFT_CALLS_WITHOUT_VALUE, clock)


def is_due(rejections: Array, *, unexplained: Array) -> Array:
    """Whether so many `rejections` in a row call for a recheck."""
    is_early = unexplained & (rejections % _RECHECK_UNEXPLAINED_EVERY == 0)
    return is_early | (rejections % _RECHECK_EVERY == 0)
