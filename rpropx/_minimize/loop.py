"""The compiled loop: step, keep the best point, and decide when and why to stop."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._core.leaves import Layout, PyTree
from rpropx._core.precision import cast, widen
from rpropx._core.vectors import all_of, max_abs
from rpropx._minimize import history
from rpropx._minimize.problem import Point, Problem
from rpropx._minimize.result import Result, RunState, Status
from rpropx._minimize.stationary import is_stationary

RUNNING = -1
_CHECK_EVERY = 20  # steps without progress between tests for a stationary point
_PATIENCE = 300  # steps without progress before giving up: a step size may have far to grow
_MAX_FAILURES = 100  # non-finite evaluations in a row
_RUNAWAY = 1e15  # growth of the parameters that counts as divergence


class Limits(NamedTuple):
    max_steps: Any
    gtol: Any


class Run(NamedTuple):
    current: Point
    best: Point
    opt_state: Any
    reach: PyTree
    start_size: Array
    steps: Array
    idle: Array
    failures: Array
    overflowed: Array
    status: Array
    success: Array
    history: history.History | None


@jax.custom_jvp
def _no_derivative(tree: PyTree) -> PyTree:
    return tree


@_no_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "`rpropx.minimize` cannot be differentiated: steps that follow signs carry no derivative "
        "of the minimizer. Apply `jax.lax.stop_gradient` to its inputs, and get the derivative "
        "from the implicit function theorem, for example with `jax.lax.custom_root`."
    )


def _strongly_typed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.convert_element_type(x, jnp.asarray(x).dtype), tree)


def _as_float(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype if jnp.issubdtype(leaf.dtype, jnp.inexact) else float)


@functools.partial(jax.jit, static_argnames="history_steps")
def start(problem: Problem, x0: PyTree, state: RunState | None, history_steps: int | None) -> Run:
    def evaluate(params: PyTree) -> Point:
        return _strongly_typed(problem.evaluate(problem.project(jax.tree.map(_as_float, params))))

    if state is None:
        current = best = evaluate(x0)
        opt_state, reach = problem.optimizer.init(current.params), None
    else:  # Evaluated anew, because `fun` or `args` may have changed.
        current, best = evaluate(state.current), evaluate(state.best)
        best = optax.tree.where(_is_better(current, best), current, best)
        opt_state, reach = state.opt_state, state.reach
    zero = jnp.zeros((), jnp.int32)
    current, best = _no_derivative((current, best))
    run = Run(
        current=current,
        best=best,
        opt_state=_strongly_typed(opt_state),
        reach=_extend_reach(problem, reach, best),
        start_size=max_abs(problem.parts(best.params)[1]),
        steps=zero,
        idle=zero,
        failures=jnp.where(best.is_usable, zero, _MAX_FAILURES),
        overflowed=jnp.zeros((), bool),
        status=zero + RUNNING,
        success=jnp.zeros((), bool),
        history=None,
    )
    if history_steps is not None:
        run = run._replace(history=history.start(_history_row(run), history_steps))
    return run


@jax.jit
def advance(problem: Problem, run: Run, limits: Limits, until: Any) -> Run:
    """Go on until the run ends or has made `until` steps."""

    def is_due(run: Run) -> Array:
        idle = (run.idle >= _CHECK_EVERY) & (run.idle % _CHECK_EVERY == 0)
        ended = (run.failures >= _MAX_FAILURES) | _meets_gtol(run, limits)
        return idle | ended | (run.steps >= limits.max_steps)

    def stretch(run: Run) -> Run:
        run = lax.while_loop(
            lambda run: (run.status == RUNNING) & (run.steps < until) & ~is_due(run),
            functools.partial(_step, problem),
            run,
        )
        verdict = lax.cond(
            is_due(run),
            lambda: _verdict(problem, run, limits),
            lambda: (run.status, run.success, run.idle),
        )
        return run._replace(status=verdict[0], success=verdict[1], idle=verdict[2])

    def goes_on(run: Run) -> Array:
        return (run.status == RUNNING) & ((run.steps < until) | is_due(run))

    return _no_derivative(lax.while_loop(goes_on, stretch, run))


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
        state=RunState(run.opt_state, run.current.params, best.params, run.reach),
        history=None if run.history is None else jax.jit(history.finish)(run.history, run.steps),
    )


def _step(problem: Problem, run: Run) -> Run:
    params, opt_state = problem.step(run.current, run.opt_state)
    current = problem.evaluate(params)
    better = _is_better(current, run.best)
    # A point that tends to 0 improves until it underflows. Long before that, it has arrived.
    negligible = [1e-16 * jnp.minimum(r, 1) for r in Layout(run.reach).split(run.reach)]
    progress = better & ~_within(problem, current, run.best, negligible)
    best = optax.tree.where(better, current, run.best)
    # An optimizer whose own parameters are lost cannot recover, and -inf cannot be improved on.
    lost = ~all_of(map(jnp.isfinite, problem.parts(params)[1]))
    unbounded = current.value == -jnp.inf
    failures = jnp.where(current.is_usable, 0, run.failures + 1)
    run = run._replace(
        current=current,
        best=best,
        opt_state=opt_state,
        reach=_extend_reach(problem, run.reach, best),
        steps=run.steps + 1,
        idle=jnp.where(progress, 0, run.idle + 1),
        failures=jnp.where(lost | unbounded, _MAX_FAILURES, failures),
        overflowed=unbounded | lost & jnp.isinf(run.current.value),
    )
    if run.history is None:
        return run
    return run._replace(history=history.record(run.history, run.steps, _history_row(run)))


def _verdict(problem: Problem, run: Run, limits: Limits) -> tuple[Array, Array, Array]:
    """The status, the success and the idle count of a run that is due for a decision."""
    best, xs = run.best, problem.parts(run.best.params)[1]
    reach = Layout(run.reach).split(run.reach)
    scales = [jnp.abs(widen(x)) + jnp.minimum(r, 1) for x, r in zip(xs, reach)]
    scales = [jnp.where(scale > 0, scale, 1) for scale in scales]
    stationary, finite_ahead = is_stationary(problem, best, scales, run.idle >= _CHECK_EVERY)
    success = _meets_gtol(run, limits) | stationary & best.is_usable & ~run.overflowed

    # An optimizer that still roams far from its best point is not at the end of its precision.
    roots = [float(jnp.finfo(x.dtype).eps) ** 0.5 * scale for x, scale in zip(xs, scales)]
    level = jnp.abs(run.current.value - best.value) <= 1e-4 * jnp.abs(best.value)
    stuck = (run.idle >= _PATIENCE) & (level | _within(problem, run.current, best, roots))
    out_of_steps, failed = run.steps >= limits.max_steps, run.failures >= _MAX_FAILURES
    far = ~all_of(
        jnp.abs(widen(x))
        < jnp.minimum(_RUNAWAY * (1 + cast(run.start_size, s.dtype)), float(jnp.finfo(x.dtype).max))
        for x, s in zip(xs, scales)
    )
    outcomes = [
        (success if limits.gtol is None else _meets_gtol(run, limits), Status.CONVERGED),
        (success, Status.NO_PROGRESS),
        (run.overflowed | far & (out_of_steps | stuck | failed), Status.DIVERGED),
        (failed | (out_of_steps | stuck) & ~finite_ahead, Status.NON_FINITE),
        (stuck, Status.NO_PROGRESS),
        (out_of_steps, Status.STEP_LIMIT),
    ]
    status = jnp.select([c for c, _ in outcomes], [int(s) for _, s in outcomes], RUNNING)
    return status.astype(jnp.int32), success, run.idle + 1


def _meets_gtol(run: Run, limits: Limits) -> Array:
    gtol = 0 if limits.gtol is None else cast(limits.gtol, run.best.grad_norm.dtype)
    return run.best.is_usable & (run.best.grad_norm <= gtol)


def _is_better(new: Point, old: Point) -> Array:
    """Near a minimum many points round to the same loss. The gradient still tells them apart."""
    tie = (new.value == old.value) & (new.grad_norm < old.grad_norm)
    return new.is_usable & ((new.value < old.value) | tie | ~old.is_usable)


def _within(problem: Problem, a: Point, b: Point, distances: list[Array]) -> Array:
    xs, ys = problem.parts(a.params)[1], problem.parts(b.params)[1]
    return all_of(jnp.abs(widen(x) - widen(y)) <= d for x, y, d in zip(xs, ys, distances))


def _extend_reach(problem: Problem, reach: PyTree, best: Point) -> PyTree:
    layout, xs, _ = problem.parts(best.params)
    sizes = [jnp.abs(widen(x)) for x in xs]
    return layout.join(sizes if reach is None else map(jnp.maximum, sizes, layout.split(reach)))


def _history_row(run: Run) -> history.History:
    point = run.current
    return history.row(point.value, point.grad_norm, point.params, run.opt_state)
