"""An objective and the optimizer that steps on it, as one argument for `jit`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._minimize.objective import Objective, Point, layout_of
from rpropx._minimize.static import Static, combine, partition


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """Arrays and floats anywhere inside are traced. All else, functions included, is static.

    Attributes:
        objective: What to minimize.
        optimizer: Any Optax transformation.
        optimizer_has_bounds: Whether it knows the objective's bounds. If it does not, it is given
            the projected gradient.
    """

    objective: Objective
    optimizer: optax.GradientTransformation
    optimizer_has_bounds: bool

    def tree_flatten(self) -> tuple[list[Any], Static]:
        return partition(vars(self))

    @classmethod
    def tree_unflatten(cls, static: Static, traced: list[Any]) -> "Problem":
        return cls(**combine(traced, static))

    def step(self, point: Point, opt_state: Any) -> tuple[PyTree, Any]:
        """The parameters and the optimizer's state after one update from `point`."""
        objective = self.objective
        grad = optax.tree.conj(point.grad)
        if objective.bounds is not None and not self.optimizer_has_bounds:
            projected = objective.projected_gradient(point.params, point.grad)
            grad = layout_of(point.params).join(projected, others=grad)
        # An optimizer that never sees the loss learns of its failure through the gradient.
        grad = jax.tree.map(
            lambda g: g * jnp.where(point.value < jnp.inf, 1, jnp.nan).astype(g.dtype), grad
        )

        def value_fn(params: PyTree) -> Array:
            value, _ = objective.loss(objective.project(params))
            return value

        updates, opt_state = optax.with_extra_args_support(self.optimizer).update(
            grad, opt_state, point.params, value=point.value, grad=grad, value_fn=value_fn
        )
        updates = optax.tree.cast_like(updates, point.params)
        return objective.project(optax.apply_updates(point.params, updates)), opt_state
