"""What a rule does about non-finite input: undo once, and then wait.

Skipping the update would leave the parameters where the loss is undefined. So the first failure
after a move takes that move back and shrinks its step size. The point is then one at which the
input was good, so a further failure finds nothing to undo, and the coordinate stays as it is.

Each rule supplies the two things that depend on its state: whether it has a move to take back, and
the way back.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Recovery(NamedTuple):
    """The answer to one update's input, for each coordinate.

    Attributes:
        failed: Where the input is unusable. No step is taken there, and nothing is learned.
        undo: Where, in addition, the last move is to be taken back and its step size is to shrink.
    """

    failed: Array
    undo: Array

    def zero_where_failed(self, x: Array) -> Array:
        """`x`, with nothing in it that came from unusable input."""
        return jnp.where(self.failed, 0, x)


def undo_once(*, grad_failed: Array, loss_failed: Array | None = None, moved: Array) -> Recovery:
    """Decide which coordinates go on, which take their move back, and which wait.

    Args:
        grad_failed: Where the partial derivative is unusable. That affects only its coordinate.
        loss_failed: Whether the loss is unusable, or `None` for a rule that does not see the loss.
            That affects every coordinate.
        moved: Where the last update made a move. It must be false where that update failed, which
            is what keeps a move from being undone twice.
    """
    failed = grad_failed if loss_failed is None else grad_failed | loss_failed
    return Recovery(failed=failed, undo=failed & moved)
