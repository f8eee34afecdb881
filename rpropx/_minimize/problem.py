"""The objective, its arguments, the optimizer and the bounds, as one argument for `jit`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rpropx._core.bounds import Bounds
from rpropx._core.box import Box, boxes
from rpropx._core.leaves import Layout, PyTree, trainable_zeros
from rpropx._core.vectors import max_abs

_TRACED = (float, complex, np.ndarray, np.generic, Array)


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


@jax.tree_util.register_pytree_node_class
class Problem:
    """Arrays and floats anywhere inside are traced. All else, functions included, is static."""

    def __init__(
        self,
        fun: Callable[..., Any],
        args: tuple,
        has_aux: bool,
        optimizer: optax.GradientTransformation,
        bounds: Bounds | None,
        optimizer_has_bounds: bool,
    ):
        self.fun, self.args, self.has_aux = fun, args, has_aux
        self.optimizer, self.bounds = optimizer, bounds
        self.optimizer_has_bounds = optimizer_has_bounds

    def tree_flatten(self) -> tuple[list[Any], Hashable]:
        leaves, treedef = jax.tree.flatten(list(vars(self).values()))
        fixed = tuple(None if isinstance(x, _TRACED) else _hashable(x) for x in leaves)
        return [None if y else x for x, y in zip(leaves, fixed)], (treedef, fixed)

    @classmethod
    def tree_unflatten(cls, static: Any, traced: list[Any]) -> "Problem":
        treedef, fixed = static
        return cls(*treedef.unflatten(x if y is None else y[1] for x, y in zip(traced, fixed)))

    def loss(self, params: PyTree) -> tuple[Array, PyTree]:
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
        return Point(params, value, grad, aux, max_abs(self.free_grad(params, grad)))

    def parts(self, params: PyTree) -> tuple[Layout, list[Array], list[Box]]:
        layout = Layout(trainable_zeros(params))
        return layout, layout.split(params), boxes(self.bounds, layout, params)

    def free_grad(self, params: PyTree, grad: PyTree) -> list[Array]:
        """The parts of the projected gradient, conjugated so that they point uphill."""
        layout, xs, part_boxes = self.parts(params)
        return [*map(Box.projected_gradient, part_boxes, xs, layout.split(optax.tree.conj(grad)))]

    def project(self, params: PyTree) -> PyTree:
        if self.bounds is None:
            return params
        layout, xs, part_boxes = self.parts(params)
        return layout.join(map(Box.clip, part_boxes, xs), others=params)

    def step(self, point: Point, opt_state: Any) -> tuple[PyTree, Any]:
        """One update of the optimizer, from `point`."""
        grad = optax.tree.conj(point.grad)
        if self.bounds is not None and not self.optimizer_has_bounds:
            layout = self.parts(point.params)[0]
            grad = layout.join(self.free_grad(point.params, point.grad), others=grad)
        # An optimizer that never sees the loss learns of its failure through the gradient.
        grad = jax.tree.map(
            lambda g: g * jnp.where(point.value < jnp.inf, 1, jnp.nan).astype(g.dtype), grad
        )
        updates, opt_state = optax.with_extra_args_support(self.optimizer).update(
            grad,
            opt_state,
            point.params,
            value=point.value,
            grad=grad,
            value_fn=lambda params: self.loss(self.project(params))[0],
        )
        updates = optax.tree.cast_like(updates, point.params)
        return self.project(optax.apply_updates(point.params, updates)), opt_state


def _hashable(leaf: Any) -> tuple[type, Any]:
    if callable(leaf) and not isinstance(leaf, Hashable):
        leaf = functools.partial(leaf)
    return type(leaf), leaf  # With the type, 1 and True differ.
