"""Rprop's step sizes, adapted along the directions of learned bases."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.blocks import Blocks, Shape
from rpropx._accelerated.trial import Trial
from rpropx._core.basis import Basis, along_each_axis
from rpropx._core.step_size import Adaptation, compare_signs

_ETA_MINUS, _ETA_PLUS = 0.8, 1.25
SIZE_RANGE = 1e12  # Step sizes stay within this factor of their geometric mean.
_SQUARE_DECAY = 0.8
_DAMPING = 1e-5  # of the RMS, relative to the largest partial derivative
_COVARIANCE_DECAY = 0.4  # per refresh

# The bases of one block: one for each axis of its members, or `None` where that axis has none.
type Bases = tuple[Basis | None, ...]


class Preconditioner(NamedTuple):
    """P = Q · diag(step size / RMS gradient) · Qᵀ. Each list has one entry per block.

    Attributes:
        bases: The learned basis Q, in which the other fields are given.
        sizes: Rprop's step sizes. Only their ratios matter.
        squares: The running mean of the squared gradient.
        gradient: The gradient at the accepted point, in units of its largest entry.
    """

    bases: list[Bases]
    sizes: list[Array]
    squares: list[Array]
    gradient: list[Array]

    def per_axis(
        self, method: Callable[[Basis, Array, int], Array], vector: list[Array]
    ) -> list[Array]:
        """`vector`, after a `method` of `Basis` along each axis of each member."""

        def of_member(bases: Bases, x: Array) -> Array:
            return along_each_axis(method, enumerate(bases), x)

        return [_per_member(of_member, bases, x) for bases, x in zip(self.bases, vector)]

    def adapted(self, grad: list[Array], trial: Trial, rounding: Array) -> Self:
        """Apply the sign rule to the gradient of `trial`, given in the learned basis as `grad`.

        Along a direction that the loss ignores, such as a shift of all logits, `rounding` can give
        the derivative a steady sign. Growth there would carry the parameters off.
        """
        adapt = Adaptation(_ETA_MINUS, _ETA_PLUS, 1 / SIZE_RANGE, SIZE_RANGE)
        weight = jnp.where(trial.finite, 1 - _SQUARE_DECAY, 0)

        def by_signs(sizes: Array, new: Array, old: Array) -> Array:
            signs = compare_signs(new, old)
            grow = signs.agree & trial.comparable & (jnp.abs(new) > rounding)
            return adapt(sizes, grow=grow, shrink=signs.flip & trial.comparable)

        return self._replace(
            sizes=list(map(by_signs, self.sizes, grad, self.gradient)),
            squares=[old + weight * (g**2 - old) for g, old in zip(grad, self.squares)],
            gradient=[jnp.where(trial.accepted, g, old) for g, old in zip(grad, self.gradient)],
        )

    @property
    def member_ndims(self) -> list[int]:
        """For each block, how many of its last axes make up one member."""
        return list(map(len, self.bases))

    @property
    def diagonal(self) -> list[Array]:
        pairs = zip(self.sizes, self.squares)
        return [sizes * jax.lax.rsqrt(squares + _DAMPING**2) for sizes, squares in pairs]

    def times(self, vector: list[Array], gain: Array) -> list[Array]:
        turned = self.per_axis(Basis.into, vector)
        return self.per_axis(Basis.out_of, [gain * (d * x) for d, x in zip(self.diagonal, turned)])

    def refreshed(self, differences: list[list[Array]], weights: Array) -> Self:
        """Turn the bases towards new gradient differences, and carry the statistics along.

        The `gradient` is still in the old bases.
        """
        of_block = functools.partial(_per_member, functools.partial(_refreshed_member, weights))
        blocks = map(of_block, self.bases, self.sizes, self.squares, zip(*differences))
        bases, sizes, squares = map(list, zip(*blocks))
        return self._replace(bases=bases, sizes=sizes, squares=squares)


def first_bases(blocks: Blocks) -> list[Bases]:
    """The parameters' own axes."""

    def identity(stack: Shape, length: int, rank: int) -> Basis:
        basis = Basis.identity(length, rank, blocks.dtype)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, stack + x.shape), basis)

    return [
        tuple(
            identity(shape[: -len(member)], length, rank) if rank else None
            for length, rank in zip(member, blocks.ranks(member))
        )
        for shape, member in zip(blocks.shapes, blocks.members)
    ]


def _per_member(fn: Callable[..., Any], bases: Bases, block: Array, *others: Any) -> Any:
    is_stack = block.ndim > len(bases)
    return (jax.vmap(fn) if is_stack else fn)(bases, block, *others)


def _refreshed_member(
    weights: Array, old_bases: Bases, sizes: Array, squares: Array, slots: tuple[Array, ...]
) -> tuple[Bases, Array, Array]:
    bases, logs, differences = list(old_bases), jnp.log(sizes), jnp.stack(slots)
    for axis, old in enumerate(old_bases):
        if old is not None:
            bases[axis] = new = old.refreshed(differences, weights, axis, _COVARIANCE_DECAY)
            logs, squares = new.inherit(old, logs, axis), new.inherit(old, squares, axis)
    return tuple(bases), jnp.exp(logs), jnp.maximum(squares, 0)
