"""What every optimizer does around its rule: check, split into parts, step, and join again."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from rpropx._core import bounds as _bounds
from rpropx._core import checks as _checks
from rpropx._core import leaves as _leaves
from rpropx._core.bounds import Bounds, Box
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.step_size import longest_step


class Part(NamedTuple):
    """One real array of the problem: its gradient, its parameter (if given) and its bounds."""

    grad: Array
    param: Any
    box: Box

    def significant_grad(self, threshold: Any) -> Array:
        """The gradient, with 0 where it is below `threshold`."""
        grad = _leaves.widen(self.grad)
        if threshold is None:
            return grad
        return jnp.where(jnp.abs(grad) < _leaves.cast(threshold, grad.dtype), 0, grad)


# Marks a field of a rule that selects code, as opposed to a number that may be traced.
STATIC = {"static": True}


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """An algorithm and its settings. As a pytree, it compiles once for all their values."""

    name: str = dataclasses.field(metadata=STATIC)
    needs_value: bool = dataclasses.field(metadata=STATIC)
    learning_rate: PyTree
    bounds: Bounds | None

    needs_params: ClassVar[bool] = True

    def init(self, layout: Layout, sizes: list[Array]) -> Any:
        """The first state, from the first step sizes. Its first field is shaped like `layout`."""
        raise NotImplementedError

    def step(self, layout: Layout, parts: list[Part], state: Any, value: Any) -> tuple[Any, Any]:
        """The move of each part, and the next state."""
        raise NotImplementedError


class Optimizer(optax.GradientTransformationExtraArgs):
    """An Optax transformation whose rule stays visible, so that `minimize` can give it bounds."""

    @classmethod
    def of(cls, rule: Rule) -> "Optimizer":
        return cls(Partial(_init, rule), Partial(_update, rule))

    @property
    def rule(self) -> Rule:
        return self.init.args[0]


def map_parts(step: Callable[..., tuple], outputs: int, *columns: list[Any]) -> list[list[Any]]:
    """Call `step` on each part, and return one list per output."""
    rows = [*map(step, *columns)]
    return [[row[i] for row in rows] for i in range(outputs)]


def no_value_yet() -> Array:
    """A slot for the loss, as wide as any loss can be. No finite loss exceeds its content."""
    dtype = jnp.result_type(float)
    return jnp.full((), jnp.finfo(dtype).max, dtype)


def read_value(value: Any, slot: Array) -> tuple[Array, Array]:
    """The loss, made finite for `slot`, and whether it was NaN or +inf."""
    value = jnp.asarray(value).astype(slot.dtype)
    largest = jnp.finfo(slot.dtype).max
    failed = ~(value <= largest)
    return jnp.where(failed, largest, jnp.maximum(value, -largest)), failed


def _init(rule: Rule, params: PyTree) -> Any:
    zeros = _leaves.trainable_zeros(params)
    _bounds.check_fit(rule.bounds, zeros)
    layout = Layout(zeros)
    rates = layout.split(_leaves.spread("learning_rate", rule.learning_rate, zeros))
    if any(rate is None for rate in rates):
        raise ValueError(
            f"`learning_rate` must give every trainable parameter a step size, but got "
            f"{rule.learning_rate}. To freeze parameters, use `optax.partition`."
        )
    return rule.init(layout, [*map(_first_size, layout.split(zeros), rates)])


@jax.jit
def _first_size(zeros: Array, rate: Any) -> Array:
    size = _leaves.widen(zeros)
    size += _leaves.cast(rate, size.dtype)
    return jnp.clip(size, jnp.finfo(size.dtype).tiny, longest_step(zeros.dtype))


def _update(
    rule: Rule, updates: PyTree, state: Any, params: PyTree = None, *, value: Any = None, **_: Any
) -> tuple[PyTree, Any]:
    value = _checks.loss_value(rule.name, value) if rule.needs_value else None
    if rule.bounds is not None and updates is not None:
        _checks.params_given(f"`{rule.name}` with `bounds`", params)
    if rule.needs_params and updates is not None:
        _checks.params_given(f"`{rule.name}`", params)
    if params is not None:  # Equinox passes whole models, functions and all.
        params = jax.tree.map(
            lambda g, p: None if g is None else p, updates, params, is_leaf=_leaves.is_none
        )
    return _compiled_update(rule, updates, state, params, value)


@jax.jit
def _compiled_update(
    rule: Rule, grads: PyTree, state: Any, params: PyTree, value: Any
) -> tuple[PyTree, Any]:
    layout = Layout(state[0])
    _check_gradients(layout, grads)
    boxes = _bounds.boxes(rule.bounds, layout, params)
    parts = [*map(Part, layout.split(grads), layout.split(params), boxes)]
    moves, state = rule.step(layout, parts, state, value)
    updates = layout.join(map(_as_update, moves, parts))

    def complete(update: Any, grad: Any, param: Any = None) -> Any:
        return _leaves.zero_update(grad, param) if update is None else update

    others = [grads] if params is None else [grads, params]
    return jax.tree.map(complete, updates, *others, is_leaf=_leaves.is_none), state


@jax.jit
def _as_update(move: Array, part: Part) -> Array:
    return _bounds.as_update(move, part.param, part.box, part.grad.dtype)


def _check_gradients(layout: Layout, grads: PyTree) -> None:
    for model, grad in zip(layout.leaves, layout.treedef.flatten_up_to(grads)):
        if model is not None and not (
            _leaves.is_trainable(grad)
            and grad.shape == model.shape
            and jnp.iscomplexobj(grad) == jnp.iscomplexobj(model)
        ):
            raise ValueError(
                "Each gradient must be floating point, and match its parameter in shape and in "
                f"being real or complex, but got {jax.tree.map(jax.typeof, grad)} for a state of "
                f"{jax.typeof(model)}. Call `init` on the parameters that you differentiate."
            )
