"""Why a run ended, and what is known about its best point."""

import enum
from typing import Any

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """Why a run ended. Compare with `result.status`, also under `jit` and `vmap`."""

    CONVERGED = 0
    NO_PROGRESS = 1
    STEP_LIMIT = 2
    DIVERGED = 3
    NON_FINITE = 4
    STOPPED = 5

    @property
    def message(self) -> str:
        """The status in words. `result.message` adds what the run found."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "Converged to a local minimum. To look for a lower one, try other starts.",
    Status.NO_PROGRESS: "The best point no longer improves.",
    Status.STEP_LIMIT: (
        "Reached the step limit. Raise `max_steps`, or continue with `state=result.state`."
    ),
    Status.DIVERGED: (
        "Diverged: the loss overflowed, or the parameters ran off without finding a minimum. Check "
        "the sign of the loss, start nearer to the answer, add `bounds` or a penalty, or lower "
        "the learning rate."
    ),
    Status.NON_FINITE: (
        "The loss or its gradient is non-finite (NaN or inf) at the start or wherever the run "
        "tried to go. Start where both are finite, and use `bounds` to stay there."
    ),
    Status.STOPPED: (
        "Stopped by `callback`, or because `validate` had stopped falling. To go on, pass "
        "`state=result.state`."
    ),
}


class Finding(enum.IntEnum):
    """The outcome of a check. A `RunState` stores these numbers, so they never change."""

    UNCHECKED = 0
    MINIMUM = 1
    # A minimum, with a direction along which the loss stays level.
    LEVEL_MINIMUM = 2
    LOWER = 3
    SLIGHTLY_LOWER = 4
    # The loss ignores some coordinates here, or all of them.
    FLAT = 5
    # No quadratic model fits: there is a kink, a jump, or too much noise.
    ROUGH = 6
    # The check ran out of directions before it could tell.
    UNFINISHED = 7
    # The loss fails just downhill.
    NON_FINITE = 8
    # The loss falls along coordinates that the optimizer holds still.
    HELD = 9
    # The bounds leave no point at all.
    EMPTY_BOX = 10


def is_any(finding: Array, *kinds: Finding) -> Array:
    return jnp.stack([finding == int(kind) for kind in kinds]).any(axis=0)


def is_minimum(finding: Array) -> Array:
    return is_any(finding, Finding.MINIMUM, Finding.LEVEL_MINIMUM)


def first_that_holds(*rows: tuple[Any, Any], otherwise: Any) -> Array:
    """The code in the first row whose condition is true."""

    def as_array(code: Any) -> Array:
        return jnp.int32(int(code)) if isinstance(code, int) else code

    chosen = as_array(otherwise)
    for condition, code in reversed(rows):
        chosen = jnp.where(condition, as_array(code), chosen)
    return chosen
