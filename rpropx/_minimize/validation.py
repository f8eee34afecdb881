"""Early stopping: the point at which `validate` was lowest, and how long ago that was."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either, when_in_loop
from rpropx._core.precision import cast
from rpropx._minimize.findings import Status, first_that_holds
from rpropx._minimize.objective import Point, is_close
from rpropx._minimize.problem import Problem
from rpropx._minimize.result import Validated
from rpropx._minimize.run import Limits, Phase, Run, Validation


def start(unknown: Point) -> Validation:
    count, number = jnp.zeros((), jnp.int32), jnp.zeros((), float)
    return Validation(
        point=unknown,
        lowest=number + jnp.inf,
        misses=count,
        due=count,
        latest=number + jnp.nan,
        latest_step=count - 1,
    )


def resumed(run: Run, saved: Validated, problem: Problem) -> Run:
    """`run`, about to evaluate the saved point before it goes on. The losses may have changed."""
    assert run.validation is not None
    validation = run.validation._replace(
        lowest=saved.lowest, misses=saved.misses, due=saved.due, latest_step=jnp.int32(-1)
    )
    pending = problem.objective.project(saved.params)
    return run._replace(phase=jnp.int32(int(Phase.RECALL)), pending=pending, validation=validation)


class _Round(NamedTuple):
    """What a validation reads of the run."""

    point: Point
    is_recall: Array
    is_due: Array
    steps: Array
    next_due: Array


def after_round(problem: Problem, run: Run, point: Point, limits: Limits, *, ran: Array) -> Run:
    """`run`, validated if that is due or if it has just ended. `ran` says that it was running."""
    assert run.validation is not None
    is_recall, is_between_steps = run.is_in(Phase.RECALL), run.is_in(Phase.STEP)
    has_just_ended = ran & ~run.is_running
    is_due = (is_between_steps | has_just_ended) & (run.tally.steps >= run.validation.due)

    def validated(old: Validation, now: _Round) -> Validation:
        loss = cast(problem.validate(now.point.params), old.lowest.dtype)
        # A call that ends between two checks counts for its result, but not for the next slice.
        new = old._replace(latest=loss, latest_step=now.steps)
        missed = new._replace(misses=old.misses + 1, due=now.next_due)
        lowered = missed._replace(point=now.point, lowest=loss, misses=jnp.int32(0))
        recalled = old._replace(
            point=now.point,
            lowest=jnp.where(jnp.isnan(loss), jnp.inf, loss),
            misses=jnp.where(is_close(loss, old.lowest), old.misses, 0),
        )
        new = either(now.is_due, either(loss < old.lowest, lowered, missed), new)
        return either(now.is_recall, recalled, new)

    now = _Round(
        point=either(is_recall, point, run.best),
        is_recall=is_recall,
        is_due=is_due,
        steps=run.steps,
        next_due=next_multiple(run.tally.steps, limits.check_every),
    )
    validation = when_in_loop(validated, is_recall | is_due | has_just_ended, run.validation, now)
    would_go_on = is_between_steps | run.is_in(Status.STEP_LIMIT)
    phase = first_that_holds(
        (is_recall, Phase.START),
        (is_due & would_go_on & (validation.misses >= limits.patience), Status.STOPPED),
        # The minimum of the training loss is not what such a run returns.
        (has_just_ended & run.is_in(Status.CONVERGED) & is_earlier(validation), Status.STOPPED),
        otherwise=run.phase,
    )
    pending = either(is_recall, run.current.params, run.pending)
    return run._replace(phase=phase, pending=pending, validation=validation)


def is_earlier(validation: Validation) -> Array:
    """Whether an earlier point has done better than the best point of the training loss."""
    return (validation.lowest < jnp.inf) & ~(validation.latest <= validation.lowest)


def next_multiple(steps: Array, check_every: Array) -> Array:
    return jnp.int32((steps // check_every + 1) * check_every)
