"""A check as part of a run: starting it, feeding it, and acting on what it found."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either, when_in_loop
from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast
from rpropx._core.vectors import max_abs
from rpropx._minimize import stopping
from rpropx._minimize.bookkeeping import extended_reach, facts, is_better, report
from rpropx._minimize.check import stages
from rpropx._minimize.check.bundle import Bundle
from rpropx._minimize.check.noise import least_noise
from rpropx._minimize.check.state import Check, Site
from rpropx._minimize.check.vector import as_vector, moved, sample_of, site_of
from rpropx._minimize.findings import Finding, first_that_holds, is_any, is_minimum
from rpropx._minimize.objective import Point, layout_of, parts_of
from rpropx._minimize.problem import Problem
from rpropx._minimize.result import Moved, Tally
from rpropx._minimize.run import Limits, Phase, Run

# With many parameters, a check may take so many probes for each step of the run, or at least this
# many. It solves two linear systems that are about as hard as the problem that the run has solved.
_PROBES_PER_STEP, _LEAST_BUDGET = 4, 1024
# A run that has carried its parameters off may meet noise that hides any slope. So there it gets no
# `success` if the noise exceeds this share of the loss, both at the start and now.
_DEAFENING, _CARRIED_OFF = 1e-3, 2
_LONG_WAY = 1e-2  # This is a share of the largest parameter.


class _Checking(NamedTuple):
    """The fields of a `Run` that a check changes."""

    phase: Array
    pending: PyTree
    current: Point
    best: Point
    reach: PyTree
    tally: Tally
    check: Bundle
    lowest: Point


def advance(problem: Problem, run: Run, point: Point, limits: Limits) -> Run:
    """`run`, with its next probe pending or its check concluded. Outside a check it stays."""

    def go_on(run: Run, point: Point) -> Run:
        site = site_of(problem.objective, run.best, run.reach, seed=run.tally.steps)
        run = _probed(problem, run, site, point, limits)
        conclude = functools.partial(_concluded, problem, limits)
        return _when(run.check.opened().is_done, conclude, run, site)

    return _when(run.is_probing, go_on, run, point)


def _when(condition: Array, change: Callable[..., Run], run: Run, *inputs: Any) -> Run:
    """`change(run, *inputs)` if `condition` holds. Under `vmap` it copies only what can change."""

    def fields(run: Run) -> _Checking:
        return _Checking._make(getattr(run, name) for name in _Checking._fields)

    def on_fields(before: _Checking, *inputs: Any) -> _Checking:
        return fields(change(run._replace(**before._asdict()), *inputs))

    return run._replace(**when_in_loop(on_fields, condition, fields(run), *inputs)._asdict())


def _probed(problem: Problem, run: Run, site: Site, point: Point, limits: Limits) -> Run:
    """`run` after the probe `point`, or at the beginning of a check."""
    begins = run.check.opened().is_done
    bundle = stages.advance(
        site,
        run.check,
        sample_of(site, point),
        begins=begins,
        budget=jnp.maximum(_PROBES_PER_STEP * run.tally.steps, _LEAST_BUDGET),
        is_last=run.is_in(Phase.LAST_PROBE),
    )
    check = bundle.opened()
    is_lowest = check.is_candidate & is_better(point, run.lowest, limits)
    return run._replace(
        pending=moved(problem.objective, run.best, site, check.probe),
        check=bundle,
        lowest=either(begins, run.best, either(is_lowest, point, run.lowest)),
    )


def _concluded(problem: Problem, limits: Limits, run: Run, site: Site) -> Run:
    """`run` with the finding of its check, any lower point, and what it does next."""
    tally, check = run.tally, run.check.opened()
    finding, is_last = stages.finding(site, check), run.is_in(Phase.LAST_PROBE)
    is_held = jnp.zeros((), bool) if problem.is_bare else _is_held(run, site, check)
    finding = first_that_holds(
        (is_minimum(finding) & _is_deafening(run, check), Finding.ROUGH),
        (is_minimum(finding) & is_last & _is_cut_short(run, site, check), Finding.SLIGHTLY_LOWER),
        (is_held & is_any(finding, Finding.LOWER, Finding.SLIGHTLY_LOWER), Finding.HELD),
        otherwise=finding,
    )
    # A last check changes nothing but the finding, so that slices take the steps of one call.
    moves = is_better(run.lowest, run.best, limits) & ~is_held & ~is_last
    best = either(moves, run.lowest, run.best)
    # Where the values tie, the gradient may have led to a point that would pass.
    is_outdated = moves & is_any(finding, Finding.ROUGH)
    finding = jnp.where(is_outdated, int(Finding.SLIGHTLY_LOWER), finding)
    idle = jnp.where(is_any(finding, Finding.LOWER), 0, tally.idle)
    rescheduled = tally._replace(
        idle=idle,
        next_check=stopping.next_check(idle, check.probes),
        probes=check.probes,
        milestone=cast(best.value, tally.milestone.dtype),
    )
    tally = either(is_last, tally, rescheduled)
    run = run._replace(
        best=best,
        current=either(moves, best, run.current),
        reach=extended_reach(run.reach, best.params),
        tally=tally._replace(finding=finding, noise=cast(check.noise.level, tally.noise.dtype)),
    )
    phase = stopping.after_check(facts(run, limits), report(run, is_bare=problem.is_bare))
    return run._replace(phase=phase)


def _is_held(run: Run, site: Site, check: Check) -> Array:
    """Whether the lowest point moves a coordinate that the optimizer seems to hold on purpose.

    A frozen coordinate has never moved. A clipped one stays put although it is far from level.
    """
    layout = layout_of(run.best.params)

    def vector(tree: PyTree) -> Array:
        return as_vector(layout.split(tree), run.best)

    last_moved = vector(run.moved)
    way_to_level = jnp.sqrt(site.eps) * site.scale
    is_steep = jnp.abs(site.grad) > check.noise.stiffness * way_to_level
    is_clipped = (
        (last_moved != int(Moved.JUST_NOW)) & (vector(run.current.params) == site.x) & is_steep
    )
    is_frozen = last_moved == int(Moved.NEVER)
    is_changed = vector(run.lowest.params) != vector(run.best.params)
    return (is_changed & (check.influence > 0) & (is_frozen | is_clipped)).any()


def _is_cut_short(run: Run, site: Site, check: Check) -> Array:
    """Whether a large constant in the loss hides a long way that the gradient still shows."""
    is_rounding = check.noise.level <= 2 * least_noise(site)
    lowest = as_vector(parts_of(run.lowest.params), run.best)
    way = max_abs([jnp.where(site.is_pinned, 0, lowest - site.x)])
    return is_rounding & (way > _LONG_WAY * site.scale.max())


def _is_deafening(run: Run, check: Check) -> Array:
    tally, value = run.tally, run.best.value
    share = max(_DEAFENING, 64 * float(jnp.finfo(value.dtype).eps))
    loss = jnp.maximum(jnp.abs(cast(value, tally.value.dtype)), jnp.abs(tally.start_value))
    noise, size = cast((check.noise.level, max_abs(parts_of(run.reach))), loss.dtype)
    return (noise > share * loss) & (size > _CARRIED_OFF * tally.start_size)
