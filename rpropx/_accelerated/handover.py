"""The limited-memory model, written out as a dense one."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._accelerated.arithmetic import largest, norm, ratio, root
from rpropx._accelerated.blocks import flattened, unflattened
from rpropx._accelerated.dense.factor import Change, Step, bfgs_change
from rpropx._accelerated.dense.model import SECANT, Dense
from rpropx._accelerated.limited.model import Limited
from rpropx._core.basis import Basis

# The dense model learns fastest from a start that is too flat. It gets this many times the inverse
# Hessian, and a share of its own step that about makes up for it.
_HEADROOM = 50.0


def written_out(model: Limited, params: list[Array]) -> Dense:
    """A dense model with all that `model` has learned around the accepted point, `params`."""
    # The new units are the parameters' magnitudes, except where one is small by chance.
    old_units, magnitudes = flattened(model.units), jnp.abs(flattened(params))
    typical = norm(magnitudes / old_units) / math.sqrt(old_units.size)
    units = jnp.maximum(magnitudes, jnp.maximum(typical, model.length) * old_units)

    zeros = jnp.zeros_like(units)
    rows = root(_HEADROOM * model.length) * ratio(old_units, units)
    return Dense.start(zeros, SECANT)._replace(
        units=units,
        grad_unit=model.grad_unit,
        factor=Change(rows, products=[], diagonal=zeros).of(_factor(model)),
        radius=jnp.minimum(model.length * largest(ratio(old_units, units)), 1),
        log_share=-jnp.log(jnp.full_like(model.length, _HEADROOM)),
        pairs=jnp.full((), units.size, jnp.int32),
    )


def _factor(model: Limited) -> Array:
    """J, such that J·Jᵀ is the preconditioner with all pairs applied, from the oldest on."""
    lengths = root(model.gain * flattened(model.preconditioner.diagonal))
    shapes = [block.shape for block in model.units]

    def into_bases(vector: Array) -> Array:
        return flattened(model.preconditioner.per_axis(Basis.into, unflattened(vector, shapes)))

    basis = jax.vmap(into_bases)(jnp.eye(lengths.size, dtype=lengths.dtype))
    steps, grad_changes = model.memory.pairs(model.log_ratio)

    def apply_pair(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        factor, whitened_steps = carry
        step = Step(steps[index], whitened_steps[index])
        whitened_change, curvature = grad_changes[index] @ factor, grad_changes[index] @ step.plain
        one = jnp.ones_like(curvature)
        change = bfgs_change(step, step.plain, whitened_change, curvature=curvature, scale=one)

        # That change is J·(I + z·wᵀ), so its inverse keeps the other steps whitened.
        length = norm(step.whitened)
        w = ratio(step.whitened, length * root(curvature)) - ratio(whitened_change, curvature)
        shares = ratio(whitened_steps @ w * root(curvature), length)
        whitened_steps -= shares[:, None] * step.whitened[None]
        return jnp.where(curvature > 0, change.of(factor), factor), whitened_steps

    start = basis * lengths[None], ratio(steps @ basis, lengths[None])
    factor, _ = lax.fori_loop(0, len(steps), apply_pair, start)
    return factor
