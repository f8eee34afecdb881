"""The function to minimize, with its arguments and its bounds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rpropx._core.bounds import Bounds
from rpropx._core.box import boxes
from rpropx._core.leaves import Layout, PyTree, trainable_zeros
from rpropx._core.precision import cast, largest_finite, widen
from rpropx._core.vectors import all_of, max_abs

# A move of this share of a coordinate's reach is below any precision. float64 gets a smaller one.
_NEGLIGIBLE_SHARE = 1e-16
# Another compilation of the same loss may round it differently, by about so many times eps.
_SAME_LOSS_IN_EPS = 16


def layout_of(params: PyTree) -> Layout:
    return Layout(trainable_zeros(params))


def parts_of(params: PyTree) -> list[Array]:
    return layout_of(params).split(params)


def negligible_move(x: Array, reach: Array) -> Array:
    """A coordinate that tends to 0 improves until it underflows. It has arrived long before."""
    share = min(_NEGLIGIBLE_SHARE, float(jnp.finfo(x.dtype).eps) ** 1.5)
    return share * jnp.minimum(reach, 1)


def is_close(new: Array, saved: Array) -> Array:
    """Whether a saved loss, or gradient, has come out the same again."""
    slack = _SAME_LOSS_IN_EPS * float(jnp.finfo(new.dtype).eps) * jnp.abs(saved)
    return jnp.isfinite(saved) & (jnp.abs(cast(new, saved.dtype) - saved) <= slack)


class Point(NamedTuple):
    """An evaluated point.

    `grad_norm` is the largest magnitude in the projected gradient, and NaN if that holds a NaN.
    """

    params: PyTree
    value: Array
    grad: PyTree
    aux: PyTree
    grad_norm: Array

    @property
    def is_usable(self) -> Array:
        return jnp.isfinite(self.value) & ~jnp.isnan(self.grad_norm)


class Objective(NamedTuple):
    """The loss inside `bounds`.

    Attributes:
        loss: From parameters to `(value, aux)`.
        value_and_grad: From parameters to `((value, aux), grad)`. It is traced only once.
        bounds: The box, or `None`.
    """

    loss: Callable[[PyTree], Any]
    value_and_grad: Callable[[PyTree], Any]
    bounds: Bounds | None

    def evaluate(self, params: PyTree) -> Point:
        (value, aux), grad = self.value_and_grad(params)
        projected = self.projected_gradient(params, grad)
        # On long arrays XLA's `max` may drop a NaN, so it is looked for on its own.
        is_defined = all_of(~jnp.isnan(part) for part in projected) & ~self.is_empty(params)
        grad_norm = jnp.where(is_defined, max_abs(projected), jnp.nan)
        return Point(params=params, value=value, grad=grad, aux=aux, grad_norm=grad_norm)

    def projected_gradient(self, params: PyTree, grad: PyTree) -> list[Array]:
        """The parts of the projected gradient, conjugated so that they point uphill.

        An infinite parameter cannot move, so its entry is 0.
        """
        layout = layout_of(params)
        xs, grads = layout.split(params), layout.split(optax.tree.conj(grad))
        return [
            jnp.where(jnp.isinf(x), 0, box.projected_gradient(x, grad))
            for box, x, grad in zip(boxes(self.bounds, layout, params), xs, grads)
        ]

    def project(self, params: PyTree) -> PyTree:
        """The point inside the bounds that is nearest to `params`."""
        if self.bounds is None:
            return params
        layout = layout_of(params)

        def clip(box: Any, x: Array) -> Array:
            # A box holds an infinite bound as the largest number, which is no reason to move.
            clipped = box.clip(x)
            is_open = jnp.isinf(x) & (jnp.abs(widen(clipped)) >= largest_finite(x.dtype))
            return jnp.where(is_open, x, clipped)

        parts = map(clip, boxes(self.bounds, layout, params), layout.split(params))
        return layout.join(parts, others=params)

    def is_empty(self, params: PyTree) -> Array:
        """Whether the bounds cross or hold NaN. Traced ones cannot be checked before the run."""
        return ~all_of(
            jnp.less_equal(
                -np.inf if box.lower is None else box.lower,
                np.inf if box.upper is None else box.upper,
            )
            for box in boxes(self.bounds, layout_of(params), params)
        )
