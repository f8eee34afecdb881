"""The state of `minibatch_rprop`."""

from typing import NamedTuple

from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._core.packing import Step, grad_signs_of, step_sizes_of

VERSION = 2

# The kind of a packed step says whether the last window left a sign: `STEPPED` or `RESTED`. While a
# coordinate's gradient is NaN, it is one of these two instead.
UNDOING = 2  # This update takes the one before it back.
WAITING = 3  # There is nothing left to take back.


def is_running(step: Step) -> Array:
    """Whether the coordinate's last gradient was a number: it is neither undoing nor waiting."""
    return step.kind < UNDOING


class MinibatchState(NamedTuple):
    """State of `minibatch_rprop`. It also has the properties `step_sizes` and `prev_grad_signs`.

    Attributes:
        packed: One float per coordinate with its step size and the direction of its last window.
        grad_rms: The running root mean square of the gradient, in the leaf's learned basis.
        offsets: The fast iterate minus its average.
        prev_updates: The last update, to take back after a NaN.
        window_origins: The fast iterate at the start of this window.
        remainders: At half-precision leaves, the movement that rounding has held back so far. The
            other leaves have zeros of one byte, so that the tree is that of the parameters.
        bases: The learned bases of all leaves, as one vector.
        peaks: Each coordinate's largest direction in this window, in half precision.
        first_rates: The largest learning rate of each leaf, and a spare 0 for Orbax's sake.
        window_scales: The root mean square of each leaf at the start of this window, and a spare 0.
        peak_floor: If the peaks stay below this, `grad_rms` forgets gradients that are over.
        steps: The number of updates.
        window_start: The number at which this window began.
        width: Zeros whose number shows whether a checkpoint has narrowed `packed`.
        version: The number of this layout, for `upgrade`.
    """

    packed: PyTree
    grad_rms: PyTree
    offsets: PyTree
    prev_updates: PyTree
    window_origins: PyTree
    remainders: PyTree
    bases: Array
    peaks: PyTree
    first_rates: Array
    window_scales: Array
    peak_floor: Array
    steps: Array
    window_start: Array
    width: Array
    version: Array

    @property
    def step_sizes(self) -> PyTree:
        return step_sizes_of(self.packed)

    @property
    def prev_grad_signs(self) -> PyTree:
        """The sign of the last window's mean gradient."""
        return grad_signs_of(self.packed)
