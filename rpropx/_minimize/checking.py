"""A check as part of a run: starting it, feeding it, and acting on what it found."""

import jax.numpy as jnp
from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast
from rpropx._core.vectors import max_abs
from rpropx._minimize import stopping
from rpropx._minimize.bookkeeping import extended_reach, is_better
from rpropx._minimize.check import stages
from rpropx._minimize.check.noise import least_noise
from rpropx._minimize.check.state import Site, Stage, either
from rpropx._minimize.check.vector import as_vector, sample_of
from rpropx._minimize.findings import Finding, first_that_holds, is_any, is_minimum
from rpropx._minimize.objective import Point, layout_of, parts_of
from rpropx._minimize.problem import Problem
from rpropx._minimize.result import Moved
from rpropx._minimize.run import Limits, Phase, Run

# With many parameters, a check may take as many directions as the run has taken steps. One
# that could not finish gets twice as many the next time.
_LEAST_BUDGET = 128
# A run that has carried its parameters off may meet noise that hides any slope. So there it gets no
# `success` if the noise exceeds this share of the loss, both at the start and now.
_DEAFENING, _CARRIED_OFF = 1e-3, 2
_LONG_WAY = 1e-2  # This is a share of the largest parameter.


def start(run: Run, site: Site) -> Run:
    return run._replace(check=stages.start(site), lowest=run.best)


def absorb(problem: Problem, run: Run, site: Site, point: Point, limits: Limits) -> Run:
    """`run` after a probe. If that was the last one, it has the finding and any lower point."""
    tally = run.tally
    earlier = jnp.where(tally.is_unfinished, 2 * tally.probes, 0)
    budget = jnp.maximum(jnp.maximum(tally.steps, earlier), _LEAST_BUDGET)
    is_last = run.is_in(Phase.LAST_PROBE)
    check = stages.advance(site, run.check, sample_of(site, point), budget=budget, is_last=is_last)
    is_lowest = check.is_candidate & is_better(point, run.lowest, limits)
    run = run._replace(check=check, lowest=either(is_lowest, point, run.lowest))
    return either(is_done(run), _concluded(problem, run, site, limits), run)


def is_done(run: Run) -> Array:
    return run.check.stage == int(Stage.DONE)


def _concluded(problem: Problem, run: Run, site: Site, limits: Limits) -> Run:
    tally, check = run.tally, run.check
    finding, is_last = stages.finding(site, check), run.is_in(Phase.LAST_PROBE)
    is_held = jnp.zeros((), bool) if problem.is_bare else _is_held(run, site)
    finding = first_that_holds(
        (is_minimum(finding) & _is_deafening(run), Finding.ROUGH),
        (is_minimum(finding) & is_last & _is_cut_short(run, site), Finding.SLIGHTLY_LOWER),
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
        is_unfinished=check.signs.unfinished,
        milestone=cast(best.value, tally.milestone.dtype),
    )
    tally = either(is_last, tally, rescheduled)
    return run._replace(
        best=best,
        current=either(moves, best, run.current),
        reach=extended_reach(run.reach, best.params),
        tally=tally._replace(finding=finding, noise=cast(check.noise.level, tally.noise.dtype)),
    )


def _is_held(run: Run, site: Site) -> Array:
    """Whether the lowest point moves a coordinate that the optimizer seems to hold on purpose.

    A frozen coordinate has never moved. A clipped one stays put although it is far from level.
    """
    layout = layout_of(run.best.params)

    def vector(tree: PyTree) -> Array:
        return as_vector(layout.split(tree), run.best)

    moved = vector(run.moved)
    way_to_level = jnp.sqrt(site.eps) * site.scale
    is_steep = jnp.abs(site.grad) > run.check.noise.stiffness * way_to_level
    is_clipped = (moved != int(Moved.JUST_NOW)) & (vector(run.current.params) == site.x) & is_steep
    is_frozen = moved == int(Moved.NEVER)
    is_changed = vector(run.lowest.params) != vector(run.best.params)
    return (is_changed & (run.check.influence > 0) & (is_frozen | is_clipped)).any()


def _is_cut_short(run: Run, site: Site) -> Array:
    """Whether a large constant in the loss hides a long way that the gradient still shows."""
    is_rounding = run.check.noise.level <= 2 * least_noise(site)
    lowest = as_vector(parts_of(run.lowest.params), run.best)
    way = max_abs([jnp.where(site.is_pinned, 0, lowest - site.x)])
    return is_rounding & (way > _LONG_WAY * site.scale.max())


def _is_deafening(run: Run) -> Array:
    tally, value = run.tally, run.best.value
    share = max(_DEAFENING, 64 * float(jnp.finfo(value.dtype).eps))
    loss = jnp.maximum(jnp.abs(cast(value, tally.value.dtype)), jnp.abs(tally.start_value))
    noise, size = cast((run.check.noise.level, max_abs(parts_of(run.reach))), loss.dtype)
    return (noise > share * loss) & (size > _CARRIED_OFF * tally.start_size)
