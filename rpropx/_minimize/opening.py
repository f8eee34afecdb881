"""The beginning of a call: a new run, the next slice of one, or a warm start on a changed loss."""

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast
from rpropx._core.vectors import max_abs
from rpropx._minimize import history, stopping
from rpropx._minimize.bookkeeping import extended_reach, is_better
from rpropx._minimize.check.state import blank, either
from rpropx._minimize.check.vector import as_vector
from rpropx._minimize.derivatives import refuse_derivatives
from rpropx._minimize.findings import Finding
from rpropx._minimize.objective import Point, parts_of
from rpropx._minimize.problem import Problem, strongly_typed
from rpropx._minimize.result import RunState, fresh_state
from rpropx._minimize.run import RUNNING, Limits, Phase, Run

# Another compilation of the same loss may round it differently, by about so many times eps.
_SAME_LOSS_IN_EPS = 16
# If the gradient has grown by this factor, what an optimizer has learned is of a far finer scale.
_OUTGROWN = 100


def start(problem: Problem, x0: PyTree, state: RunState | None, *, history_rows: int | None) -> Run:
    """A run that is about to evaluate its first point."""
    objective, phase = problem.objective, Phase.START if state is None else Phase.RESUME
    if state is None:
        x0 = objective.project(strongly_typed(x0))
        state = fresh_state(problem.init(x0), x0)
    else:
        state = strongly_typed(state)
        _check_optimizer(state, jax.eval_shape(problem.init, state.current))
    current, best = (objective.project(params) for params in (state.current, state.best))
    shapes = jax.eval_shape(objective.evaluate, best)
    unknown = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, leaf.dtype), shapes)
    unknown = unknown._replace(params=best, value=unknown.value + jnp.inf)
    run = Run(
        pending=best,
        phase=jnp.int32(int(phase)),
        current=unknown._replace(params=current),
        best=unknown,
        opt_state=state.opt_state,
        reach=state.reach,
        moved=state.moved,
        tally=state.tally,
        check=blank(as_vector(parts_of(best), unknown)),
        lowest=unknown,
        steps=jnp.int32(0),
        evaluations=jnp.int32(0),
        status=jnp.int32(RUNNING),
        success=jnp.zeros((), bool),
        version=state.version,
        history=None,
    )
    if history_rows is not None:
        run = run._replace(history=history.start(run.current, run.opt_state, history_rows))
    return refuse_derivatives(run)


def absorb(problem: Problem, run: Run, point: Point, limits: Limits) -> tuple[Run, Array]:
    """`run` after one of its first evaluations, and whether its optimizer has to start afresh.

    A saved state has its points evaluated anew, because `fun` or `args` may have changed. If the
    best one gives what it gave before, the run goes on as if it had never been cut.
    """
    saved = run.tally
    is_resumed = run.best.is_usable
    is_same = _is_close(run.best.value, saved.value) & _is_close(
        run.best.grad_norm, saved.grad_norm
    )
    is_same &= is_resumed

    # An optimizer that had come to rest has shrunk its steps to nothing.
    had_ended = saved.next_check == 0
    had_ended |= saved.failures >= stopping.MAX_FAILURES
    is_outgrown = cast(run.best.grad_norm, saved.grad_norm.dtype) > _OUTGROWN * saved.grad_norm
    restarts = is_resumed & ~is_same & (had_ended | is_outgrown & problem.is_bare)
    # A restart is a new run from the earlier result, and so forgets the last point.
    takes_point = is_better(point, run.best, limits) & ~restarts | ~is_resumed
    best = either(takes_point, point, run.best)

    reach = either(
        restarts, extended_reach(None, best.params), extended_reach(run.reach, best.params)
    )
    value = cast(best.value, saved.value.dtype)
    fresh = fresh_state(None, best.params).tally._replace(
        steps=jnp.where(restarts, 0, saved.steps),
        next_check=jnp.int32(stopping.FIRST_WAIT),
        failures=jnp.where(best.is_usable, 0, jnp.int32(stopping.MAX_FAILURES)),
        milestone=value,
        start_value=value,
        start_size=cast(max_abs(parts_of(reach)), value.dtype),
    )
    # No `success` rests on an earlier check, since a change of the loss can go unnoticed.
    kept = saved._replace(finding=fresh.finding)
    tally = either(is_same, kept, fresh)
    is_empty = problem.objective.is_empty(point.params)
    tally = tally._replace(finding=jnp.where(is_empty, int(Finding.EMPTY_BOX), tally.finding))

    started = run._replace(
        current=either(restarts, best, point), best=best, reach=reach, tally=tally
    )
    resuming = run._replace(best=point, pending=run.current.params)
    is_first = run.is_in(Phase.RESUME)
    return either(is_first, resuming, started), restarts & ~is_first


def _is_close(new: Array, saved: Array) -> Array:
    slack = _SAME_LOSS_IN_EPS * float(jnp.finfo(new.dtype).eps) * jnp.abs(saved)
    new = cast(new, saved.dtype)
    return jnp.isfinite(saved) & (jnp.abs(new - saved) <= slack)


def _check_optimizer(state: RunState, fresh: PyTree) -> None:
    def described(tree: PyTree) -> PyTree:
        return jax.tree.flatten(jax.tree.map(lambda x: f"{x.dtype}{x.shape}", tree))

    if described(state.opt_state) != described(fresh):
        raise ValueError(
            f"`state` holds a {type(state.opt_state).__name__} that does not fit this `optimizer`. "
            "Pass the optimizer that made it, with the same settings, and with `bounds` only if it "
            "had them. To switch, leave `state` out and start from `x0=result.params`."
        )
