"""The function to minimize, with its arguments and its bounds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._core.bounds import Bounds
from rpropx._core.box import boxes
from rpropx._core.leaves import Layout, PyTree, trainable_zeros
from rpropx._core.vectors import max_abs


def layout_of(params: PyTree) -> Layout:
    return Layout(trainable_zeros(params))


def parts_of(params: PyTree) -> list[Array]:
    return layout_of(params).split(params)


class Point(NamedTuple):
    """An evaluated point. `grad_norm` is the largest magnitude in the projected gradient."""

    params: PyTree
    value: Array
    grad: PyTree
    aux: PyTree
    grad_norm: Array

    @property
    def is_usable(self) -> Array:
        return jnp.isfinite(self.value) & ~jnp.isnan(self.grad_norm)


class Objective(NamedTuple):
    """`fun(params, *args)` inside `bounds`."""

    fun: Callable[..., Any]
    args: tuple
    has_aux: bool
    bounds: Bounds | None

    def loss(self, params: PyTree) -> tuple[Array, PyTree]:
        """The checked loss, and the auxiliary output or `None`."""
        out = self.fun(params, *self.args)
        if self.has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise ValueError(f"With `has_aux=True`, `fun` must return (loss, aux), but got {out}.")
        value, aux = out if self.has_aux else (out, None)
        if isinstance(value, tuple | list | dict) or value is None:
            raise ValueError(
                f"`fun` must return a real scalar, but returned a {type(value).__name__}. "
                "If it returns (loss, aux), pass `has_aux=True`."
            )
        if jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise ValueError(
                f"`fun` must return a real scalar, but returned {jnp.result_type(value)} of shape "
                f"{jnp.shape(value)}. Sum or average it to one floating-point number."
            )
        return value, aux

    def evaluate(self, params: PyTree) -> Point:
        (value, aux), grad = jax.value_and_grad(self.loss, has_aux=True)(params)
        grad_norm = max_abs(self.projected_gradient(params, grad))
        return Point(params=params, value=value, grad=grad, aux=aux, grad_norm=grad_norm)

    def projected_gradient(self, params: PyTree, grad: PyTree) -> list[Array]:
        """The parts of the projected gradient, conjugated so that they point uphill."""
        layout = layout_of(params)
        xs, grads = layout.split(params), layout.split(optax.tree.conj(grad))
        return [
            box.projected_gradient(x, grad)
            for box, x, grad in zip(boxes(self.bounds, layout, params), xs, grads)
        ]

    def project(self, params: PyTree) -> PyTree:
        """The point inside the bounds that is nearest to `params`."""
        if self.bounds is None:
            return params
        layout = layout_of(params)
        xs = layout.split(params)
        clipped = [box.clip(x) for box, x in zip(boxes(self.bounds, layout, params), xs)]
        return layout.join(clipped, others=params)
