"""The beginning of a call: a new run, the next slice of one, or a warm start on a changed loss."""

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either
from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast
from rpropx._core.vectors import max_abs
from rpropx._minimize import history, validation
from rpropx._minimize.bookkeeping import extended_reach
from rpropx._minimize.check.bundle import Bundle
from rpropx._minimize.check.state import Stage, blank
from rpropx._minimize.check.vector import as_vector
from rpropx._minimize.findings import Finding
from rpropx._minimize.objective import is_close, parts_of
from rpropx._minimize.problem import Problem, strongly_typed
from rpropx._minimize.result import RunState, fresh_state
from rpropx._minimize.run import Phase, Run

# If the gradient has grown by this factor, what an optimizer has learned is of a far finer scale.
_OUTGROWN = 100


def start(problem: Problem, x0: PyTree, *, history_rows: int | None) -> Run:
    """A run that is about to evaluate its first point."""
    objective = problem.objective
    x0 = objective.project(strongly_typed(x0))
    state = fresh_state(problem.init(x0), x0)
    shapes = jax.eval_shape(objective.evaluate, x0)
    unknown = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, leaf.dtype), shapes)
    unknown = unknown._replace(params=x0, value=unknown.value + jnp.inf)
    reach, x = extended_reach(state.reach, x0), as_vector(parts_of(x0), unknown)
    tally = state.tally._replace(
        start_size=cast(max_abs(parts_of(reach)), state.tally.start_size.dtype),
        finding=jnp.where(objective.is_empty(x0), int(Finding.EMPTY_BOX), state.tally.finding),
    )
    run = Run(
        phase=jnp.int32(int(Phase.START)),
        pending=x0,
        current=unknown,
        best=unknown,
        opt_state=state.opt_state,
        reach=reach,
        moved=state.moved,
        tally=tally,
        check=_no_check(x),
        lowest=unknown,
        steps=jnp.int32(0),
        evaluations=jnp.int32(0),
        validation=None if problem.validate is None else validation.start(unknown),
        history=None,
    )
    if history_rows is None:
        return run
    return run._replace(history=history.start(run.row(), history_rows))


def resume(problem: Problem, fresh: Run, state: RunState) -> Run:
    """The run that `state` saved. `fresh` is a new run, which has evaluated its best point.

    If that point gives what it gave before, the run goes on as if it had never been cut. Otherwise
    `fun` or `args` has changed, and only the optimizer goes on, or `fresh` takes its place.
    """
    state = strongly_typed(state)
    _check_optimizer(state, fresh.opt_state)
    saved, best = state.tally, fresh.best
    is_same = is_close(best.value, saved.value) & is_close(best.grad_norm, saved.grad_norm)
    # An optimizer that had come to rest has shrunk its steps to nothing.
    is_outgrown = cast(best.grad_norm, saved.grad_norm.dtype) > _OUTGROWN * saved.grad_norm
    restarts = best.is_usable & ~is_same & (saved.has_ended | is_outgrown & problem.is_bare)

    # No `success` rests on an earlier check, since a change of the loss can go unnoticed.
    kept = saved._replace(
        finding=fresh.tally.finding, next_check=jnp.where(saved.has_ended, 0, saved.next_check)
    )
    warm = fresh.tally._replace(steps=saved.steps)
    current = problem.objective.project(state.current)
    resumed = fresh._replace(
        phase=jnp.int32(int(Phase.START)),
        pending=current,
        current=best._replace(params=current),
        check=_no_check(fresh.check.opened().probe),
        opt_state=state.opt_state,
        reach=extended_reach(state.reach, best.params),
        moved=state.moved,
        tally=either(is_same, kept, warm),
    )
    if fresh.validation is not None and state.validated is not None:
        resumed = validation.resumed(resumed, state.validated, problem)
    return either(restarts, fresh, resumed)


def _no_check(x: Array) -> Bundle:
    return Bundle.of(blank(x).entering(Stage.DONE))


def _check_optimizer(state: RunState, fresh: PyTree) -> None:
    def described(tree: PyTree) -> PyTree:
        return jax.tree.flatten(jax.tree.map(lambda x: f"{x.dtype}{x.shape}", tree))

    if described(state.opt_state) != described(fresh):
        raise ValueError(
            f"`state` holds a {type(state.opt_state).__name__} that does not fit this `optimizer`. "
            "Pass the optimizer that made it, with the same settings, and with `bounds` or "
            "`frozen` only if it had them. To switch, leave `state` out and start from "
            "`x0=result.params`."
        )
