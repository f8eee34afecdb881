"""A rule as an Optax transformation: check the input, split it into parts, step, and join again."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._core import checks, shards
from rpropx._core.box import boxes
from rpropx._core.leaves import Layout, PyTree, dtype_of, is_none, is_trainable
from rpropx._core.rule import Part, Rule
from rpropx._core.safe_update import safe_update
from rpropx._core.settings import check_not_narrowed, check_settings, check_type
from rpropx._core.sharding import compiler_sharded, on_mesh_of


class Optimizer(optax.GradientTransformationExtraArgs):
    """An Optax transformation whose rule stays visible, so that `minimize` can give it bounds."""

    @classmethod
    def of(cls, rule: Rule) -> Self:
        # These are no pytrees, because Flax NNX refuses an optimizer in which it finds arrays.
        return cls(
            init=functools.partial(_init, rule=rule), update=functools.partial(_update, rule)
        )

    @property
    def rule(self) -> Rule:
        return self.init.keywords["rule"]


def _init(params: PyTree, *, rule: Rule) -> Any:
    return shards.prepared(rule, on_mesh_of((params, rule), rule.first_state(params)), params)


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
    check_not_narrowed(state)
    return _compiled_update(rule, updates, state, params, value)


@jax.jit
def _compiled_update(
    rule: Rule, grads: PyTree, state: Any, params: PyTree, value: Any
) -> tuple[PyTree, Any]:
    """The rule is a pytree, so its settings are traced and not compiled in."""
    check_type(rule, state)
    _check_gradients(rule.layout(state), grads)
    call = shards.Call(rule=rule, grads=grads, state=state, params=params, value=value)
    updates, state = shards.across_devices(_step, call)

    inputs = [grads] if params is None else [grads, params]
    return jax.tree.map(_zero_if_untrainable, updates, *inputs, is_leaf=is_none), state


def _step(call: shards.Call) -> tuple[PyTree, Any]:
    rule, layout = call.rule, call.rule.layout(call.state)
    check_settings(rule, call.state)
    grads, params = layout.split(call.grads), layout.split(call.params)
    parts = [
        Part(grad=grad, param=param, box=box)
        for grad, param, box in zip(grads, params, boxes(rule.bounds, layout, call.params))
    ]

    def step(rule: Rule, parts: list[Part], state: Any, value: Any) -> tuple[list[Array], Any]:
        return rule.step(rule.layout(state), parts, state, value)

    # The state of a restored or abstract run may not be sharded yet, but the gradients are.
    moves, state = compiler_sharded(step, (grads, call.state))(rule, parts, call.state, call.value)
    return layout.join(safe_update(move, part) for move, part in zip(moves, parts)), state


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
