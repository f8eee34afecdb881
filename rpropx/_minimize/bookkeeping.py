"""What a run learns from each step: its best point, its progress, and the facts for `stopping`."""

import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.precision import cast, largest_finite, widen, working_dtype
from rpropx._core.vectors import all_of
from rpropx._minimize import stopping
from rpropx._minimize.findings import Finding
from rpropx._minimize.objective import Point, layout_of, negligible_move, parts_of
from rpropx._minimize.run import Limits, Phase, Run

_ROUNDING_IN_EPS = 8  # A loss is rounded by about so many times eps.
# A smaller relative fall is no progress. What is left then, one Newton step of the check gets.
_LEAST_PROGRESS = 1e-9
_RUNAWAY = 1e15  # Parameters that grew by this factor have diverged.
_SAME_LEVEL = 1e-4  # Losses that differ by this share count as level.
# Without a schedule to bring it back, an optimizer that has roamed for so many steps is lost.
_LONGEST_ROAMING = 1000


def after_step(run: Run, point: Point, limits: Limits) -> Run:
    """`run` after `point`, if that is its start or the outcome of a step. Otherwise it stays."""
    tally, layout = run.tally, layout_of(point.params)
    is_step = run.is_in(Phase.STEP)
    is_news = is_step | run.is_in(Phase.START)
    is_first = is_news & ~run.best.is_usable
    xs, before = layout.split(point.params), layout.split(run.current.params)
    # An optimizer whose own parameters are lost cannot recover, and -inf cannot be improved on.
    lost = ~all_of(jnp.isfinite(x) | (x == old) for x, old in zip(xs, before))
    unbounded = point.value == -jnp.inf
    better = is_news & is_better(point, run.best, limits) & ~lost

    value = cast(point.value, tally.milestone.dtype)
    least = _least_progress(point, value, tally.start_value)
    negligible = map(negligible_move, xs, layout.split(run.reach))
    progress = better & (value < tally.milestone - least) & ~_is_within(point, run.best, negligible)
    failures = jnp.where(point.is_usable, 0, tally.failures + 1)
    stepped = tally._replace(
        steps=tally.steps + 1,
        idle=tally.idle + 1,
        failures=jnp.where(lost, stopping.MAX_FAILURES, failures),
        overflowed=unbounded | lost & jnp.isinf(run.current.value),
    )
    tally = either(is_step, stepped, tally)
    first_check = stopping.next_check(jnp.int32(0), tally.probes)
    renewed = tally._replace(idle=jnp.int32(0), next_check=first_check, milestone=value)
    tally = either(progress | is_first, renewed, tally)
    tally = tally._replace(
        # No optimizer leaves a point without a gradient, so there is no reason to wait.
        next_check=jnp.where(better & (point.grad_norm == 0), tally.idle, tally.next_check),
        finding=jnp.where(better, int(Finding.UNCHECKED), tally.finding),
        start_value=jnp.where(is_first, value, tally.start_value),
    )

    best = either(better | is_first, point, run.best)
    run = run._replace(
        current=either(is_news, point, run.current),
        best=best,
        reach=extended_reach(run.reach, best.params),
        tally=tally,
        steps=jnp.where(is_step, run.steps + 1, run.steps),
    )
    return run._replace(
        phase=jnp.where(is_news, stopping.after_step(facts(run, limits)), run.phase)
    )


def is_better(new: Point, old: Point, limits: Limits) -> Array:
    """Near a minimum many points round to the same loss. The gradient still tells them apart."""
    tie = (new.value == old.value) & (new.grad_norm < old.grad_norm)
    # Rounding must not hide a point that meets `gtol`.
    is_level = new.value <= old.value + _rounding(old) * jnp.abs(old.value)
    tie |= is_level & _meets_gtol(new, limits) & ~_meets_gtol(old, limits)
    return new.is_usable & ((new.value < old.value) | tie | ~old.is_usable)


def extended_reach(reach: PyTree, params: PyTree) -> PyTree:
    layout = layout_of(params)
    sizes = [jnp.where(jnp.isfinite(x), jnp.abs(widen(x)), 0) for x in layout.split(params)]
    return layout.join(map(jnp.maximum, sizes, layout.split(reach)))


def facts(run: Run, limits: Limits) -> stopping.Facts:
    tally, best = run.tally, run.best
    return stopping.Facts(
        idle=tally.idle,
        next_check=tally.next_check,
        has_gtol=jnp.asarray(limits.gtol is not None),
        meets_gtol=_meets_gtol(best, limits),
        is_usable=best.is_usable,
        is_stationary=best.grad_norm == 0,
        is_out_of_steps=run.steps >= limits.max_steps,
        has_failed=tally.failures >= stopping.MAX_FAILURES,
        has_overflowed=tally.overflowed,
    )


def report(run: Run, *, is_bare: bool) -> stopping.Report:
    return stopping.Report(
        finding=run.tally.finding,
        is_last=run.is_in(Phase.LAST_PROBE),
        has_run_away=_has_run_away(run),
        is_negative=run.best.value < 0,
        is_settled=_is_settled(run) | (run.tally.idle >= _LONGEST_ROAMING) & is_bare,
    )


def _least_progress(point: Point, value: Array, start_value: Array) -> Array:
    by_value = max(_LEAST_PROGRESS, _rounding(point)) * jnp.abs(value)
    # The loss of an exact fit ends in its own noise, where it can creep down for a long time.
    by_fall = jnp.minimum(_LEAST_PROGRESS * (start_value - value), _SAME_LEVEL * jnp.abs(value))
    return jnp.maximum(by_value, by_fall)


def _rounding(point: Point) -> float:
    return _ROUNDING_IN_EPS * float(jnp.finfo(point.value.dtype).eps)


def _meets_gtol(point: Point, limits: Limits) -> Array:
    if limits.gtol is None:
        return jnp.zeros((), bool)
    return point.is_usable & (point.grad_norm <= cast(limits.gtol, point.grad_norm.dtype))


def _is_settled(run: Run) -> Array:
    # Near a minimum, the loss cannot tell points apart that differ by the root of eps.
    distances = [
        float(jnp.finfo(x.dtype).eps) ** 0.5 * (jnp.abs(widen(x)) + jnp.minimum(reach, 1))
        for x, reach in zip(parts_of(run.best.params), Layout(run.reach).parts)
    ]
    is_level = jnp.abs(run.current.value - run.best.value) <= _SAME_LEVEL * jnp.abs(run.best.value)
    return is_level | _is_within(run.current, run.best, distances)


def _has_run_away(run: Run) -> Array:
    """Whether any coordinate has been vastly larger than the start, or at its limit."""

    def is_moderate(x: Array, reach: Array) -> Array:
        limit = _RUNAWAY * (1 + cast(run.tally.start_size, working_dtype(x.dtype)))
        return reach < jnp.minimum(limit, largest_finite(x.dtype))

    return ~all_of(map(is_moderate, parts_of(run.best.params), Layout(run.reach).parts))


def _is_within(a: Point, b: Point, distances: PyTree) -> Array:
    return all_of(
        (x == y) | (jnp.abs(widen(x) - widen(y)) <= distance)
        for x, y, distance in zip(parts_of(a.params), parts_of(b.params), distances)
    )
