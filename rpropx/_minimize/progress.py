"""The progress bar of `minimize`, updated from Python or from inside a compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def bar_class() -> Any:
    """tqdm's bar. It is imported only here, because it is optional."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError(
            '`progress=True` needs tqdm. Run `pip install tqdm`, or `pip install ".[progress]"` in '
            "a clone of rpropx."
        ) from None
    return tqdm


class Bar:
    """The steps made so far, and the best loss."""

    def __init__(self, tqdm: Any, max_steps: Any):
        self._bar = tqdm(total=int(max_steps), unit="step")

    def show(self, steps: Any, value: Any) -> None:
        self._bar.set_postfix(loss=float(value), refresh=False)
        self._bar.update(int(steps) - self._bar.n)

    def close(self) -> None:
        """Leave a full bar, also after a run that needed fewer steps than it was allowed."""
        self._bar.total = self._bar.n
        self._bar.close()


def traced_reporter(tqdm: Any, max_steps: Any) -> Callable[..., None]:
    """A function `report(steps, value, is_last=)` that works under `jit` and `vmap`.

    The compiled program may run many times, so each run opens a bar with its first report.
    """
    bar: Bar | None = None

    def on_host(max_steps: Any, steps: Any, value: Any, is_last: Any) -> None:
        nonlocal bar
        if bar is None:
            bar = Bar(tqdm, max_steps)
        bar.show(steps, value)
        if is_last:
            bar.close()
            bar = None

    def report(steps: Array, value: Array, *, is_last: Array) -> None:
        steps, value = _summary(steps, value)
        jax.debug.callback(on_host, max_steps, steps, value, is_last, ordered=True)

    return report


@jax.custom_batching.custom_vmap
def _summary(steps: Any, value: Any) -> tuple[Any, Any]:
    """Under `vmap` there is one bar, with the longest run and the lowest loss."""
    return steps, value


@_summary.def_vmap
def _summary_of_batch(size: int, batched: Any, steps: Any, value: Any) -> Any:
    return _summary(jnp.max(steps), jnp.nanmin(value)), (False, False)
