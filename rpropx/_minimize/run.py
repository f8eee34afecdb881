"""What the compiled loop carries from one evaluation to the next."""

import enum
from typing import Any, NamedTuple

from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._minimize.check.state import Check
from rpropx._minimize.history import History
from rpropx._minimize.objective import Point
from rpropx._minimize.result import Tally

RUNNING = -1  # The status of a run that has no `Status` yet.


class Limits(NamedTuple):
    """The arguments of `minimize` that end a run."""

    max_steps: Any
    gtol: Any


class Phase(enum.IntEnum):
    """Why the pending point is being evaluated."""

    RESUME = 0  # It is the best point of a saved state.
    START = 1  # It is `x0`, or the last point of a saved state.
    STEP = 2
    PROBE = 3
    LAST_PROBE = 4  # The run ends after this check, and so takes no lower point from it.


class Run(NamedTuple):
    """A run in progress.

    Attributes:
        pending: The parameters that are evaluated next.
        phase: A `Phase`.
        current: The point from which the optimizer goes on.
        best: The best point of the run.
        opt_state: The optimizer's own state.
        reach: The largest magnitude of each coordinate among the best points so far.
        moved: For each coordinate, when the optimizer last moved it, as a `Moved`.
        tally: The counters that decide when the run stops.
        check: The check of `best` that is under way, or the last one.
        lowest: The best point that this check has seen.
        steps: The updates of this call.
        evaluations: The evaluations of this call.
        status: `RUNNING`, or a `Status`.
        success: Whether the run has ended, and at a minimum or within `gtol`.
        version: That of the `RunState`.
        history: The latest rows, or `None` if none are kept.
    """

    pending: PyTree
    phase: Array
    current: Point
    best: Point
    opt_state: Any
    reach: PyTree
    moved: PyTree
    tally: Tally
    check: Check
    lowest: Point
    steps: Array
    evaluations: Array
    status: Array
    success: Array
    version: Array
    history: History | None

    def is_in(self, *phases: Phase) -> Array:
        """Whether the phase is one of `phases`, which are consecutive."""
        return (self.phase >= int(min(phases))) & (self.phase <= int(max(phases)))
