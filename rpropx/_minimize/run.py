"""What the compiled loop carries from one step to the next."""

from typing import Any, NamedTuple

from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._minimize.history import History
from rpropx._minimize.objective import Point

RUNNING = -1  # The status of a run that has no `Status` yet.


class Limits(NamedTuple):
    """The arguments of `minimize` that end a run."""

    max_steps: Any
    gtol: Any


class Run(NamedTuple):
    """A run in progress.

    Attributes:
        current: The last point evaluated.
        best: The best point evaluated.
        opt_state: The optimizer's own state.
        reach: The largest magnitude of each coordinate among the best points so far.
        start_size: The largest magnitude in the best point at the start.
        steps: The number of updates.
        idle: The number of steps and of verdicts since the last progress.
        failures: The number of unusable points in a row, or its limit if the run cannot go on.
        overflowed: Whether the loss fell to -inf, or rose to inf and took the parameters with it.
        status: `RUNNING`, or a `Status`.
        success: Whether the last verdict found `best` stationary.
        history: The rows so far, or `None` if none are kept.
    """

    current: Point
    best: Point
    opt_state: Any
    reach: PyTree
    start_size: Array
    steps: Array
    idle: Array
    failures: Array
    overflowed: Array
    status: Array
    success: Array
    history: History | None
