"""Rprop's step sizes for one block, adapted along the directions of its learned bases."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.trial import Trial
from rpropx._core.basis import Basis
from rpropx._core.step_size import Adaptation, compare_signs

_ETA_MINUS, _ETA_PLUS = 0.8, 1.25
SIZE_RANGE = 1e12  # Step sizes stay within this factor of their geometric mean.
_SQUARE_DECAY = 0.8
# The first mean square. It fades the division by the RMS in, while the statistics are few.
_SQUARE_PRIOR = 0.1
_DAMPING = 1e-5  # of the RMS, relative to the largest partial derivative
_COVARIANCE_DECAY = 0.4  # per refresh


class Preconditioner(NamedTuple):
    """P = Q · diag(step size / RMS gradient) · Qᵀ. The arrays are in the learned basis Q.

    Attributes:
        bases: One per axis, or `None` where the axis has none.
        sizes: Rprop's step sizes. Only their ratios matter.
        squares: The running mean of the squared gradient.
        gradient: The gradient at the accepted point, in units of its largest entry.
    """

    bases: tuple[Basis | None, ...]
    sizes: Array
    squares: Array
    gradient: Array

    @classmethod
    def start(cls, like: Array, ranks: list[int]) -> "Preconditioner":
        bases = tuple(
            Basis.identity(length, rank, like.dtype) if rank else None
            for length, rank in zip(like.shape, ranks)
        )
        return cls(
            bases,
            sizes=jnp.ones_like(like),
            squares=jnp.full_like(like, _SQUARE_PRIOR),
            gradient=jnp.zeros_like(like),
        )

    def per_axis(self, method: Callable[[Basis, Array, int], Array], x: Array) -> Array:
        for axis, basis in enumerate(self.bases):
            x = x if basis is None else method(basis, x, axis)
        return x

    def adapted(self, grad: Array, trial: Trial, rounding: Array) -> "Preconditioner":
        """Apply the sign rule to the gradient of `trial`, given in the learned basis as `grad`.

        Along a direction that the loss ignores, such as a shift of all logits, `rounding` can give
        the derivative a steady sign. Growth there would carry the parameters off.
        """
        signs = compare_signs(grad, self.gradient)
        adapt = Adaptation(_ETA_MINUS, _ETA_PLUS, 1 / SIZE_RANGE, SIZE_RANGE)
        grow, shrink = signs.agree & trial.comparable, signs.flip & trial.comparable
        grow &= jnp.abs(grad) > rounding
        weight = jnp.where(trial.finite, 1 - _SQUARE_DECAY, 0)
        return self._replace(
            sizes=adapt(self.sizes, grow=grow, shrink=shrink),
            squares=self.squares + weight * (grad**2 - self.squares),
            gradient=jnp.where(trial.accepted, grad, self.gradient),
        )

    @property
    def diagonal(self) -> Array:
        return self.sizes * jax.lax.rsqrt(self.squares + _DAMPING**2)

    def times(self, x: Array, gain: Array) -> Array:
        scaled = gain * (self.diagonal * self.per_axis(Basis.into, x))
        return self.per_axis(Basis.out_of, scaled)

    def refreshed(self, differences: Array, weights: Array) -> "Preconditioner":
        """Turn the bases towards new gradient differences, and carry the statistics along.

        The `gradient` is still in the old bases.
        """
        bases, logs, squares = list(self.bases), jnp.log(self.sizes), self.squares
        for axis, old in enumerate(self.bases):
            if old is not None:
                bases[axis] = new = old.refreshed(differences, weights, axis, _COVARIANCE_DECAY)
                logs, squares = new.inherit(old, logs, axis), new.inherit(old, squares, axis)
        return self._replace(
            bases=tuple(bases), sizes=jnp.exp(logs), squares=jnp.maximum(squares, 0)
        )
