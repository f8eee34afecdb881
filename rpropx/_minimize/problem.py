"""An objective and the optimizer that steps on it, with their bounds settled."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._core.optimizer import Optimizer
from rpropx._core.rule import Rule
from rpropx._core.sharding import compiler_sharded
from rpropx._inspect import find_states, nodes_of
from rpropx._minimize import region
from rpropx._minimize.call import Call
from rpropx._minimize.objective import Objective, Point, layout_of


class Problem(NamedTuple):
    """What the loop works on.

    Attributes:
        objective: What to minimize.
        optimizer: Any Optax transformation.
        is_bare: Whether that is one of rpropx's, outside any chain or wrapper. It then knows the
            box, moves every coordinate, and follows no schedule. Nothing is assumed of any other.
        validate: From parameters to the validation loss, or `None`.
    """

    objective: Objective
    optimizer: optax.GradientTransformation
    is_bare: bool
    validate: Any

    @classmethod
    def of(cls, call: Call, value_and_grad: Callable[[PyTree], Any], params: PyTree) -> Self:
        optimizer = (
            Optimizer.of(call.optimizer) if isinstance(call.optimizer, Rule) else call.optimizer
        )
        bounds = region.resolve(call.bounds, optimizer, _finite(params))
        bounds = region.with_frozen(bounds, call.frozen, params)
        if isinstance(optimizer, Optimizer):
            # An optimizer that knows the box can undo a step that the box cut short.
            optimizer = Optimizer.of(dataclasses.replace(optimizer.rule, bounds=bounds))
        objective = Objective(loss=call.loss, value_and_grad=value_and_grad, bounds=bounds)
        validate = None if call.validate is None else call.validation_loss
        return cls(objective, optimizer, isinstance(optimizer, Optimizer), validate)

    def init(self, params: PyTree) -> Any:
        return strongly_typed(self.optimizer.init(_finite(params)))

    def step(self, point: Point, opt_state: Any) -> tuple[PyTree, Any]:
        """The parameters and the optimizer's state after one update from `point`."""
        objective, layout = self.objective, layout_of(point.params)
        grad, params = self._gradient(point), _finite(point.params)

        def restored(new: PyTree) -> PyTree:
            pairs = zip(layout.split(point.params), layout.split(new))
            parts = (jnp.where(jnp.isinf(old), old, x) for old, x in pairs)
            return objective.project(layout.join(parts, others=point.params))

        def value_fn(params: PyTree) -> Array:
            value, _ = objective.loss(restored(params))
            return value

        updates, opt_state = optax.with_extra_args_support(self.optimizer).update(
            grad,
            opt_state if self.is_bare else _showing_failures(opt_state),
            params,
            value=point.value,
            grad=_for_line_search(grad, opt_state),
            value_fn=value_fn,
        )
        return restored(
            optax.apply_updates(params, optax.tree.cast_like(updates, params))
        ), opt_state

    def compiler_sharded[Tree](self, change: Callable[..., Tree], tree: Tree, *inputs: Any) -> Tree:
        """`change(self, tree, *inputs)`, as on an automatic mesh. It may not evaluate the loss."""

        # An array changes its mesh only as an argument.
        def with_settings(bounds: Any, rule: Rule | None, *arguments: Any) -> Tree:
            optimizer = self.optimizer if rule is None else Optimizer.of(rule)
            objective = self.objective._replace(bounds=bounds)
            return change(self._replace(objective=objective, optimizer=optimizer), *arguments)

        rule = self.optimizer.rule if self.is_bare else None
        return compiler_sharded(with_settings, tree)(self.objective.bounds, rule, tree, *inputs)

    def _gradient(self, point: Point) -> PyTree:
        """What the optimizer is told: the projected gradient, unless it knows the box itself."""
        layout, grad = layout_of(point.params), optax.tree.conj(point.grad)
        parts = self.objective.projected_gradient(point.params, point.grad)
        if self.is_bare:
            # An infinite slope against a bound, as of √x at 0, is no failure.
            parts = [
                jnp.where(jnp.isfinite(whole) & jnp.isfinite(x), whole, projected)
                for whole, projected, x in zip(
                    layout.split(grad), parts, layout.split(point.params)
                )
            ]
        # An optimizer that never sees the loss learns of its failure through the gradient.
        parts = [jnp.where(point.value < jnp.inf, part, jnp.nan) for part in parts]
        return optax.tree.cast_like(layout.join(parts, others=grad), grad)


def _for_line_search(grad: PyTree, opt_state: Any) -> PyTree:
    """Optax's zoom search expects a conjugated gradient. Its backtracking one conjugates itself."""
    conjugates = nodes_of(optax.ScaleByBacktrackingLinesearchState, opt_state)
    return optax.tree.conj(grad) if conjugates else grad


def _showing_failures(opt_state: Any) -> Any:
    """`opt_state`, in which no `optax.apply_if_finite` keeps a NaN from one of rpropx's optimizers.

    It would skip the update in the hope of a better batch, but here the same point fails again.
    """

    def is_guard(node: Any) -> bool:
        return isinstance(node, optax.ApplyIfFiniteState)

    def given_up(node: Any) -> Any:
        if not (is_guard(node) and find_states(node)):
            return node
        most = jnp.iinfo(node.notfinite_count.dtype).max
        return node._replace(notfinite_count=jnp.full_like(node.notfinite_count, most))

    return jax.tree.map(given_up, opt_state, is_leaf=is_guard)


def line_search_evaluations(opt_state: Any) -> list[Array]:
    """How often each of Optax's line searches evaluated the loss in the last update."""
    found = optax.tree.get_all_with_path(opt_state, "num_linesearch_steps")
    return [jnp.int32(count) for _, count in found]


def strongly_typed(tree: PyTree) -> PyTree:
    """`tree` without weak types, which the first step would change and so force a new trace."""

    def convert(x: Any) -> Array:
        x = jnp.asarray(x)
        return x.astype(x.dtype) if x.weak_type else x

    return jax.tree.map(convert, tree)


def _finite(params: PyTree) -> PyTree:
    """An infinite entry, such as the logarithm of a zero weight, is a 0 to the optimizer."""
    layout = layout_of(params)
    return layout.join((jnp.where(jnp.isinf(x), 0, x) for x in layout.split(params)), others=params)
