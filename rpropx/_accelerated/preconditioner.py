"""Rprop's step sizes for one block, adapted along the directions of its learned bases."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.basis import Basis
from rpropx._core.step_size import Adaptation, compare_signs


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
    def start(cls, sizes: Array, ranks: list[int], prior: Any) -> "Preconditioner":
        bases = tuple(
            Basis.identity(length, rank, sizes.dtype) if rank else None
            for length, rank in zip(sizes.shape, ranks)
        )
        return cls(bases, sizes, jnp.full_like(sizes, prior), jnp.zeros_like(sizes))

    def per_axis(self, method: Callable[[Basis, Array, int], Array], x: Array) -> Array:
        for axis, basis in enumerate(self.bases):
            x = x if basis is None else method(basis, x, axis)
        return x

    def adapted(
        self, grad: Array, finite: Array, accepted: Array, adapt: Adaptation, decay: Any
    ) -> "Preconditioner":
        """Apply the sign rule to a new gradient, given in the learned basis."""
        agree, flip = compare_signs(grad, self.gradient)
        return self._replace(
            sizes=adapt(self.sizes, grow=agree & finite, shrink=flip & finite),
            squares=self.squares + jnp.where(finite, 1 - decay, 0) * (grad**2 - self.squares),
            gradient=jnp.where(accepted, grad, self.gradient),
        )

    def diagonal(self, damping: Any) -> Array:
        return self.sizes * jax.lax.rsqrt(self.squares + damping**2)

    def times(self, x: Array, gain: Array, damping: Any) -> Array:
        scaled = gain * (self.diagonal(damping) * self.per_axis(Basis.into, x))
        return self.per_axis(Basis.out_of, scaled)

    def refreshed(
        self, differences: Array, weights: Array, grad: Array, decay: Any
    ) -> "Preconditioner":
        """Turn the bases towards new gradient differences, and carry the statistics along."""
        bases, logs, squares = list(self.bases), jnp.log(self.sizes), self.squares
        for axis, old in enumerate(self.bases):
            if old is not None:
                bases[axis] = new = old.refreshed(differences, weights, axis, decay)
                logs, squares = new.inherit(old, logs, axis), new.inherit(old, squares, axis)
        turned = Preconditioner(tuple(bases), jnp.exp(logs), jnp.maximum(squares, 0), grad)
        return turned._replace(gradient=turned.per_axis(Basis.into, grad))
