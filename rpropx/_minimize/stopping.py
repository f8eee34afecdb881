"""When a run checks its best point, when it stops, and with which `Status`.

Every decision is a function of scalars, and gives a `Phase` to go on with or a `Status` to end
with. None rests on an earlier check, so that the slices of a run decide as one call does.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._minimize.findings import Finding, Status, first_that_holds, is_any, is_minimum
from rpropx._minimize.run import Phase

MAX_FAILURES = 100  # So many non-finite evaluations in a row end a run.
FIRST_WAIT = 10  # A run checks its best point after so many steps without progress.
# A given `gtol` may still be met for so many steps after the loss has stopped falling.
_GTOL_PATIENCE = 30
# On a plateau a step size may have to grow, and a schedule may hold an optimizer back for a while.
_SHORT_PATIENCE = 50
# At a kink the check cannot tell whether the optimizer will get further, so it waits longest.
_PATIENCE = 300


class Facts(NamedTuple):
    """What is known after every step.

    Attributes:
        idle: The number of steps since the last progress.
        next_check: The value of `idle` at which the next check is due.
        has_gtol: Whether the user gave a `gtol`.
        meets_gtol: Whether the best point meets it.
        is_usable: Whether the loss is finite there, and the gradient free of NaN.
        is_stationary: Whether the projected gradient is exactly 0 there.
        is_out_of_steps: Whether the call has made `max_steps` updates.
        has_failed: Whether the optimizer cannot go on, because of NaN or inf.
        has_overflowed: Whether the loss fell to -inf, or rose to inf with the parameters.
    """

    idle: Array
    next_check: Array
    has_gtol: Array
    meets_gtol: Array
    is_usable: Array
    is_stationary: Array
    is_out_of_steps: Array
    has_failed: Array
    has_overflowed: Array


class Report(NamedTuple):
    """What is known in addition after a check.

    Attributes:
        finding: A `Finding` about the best point.
        is_last: Whether the check was made only because the call has to end.
        has_run_away: Whether the parameters are vastly larger than at the start.
        is_negative: Whether the loss is below 0.
        is_settled: Whether the optimizer is near the best point, in loss or in place, or will
            not come back to it.
    """

    finding: Array
    is_last: Array
    has_run_away: Array
    is_negative: Array
    is_settled: Array


def after_step(facts: Facts) -> Array:
    return first_that_holds(
        (facts.meets_gtol, Status.CONVERGED),
        (facts.has_overflowed, Status.DIVERGED),
        (~facts.is_usable, Status.NON_FINITE),
        (facts.has_failed, Phase.LAST_PROBE),
        (facts.idle >= facts.next_check, Phase.PROBE),
        (facts.is_out_of_steps, Phase.LAST_PROBE),
        otherwise=Phase.STEP,
    )


def after_check(facts: Facts, report: Report) -> Array:
    # One call would not have checked where a slice happens to end. So that check decides `success`,
    # but it leaves the status at `STEP_LIMIT`.
    is_due = ~report.is_last
    at_minimum = is_minimum(report.finding)
    is_done_waiting = ~facts.has_gtol | (facts.idle >= _GTOL_PATIENCE)
    ends = facts.has_failed | is_due & jnp.where(
        at_minimum, is_done_waiting, _is_hopeless(facts, report)
    )
    has_moved = is_due & is_any(report.finding, Finding.LOWER, Finding.SLIGHTLY_LOWER)
    # Vast parameters alone may be on their way to a minimum in raw units.
    is_plunging = facts.is_out_of_steps & report.is_negative
    is_non_finite = facts.has_failed | is_any(report.finding, Finding.NON_FINITE)
    return first_that_holds(
        (facts.meets_gtol | ends & at_minimum & ~facts.has_gtol, Status.CONVERGED),
        ((ends | is_plunging) & ~at_minimum & report.has_run_away, Status.DIVERGED),
        (ends & ~at_minimum & is_non_finite, Status.NON_FINITE),
        (ends, Status.NO_PROGRESS),
        (facts.is_out_of_steps & has_moved, Phase.LAST_PROBE),
        (facts.is_out_of_steps, Status.STEP_LIMIT),
        otherwise=Phase.STEP,
    )


def next_check(idle: Array, probes: Array) -> Array:
    """After a check that did not end the run, the optimizer gets at least as many evaluations."""
    due = idle + jnp.maximum(jnp.maximum(probes, idle // 2), FIRST_WAIT)
    return jnp.where(idle < _PATIENCE, jnp.minimum(due, _PATIENCE), due)


def is_success(facts: Facts, finding: Array) -> Array:
    return facts.meets_gtol | is_minimum(finding) & ~facts.has_overflowed


def _is_hopeless(facts: Facts, report: Report) -> Array:
    """Whether more steps are of no use, after a check that found no minimum."""
    # An optimizer that still roams far from its best point is not at the end of its means.
    is_stuck = (facts.idle >= _PATIENCE) & report.is_settled
    is_barren = is_any(report.finding, Finding.FLAT, Finding.HELD, Finding.UNFINISHED)
    is_barren |= report.has_run_away
    is_dead_end = facts.is_stationary & ~is_any(report.finding, Finding.SLIGHTLY_LOWER)
    is_over = is_stuck | is_dead_end | is_barren & (facts.idle >= _SHORT_PATIENCE)
    return is_over & ~is_any(report.finding, Finding.LOWER)
