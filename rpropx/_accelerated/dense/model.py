"""What the dense model remembers.

Each coordinate is measured in its own unit, which soon reaches its magnitude, and the gradient in
units of its largest entry. So the scales of the parameters and of the loss drop out.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import bounded
from rpropx._accelerated.dense.factor import Step
from rpropx._accelerated.dense.signs import SignSteps

# The stages. A model that is WAITING has not yet taken over from the limited-memory one.
WAITING, SIGNS, SECANT, RETREAT = range(4)

# A retreat that gains less than this share of the loss may only have found a flatter plateau.
_ESCAPE_SHARE = 0.01
LARGEST = 1e12  # in the model's units, where 1 is the largest entry that matters


class Dense(NamedTuple):
    """The model, and the step that it last proposed. All vectors are flat.

    Attributes:
        stage: What kind of step that was.
        signs: The sizes of sign steps.
        units: Each coordinate's unit, or 0 while nothing has shown one.
        grad_unit: The largest entry of the accepted gradient times `units`.
        factor: J, for an inverse Hessian J·Jᵀ in those units.
        planned: The step, in those units.
        radius: The longest step that is trusted.
        log_share: The logarithm of the share of its own step that has lately been the best.
        active: 1 where a derivative has ever been other than 0.
        negligible: 1 where the model expects next to nothing from a coordinate.
        pairs: The number of secant pairs since the last sign step.
        idle: The number of steps since the accepted point last moved.
        retreat_loss: The magnitude of the loss at the last retreat, or 0 before the first.
        alike: 1 if the start point suggested one common unit for all coordinates.
    """

    stage: Array
    signs: SignSteps
    units: Array
    grad_unit: Array
    factor: Array
    planned: Step
    radius: Array
    log_share: Array
    active: Array
    negligible: Array
    pairs: Array
    idle: Array
    retreat_loss: Array
    alike: Array

    @classmethod
    def start(cls, sizes: Array, stage: int) -> Self:
        """A model that knows nothing yet, and whose first sign steps have these `sizes`."""

        def zeros(*shape: int, dtype: Any = sizes.dtype) -> Array:
            return jnp.zeros(shape, dtype)

        return cls(
            stage=jnp.full((), stage, jnp.int32),
            signs=SignSteps.start(sizes),
            units=zeros(sizes.size),
            grad_unit=jnp.ones((), sizes.dtype),
            factor=zeros(sizes.size, sizes.size),
            planned=Step(plain=zeros(sizes.size), whitened=zeros(sizes.size)),
            radius=jnp.ones((), sizes.dtype),
            log_share=zeros(),
            active=zeros(sizes.size, dtype=jnp.int8),
            negligible=zeros(sizes.size, dtype=jnp.int8),
            pairs=zeros(dtype=jnp.int32),
            idle=zeros(dtype=jnp.int32),
            retreat_loss=zeros(),
            alike=zeros(dtype=jnp.int32),
        )

    @classmethod
    def placeholder(cls, dtype: Any) -> Self:
        """Single numbers in the place of a model, so that all states have one structure."""
        shapes = jax.eval_shape(lambda: cls.start(jnp.ones(1, dtype), WAITING))
        return jax.tree.map(lambda x: jnp.zeros((), x.dtype), shapes)

    @property
    def is_in_use(self) -> bool:
        """Whether this is a model, and no `placeholder`."""
        return self.units.ndim > self.stage.ndim

    @property
    def step_sizes(self) -> Array:
        """The sign steps, or how far the trust region lets each coordinate move."""
        return jnp.where(self.stage == SIGNS, self.signs.sizes, self.radius * self.units)

    @property
    def least_gain(self) -> Array:
        """The share of the loss that the step has to gain, if it ends where the loss is flatter."""
        return jnp.where(self.stage == RETREAT, _ESCAPE_SHARE, 0).astype(self.radius.dtype)

    def in_units(self, grad: Array, free: Any = True) -> Array:
        """A gradient in the model's units, with 0 in the coordinates that are not `free`."""
        return jnp.where(free, bounded(grad * self.units / self.grad_unit, LARGEST), 0)
