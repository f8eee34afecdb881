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


def input_failed(
    grad: Array, loss_failed: Array | None = None, *, needs_finite_grad: bool = False
) -> Array:
    """Where the input is unusable: at each NaN in `grad`, and everywhere if the loss failed.

    An infinite partial derivative still has a sign, so it fails only with `needs_finite_grad`.
    """
    grad_failed = ~jnp.isfinite(grad) if needs_finite_grad else jnp.isnan(grad)
    return grad_failed if loss_failed is None else grad_failed | loss_failed


class Recovery(NamedTuple):
    """Which coordinates go on, which take their last move back, and which wait.

    Attributes:
        failed: Where the input is unusable. No step is taken there, and nothing is learned.
        moved: Where the last update made a move. It is false where that update failed too, which is
            what keeps a move from being undone twice.
    """

    failed: Array
    moved: Array

    @property
    def undo(self) -> Array:
        """Where the last move is to be taken back, and its step size is to shrink."""
        return self.failed & self.moved

    def shrink(self, *, otherwise: Array) -> Array:
        """Where a step size shrinks: with an undo, or on usable input where `otherwise` says so."""
        return jnp.where(self.failed, self.moved, otherwise)

    def zero_where_failed(self, x: Array) -> Array:
        """`x`, with nothing in it that came from unusable input."""
        return jnp.where(self.failed, 0, x)
