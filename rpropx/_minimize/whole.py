"""A whole run as one computation, for calls under `jit`, `vmap` or `grad`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.branches import when
from rpropx._core.leaves import PyTree
from rpropx._core.sharding import compiler_sharded, on_mesh_of
from rpropx._core.varying import varying_over
from rpropx._minimize import devices, history, loop, opening, progress
from rpropx._minimize.derivatives import Outcome, as_constant, as_minimum
from rpropx._minimize.ending import Ending, ending_of, faces_reached
from rpropx._minimize.problem import Problem
from rpropx._minimize.result import RunState
from rpropx._minimize.run import NO_END, Limits, Pause, Run

_REPORTS = 100  # A traced run cannot read the clock, so it updates its bar once per percent.


def solve(
    problem: Problem,
    x0: PyTree,
    state: RunState | None,
    limits: Limits,
    *,
    history_rows: int | None,
    tqdm: Any,
) -> tuple[Run, Ending]:
    """The finished run. Only the point that it returns has derivatives, which are a minimum's."""

    objective, runs = problem.objective, devices.axes_of_runs(problem, x0, (state, limits))

    def finished() -> tuple[Run, Ending, Outcome]:
        run = opening.start(problem, varying_over(runs, x0), history_rows=history_rows)
        inputs = run, objective.bounds, state, limits, devices.hidden_inputs(problem, run.pending)
        run = varying_over(runs, on_mesh_of(inputs, run))
        run = _to_the_end(problem, run, state, limits, tqdm)
        ending = ending_of(objective, run, limits)
        faces = faces_reached(objective, run, ending.point or run.best)
        return run, ending, Outcome(ending.success, *faces)

    run, ending, outcome = as_constant(finished)
    point = as_minimum(objective, ending.point or run.best, outcome)
    return run, ending._replace(point=point)


def _to_the_end(
    problem: Problem, run: Run, state: RunState | None, limits: Limits, tqdm: Any
) -> Run:
    """All stretches share one copy of the loop, and so of the loss."""
    first, last = 1 if state is None else 0, 1 if tqdm is None else _REPORTS
    report = (
        None if tqdm is None else progress.traced_reporter(tqdm, limits.max_steps, last + 1 - first)
    )

    def stretch(number: Array, run: Run) -> Run:
        # Stretch 0 is the one evaluation from which a saved state is resumed.
        until = jnp.int32(number * (limits.max_steps // _REPORTS + 1)).clip(1)
        run = loop.advance(problem, run, limits, Pause(jnp.where(number == last, NO_END, until)))
        if state is not None:
            run = when(number == 0, lambda fresh: opening.resume(problem, fresh, state), run)
        if report is not None:
            report(run.steps, run.best.value)
        return run

    run = lax.fori_loop(first, last + 1, stretch, run)
    if run.history is None:
        return run
    return run._replace(
        history=compiler_sharded(history.finish, run.history)(run.history, run.steps)
    )
