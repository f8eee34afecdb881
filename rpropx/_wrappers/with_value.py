"""Supplying the loss to optimizers inside hosts that cannot pass it."""

from collections.abc import Callable
from typing import Any

import optax

from rpropx._core import checks
from rpropx._core.leaves import PyTree


def with_value(
    optimizer: optax.GradientTransformation, fun: Callable[[PyTree], Any]
) -> optax.GradientTransformationExtraArgs:
    """Wrap `optimizer` so that it receives `value=fun(params)` without its caller's help.

    For hosts such as Flax's `TrainState.apply_gradients` and `optax.lookahead`. It costs one more
    evaluation of the loss per update, unless XLA merges that with the one behind the gradient.

    Args:
        optimizer: Any Optax transformation.
        fun: The loss as a function of the parameters alone, on the same data as the gradients.
            It overrides any `value` that the caller passes.

    Examples:
        >>> import jax, jax.numpy as jnp, rpropx
        >>> loss, x = lambda x: x**2, jnp.array(1.0)
        >>> optimizer = rpropx.with_value(rpropx.irprop_plus(0.25), loss)
        >>> update, state = optimizer.update(jax.grad(loss)(x), optimizer.init(x), x)
        >>> print(update)
        -0.25
    """
    if not callable(fun):
        raise TypeError(f"`fun` must be a function from parameters to the loss, but got {fun!r}.")
    inner = optax.with_extra_args_support(optimizer)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        checks.params_given("`with_value`", params)
        return inner.update(updates, state, params, **{**extra, "value": fun(params)})

    return optax.GradientTransformationExtraArgs(inner.init, update)
