"""Silva and Almeida's adaptive backpropagation: momentum descent with one rate per coordinate."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from rpropx._core import checks
from rpropx._core.bounds import Bounds, check_bounds
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.loss import no_value_yet, read_value
from rpropx._core.optimizer import Optimizer
from rpropx._core.precision import cast
from rpropx._core.rule import STATIC, Part, Rule, map_parts
from rpropx._core.step_size import Adaptation, check_adaptation, compare_signs, longest_step
from rpropx._core.xla import after, computed_once


class AdpBPState(NamedTuple):
    """State of `adpbp90a` and `adpbp90b`.

    Attributes:
        step_sizes: The rate η of each coordinate.
        prev_grads: The last gradient, with 0 where it was not finite or pushed against a bound.
        velocities: The momentum term v.
        origins: The point from which the last step was taken. A rejected step can be so long that
            subtracting it again would lose the parameter to rounding.
        prev_value: The last loss in `adpbp90a`, the last accepted loss in `adpbp90b`.
        undid: Whether the last update took the step before it back.
        started: Whether `origins` holds a point yet.
    """

    step_sizes: PyTree
    prev_grads: PyTree
    velocities: PyTree
    origins: PyTree
    prev_value: Array
    undid: Array
    started: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AdpBP(Rule):
    adaptation: Adaptation
    momentum: Any
    tolerance: Any
    steps_after_undo: bool = dataclasses.field(metadata=STATIC)

    def init(self, layout: Layout, sizes: list[Array]) -> AdpBPState:
        return AdpBPState(
            step_sizes=layout.join(sizes),
            prev_grads=layout.join(map(jnp.zeros_like, sizes)),
            velocities=layout.join(map(jnp.zeros_like, sizes)),
            origins=layout.join(map(jnp.zeros_like, sizes)),
            prev_value=no_value_yet(),
            undid=jnp.zeros((), bool),
            started=jnp.zeros((), bool),
        )

    def layout(self, state: AdpBPState) -> Layout:
        return Layout(state.step_sizes)

    def step(
        self, layout: Layout, parts: list[Part], state: AdpBPState, value: Any
    ) -> tuple[list[Array], AdpBPState]:
        value, failed = read_value(value, state.prev_value)
        undo = value > state.prev_value + cast(self.tolerance, value.dtype)
        if not self.steps_after_undo:
            undo &= ~state.undid
            value = jnp.where(undo & ~failed, state.prev_value, value)
        flags = computed_once(failed, undo, state.undid, state.started)
        step = functools.partial(
            _step, self.steps_after_undo, self.adaptation, self.momentum, *flags
        )
        moves, *arrays = map_parts(step, 5, parts, *map(layout.split, state[:4]))
        rates, grads, velocities, origins = map(layout.join, arrays)
        started = jnp.ones_like(state.started)
        return moves, AdpBPState(rates, grads, velocities, origins, value, undo | failed, started)


@functools.partial(jax.jit, static_argnums=0)
def _step(
    steps_after_undo: bool,
    adapt: Adaptation,
    momentum: Any,
    loss_failed: Array,
    undo: Array,
    undid: Array,
    started: Array,
    part: Part,
    rate: Array,
    prev_grad: Array,
    velocity: Array,
    origin: Array,
) -> tuple[Array, ...]:
    x, grad = cast((part.param, part.grad), rate.dtype)
    failed = ~jnp.isfinite(grad) | loss_failed
    largest, longest = float(jnp.finfo(rate.dtype).max), longest_step(part.param.dtype)

    def descend(origin: Array, rate: Array, velocity: Array) -> Array:
        return part.box.cut(origin, jnp.clip(-rate * velocity, -longest, longest))

    # An undo is rounded when it is added to a far-away point, so go on from where it aimed.
    aimed = origin + descend(origin, rate, velocity) if steps_after_undo else origin
    origin = jnp.where((undo | failed) & started, origin, jnp.where(undid, aimed, x))

    agree, flip = compare_signs(part.box.projected_gradient(x, grad), prev_grad)
    # Before a second failure in a row nothing moved, and nothing needs to shrink.
    moved = (prev_grad != 0) | (x != origin) & ~undid
    rate = adapt(rate, grow=agree & ~failed, shrink=jnp.where(failed, moved, flip))

    faster = jnp.clip(grad + cast(momentum, rate.dtype) * velocity, -largest, largest)
    faster = part.box.projected_gradient(origin, faster)
    velocity = after(faster, origin) if steps_after_undo else jnp.where(undo, velocity, faster)
    velocity = jnp.where(failed, 0, velocity)
    step = descend(origin, rate, velocity)
    move = (origin - x) + (step if steps_after_undo else jnp.where(undo, 0, step))
    return (
        move,
        rate,
        after(jnp.where(failed, 0, part.box.projected_gradient(x, grad)), rate),
        velocity,
        origin,
    )


def adpbp90a(
    learning_rate: PyTree = 0.1,
    eta_minus: ArrayLike = 0.7,
    eta_plus: ArrayLike = 1.2,
    momentum: ArrayLike = 0.5,
    *,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adaptive backpropagation that undoes a bad step and steps on. Needs `params` and `value=`.

    A step is v ← g + momentum·v and d = −η·v, with one rate η per coordinate that Rprop's sign rule
    adapts. If the loss rose, the last step is undone first. Keep it last in a chain.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first rate η: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a rate when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a rate when its gradient keeps its sign.
        momentum: The weight of the old velocity, in [0, 1).
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.adpbp90a(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad, value in [(1.0, 3.0), (1.0, 2.0), (-1.0, 5.0)]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x, value=value)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        -0.1800
        0.2010

    References:
        Silva and Almeida, "Speeding up backpropagation", Advanced Neural Computers, 1990.
    """
    settings = _checked(learning_rate, eta_minus, eta_plus, momentum, 0.0, bounds)
    return Optimizer.of(AdpBP(name="adpbp90a", needs_value=True, **settings, steps_after_undo=True))


def adpbp90b(
    learning_rate: PyTree = 0.1,
    eta_minus: ArrayLike = 0.7,
    eta_plus: ArrayLike = 1.2,
    momentum: ArrayLike = 0.5,
    *,
    tolerance: ArrayLike = 1e-4,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adaptive backpropagation that undoes a bad step and waits. Needs `params` and `value=`.

    As `adpbp90a`, but if the loss exceeds the last accepted one by more than `tolerance`, the
    update only undoes the last step. The call after that is always accepted.

    For full batches only: noise collapses the step sizes. For mini-batches use `minibatch_rprop`;
    docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first rate η: a number, or a pytree like the parameters.
        eta_minus: η⁻, in (0, 1). Shrinks a rate when its gradient changes sign.
        eta_plus: η⁺, above 1. Grows a rate when its gradient keeps its sign.
        momentum: The weight of the old velocity, in [0, 1).
        tolerance: The rise of the loss that is still accepted, at least 0.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer, x = rpropx.adpbp90b(0.1), jnp.zeros(())
        >>> state = optimizer.init(x)
        >>> for grad, value in [(1.0, 3.0), (1.0, 2.0), (-1.0, 5.0), (1.0, 2.0)]:
        ...     update, state = optimizer.update(jnp.array(grad), state, x, value=value)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{update + 0:.4f}")
        -0.1000
        -0.1800
        0.1800
        -0.1029

    References:
        Silva and Almeida, "Acceleration techniques for the backpropagation algorithm", Neural
        Networks: EURASIP Workshop, 1990.
    """
    settings = _checked(learning_rate, eta_minus, eta_plus, momentum, tolerance, bounds)
    return Optimizer.of(
        AdpBP(name="adpbp90b", needs_value=True, **settings, steps_after_undo=False)
    )


def _checked(
    learning_rate: PyTree, eta_minus: Any, eta_plus: Any, momentum: Any, tolerance: Any, bounds: Any
) -> dict[str, Any]:
    return dict(
        learning_rate=checks.learning_rate(learning_rate),
        bounds=check_bounds(bounds),
        adaptation=check_adaptation(eta_minus=eta_minus, eta_plus=eta_plus),
        momentum=checks.number(
            "momentum", momentum, is_valid=lambda x: 0 <= x < 1, must_be="in [0, 1)", fix="Try 0.5."
        ),
        tolerance=checks.non_negative("tolerance", tolerance, fix="Try 1e-4."),
    )
