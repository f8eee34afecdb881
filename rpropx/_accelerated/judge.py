"""Whether a trial is accepted, from its loss and from the slopes at both ends of its step.

The loss decides, unless it is missing, doubted, or tied within its noise. Then the trapezoid
rule decides: the loss changed by the mean of the two slopes.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated import rechecks
from rpropx._accelerated.evidence import eps_of, evidence, narrowed
from rpropx._accelerated.noise import Noise
from rpropx._core.doubt import is_doubted, no_doubt, reviewed
from rpropx._core.loss import no_value_yet

# Losses are tied within the first multiple of their noise, and teach a model beyond the second.
_TIED_IN_NOISES, _RESOLVED_IN_NOISES = 3.0, 30.0
_REPEATABLE_IN_EPS = 16  # Sums on a GPU may differ from call to call, but by less than this.
_AGREEMENT = 0.1  # the share by which a change of the loss may lie outside of its two slopes


class Record(NamedTuple):
    """What the judge remembers.

    Attributes:
        accepted_value: The loss at the accepted point.
        evaluations: The number of finite evaluations so far.
        rejections: The number of trials rejected since the last accepted one.
        returns: The number of updates in a row that only went back to the accepted point.
        doubt: How far `value` is doubted.
        jumps: How often it has jumped, as `rechecks.next_jumps` counts.
        noise: Its rounding errors, where those are more than its last digit.
        drift_clock: The number of calls until a recheck measures the drift, or 0 for none.
        drifting: 1 if the last recheck measured one.
    """

    accepted_value: Array
    evaluations: Array
    rejections: Array
    returns: Array
    doubt: Array
    jumps: Array
    noise: Noise
    drift_clock: Array
    drifting: Array

    @classmethod
    def start(cls) -> Self:
        """The first call counts as the last return, and so accepts any finite point."""
        return cls(
            accepted_value=no_value_yet(),
            evaluations=jnp.zeros((), jnp.int32),
            rejections=jnp.zeros((), jnp.int32),
            returns=jnp.full((), rechecks.RETURNS, jnp.int32),
            doubt=no_doubt(),
            jumps=jnp.zeros((), jnp.int32),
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
    loss = evidence(value, record.accepted_value, slopes)
    is_understated = record.jumps == rechecks.FALSE_ALARMS
    loss = loss._replace(
        jumped=loss.jumped & ~is_understated, resolved=loss.resolved & ~is_understated
    )
    finite, is_step = ~loss.failed & ~failed, record.returns == 0
    believed = ~is_doubted(record.doubt) & (value is not None)
    noise = narrowed(record.noise.size, slope.dtype)

    # 1. Accept a step that did not raise the loss, and a recheck that found its way back.
    decides = believed & (loss.rose | loss.fell) & (jnp.abs(loss.rise) > _TIED_IN_NOISES * noise)
    no_worse = jnp.where(decides, loss.fell, trapezoid <= 0)
    # A gradient that understates the slope hides an overshoot, so even a doubted value vetoes one.
    no_worse &= ~(is_understated & (slope > 0) & (loss.rise > slopes + _TIED_IN_NOISES * noise))
    rechecked = ~is_step & finite & (at_origin | (record.returns >= rechecks.RETURNS))
    is_enough = (least_gain == 0) | (narrowed(loss.share, slope.dtype) > least_gain)
    is_enough |= jnp.abs(slope) > jnp.abs(old_slope)
    accepted = jnp.where(is_step, finite & no_worse & is_enough, rechecked)

    # 2. Find out whether the loss has changed once, or drifts.
    change, eps = (
        (grad_change, eps_of(grad_change)) if value is None else (loss.share, eps_of(value))
    )
    changed = rechecked & (record.evaluations > 0) & (change > _REPEATABLE_IN_EPS * eps)
    measures_drift = changed & (record.drift_clock == 1)
    is_another_loss = changed & ~measures_drift & (change > eps**0.5)
    drifting = jnp.where(rechecked, measures_drift.astype(jnp.int32), record.drifting)

    # 3. Weigh the value against the gradient. A jump upwards may be a cliff of an unchanged loss,
    # so it raises no doubt before its recheck. A loss that has changed may soon change again.
    jumped = is_step & finite & believed & loss.jumped
    contradicted = jnp.where(loss.jumped, loss.fell | ~believed, loss.rose & (slope < 0))
    # Only a fall that the slopes account for clears the value: any other may be chance.
    mismatch = jnp.abs(loss.rise - trapezoid)
    accounted = mismatch <= jnp.abs(slope - old_slope) / 2 + _AGREEMENT * jnp.abs(trapezoid)
    doubt = reviewed(
        record.doubt,
        contradicted=is_step & contradicted,
        fell=loss.fell & accounted,
        changed=measures_drift | is_another_loss,
    )

    # A single mismatch may be a hill. One that follows a contradiction is noise.
    is_noise = believed & is_step & finite & ~loss.jumped & ~accounted
    is_noise &= (record.doubt > 0) | (mismatch < _TIED_IN_NOISES * noise)

    # 4. Decide whether the next update is a recheck.
    clock = rechecks.next_drift_clock(
        record.drift_clock,
        accepted=accepted,
        rechecked=rechecked,
        asks_again=changed & ~measures_drift,
        is_doubted=is_doubted(doubt),
        has_value=value is not None,
    )
    rejections = jnp.where(accepted, 0, record.rejections + is_step.astype(jnp.int32))
    is_due = rechecks.is_due(rejections, unexplained=believed & finite & (mismatch > slopes))
    jumps = rechecks.next_jumps(
        record.jumps,
        jumped=loss.jumped,
        counts=is_step & finite & ~(loss.jumped & loss.rose),
        rechecked=rechecked,
        changed=changed,
    )
    goes_back = ~accepted & (~is_step | jumped | is_due) | jumped & (jumps == 2) | (clock == 1)

    resolved = believed & loss.resolved & (jnp.abs(loss.rise) > _RESOLVED_IN_NOISES * noise)
    accepted_value = jnp.where(accepted, loss.value, record.accepted_value)
    known_loss = jnp.where(accepted_value < no_value_yet(), jnp.abs(accepted_value), 0)
    loss_size = narrowed(jnp.abs(accepted_value), slope.dtype)
    return Verdict(
        is_step=is_step,
        finite=finite,
        accepted=accepted,
        comparable=is_step & finite & ~jumped,
        loss_changed=is_another_loss | jumped & loss.fell,
        rise=jnp.where(resolved, loss.rise, trapezoid),
        loss_size=jnp.where(~is_doubted(doubt) & (value is not None), loss_size, 0),
        measures_drift=measures_drift,
        record=Record(
            accepted_value=accepted_value,
            evaluations=jnp.where(
                finite, optax.safe_increment(record.evaluations), record.evaluations
            ),
            rejections=rejections,
            returns=jnp.where(goes_back, jnp.minimum(record.returns + 1, rechecks.RETURNS), 0),
            doubt=jnp.where(finite, doubt, record.doubt),
            jumps=jumps,
            noise=record.noise.measured(jnp.where(is_noise, mismatch, 0), loss=known_loss, eps=eps),
            drift_clock=clock,
            drifting=drifting,
        ),
    )
