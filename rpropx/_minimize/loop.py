"""The compiled loop. Each round evaluates one point, learns from it, and names the next.

The start, the optimizer's steps and the probes of a check all pass through the same evaluation.
So the loss is compiled once, which for a differential equation takes most of the time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast
from rpropx._minimize import bookkeeping, checking, history, opening, stopping
from rpropx._minimize.check import vector
from rpropx._minimize.check.state import either
from rpropx._minimize.derivatives import refuse_derivatives
from rpropx._minimize.findings import Status, first_that_holds
from rpropx._minimize.objective import Point
from rpropx._minimize.problem import Problem, line_search_evaluations, strongly_typed
from rpropx._minimize.result import Moved, Tally
from rpropx._minimize.run import RUNNING, Limits, Phase, Run


class _Stepping(NamedTuple):
    """The fields of a `Run` that an update changes."""

    pending: PyTree
    opt_state: Any
    moved: PyTree
    evaluations: Array


def advance(problem: Problem, run: Run, limits: Limits, *, until: Any) -> Run:
    """Go on until the run ends or has made `until` evaluations."""

    def goes_on(run: Run) -> Array:
        return (run.status == RUNNING) & (run.evaluations < until)

    def one_round(run: Run) -> Run:
        point = strongly_typed(problem.objective.evaluate(run.pending))
        return _after_evaluation(problem, run, point, limits)

    run = lax.while_loop(goes_on, one_round, run)
    success = stopping.is_success(bookkeeping.facts(run, limits))
    return refuse_derivatives(run._replace(success=success, tally=_to_be_saved(run)))


def _to_be_saved(run: Run) -> Tally:
    """The tally, with what the next call needs to tell whether its loss is the same."""
    is_over = (run.status != RUNNING) & (run.status != int(Status.STEP_LIMIT))
    value, grad_norm = cast((run.best.value, run.best.grad_norm), run.tally.value.dtype)
    ended = run.tally._replace(
        value=value, grad_norm=grad_norm, next_check=jnp.where(is_over, 0, run.tally.next_check)
    )
    return either(run.status == RUNNING, run.tally, ended)


def _after_evaluation(problem: Problem, run: Run, point: Point, limits: Limits) -> Run:
    # Under `vmap` a finished run goes through the motions, and must not ask for any work.
    is_running = run.status == RUNNING
    run = run._replace(evaluations=run.evaluations + 1)
    run = either(run.is_in(Phase.STEP), bookkeeping.after_step(run, point, limits), run)
    # The optimizer's state and the history can be large, so they stay out of the decision.
    decided, restarts = _when(
        is_running & _needs_decision(run, limits),
        lambda carry: _decided(problem, carry[0], point, limits),
        (run._replace(opt_state=None, history=None), jnp.zeros((), bool)),
    )
    opt_state = _when(restarts, lambda _: problem.init(decided.current.params), run.opt_state)
    run = decided._replace(opt_state=opt_state, history=run.history)
    if run.history is not None:
        run = run._replace(history=history.record(run.history, run.steps, run.current, opt_state))
    return _stepped(problem, run)


def _needs_decision(run: Run, limits: Limits) -> Array:
    """False after an ordinary step, which is followed by another."""
    facts = bookkeeping.facts(run, limits)
    ends = stopping.status(facts, is_checked=jnp.zeros((), bool)) != RUNNING
    return ~run.is_in(Phase.STEP) | stopping.is_check_due(facts) | ends


def _decided(problem: Problem, run: Run, point: Point, limits: Limits) -> tuple[Run, Array]:
    """Learn from a first point or a probe, and choose between a probe, a step and the end."""
    objective = problem.objective
    is_opening, was_probe = (
        run.is_in(Phase.RESUME, Phase.START),
        run.is_in(Phase.PROBE, Phase.LAST_PROBE),
    )
    opened, restarts = opening.absorb(problem, run, point, limits)
    run = either(is_opening, opened, run)
    site = vector.site_of(objective, run.best, run.reach, seed=run.tally.steps)
    run = lax.cond(
        was_probe, lambda: checking.absorb(problem, run, site, point, limits), lambda: run
    )

    facts = bookkeeping.facts(run, limits)
    is_checked = was_probe & checking.is_done(run)
    status = stopping.status(facts, is_checked=is_checked & run.is_in(Phase.PROBE))
    # A check that ends the run does so at the step limit too, so that slices stop with one call.
    is_decided = run.is_in(Phase.LAST_PROBE) | is_checked & (status != int(Status.STEP_LIMIT))
    phase = first_that_holds(
        (run.is_in(Phase.RESUME), Phase.START),
        (was_probe & ~is_checked, run.phase),
        (~was_probe & stopping.is_check_due(facts), Phase.PROBE),
        (~is_decided & stopping.is_last_check_due(facts), Phase.LAST_PROBE),
        otherwise=Phase.STEP,
    )
    run = run._replace(phase=phase, status=jnp.where(phase == int(Phase.STEP), status, RUNNING))

    is_probing = run.is_in(Phase.PROBE, Phase.LAST_PROBE)
    site = vector.site_of(objective, run.best, run.reach, seed=run.tally.steps)
    run = either(is_probing & (~was_probe | is_checked), checking.start(run, site), run)
    probe = vector.moved(objective, run.best, site, run.check.probe)
    return run._replace(pending=either(is_probing, probe, run.pending)), restarts & is_opening


def _stepped(problem: Problem, run: Run) -> Run:
    """`run`, with the optimizer's next point pending if a step is due."""

    def mark(moved: Array, new: Array, old: Array) -> Array:
        return jnp.where(new != old, int(Moved.JUST_NOW), jnp.minimum(moved, int(Moved.EARLIER)))

    def step(before: _Stepping) -> _Stepping:
        pending, opt_state = problem.step(run.current, before.opt_state)
        return _Stepping(
            pending=pending,
            opt_state=opt_state,
            moved=jax.tree.map(mark, before.moved, pending, run.current.params),
            evaluations=before.evaluations + line_search_evaluations(opt_state),
        )

    before = _Stepping._make(getattr(run, name) for name in _Stepping._fields)
    is_due = (run.status == RUNNING) & run.is_in(Phase.STEP)
    return run._replace(**_when(is_due, step, before)._asdict())


def _when(condition: Array, change: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`change(tree)` if `condition` holds, and otherwise `tree`.

    This is a loop of one round or none. Unlike `lax.cond`, it never copies what it leaves alone,
    and under `vmap` it is skipped when no run of the batch needs it.
    """
    _, tree = lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.zeros((), bool), change(carry[1])),
        (condition, tree),
    )
    return tree
