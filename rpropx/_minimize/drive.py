"""Running the compiled loop in stretches, so that Ctrl-C and a progress bar get their turn."""

import time
from typing import Any

from jax import lax

from rpropx._core.precision import cast
from rpropx._minimize import progress
from rpropx._minimize.loop import advance
from rpropx._minimize.problem import Problem
from rpropx._minimize.run import RUNNING, Limits, Run

_STRETCH_SECONDS = 0.2  # Ctrl-C waits about this long.
_START_IN_STEPS = 0.1  # The start is one evaluation, and a whole step may cost ten times that.
_SHORTEST_SECONDS = 1e-6  # A coarse clock can report that no time has passed.
_TRACED_STRETCHES = 100  # A traced run cannot read the clock, so it reports once per percent.


def from_python(problem: Problem, run: Run, limits: Limits, *, started: float, tqdm: Any) -> Run:
    """Run to the end, with each stretch sized from the time that the one before it took.

    Args:
        started: The `time.perf_counter()` from just before `run` was started.
        tqdm: The class of the progress bar, or `None` for no bar.
    """
    bar = None if tqdm is None else progress.Bar(tqdm, limits.max_steps)
    run.steps.block_until_ready()
    steps, timed_steps, status = 0, _START_IN_STEPS, RUNNING
    try:
        while status == RUNNING:
            now = time.perf_counter()
            seconds = max(now - started, _SHORTEST_SECONDS)
            length = max(1, int(timed_steps * _STRETCH_SECONDS / seconds))
            steps += length
            run = advance(problem, run, limits, until=min(steps, limits.max_steps))
            status = int(run.status)  # This waits for the stretch to end.
            timed_steps, started = length, now
            if bar is not None:
                bar.show(run.steps, run.best.value)
    finally:
        if bar is not None:
            bar.close()
    return run


def while_traced(problem: Problem, run: Run, limits: Limits, *, tqdm: Any) -> Run:
    """Run to the end under `jit` or `vmap`: in one stretch, unless there is a bar to update."""
    if tqdm is None:
        return advance(problem, run, limits, until=limits.max_steps)
    report = progress.traced_reporter(tqdm, limits.max_steps)

    def stretch(number: Any, run: Run) -> Run:
        until = number * (limits.max_steps // _TRACED_STRETCHES + 1)
        run = advance(problem, run, limits, until=cast(until, run.steps.dtype))
        report(run.steps, run.best.value, is_last=number == _TRACED_STRETCHES)
        return run

    return lax.fori_loop(1, _TRACED_STRETCHES + 1, stretch, run)
