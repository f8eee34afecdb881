"""Running the compiled loop in stretches, so that Ctrl-C and a progress bar get their turn."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rpropx._core.precision import cast
from rpropx._minimize.loop import RUNNING, Limits, Run, advance
from rpropx._minimize.problem import Problem

_STRETCH_SECONDS = 0.2
_TRACED_STRETCHES = 100


def progress_bar_class() -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError(
            '`progress=True` needs tqdm. Run `pip install tqdm`, or `pip install ".[progress]"` in '
            "a clone of rpropx."
        ) from None
    return tqdm


def _show(bar: Any, steps: Any, value: Any) -> None:
    bar.set_postfix(loss=float(value), refresh=False)
    bar.update(int(steps) - bar.n)


def _close(bar: Any) -> None:
    bar.total = bar.n
    bar.close()


def from_python(problem: Problem, run: Run, limits: Limits, started: float, tqdm: Any) -> Run:
    """Each stretch is sized from the time that the one before it took."""
    bar = None if tqdm is None else tqdm(total=limits.max_steps, unit="step")
    # So far only one evaluation is timed. The optimizer may cost ten times that.
    run.steps.block_until_ready()
    steps, done, status = 0, 0.1, RUNNING
    try:
        while status == RUNNING:
            now = time.perf_counter()
            length = max(1, int(done * _STRETCH_SECONDS / max(now - started, 1e-6)))
            run = advance(problem, run, limits, min(steps + length, limits.max_steps))
            status, done, steps, started = int(run.status), length, steps + length, now
            if bar is not None:
                _show(bar, run.steps, run.best.value)
    finally:
        if bar is not None:
            _close(bar)
    return run


@jax.custom_batching.custom_vmap
def _summary(steps: Any, value: Any) -> tuple[Any, Any]:
    """Under `vmap` there is one bar, with the longest run and the lowest loss."""
    return steps, value


@_summary.def_vmap
def _summary_of_batch(size: int, batched: Any, steps: Any, value: Any) -> Any:
    return _summary(jnp.max(steps), jnp.nanmin(value)), (False, False)


def while_traced(problem: Problem, run: Run, limits: Limits, tqdm: Any) -> Run:
    if tqdm is None:
        return advance(problem, run, limits, limits.max_steps)
    bars: list[Any] = []

    def report(index: Any, total: Any, steps: Any, value: Any) -> None:
        if not bars:
            bars.append(tqdm(total=int(total), unit="step"))
        _show(bars[0], steps, value)
        if np.asarray(index) == _TRACED_STRETCHES:
            _close(bars.pop())

    def stretch(index: Any, run: Run) -> Run:
        until = index * (limits.max_steps // _TRACED_STRETCHES + 1)
        run = advance(problem, run, limits, cast(until, run.steps.dtype))
        summary = _summary(run.steps, run.best.value)
        jax.debug.callback(report, index, limits.max_steps, *summary, ordered=True)
        return run

    return lax.fori_loop(1, _TRACED_STRETCHES + 1, stretch, run)
