"""Running the compiled loop in stretches, so that Ctrl-C and a progress bar get their turn."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rpropx._minimize import history, progress
from rpropx._minimize.programs import Bound
from rpropx._minimize.run import RUNNING, Limits, Run

BUFFER_ROWS = 2048  # Outside `jit`, the history is fetched from a buffer of this size.
_STRETCH_SECONDS = 0.2  # Ctrl-C waits about this long.
_SHORTEST_SECONDS = 1e-6  # A coarse clock can report that no time has passed.
_TRACED_STRETCHES = 100  # A traced run cannot read the clock, so it reports once per percent.
_NO_END = np.iinfo(np.int32).max


def from_python(program: Bound, run: Run, limits: Limits, *, tqdm: Any) -> Run | None:
    """Run to the end, with each stretch sized from the time that the one before it took.

    The result is `None` if the run proves to be traced, as when its loss closes over a value under
    `vmap`. Only an evaluation shows that.

    Args:
        tqdm: The class of the progress bar, or `None` for no bar.
    """
    started = time.perf_counter()
    run = program.advance(run, limits, until=1)
    if isinstance(run.status, jax.core.Tracer):
        return None
    bar = None if tqdm is None else progress.Bar(tqdm, limits.max_steps)
    log = None if run.history is None else history.Log()
    longest = _NO_END if log is None else BUFFER_ROWS - 1
    length = 1
    try:
        while True:
            status, evaluations = int(run.status), int(run.evaluations)  # This waits for the run.
            seconds = max(time.perf_counter() - started, _SHORTEST_SECONDS)
            length = min(max(1, int(length * _STRETCH_SECONDS / seconds)), longest)
            if log is not None and run.history is not None:
                log.copy_from(run.history, int(run.steps))
            if bar is not None:
                bar.show(run.steps, run.best.value)
            if status != RUNNING:
                break
            started = time.perf_counter()
            run = program.advance(run, limits, until=min(evaluations + length, _NO_END))
    finally:
        if bar is not None:
            bar.close()
    return run if log is None else run._replace(history=log.history())


def while_traced(program: Bound, run: Run, limits: Limits, *, tqdm: Any) -> Run:
    """Run to the end under `jit` or `vmap`: in one stretch, unless there is a bar to update."""
    if tqdm is None:
        run = program.advance(run, limits, until=_NO_END)
    else:
        report = progress.traced_reporter(tqdm, limits.max_steps)

        def stretch(number: Any, run: Run) -> Run:
            is_last = number == _TRACED_STRETCHES
            until = jnp.int32(number * (limits.max_steps // _TRACED_STRETCHES + 1))
            run = program.advance(run, limits, until=jnp.where(is_last, _NO_END, until))
            report(run.steps, run.best.value, is_last=is_last)
            return run

        run = lax.fori_loop(1, _TRACED_STRETCHES + 1, stretch, run)
    if run.history is None:
        return run
    return run._replace(history=jax.jit(history.finish)(run.history, run.steps))
