"""Running the compiled loop in stretches, so that Ctrl-C, a bar and a callback get their turn."""

import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rpropx._minimize import history, progress
from rpropx._minimize.ending import result_of
from rpropx._minimize.findings import Status
from rpropx._minimize.programs import Bound
from rpropx._minimize.result import Result, RunState
from rpropx._minimize.run import NO_END, Limits, Pause, Phase, Run
from rpropx._minimize.variables import Variables

BUFFER_ROWS = 2048  # Outside `jit`, the history is fetched from a buffer of this size.
_STRETCH_SECONDS = 0.2  # Ctrl-C waits about this long.
_SHORTEST_SECONDS = 1e-6  # A coarse clock can report that no time has passed.


def from_python(
    program: Bound,
    run: Run,
    state: RunState | None,
    limits: Limits,
    *,
    variables: Variables,
    tqdm: Any,
    callback: Callable[[Result], Any] | None,
) -> Result:
    """Run to the end, with each stretch sized from the time that the one before it took.

    Args:
        run: A new run, at the best point of `state` if there is one.
        tqdm: The class of the progress bar, or `None` for no bar.
    """
    # `called_at` is the step, over all slices, at which the callback last had its turn.
    evaluations, called_at = 0, None if callback is None else 0
    if state is not None:
        run, _ = program.advance(run, limits, Pause(evaluations=1, after_step=called_at))
        run, evaluations = program.resume(run, state), 1
        called_at = None if callback is None else _fetched(run.tally.steps)
    bar = None if tqdm is None else progress.Bar(tqdm, limits.max_steps)
    log = None if run.history is None else history.Log()
    longest = NO_END if log is None else BUFFER_ROWS - 1
    pace = program.pace(run.pending)

    def result() -> Result:
        logged = run if log is None else run._replace(history=log.history())
        return result_of(logged, ending, variables)

    try:
        while True:
            started, before = time.perf_counter(), evaluations
            until = min(evaluations + min(pace.evaluations, longest), NO_END)
            run, ending = program.advance(run, limits, Pause(until, after_step=called_at))
            phase, evaluations = _fetched(run.phase), _fetched(run.evaluations)
            seconds = max(time.perf_counter() - started, _SHORTEST_SECONDS)
            pace.evaluations = max(1, int((evaluations - before) * _STRETCH_SECONDS / seconds))
            if log is not None and run.history is not None:
                log.copy_from(run.history, _fetched(run.steps))
            if bar is not None:
                bar.show(run.steps, run.best.value)
            has_ended = phase >= 0
            if callback is not None and (has_ended or phase == Phase.STEP):
                steps = _fetched(run.tally.steps)
                if steps != called_at and steps % limits.check_every == 0:
                    called_at = steps
                    so_far = result() if has_ended else _with_status(result(), Status.STEP_LIMIT)
                    if callback(so_far) and not has_ended:
                        return _with_status(so_far, Status.STOPPED)
            if has_ended:
                return result()
    finally:
        if bar is not None:
            bar.close()


def _with_status(result: Result, status: Status) -> Result:
    return result._replace(status=jnp.int32(int(status)))


def _fetched(count: Array) -> int:
    """This waits for the run. NumPy does it in a fraction of the time that `int(count)` takes."""
    return int(np.asarray(count))
