"""When a run checks its best point, when it stops, and with which `Status`.

Every decision is a function of the `Facts`, which are all scalars.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._minimize.findings import Finding, Status, first_that_holds, is_any, is_minimum
from rpropx._minimize.run import RUNNING

MAX_FAILURES = 100  # So many non-finite evaluations in a row end a run.
FIRST_WAIT = 10  # A run checks its best point after so many steps without progress.
# A given `gtol` may still be met for so many steps after the loss has stopped falling.
_GTOL_PATIENCE = 30
# On a plateau a step size may have to grow, and a schedule may hold an optimizer back for a while.
_SHORT_PATIENCE = 50
# At a kink the check cannot tell whether the optimizer will get further, so it waits longest.
_PATIENCE = 300


class Facts(NamedTuple):
    """What the decisions rest on.

    Attributes:
        finding: A `Finding` about the best point.
        idle: The number of steps since the last progress.
        next_check: The value of `idle` at which the next check is due.
        has_gtol: Whether the user gave a `gtol`.
        meets_gtol: Whether the best point meets it.
        is_usable: Whether the loss is finite there, and the gradient free of NaN.
        is_stationary: Whether the projected gradient is exactly 0 there.
        is_out_of_steps: Whether the call has made `max_steps` updates.
        has_failed: Whether the optimizer cannot go on, because of NaN or inf.
        has_overflowed: Whether the loss fell to -inf, or rose to inf with the parameters.
        has_run_away: Whether the parameters are vastly larger than at the start.
        is_settled: Whether the optimizer is near the best point, in loss or in place.
    """

    finding: Array
    idle: Array
    next_check: Array
    has_gtol: Array
    meets_gtol: Array
    is_usable: Array
    is_stationary: Array
    is_out_of_steps: Array
    has_failed: Array
    has_overflowed: Array
    has_run_away: Array
    is_settled: Array

    @property
    def is_stuck(self) -> Array:
        """An optimizer that still roams far from its best point is not at the end of its means."""
        return (self.idle >= _PATIENCE) & self.is_settled


def is_check_due(facts: Facts) -> Array:
    """Whether to check the best point now, and to go on from a lower point if there is one."""
    is_news = facts.is_stationary & is_any(facts.finding, Finding.UNCHECKED)
    is_time = (facts.idle >= facts.next_check) | facts.is_stuck | is_news
    return is_time & _can_be_checked(facts) & ~facts.has_failed


def is_last_check_due(facts: Facts) -> Array:
    """Whether the run has to end, and it is not known whether its best point is a minimum."""
    is_unknown = is_any(facts.finding, Finding.UNCHECKED, Finding.LOWER, Finding.SLIGHTLY_LOWER)
    return (facts.is_out_of_steps | facts.has_failed) & is_unknown & _can_be_checked(facts)


def next_check(idle: Array, probes: Array) -> Array:
    """After a check that did not end the run, the optimizer gets at least as many evaluations."""
    return idle + jnp.maximum(jnp.maximum(probes, idle // 2), FIRST_WAIT)


def is_success(facts: Facts) -> Array:
    return facts.meets_gtol | is_minimum(facts.finding) & _can_be_checked(facts)


def status(facts: Facts, *, is_checked: Array) -> Array:
    """`RUNNING` or a `Status`, when no check is due. `is_checked` says that one has just ended."""
    must_end = facts.is_out_of_steps | facts.has_failed
    at_minimum = is_minimum(facts.finding) & _can_be_checked(facts)
    waits_for_gtol = (facts.idle < _GTOL_PATIENCE) & ~must_end
    gives_up = is_checked & _is_hopeless(facts)
    ends = must_end | gives_up
    return first_that_holds(
        (facts.meets_gtol | at_minimum & ~facts.has_gtol, Status.CONVERGED),
        (at_minimum & waits_for_gtol, RUNNING),
        (at_minimum, Status.NO_PROGRESS),
        (facts.has_overflowed | ends & facts.has_run_away, Status.DIVERGED),
        (facts.has_failed | ends & is_any(facts.finding, Finding.NON_FINITE), Status.NON_FINITE),
        (gives_up, Status.NO_PROGRESS),
        (facts.is_out_of_steps, Status.STEP_LIMIT),
        otherwise=RUNNING,
    )


def _can_be_checked(facts: Facts) -> Array:
    return facts.is_usable & ~facts.has_overflowed & ~facts.meets_gtol


def _is_hopeless(facts: Facts) -> Array:
    """Whether more steps are of no use, after a check that found no minimum."""
    is_barren = is_any(facts.finding, Finding.FLAT, Finding.HELD) | facts.has_run_away
    is_dead_end = facts.is_stationary & ~is_any(facts.finding, Finding.SLIGHTLY_LOWER)
    is_over = facts.is_stuck | is_dead_end | is_barren & (facts.idle >= _SHORT_PATIENCE)
    return is_over & ~is_any(facts.finding, Finding.LOWER)
