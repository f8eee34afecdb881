"""A rule as an Optax transformation: check the input, split it into parts, step, and join again."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from rpropx._core import checks
from rpropx._core.bounds import check_bounds_fit
from rpropx._core.box import boxes
from rpropx._core.leaves import (
    Layout,
    PyTree,
    dtype_of,
    is_none,
    is_trainable,
    spread,
    trainable_zeros,
)
from rpropx._core.precision import cast, widen
from rpropx._core.rule import Part, Rule
from rpropx._core.safe_update import safe_update
from rpropx._core.step_size import longest_step


class Optimizer(optax.GradientTransformationExtraArgs):
    """An Optax transformation whose rule stays visible, so that `minimize` can give it bounds."""

    @classmethod
    def of(cls, rule: Rule) -> "Optimizer":
        # A `Partial` is a pytree, so `jit` traces the rule's settings and does not compile them in.
        return cls(init=Partial(_init, rule=rule), update=Partial(_update, rule))

    @property
    def rule(self) -> Rule:
        return self.init.keywords["rule"]


def _init(params: PyTree, *, rule: Rule) -> Any:
    zeros = trainable_zeros(params)
    check_bounds_fit(rule.bounds, zeros)
    layout = Layout(zeros)
    rates = layout.split(spread("learning_rate", rule.learning_rate, zeros))
    if any(rate is None for rate in rates):
        raise ValueError(
            f"`learning_rate` must give every trainable parameter a step size, but got "
            f"{rule.learning_rate}. To freeze parameters, use `optax.partition`."
        )
    sizes = [_first_step_size(part, rate) for part, rate in zip(layout.parts, rates)]
    return rule.init(layout, sizes)


@jax.jit
def _first_step_size(zeros: Array, rate: Any) -> Array:
    """`rate` with the shape and sharding of `zeros`, within the limits of any step size."""
    size = widen(zeros)
    size += cast(rate, size.dtype)
    return jnp.clip(size, jnp.finfo(size.dtype).tiny, longest_step(zeros.dtype))


def _update(
    rule: Rule, updates: PyTree, state: Any, params: PyTree = None, *, value: Any = None, **_: Any
) -> tuple[PyTree, Any]:
    """Check the arguments, and drop what `jit` cannot take. Optax calls the gradients `updates`."""
    reads_value = rule.needs_value or (rule.uses_value and value is not None)
    value = checks.loss_value(rule.name, value) if reads_value else None
    if rule.bounds is not None and updates is not None:
        checks.params_given(f"`{rule.name}` with `bounds`", params)
    if rule.needs_params and updates is not None:
        checks.params_given(f"`{rule.name}`", params)
    if params is not None:
        # Equinox passes whole models, functions included. Those leaves have no gradient.
        params = jax.tree.map(
            lambda grad, param: None if grad is None else param, updates, params, is_leaf=is_none
        )
    return _compiled_update(rule, updates, state, params, value)


@jax.jit
def _compiled_update(
    rule: Rule, grads: PyTree, state: Any, params: PyTree, value: Any
) -> tuple[PyTree, Any]:
    layout = rule.layout(state)
    _check_gradients(layout, grads)
    part_boxes = boxes(rule.bounds, layout, params)
    parts = [
        Part(grad=grad, param=param, box=box)
        for grad, param, box in zip(layout.split(grads), layout.split(params), part_boxes)
    ]
    moves, state = rule.step(layout, parts, state, value)
    updates = layout.join(safe_update(move, part) for move, part in zip(moves, parts))

    inputs = [grads] if params is None else [grads, params]
    return jax.tree.map(_zero_if_untrainable, updates, *inputs, is_leaf=is_none), state


def _zero_if_untrainable(update: Array | None, grad: Any, param: Any = None) -> Array | None:
    """`update`, or for a leaf without one, a zero that `optax.apply_updates` can add to it."""
    if update is not None or grad is None:
        return update
    if param is not None and not jnp.issubdtype(dtype_of(param), jnp.inexact):
        return jnp.zeros_like(param)
    return jnp.zeros(grad.shape, bool if grad.dtype == jax.dtypes.float0 else grad.dtype)


def _check_gradients(layout: Layout, grads: PyTree) -> None:
    for template, grad in zip(layout.leaves, layout.treedef.flatten_up_to(grads)):
        if template is None:
            continue
        fits = (
            is_trainable(grad)
            and grad.shape == template.shape
            and jnp.iscomplexobj(grad) == jnp.iscomplexobj(template)
        )
        if not fits:
            raise ValueError(
                "Each gradient must be floating point, and match its parameter in shape and in "
                f"being real or complex, but got {jax.tree.map(jax.typeof, grad)} for a state of "
                f"{jax.typeof(template)}. Call `init` on the parameters that you differentiate."
            )
