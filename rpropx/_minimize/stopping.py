"""When a run stops, and with which `Status`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._core.leaves import Layout
from rpropx._core.precision import cast, largest_finite, widen, working_dtype
from rpropx._core.vectors import all_of
from rpropx._minimize.objective import Objective, Point, parts_of
from rpropx._minimize.result import Status
from rpropx._minimize.run import RUNNING, Limits, Run
from rpropx._minimize.stationary import check_stationary

MAX_FAILURES = 100  # So many non-finite evaluations in a row end a run.
_CHECK_EVERY = 20  # After each so many steps without progress, test for a stationary point.
_PATIENCE = 300  # Only so many steps without progress end a run: a step size may have far to grow.
_RUNAWAY = 1e15  # Parameters that grew by this factor have diverged.
_NEGLIGIBLE_MOVE = 1e-16  # A move of this share of a coordinate's reach is below any precision.
_SAME_LEVEL = 1e-4  # Losses that differ by this share count as level.


class Verdict(NamedTuple):
    """The fields of a `Run` that a decision changes."""

    status: Array
    success: Array
    idle: Array


def is_due(run: Run, limits: Limits) -> Array:
    """Whether a verdict is needed before the next step. This is cheap, and a verdict is not."""
    idle_for_long = (run.idle >= _CHECK_EVERY) & (run.idle % _CHECK_EVERY == 0)
    ended = _has_failed(run) | _meets_gtol(run, limits)
    return idle_for_long | ended | _is_out_of_steps(run, limits)


def verdict(objective: Objective, run: Run, limits: Limits) -> Verdict:
    """Decide about a run that is due."""
    scales = _scales(run)
    test = check_stationary(objective, run.best, scales, count_noise=run.idle >= _CHECK_EVERY)
    success = _meets_gtol(run, limits) | test.stationary & run.best.is_usable & ~run.overflowed
    converged = success if limits.gtol is None else _meets_gtol(run, limits)

    stuck = _is_stuck(run, scales)
    out_of_steps = _is_out_of_steps(run, limits)
    failed = _has_failed(run)
    diverged = run.overflowed | _has_run_away(run) & (out_of_steps | stuck | failed)
    non_finite = failed | (out_of_steps | stuck) & ~test.finite_ahead

    # The first condition that holds gives the status.
    outcomes = [
        (converged, Status.CONVERGED),
        (success, Status.NO_PROGRESS),  # The point is stationary, but it misses the given `gtol`.
        (diverged, Status.DIVERGED),
        (non_finite, Status.NON_FINITE),
        (stuck, Status.NO_PROGRESS),
        (out_of_steps, Status.STEP_LIMIT),
    ]
    conditions = [condition for condition, _ in outcomes]
    status = jnp.select(conditions, [int(status) for _, status in outcomes], RUNNING)
    # Counting the verdict as an idle step keeps it from being due again at once.
    return Verdict(status=status.astype(jnp.int32), success=success, idle=run.idle + 1)


def is_negligible_move(run: Run, point: Point) -> Array:
    """Whether `point` is too close to the best one to count as progress.

    A point that tends to 0 improves until it underflows. Long before that, it has arrived.
    """
    distances = [_NEGLIGIBLE_MOVE * jnp.minimum(reach, 1) for reach in Layout(run.reach).parts]
    return _is_within(point, run.best, distances)


def _meets_gtol(run: Run, limits: Limits) -> Array:
    gtol = 0 if limits.gtol is None else cast(limits.gtol, run.best.grad_norm.dtype)
    return run.best.is_usable & (run.best.grad_norm <= gtol)


def _is_out_of_steps(run: Run, limits: Limits) -> Array:
    return run.steps >= limits.max_steps


def _has_failed(run: Run) -> Array:
    return run.failures >= MAX_FAILURES


def _is_stuck(run: Run, scales: list[Array]) -> Array:
    """Whether the run has long made no progress, and stays near its best point in loss or place.

    An optimizer that still roams far from its best point is not at the end of its precision.
    """
    # Near a minimum, the loss cannot tell points apart that differ by the root of eps.
    distances = [
        float(jnp.finfo(x.dtype).eps) ** 0.5 * scale
        for x, scale in zip(parts_of(run.best.params), scales)
    ]
    is_level = jnp.abs(run.current.value - run.best.value) <= _SAME_LEVEL * jnp.abs(run.best.value)
    return (run.idle >= _PATIENCE) & (is_level | _is_within(run.current, run.best, distances))


def _has_run_away(run: Run) -> Array:
    """Whether any coordinate of the best point is vastly larger than the start, or at its limit."""

    def is_moderate(x: Array) -> Array:
        limit = _RUNAWAY * (1 + cast(run.start_size, working_dtype(x.dtype)))
        return jnp.abs(widen(x)) < jnp.minimum(limit, largest_finite(x.dtype))

    return ~all_of(map(is_moderate, parts_of(run.best.params)))


def _scales(run: Run) -> list[Array]:
    """The size of each coordinate. One that tends to 0 keeps the size that it once had, up to 1."""
    scales = [
        jnp.abs(widen(x)) + jnp.minimum(reach, 1)
        for x, reach in zip(parts_of(run.best.params), Layout(run.reach).parts)
    ]
    return [jnp.where(scale > 0, scale, 1) for scale in scales]


def _is_within(a: Point, b: Point, distances: list[Array]) -> Array:
    return all_of(
        jnp.abs(widen(x) - widen(y)) <= distance
        for x, y, distance in zip(parts_of(a.params), parts_of(b.params), distances)
    )
