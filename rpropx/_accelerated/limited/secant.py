"""The limited-memory BFGS update in compact form (Byrd, Nocedal and Schnabel, 1994).

A pair is a step s and the change y of the gradient over it. Both are stored near unit size, with
their ratio as a logarithm, so that no product overflows at any scale of loss or parameters. Pairs
sit in a ring, and the inverse of the triangular matrix R of the products sᵢ·yⱼ is updated in place
of R, so a step needs no solve and moves no history.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._accelerated.arithmetic import ratio
from rpropx._accelerated.blocks import flattened

# These keep every product of a step finite in float32. They apply to pairs of about unit size.
_LEAST_CURVATURE = 1e-12
_LARGEST_INVERSE = 1e15
LARGEST_LOG = 40
_EMPTY_SQUARE = 1e-30  # It keeps the weight of an empty slot finite.


class Memory(NamedTuple):
    """The last pairs.

    Attributes:
        steps: Per block, the steps s, stacked along a new first axis.
        differences: Likewise the gradient differences y.
        inverse: R⁻¹. An empty slot has zeros in its row and column.
        log_weights: The logarithm of s·y times the ratio of the units of s and y.
        slot: Where the next pair goes.
    """

    steps: list[Array]
    differences: list[Array]
    inverse: Array
    log_weights: Array
    slot: Array

    @classmethod
    def empty(cls, blocks: list[Array], size: int) -> "Memory":
        def stacked() -> list[Array]:
            return [jnp.stack([jnp.zeros_like(block)] * size) for block in blocks]

        dtype = blocks[0].dtype
        inverse, log_weights = jnp.zeros((size, size), dtype), jnp.zeros(size, dtype)
        return cls(stacked(), stacked(), inverse, log_weights, jnp.zeros((), jnp.int32))

    @property
    def is_empty(self) -> Array:
        return jnp.all(self.inverse == 0)

    @property
    def equal_weights(self) -> Array:
        """For each gradient difference, the factor that gives it a length of 1."""
        squares = sum(jnp.sum(y**2, axis=range(1, y.ndim)) for y in self.differences)
        return lax.rsqrt(squares + _EMPTY_SQUARE)

    def remeasured(self, factors: list[Array]) -> "Memory":
        """The same pairs, after the units were multiplied by `factors`."""
        return self._replace(
            steps=[s / factor[None] for s, factor in zip(self.steps, factors)],
            differences=[y * factor[None] for y, factor in zip(self.differences, factors)],
        )

    def pushed(
        self, s: list[Array], y: list[Array], log_ratio: Array, valid: Array
    ) -> tuple["Memory", Array]:
        """The memory with a new pair in place of its oldest, and the pair's curvature s·y.

        A pair without positive curvature gets 0. It leaves its slot empty for the next one.
        """

        def written() -> tuple[list[Array], list[Array]]:
            return jax.tree.map(
                lambda ring, x: lax.dynamic_update_index_in_dim(ring, x, self.slot, 0),
                (self.steps, self.differences),
                (s, y),
            )

        # Outside a branch XLA would repeat the write, on a copy of the ring, for each reader.
        steps, differences = lax.cond(valid, written, lambda: (self.steps, self.differences))
        products = _products(steps, y)
        is_new = jnp.arange(len(products), dtype=self.slot.dtype) == self.slot
        curved = valid & (products[self.slot] > _LEAST_CURVATURE)
        curvature = jnp.where(curved, products[self.slot], 1)

        older = jnp.where(is_new[:, None] | is_new[None], 0, self.inverse)
        column = jnp.where(is_new, 1, -(older * products[None]).sum(1)) / curvature
        column = jnp.clip(column, -_LARGEST_INVERSE, _LARGEST_INVERSE)
        memory = Memory(
            steps,
            differences,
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
        r = initial([g - _combine(alpha, y) for g, y in zip(grad, self.differences)])
        weights = self._weights(log_ratio)
        beta = (self.inverse * (weights * alpha - _products(self.differences, r))[:, None]).sum(0)
        return [x + _combine(beta, s) for x, s in zip(r, self.steps)]

    def pairs(self, log_ratio: Array) -> tuple[Array, Array]:
        """The flat steps and gradient changes, from the oldest on. An empty slot has zeros.

        `log_ratio` is the unit of these steps over that of these changes.
        """
        # The diagonal of R⁻¹ holds 1 / (s·y) of the stored pair, and 0 for an empty slot.
        ratios = self._weights(log_ratio) * jnp.diagonal(self.inverse)
        steps = jax.vmap(flattened)(self.steps)
        changes = ratio(jax.vmap(flattened)(self.differences), ratios[:, None])
        return jnp.roll(steps, -self.slot, axis=0), jnp.roll(changes, -self.slot, axis=0)

    def _weights(self, log_ratio: Array) -> Array:
        return jnp.exp(jnp.minimum(self.log_weights - log_ratio, LARGEST_LOG))


def _products(rings: list[Array], blocks: list[Array]) -> Array:
    terms = (jnp.tensordot(ring, x, x.ndim) for ring, x in zip(rings, blocks))
    return sum(terms, jnp.zeros((), blocks[0].dtype))


def _combine(weights: Array, ring: Array) -> Array:
    # Spelled out, so that it fuses into the loop that uses it.
    return functools.reduce(jnp.add, (weights[i] * ring[i] for i in range(len(ring))))
