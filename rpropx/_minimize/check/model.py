"""Growing the quadratic model by conjugate directions.

Products are written as sums, so that no device lowers their precision.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._minimize.check.state import Model, Sample, nonzero


class Secant(NamedTuple):
    """A probe, without its share in the directions that the model knows.

    Attributes:
        step, grad_change: What is left of the probe and of the gradient's response.
        curvature: Their product.
        wall: The curvature of the share that was taken out. It is large if the probe left the
            floor of the valley that the known directions form.
    """

    step: Array
    grad_change: Array
    curvature: Array
    wall: Array


def conjugated(model: Model, direction: Array) -> Array:
    """`direction`, corrected so that a move along it changes no slope along a known one."""
    return direction - _combined(_products(model.grad_changes, direction), model.steps)


def new_secant(model: Model, sample: Sample) -> Secant:
    """The shares come from the gradient at the probe, so that they also follow a curved valley."""
    shares = _products(model.steps, sample.grad_change)
    step = sample.step - _combined(shares, model.steps)
    grad_change = sample.grad_change - _combined(shares, model.grad_changes)
    return Secant(step, grad_change, curvature=(step * grad_change).sum(), wall=(shares**2).sum())


def extended(model: Model, secant: Secant, *, where: Array) -> Model:
    """`model`, minimized along one more direction. It stays as it is unless `where` is true."""
    norm = jnp.sqrt(nonzero(secant.curvature))
    step, grad_change = (jnp.where(where, v / norm, 0) for v in (secant.step, secant.grad_change))
    slope = (model.residual * step).sum()
    rows = len(model.steps)
    is_slot = (where & (jnp.arange(rows, dtype=jnp.int32) == model.size % rows))[:, None]
    return Model(
        steps=jnp.where(is_slot, step[None], model.steps),
        grad_changes=jnp.where(is_slot, grad_change[None], model.grad_changes),
        size=jnp.where(where, model.size + 1, model.size),
        newton_step=model.newton_step - slope * step,
        gain=model.gain + slope**2 / 2,
        residual=model.residual - slope * grad_change,
        decoy=model.decoy - (model.decoy * step).sum() * grad_change,
    )


def _products(rows: Array, vector: Array) -> Array:
    return (rows * vector[None]).sum(axis=1)


def _combined(weights: Array, rows: Array) -> Array:
    return (weights[:, None] * rows).sum(axis=0)
