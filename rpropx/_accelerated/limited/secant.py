"""The limited-memory BFGS update in compact form (Byrd, Nocedal and Schnabel, 1994).

A pair is a step s and the change y of the gradient over it. Both are stored near unit size, with
their ratio as a logarithm, so that no product overflows at any scale of loss or parameters. Pairs
sit in a ring, and the inverse of the triangular matrix R of the products sᵢ·yⱼ is updated in place
of R, so a step needs no solve and moves no history.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._accelerated.arithmetic import ratio
from rpropx._accelerated.blocks import flattened
from rpropx._core.branches import when_on_cpu
from rpropx._core.vectors import dot

# These keep every product of a step finite in float32. They apply to pairs of about unit size.
_LEAST_CURVATURE = 1e-12
_LARGEST_INVERSE = 1e15
LARGEST_LOG = 40
_EMPTY_SQUARE = 1e-30  # It keeps the weight of an empty slot finite.

type Ring = list[list[Array]]


class Memory(NamedTuple):
    """The last pairs.

    Attributes:
        steps: For each slot of the ring, the blocks of its step s.
        differences: Likewise the gradient differences y.
        inverse: R⁻¹. An empty slot has zeros in its row and column.
        log_weights: The logarithm of s·y times the ratio of the units of s and y.
        slot: Where the next pair goes.
    """

    steps: Ring
    differences: Ring
    inverse: Array
    log_weights: Array
    slot: Array

    @property
    def is_empty(self) -> Array:
        return jnp.all(self.inverse == 0)

    @property
    def equal_weights(self) -> Array:
        """For each gradient difference, the factor that gives it a length of 1."""
        squares = jnp.stack([dot(y, y) for y in self.differences])
        return lax.rsqrt(squares + _EMPTY_SQUARE)

    def remeasured(self, factors: list[Array]) -> Self:
        """The same pairs, after the units were multiplied by `factors`."""
        return self._replace(
            steps=[list(map(jnp.divide, s, factors)) for s in self.steps],
            differences=[list(map(jnp.multiply, y, factors)) for y in self.differences],
        )

    def pushed(
        self, s: list[Array], y: list[Array], log_ratio: Array, valid: Array
    ) -> tuple[Self, Array]:
        """The memory with a new pair in place of its oldest, and the pair's curvature s·y.

        A pair without positive curvature gets 0. It leaves its slot empty for the next one.
        """

        is_new = jnp.arange(len(self.steps), dtype=self.slot.dtype) == self.slot

        def written(ring: Ring, new: list[Array]) -> Ring:
            return [optax.tree.where(is_new[slot], new, old) for slot, old in enumerate(ring)]

        # Outside a branch XLA would repeat the write, on a copy of the ring, for each reader.
        steps, differences = when_on_cpu(
            valid, lambda rings: list(map(written, rings, (s, y))), [self.steps, self.differences]
        )
        products = _products(steps, y)
        curved = valid & (products[self.slot] > _LEAST_CURVATURE)
        curvature = jnp.where(curved, products[self.slot], 1)

        older = jnp.where(is_new[:, None] | is_new[None], 0, self.inverse)
        column = jnp.where(is_new, 1, -(older * products[None]).sum(1)) / curvature
        column = jnp.clip(column, -_LARGEST_INVERSE, _LARGEST_INVERSE)
        memory = self._replace(
            steps=steps,
            differences=differences,
            inverse=jnp.where(is_new[None] & curved, column[:, None], older),
            log_weights=jnp.where(is_new, jnp.log(curvature) + log_ratio, self.log_weights),
            slot=jnp.where(curved, (self.slot + 1) % len(products), self.slot),
        )
        return memory, jnp.where(curved, curvature, 0)

    def apply(
        self, grad: list[Array], initial: Callable[[list[Array]], list[Array]], log_ratio: Array
    ) -> list[Array]:
        """The inverse Hessian times `grad`.

        Args:
            initial: The inverse Hessian that the pairs correct.
            log_ratio: The unit of the result over that of `grad`.
        """
        alpha = (self.inverse * _products(self.steps, grad)[None]).sum(1)
        r = initial(_plus(grad, -alpha, self.differences))
        weights = self._weights(log_ratio)
        beta = (self.inverse * (weights * alpha - _products(self.differences, r))[:, None]).sum(0)
        return _plus(r, beta, self.steps)

    def pairs(self, log_ratio: Array) -> tuple[Array, Array]:
        """The flat steps and gradient changes, from the oldest on. An empty slot has zeros.

        `log_ratio` is the unit of these steps over that of these changes.
        """
        # The diagonal of R⁻¹ holds 1 / (s·y) of the stored pair, and 0 for an empty slot.
        ratios = self._weights(log_ratio) * jnp.diagonal(self.inverse)
        steps = jnp.stack(list(map(flattened, self.steps)))
        changes = ratio(jnp.stack(list(map(flattened, self.differences))), ratios[:, None])
        return jnp.roll(steps, -self.slot, axis=0), jnp.roll(changes, -self.slot, axis=0)

    def _weights(self, log_ratio: Array) -> Array:
        return jnp.exp(jnp.minimum(self.log_weights - log_ratio, LARGEST_LOG))


def _products(ring: Ring, vector: list[Array]) -> Array:
    return jnp.stack([dot(slot, vector) for slot in ring])


def _plus(vector: list[Array], weights: Array, ring: Ring) -> list[Array]:
    """`vector`, plus the weighted sum of the slots."""
    for weight, slot in zip(jnp.unstack(weights), ring):
        vector = optax.tree.add_scale(vector, weight, slot)
    return vector
