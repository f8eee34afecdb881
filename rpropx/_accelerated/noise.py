"""The rounding errors of a loss that has become small.

A small sum of squares is made of differences between large numbers, and is much noisier than its
last digit. A step can then gain less than that noise, while the gradient is still exact enough to
go on. The noise shows as a change of the loss that the slopes do not account for. So does a cliff,
so no more is believed than such differences could cause.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import root
from rpropx._core.loss import no_value_yet

_DECAY = 0.98  # per call
# Residuals that have shrunk keep the rounding errors of the largest ones, up to this many eps.
_RESIDUAL_ERROR_IN_EPS = 100
_DIGITS_LEFT = 0.25  # The noise is taken to leave at least this share of the digits.


class Noise(NamedTuple):
    """The `size` of the noise, and the largest magnitude that an accepted loss has had."""

    size: Array
    largest_loss: Array

    @classmethod
    def none(cls) -> Self:
        return cls(size=jnp.zeros_like(no_value_yet()), largest_loss=jnp.zeros_like(no_value_yet()))

    def measured(self, mismatch: Array, *, loss: Array, eps: float) -> Self:
        """After a call that put `mismatch` down to noise, and left `loss` as the accepted one."""
        largest_loss = jnp.maximum(self.largest_loss, loss)
        of_residuals = _RESIDUAL_ERROR_IN_EPS * eps * root(loss) * root(largest_loss)
        possible = jnp.minimum(of_residuals, eps**_DIGITS_LEFT * loss)
        size = jnp.maximum(_DECAY * self.size, mismatch.astype(self.size.dtype))
        return self._replace(size=jnp.minimum(size, possible), largest_loss=largest_loss)
