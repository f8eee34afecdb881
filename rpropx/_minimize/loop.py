"""The compiled loop. Each round evaluates one point, and learns from it.

The start, the optimizer's steps and the probes of a check all pass through the same evaluation.
So the loss is compiled once, which for a differential equation takes most of the time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.branches import in_any_run, when_in_loop, when_in_loop_on_cpu
from rpropx._core.leaves import PyTree
from rpropx._core.sharding import compiler_sharded
from rpropx._minimize import bookkeeping, checking, history, validation
from rpropx._minimize.objective import Point
from rpropx._minimize.problem import Problem, line_search_evaluations, strongly_typed
from rpropx._minimize.result import Moved
from rpropx._minimize.run import Limits, Pause, Phase, Run


class _Stepping(NamedTuple):
    """The fields of a `Run` that an update changes."""

    pending: PyTree
    opt_state: Any
    moved: PyTree
    evaluations: Array


def advance(problem: Problem, run: Run, limits: Limits, pause: Pause) -> Run:
    """Go on until the run ends or reaches `pause`."""

    def goes_on(run: Run) -> Array:
        is_early = run.evaluations < pause.evaluations
        if pause.after_step is not None:
            last = validation.next_multiple(pause.after_step, limits.check_every)
            is_early &= ~run.is_in(Phase.STEP) | (run.tally.steps < last)
        # With one condition for a whole batch, `vmap` need not copy the finished runs in each
        # round. They go through the motions instead, and nothing below changes them.
        return in_any_run(run.is_running & is_early)

    return lax.while_loop(goes_on, functools.partial(_one_round, problem, limits), run)


def _one_round(problem: Problem, limits: Limits, run: Run) -> Run:
    # The user's functions keep an explicit mesh, because they may name its axes.
    run = problem.compiler_sharded(_with_step, run) if problem.is_bare else _with_step(problem, run)
    point = strongly_typed(problem.objective.evaluate(run.pending))
    ran = run.is_running
    run = problem.compiler_sharded(_with_point, run, point, limits)
    if run.validation is not None:
        run = validation.after_round(problem, run, point, limits, ran=ran)
    if run.history is not None:
        run = run._replace(history=compiler_sharded(_with_row, run.history)(run))
    return run


def _with_point(problem: Problem, run: Run, point: Point, limits: Limits) -> Run:
    run = run._replace(evaluations=jnp.where(run.is_running, run.evaluations + 1, run.evaluations))
    return checking.advance(problem, bookkeeping.after_step(run, point, limits), point, limits)


def _with_row(run: Run) -> history.History:
    assert run.history is not None
    return history.record(run.history, run.steps, run.row())


def _with_step(problem: Problem, run: Run) -> Run:
    """`run`, with the optimizer's next point pending if a step is due."""

    def mark(moved: Array, new: Array, old: Array) -> Array:
        return jnp.where(new != old, int(Moved.JUST_NOW), jnp.minimum(moved, int(Moved.EARLIER)))

    def step(before: _Stepping, current: Point) -> _Stepping:
        pending, opt_state = problem.step(current, before.opt_state)
        moved = before.moved
        return _Stepping(
            pending=pending,
            opt_state=opt_state,
            moved=moved if problem.is_bare else jax.tree.map(mark, moved, pending, current.params),
            evaluations=sum(line_search_evaluations(opt_state), before.evaluations),
        )

    before = _Stepping._make(getattr(run, name) for name in _Stepping._fields)
    # Another optimizer may evaluate the loss, which costs too much to do in vain.
    branch = when_in_loop_on_cpu if problem.is_bare else when_in_loop
    after = branch(step, run.is_in(Phase.STEP), before, run.current)
    return run._replace(**after._asdict())
