"""Running the compiled loop in stretches, so that Ctrl-C and a progress bar get their turn."""

import time
from typing import Any

import numpy as np

from rpropx._core.leaves import PyTree
from rpropx._minimize import history, progress
from rpropx._minimize.programs import Bound
from rpropx._minimize.result import RunState
from rpropx._minimize.run import NO_END, Limits, Run

BUFFER_ROWS = 2048  # Outside `jit`, the history is fetched from a buffer of this size.
_STRETCH_SECONDS = 0.2  # Ctrl-C waits about this long.
_SHORTEST_SECONDS = 1e-6  # A coarse clock can report that no time has passed.


def from_python(
    program: Bound, run: Run, state: RunState | None, limits: Limits, *, tqdm: Any
) -> Run:
    """Run to the end, with each stretch sized from the time that the one before it took.

    Args:
        run: A new run, at the best point of `state` if there is one.
        tqdm: The class of the progress bar, or `None` for no bar.
    """
    evaluations = 0
    if state is not None:
        run, evaluations = program.resume(program.advance(run, limits, until=1), state), 1
    bar = None if tqdm is None else progress.Bar(tqdm, limits.max_steps)
    log = None if run.history is None else history.Log()
    longest = NO_END if log is None else BUFFER_ROWS - 1
    pace = program.pace(run.pending)
    try:
        while True:
            started, before = time.perf_counter(), evaluations
            until = min(evaluations + min(pace.evaluations, longest), NO_END)
            run = program.advance(run, limits, until=until)
            phase, evaluations = _fetched((run.phase, run.evaluations))  # This waits for the run.
            seconds = max(time.perf_counter() - started, _SHORTEST_SECONDS)
            pace.evaluations = max(1, int((evaluations - before) * _STRETCH_SECONDS / seconds))
            if log is not None and run.history is not None:
                log.copy_from(run.history, int(run.steps))
            if bar is not None:
                bar.show(run.steps, run.best.value)
            if phase >= 0:
                break
    finally:
        if bar is not None:
            bar.close()
    return run if log is None else run._replace(history=log.history())


def _fetched(counts: PyTree) -> list[int]:
    return [int(np.asarray(count)) for count in counts]
