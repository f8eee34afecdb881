"""The record that `minimize(history=True)` keeps. Its size does not grow with the model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rpropx._core.leaves import Layout, PyTree
from rpropx._core.sharding import replicated
from rpropx._inspect import find_states
from rpropx._minimize.objective import Point

SAMPLE_SIZE = 64


class History(NamedTuple):
    """One row per step: row 0 is the start, row i the point after i updates.

    If the check behind `success` moved the run to a lower point, that step's row has that point.

    Under `jit` or `vmap` there are always `max_steps + 1` rows, and those after `steps` repeat the
    last one. Otherwise there are `steps + 1`.

    Attributes:
        value: The loss.
        grad_norm: The largest magnitude in the projected gradient.
        params: The coordinates, flattened: all of them, or 64 evenly spaced ones.
        step_sizes: The step sizes, sampled likewise, or `None` if the optimizer is not rpropx's.
        undone: Whether the update after this point took back the step to it, wholly or in part.
        validation: With `validate`, its value at the best point so far, and NaN between checks.
        aux: With `has_aux`, the real scalars in the auxiliary output. Its other leaves are `None`.
    """

    value: Array
    grad_norm: Array
    params: Array
    step_sizes: Array | None
    undone: Array
    validation: Array | None = None
    aux: PyTree = None


def _sample(tree: PyTree) -> Array:
    parts = Layout(tree).parts
    ends = np.cumsum([0] + [part.size for part in parts])
    picks = np.linspace(0, ends[-1] - 1, min(int(ends[-1]), SAMPLE_SIZE)).round().astype(int)
    columns = []
    for part, start, end in zip(parts, ends, ends[1:]):
        mine = picks[(picks >= start) & (picks < end)] - start
        if mine.size:
            whole = jnp.atleast_1d(part)
            index = np.unravel_index(mine, whole.shape)
            columns.append(whole.at[index].get(out_sharding=replicated(whole)).astype(float))
    return jnp.concatenate(columns) if columns else jnp.zeros(0)


def row_of(point: Point, opt_state: Any, *, validation: Array | None) -> History:
    """One row. Its `undone` is about the point before it."""
    states = find_states(opt_state)
    sizes = _sample([state.step_sizes for state in states]) if states else None
    undid = jnp.array([getattr(state, "undid", False) for state in states], bool).any()
    return History(
        value=point.value,
        grad_norm=point.grad_norm,
        params=_sample(point.params),
        step_sizes=sizes,
        undone=undid,
        validation=validation,
        aux=jax.tree.map(lambda leaf: leaf if _is_real_scalar(leaf) else None, point.aux),
    )


def _is_real_scalar(leaf: Array) -> bool:
    kinds = jnp.floating, jnp.integer, bool
    return leaf.ndim == 0 and any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds)


def start(row: History, rows: int) -> History:
    """A buffer. Once it is full, each new row takes the place of the oldest."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape)), row)


def record(history: History, step: Array, row: History) -> History:
    slot = step % len(history.value)
    return jax.tree.map(lambda column, x: column.at[slot].set(x), history, row)


class Log:
    """The rows of a run outside `jit`, copied from its buffer before they are overwritten."""

    def __init__(self) -> None:
        self._pieces: list[History] = []
        self._steps = 0

    def copy_from(self, buffer: History, steps: int) -> None:
        """Take the rows up to `steps`. The last one so far may have changed, and is taken again."""
        slots = np.arange(self._steps, steps + 1) % len(buffer.value)
        if self._pieces:
            self._pieces[-1] = jax.tree.map(lambda column: column[:-1], self._pieces[-1])
        self._pieces.append(jax.tree.map(lambda column: np.asarray(column)[slots], buffer))
        self._steps = steps

    def history(self) -> History:
        """All rows, as NumPy arrays, with each `undone` moved to the point that it is about."""
        whole = jax.tree.map(lambda *pieces: np.concatenate(pieces), *self._pieces)
        self._pieces = [whole]
        return whole._replace(undone=np.append(whole.undone[1:], False))


def finish(history: History, steps: Array) -> History:
    """Repeat the last row to the end, and move each `undone` to the point that it is about."""
    index = jnp.arange(len(history.value), dtype=steps.dtype)
    padded = jax.tree.map(lambda column: column[jnp.minimum(index, steps)], history)
    return padded._replace(undone=jnp.roll(history.undone, -1) & (index < steps))


def trim(history: History, steps: int) -> History:
    """The rows in use, as NumPy arrays: JAX would compile a slice for each length."""
    return jax.tree.map(lambda column: np.asarray(column)[: steps + 1], history)
