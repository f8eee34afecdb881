"""What the compiled loop carries from one evaluation to the next."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._minimize.check.bundle import Bundle
from rpropx._minimize.history import History, row_of
from rpropx._minimize.objective import Point
from rpropx._minimize.result import Tally

NO_END = 2**31 - 1  # No count of steps or evaluations exceeds this.


class Limits(NamedTuple):
    """The arguments of `minimize` that end a run. Those that are not in use are `None`."""

    max_steps: Any
    gtol: Any
    check_every: Any
    patience: Any


class Pause(NamedTuple):
    """When the loop returns, although the run has not ended.

    Attributes:
        evaluations: Once it has made so many.
        after_step: Unless this is `None`, also at the next multiple of `check_every` after it.
    """

    evaluations: Any
    after_step: Any = None


class Phase(enum.IntEnum):
    """What a run evaluates next. The numbers are negative, and so differ from every `Status`."""

    START = -1  # It is `x0`, or the last point of a saved state.
    STEP = -2
    PROBE = -3
    LAST_PROBE = -4  # The run ends after this check, and so takes no lower point from it.
    RECALL = -5  # It is the point of a saved state at which `validate` was lowest.


class Validation(NamedTuple):
    """What `validate` has shown.

    Attributes:
        point: The point at which it was lowest.
        lowest, misses, due: As in `Validated`.
        latest, latest_step: Its last value, and the step of this call to which that belongs.
    """

    point: Point
    lowest: Array
    misses: Array
    due: Array
    latest: Array
    latest_step: Array


class Run(NamedTuple):
    """A run in progress.

    Attributes:
        phase: A `Phase`, or once the run has ended, its `Status`.
        pending: The parameters of the start or of the next probe.
        current: The point from which the optimizer goes on.
        best: The best point of the run.
        opt_state: The optimizer's own state.
        reach: The largest magnitude of each coordinate among the best points so far.
        moved: For each coordinate, when the optimizer last moved it, as a `Moved`.
        tally: The counters that decide when the run stops.
        check: The `Check` of `best` that is under way, or the last one.
        lowest: The best point that this check has seen.
        steps: The updates of this call.
        evaluations: The evaluations of this call.
        validation: A `Validation`, or `None` without `validate`.
        history: The latest rows, or `None` if none are kept.
    """

    phase: Array
    pending: PyTree
    current: Point
    best: Point
    opt_state: Any
    reach: PyTree
    moved: PyTree
    tally: Tally
    check: Bundle
    lowest: Point
    steps: Array
    evaluations: Array
    validation: Validation | None
    history: History | None

    @property
    def is_running(self) -> Array:
        return self.phase < 0

    @property
    def is_probing(self) -> Array:
        return self.is_in(Phase.PROBE) | self.is_in(Phase.LAST_PROBE)

    def is_in(self, phase: int) -> Array:
        return jnp.equal(self.phase, int(phase))

    def row(self) -> History:
        """The row of the history for the present step."""
        seen, loss = self.validation, None
        if seen is not None:
            loss = jnp.where(seen.latest_step == self.steps, seen.latest, jnp.nan)
        return row_of(self.current, self.opt_state, validation=loss)
