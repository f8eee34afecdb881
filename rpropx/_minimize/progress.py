"""The progress bar of `minimize`, updated from Python or from inside a compiled program."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.varying import manual_axes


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
        if int(steps) >= self._bar.n:  # A report may arrive late.
            self._bar.set_postfix(loss=float(value), refresh=False)
            self._bar.update(int(steps) - self._bar.n)

    def close(self) -> None:
        """Leave a full bar, also after a run that needed fewer steps than it was allowed."""
        self._bar.total = self._bar.n
        self._bar.close()


def traced_reporter(tqdm: Any, max_steps: Any, reports: int) -> Callable[..., None]:
    """A function `report(steps, value)` that works under `jit`, `vmap` and `shard_map`.

    The compiled program may run many times, and each run makes so many `reports`. JAX does not keep
    their order on several devices, so they are counted: the first opens a bar, the last closes it.
    """
    bar: Any = None
    received, lock = 0, threading.Lock()

    def on_host(max_steps: Any, steps: Any, value: Any, device: Any) -> None:
        nonlocal bar, received
        if device != 0:
            return
        with lock:
            if received == 0:
                bar = Bar(tqdm, max_steps)
            bar.show(steps, value)
            received = (received + 1) % reports
            if received == 0:
                bar.close()

    def report(steps: Array, value: Array) -> None:
        steps, value = _summary(steps, value)
        device: Any = 0
        if axes := manual_axes():  # Each device of a `shard_map` calls back.
            steps, value = lax.pmax(steps, axes), lax.pmin(jnp.fmin(value, jnp.inf), axes)
            device = lax.axis_index(axes)
        jax.debug.callback(on_host, max_steps, steps, value, device)

    return report


@jax.custom_batching.custom_vmap
def _summary(steps: Any, value: Any) -> tuple[Any, Any]:
    """Under `vmap` there is one bar, with the longest run and the lowest loss."""
    return steps, value


@_summary.def_vmap
def _summary_of_batch(size: int, batched: Any, steps: Any, value: Any) -> Any:
    return _summary(jnp.max(steps), jnp.nanmin(value)), (False, False)
