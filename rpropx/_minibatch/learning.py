"""How the bases learn: some gradients go into their covariances, and a few steps turn them.

Both are branches that overwrite their arrays in place, so the other steps pay nothing.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.basis import Basis
from rpropx._core.branches import when_in_place
from rpropx._core.precision import cast, widen
from rpropx._minibatch.bases import Bases, Storage
from rpropx._minibatch.direction import usable
from rpropx._minibatch.scale import over_largest

_COVARIANCE_DECAY = 0.7  # This much of the gradients' covariance is kept at each turn.
# Once the turns are far enough apart, one gradient in this many is observed. Observing costs half
# as much as the step in the bases does, and more gradients give hardly better bases.
_LONGEST_GAP = 4
# In a basis, an RMS this far below the leaf's largest may be only the products' rounding error.
_LEAST_SHARE = 1e-5


def learned(
    storage: Storage, vector: Array, rms: dict[int, Array], grads: dict[int, Array], *, count: Array
) -> tuple[Array, dict[int, Array]]:
    """The stored bases and the RMS in them for update number `count`. Keys are parts' numbers."""
    # The covariance changes ever more slowly, so the bases turn after a square number of steps.
    root = jnp.round(jnp.sqrt(count.astype(jnp.float32))).astype(count.dtype)
    turns = root * root + 1 == count
    vector, rms = when_in_place(functools.partial(_turn, storage), turns, (vector, rms))
    observes = count % jnp.clip(root // 2, 1, _LONGEST_GAP) == 0
    return when_in_place(functools.partial(_observe, storage), observes, vector, grads), rms


def _observe(storage: Storage, vector: Array, grads: dict[int, Array]) -> Array:
    bases = storage.by_part(storage.unflattened(vector))
    for i, grad in grads.items():
        bases[i] = _observing(bases[i], grad)
    return storage.flattened(storage.stacked(bases))


@jax.jit
def _observing(bases: Bases, grad: Array) -> Bases:
    # Each gradient has the same say in the covariance, whatever its scale.
    sample = over_largest(usable(widen(grad)))
    return {
        axis: basis.observing(sample.astype(basis.sketch.dtype), axis)
        for axis, basis in bases.items()
    }


def _turn(storage: Storage, old: tuple[Array, dict[int, Array]]) -> tuple[Array, dict[int, Array]]:
    vector, rms = old
    stacks = storage.unflattened(vector)
    # Bases of one shape turn together, so that many alike layers compile only one factorization.
    turn = jax.vmap(functools.partial(Basis.turned, decay=_COVARIANCE_DECAY))
    turned = {shape: turn(stack) for shape, stack in stacks.items()}
    before, after = storage.by_part(stacks), storage.by_part(turned)
    return storage.flattened(turned), {i: _carried(x, before[i], after[i]) for i, x in rms.items()}


@jax.jit
def _carried(rms: Array, old: Bases, new: Bases) -> Array:
    """An RMS that was measured in the `old` bases, in the `new` ones."""
    squares, (old, new) = over_largest(rms) ** 2, cast((old, new), rms.dtype)
    for axis, basis in new.items():
        squares = basis.inherit(old[axis], squares, axis)
    return rms.max() * jnp.sqrt(jnp.maximum(squares, _LEAST_SHARE**2))
