"""The compiled loop: step, and keep the best point, until `stopping` ends the run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._core.leaves import PyTree
from rpropx._core.precision import widen
from rpropx._core.vectors import all_of, max_abs
from rpropx._minimize import history, stopping
from rpropx._minimize.derivatives import refuse_derivatives
from rpropx._minimize.objective import Point, layout_of, parts_of
from rpropx._minimize.problem import Problem
from rpropx._minimize.result import Result, RunState
from rpropx._minimize.run import RUNNING, Limits, Run


@functools.partial(jax.jit, static_argnames="history_steps")
def start(
    problem: Problem, x0: PyTree, state: RunState | None, *, history_steps: int | None
) -> Run:
    """A run at `x0`, or at `state` if there is one, with room for so many steps of history."""
    objective = problem.objective

    def evaluate(params: PyTree) -> Point:
        params = objective.project(jax.tree.map(_as_float, params))
        return _strongly_typed(objective.evaluate(params))

    if state is None:
        current = best = evaluate(x0)
        opt_state, reach = problem.optimizer.init(current.params), None
    else:
        # The points are evaluated anew, because `fun` or `args` may have changed.
        current, best = evaluate(state.current), evaluate(state.best)
        best = optax.tree.where(_is_better(current, best), current, best)
        opt_state, reach = state.opt_state, state.reach
    zero = jnp.zeros((), jnp.int32)
    current, best = refuse_derivatives((current, best))
    run = Run(
        current=current,
        best=best,
        opt_state=_strongly_typed(opt_state),
        reach=_extend_reach(reach, best),
        start_size=max_abs(parts_of(best.params)),
        steps=zero,
        idle=zero,
        failures=jnp.where(best.is_usable, zero, stopping.MAX_FAILURES),
        overflowed=jnp.zeros((), bool),
        status=zero + RUNNING,
        success=jnp.zeros((), bool),
        history=None,
    )
    if history_steps is not None:
        run = run._replace(history=history.start(_history_row(run), history_steps))
    return run


@jax.jit
def advance(problem: Problem, run: Run, limits: Limits, *, until: Any) -> Run:
    """Go on until the run ends or has made `until` steps."""

    def can_step(run: Run) -> Array:
        return (run.status == RUNNING) & (run.steps < until) & ~stopping.is_due(run, limits)

    def step_to_next_verdict(run: Run) -> Run:
        run = lax.while_loop(can_step, functools.partial(_step, problem), run)
        verdict = lax.cond(
            stopping.is_due(run, limits),
            lambda: stopping.verdict(problem.objective, run, limits),
            lambda: stopping.Verdict(status=run.status, success=run.success, idle=run.idle),
        )
        return run._replace(status=verdict.status, success=verdict.success, idle=verdict.idle)

    def goes_on(run: Run) -> Array:
        return (run.status == RUNNING) & ((run.steps < until) | stopping.is_due(run, limits))

    return refuse_derivatives(lax.while_loop(goes_on, step_to_next_verdict, run))


def result(run: Run) -> Result:
    best = run.best
    return Result(
        params=best.params,
        value=best.value,
        grad=best.grad,
        aux=best.aux,
        steps=run.steps,
        status=run.status,
        success=run.success,
        state=RunState(
            opt_state=run.opt_state, current=run.current.params, best=best.params, reach=run.reach
        ),
        history=None if run.history is None else jax.jit(history.finish)(run.history, run.steps),
    )


def _step(problem: Problem, run: Run) -> Run:
    params, opt_state = problem.step(run.current, run.opt_state)
    current = problem.objective.evaluate(params)
    better = _is_better(current, run.best)
    progress = better & ~stopping.is_negligible_move(run, current)
    best = optax.tree.where(better, current, run.best)
    # An optimizer whose own parameters are lost cannot recover, and -inf cannot be improved on.
    lost = ~all_of(map(jnp.isfinite, parts_of(params)))
    unbounded = current.value == -jnp.inf
    failures = jnp.where(current.is_usable, 0, run.failures + 1)
    run = run._replace(
        current=current,
        best=best,
        opt_state=opt_state,
        reach=_extend_reach(run.reach, best),
        steps=run.steps + 1,
        idle=jnp.where(progress, 0, run.idle + 1),
        failures=jnp.where(lost | unbounded, stopping.MAX_FAILURES, failures),
        overflowed=unbounded | lost & jnp.isinf(run.current.value),
    )
    if run.history is None:
        return run
    return run._replace(history=history.record(run.history, run.steps, _history_row(run)))


def _is_better(new: Point, old: Point) -> Array:
    """Near a minimum many points round to the same loss. The gradient still tells them apart."""
    tie = (new.value == old.value) & (new.grad_norm < old.grad_norm)
    return new.is_usable & ((new.value < old.value) | tie | ~old.is_usable)


def _extend_reach(reach: PyTree, best: Point) -> PyTree:
    layout = layout_of(best.params)
    sizes = [jnp.abs(widen(x)) for x in layout.split(best.params)]
    return layout.join(sizes if reach is None else map(jnp.maximum, sizes, layout.split(reach)))


def _history_row(run: Run) -> history.History:
    point = run.current
    return history.row(point.value, point.grad_norm, point.params, run.opt_state)


def _strongly_typed(tree: PyTree) -> PyTree:
    """`tree` without weak types, which the first step would change and so force a new trace."""
    return jax.tree.map(lambda x: lax.convert_element_type(x, jnp.asarray(x).dtype), tree)


def _as_float(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype if jnp.issubdtype(leaf.dtype, jnp.inexact) else float)
