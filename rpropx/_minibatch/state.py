"""The state of `minibatch_rprop`."""

from typing import NamedTuple

from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._core.packing import grad_signs_of, step_sizes_of

# The kind of a packed step says whether the last window left a sign: `STEPPED` or `RESTED`. While a
# coordinate's gradient is NaN, it is one of these two instead.
UNDOING = 2  # This update takes the one before it back.
WAITING = 3  # There is nothing left to take back.


class MinibatchState(NamedTuple):
    """State of `minibatch_rprop`. It also has the properties `step_sizes` and `prev_grad_signs`.

    Attributes:
        packed: One float per coordinate with its step size and the direction of its last window.
            Never cast it.
        grad_rms: The running root mean square of the gradient.
        offsets: The scout minus its average.
        prev_updates: The last update, to take back after a NaN.
        window_origins: The scout at the start of this window.
        remainders: At half-precision leaves, the movement that rounding has held back so far.
        steps: The number of updates.
        window_start: The number at which this window began.
    """

    packed: PyTree
    grad_rms: PyTree
    offsets: PyTree
    prev_updates: PyTree
    window_origins: PyTree
    remainders: PyTree
    steps: Array
    window_start: Array

    @property
    def step_sizes(self) -> PyTree:
        return step_sizes_of(self.packed)

    @property
    def prev_grad_signs(self) -> PyTree:
        """The sign of the last window's mean gradient."""
        return grad_signs_of(self.packed)
