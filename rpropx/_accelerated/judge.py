"""Whether a trial is accepted, from its loss and from the slopes at both ends of its step.

The loss decides, unless it is missing, doubted, or tied within its noise. Then the trapezoid
rule decides: the loss changed by the mean of the two slopes.

A rejection may only mean that the loss has changed, so that what is remembered of the accepted
point is out of date. Accepting the trial on that suspicion could give up a lower point. Instead the
accepted point is *rechecked*: the next update goes back there, and takes no step. If the loss has
changed, a second recheck tells whether it keeps changing, and measures that *drift*.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated.arithmetic import ratio
from rpropx._accelerated.noise import Noise
from rpropx._core.doubt import is_doubted, no_doubt, reviewed
from rpropx._core.loss import no_value_yet, read_value
from rpropx._core.precision import cast, clip_to_finite

_ROUNDING_IN_EPS = 2  # Losses that differ by less are tied.
_RESOLVED_IN_ROUNDINGS = 1000  # A change of the loss this large has three digits to learn from.
_TIED_IN_NOISES, _RESOLVED_IN_NOISES = 3.0, 30.0  # These are the like for measured noise.
_REPEATABLE_IN_EPS = 16  # Sums on a GPU may differ from call to call, but by less than this.
_AGREEMENT = 0.1  # the share by which a change of the loss may lie outside of its two slopes
_JUMP_IN_SLOPES = 100  # A loss that changes this much more than its slopes explain has jumped.
# A recheck follows this many rejections in a row, or fewer if the slopes do not explain them.
_RECHECK_EVERY, _RECHECK_UNEXPLAINED_EVERY = 5, 2
# The way back from a far trial is rounded, and may miss the accepted point. A second try lands on
# it, unless something outside moves the parameters. Then the point where it lands has to do.
_RETURNS = 2
# A drift is measured anew after this many calls. That is soon enough to keep the value doubted.
_DRIFT_CALLS = 12
_DRIFT_CALLS_WITHOUT_VALUE = 40  # Nothing else would show that a drift has begun.


class Record(NamedTuple):
    """What the judge remembers.

    Attributes:
        accepted_value: The loss at the accepted point.
        evaluations: The number of finite evaluations so far.
        rejections: The number of trials rejected since the last accepted one.
        returns: The number of updates in a row that only went back to the accepted point.
        doubt: How far `value` is doubted.
        noise: Its rounding errors, where those are more than its last digit.
        drift_clock: The number of calls until a recheck measures the drift, or 0 for none.
        drifting: 1 if the last recheck measured one.
    """

    accepted_value: Array
    evaluations: Array
    rejections: Array
    returns: Array
    doubt: Array
    noise: Noise
    drift_clock: Array
    drifting: Array

    @classmethod
    def start(cls) -> "Record":
        """The first call counts as the last return, and so accepts any finite point."""
        return cls(
            accepted_value=no_value_yet(),
            evaluations=jnp.zeros((), jnp.int32),
            rejections=jnp.zeros((), jnp.int32),
            returns=jnp.full((), _RETURNS, jnp.int32),
            doubt=no_doubt(),
            noise=Noise.none(),
            drift_clock=jnp.zeros((), jnp.int32),
            drifting=jnp.zeros((), jnp.int32),
        )


class Verdict(NamedTuple):
    """The fields of the same names in `Trial` and `Origin`, and the next `Record`.

    If it `measures_drift`, the gradient has changed by one call's drift since the last call.
    """

    is_step: Array
    finite: Array
    accepted: Array
    comparable: Array
    loss_changed: Array
    rise: Array
    loss_size: Array
    measures_drift: Array
    record: Record


class _Evidence(NamedTuple):
    """What `value` says of a trial. Without a `value` it says nothing.

    Attributes:
        value: The loss, made finite.
        failed: Whether it was NaN or +inf.
        rise: How far it is above the accepted loss.
        share: The size of that, as a share of the larger of the two losses.
        rose: Whether that is more than rounding.
        fell: Likewise downwards.
        jumped: Whether it changed far more than the slopes explain.
        resolved: Whether `rise` is exact enough to learn from.
    """

    value: Array
    failed: Array
    rise: Array
    share: Array
    rose: Array
    fell: Array
    jumped: Array
    resolved: Array


def judge(
    record: Record,
    value: Any,
    *,
    old_slope: Array,
    slope: Array,
    least_gain: Any,
    failed: Array,
    at_origin: Array,
    grad_change: Array,
) -> Verdict:
    """Judge the current point.

    Args:
        record: What is remembered.
        value: The user's loss, or `None`.
        old_slope: The slope along the step at its start.
        slope: The slope at its end.
        least_gain: The share of the loss that the step has to gain, unless it ends on a steeper
            slope. It is mostly 0.
        failed: Whether the gradient holds a NaN.
        at_origin: Whether the point is the accepted one, to rounding.
        grad_change: By what share its gradient is another. That counts only without a `value`.
    """
    slopes, trapezoid = jnp.abs(old_slope) + jnp.abs(slope), old_slope / 2 + slope / 2
    loss = _evidence(value, record.accepted_value, slopes)
    finite, is_step = ~loss.failed & ~failed, record.returns == 0
    believed = ~is_doubted(record.doubt) & (value is not None)
    noise = _narrowed(record.noise.size, slope.dtype)

    # 1. Accept a step that did not raise the loss, and a recheck that found its way back.
    decides = believed & (loss.rose | loss.fell) & (jnp.abs(loss.rise) > _TIED_IN_NOISES * noise)
    no_worse = jnp.where(decides, loss.fell, trapezoid <= 0)
    rechecked = ~is_step & finite & (at_origin | (record.returns >= _RETURNS))
    is_enough = (least_gain == 0) | (_narrowed(loss.share, slope.dtype) > least_gain)
    is_enough |= jnp.abs(slope) > jnp.abs(old_slope)
    accepted = jnp.where(is_step, finite & no_worse & is_enough, rechecked)

    # 2. Find out whether the loss has changed once, or drifts.
    change, eps = (grad_change, _eps(grad_change)) if value is None else (loss.share, _eps(value))
    changed = rechecked & (record.evaluations > 0) & (change > _REPEATABLE_IN_EPS * eps)
    measures_drift = changed & (record.drift_clock == 1)
    drifting = jnp.where(rechecked, measures_drift.astype(jnp.int32), record.drifting)

    # 3. Weigh the value against the gradient. A jump upwards may be a cliff of an unchanged loss,
    # so it raises no doubt before its recheck.
    jumped = is_step & finite & believed & loss.jumped
    contradicted = jnp.where(loss.jumped, loss.fell | ~believed, loss.rose & (slope < 0))
    # Only a fall that the slopes account for clears the value: any other may be chance.
    mismatch = jnp.abs(loss.rise - trapezoid)
    accounted = mismatch <= jnp.abs(slope - old_slope) / 2 + _AGREEMENT * jnp.abs(trapezoid)
    doubt = reviewed(
        record.doubt,
        contradicted=is_step & contradicted,
        fell=loss.fell & accounted,
        changed=measures_drift,
    )

    # A single mismatch may be a hill. One that follows a contradiction is noise.
    is_noise = believed & is_step & finite & ~loss.jumped & ~accounted
    is_noise &= (record.doubt > 0) | (mismatch < _TIED_IN_NOISES * noise)

    # 4. Decide whether the next update is a recheck. A doubted value may drift, so it gets one from
    # time to time. Only two evaluations in a row measure a drift, so it follows an accepted step.
    clock = record.drift_clock
    ticks = (clock > 2) | (clock == 2) & accepted
    asks_again = (changed & ~measures_drift).astype(jnp.int32)
    clock = jnp.where(rechecked, asks_again, clock - ticks.astype(jnp.int32))
    clock = jnp.where((clock == 0) & is_doubted(doubt), _DRIFT_CALLS, clock)
    if value is None:
        clock = jnp.where(clock == 0, _DRIFT_CALLS_WITHOUT_VALUE, clock)
    rejections = jnp.where(accepted, 0, record.rejections + is_step.astype(jnp.int32))
    unexplained = believed & finite & (mismatch > slopes)
    is_due = (rejections % _RECHECK_EVERY == 0) | (
        unexplained & (rejections % _RECHECK_UNEXPLAINED_EVERY == 0)
    )
    rechecks = ~accepted & (~is_step | jumped | is_due) | (clock == 1)

    resolved = believed & loss.resolved & (jnp.abs(loss.rise) > _RESOLVED_IN_NOISES * noise)
    accepted_value = jnp.where(accepted, loss.value, record.accepted_value)
    known_loss = jnp.where(accepted_value < no_value_yet(), jnp.abs(accepted_value), 0)
    loss_size = _narrowed(jnp.abs(accepted_value), slope.dtype)
    return Verdict(
        is_step=is_step,
        finite=finite,
        accepted=accepted,
        comparable=is_step & finite & ~jumped,
        loss_changed=changed & ~measures_drift & (change > eps**0.5) | jumped & loss.fell,
        rise=jnp.where(resolved, loss.rise, trapezoid),
        loss_size=jnp.where(~is_doubted(doubt) & (value is not None), loss_size, 0),
        measures_drift=measures_drift,
        record=Record(
            accepted_value=accepted_value,
            evaluations=jnp.where(
                finite, optax.safe_increment(record.evaluations), record.evaluations
            ),
            rejections=rejections,
            returns=jnp.where(rechecks, jnp.minimum(record.returns + 1, _RETURNS), 0),
            doubt=jnp.where(finite, doubt, record.doubt),
            noise=record.noise.measured(jnp.where(is_noise, mismatch, 0), loss=known_loss, eps=eps),
            drift_clock=clock,
            drifting=drifting,
        ),
    )


def _evidence(value: Any, accepted_value: Array, slopes: Array) -> _Evidence:
    if value is None:
        no, zero = jnp.zeros((), bool), jnp.zeros_like(slopes)
        return _Evidence(
            accepted_value, no, zero, share=zero, rose=no, fell=no, jumped=no, resolved=no
        )
    eps, loss = _eps(value), read_value(value, accepted_value)
    rise = clip_to_finite(loss.value - accepted_value, accepted_value.dtype)
    rounding = _ROUNDING_IN_EPS * eps * jnp.abs(loss.value)
    # A long computation can lose half of the loss's digits to rounding, and that is no jump.
    half_of_the_digits = eps**0.5 * jnp.abs(loss.value)
    return _Evidence(
        value=loss.value,
        failed=loss.failed,
        rise=_narrowed(rise, slopes.dtype),
        share=ratio(jnp.abs(rise), jnp.maximum(jnp.abs(loss.value), jnp.abs(accepted_value))),
        rose=rise > rounding,
        fell=rise < -rounding,
        jumped=jnp.abs(rise) > _JUMP_IN_SLOPES * cast(slopes, rise.dtype) + half_of_the_digits,
        resolved=jnp.abs(rise) > _RESOLVED_IN_ROUNDINGS * rounding,
    )


def _eps(x: Array) -> float:
    """An integer is exact, and a float is as coarse as the dtype that it came in."""
    return float(jnp.finfo(x.dtype).eps) if jnp.issubdtype(x.dtype, jnp.floating) else 0.0


def _narrowed(x: Array, dtype: Any) -> Array:
    return clip_to_finite(x.astype(dtype), dtype)
