"""Argument errors. Concrete numbers and arrays are checked; traced ones pass unseen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._core.leaves import PyTree

# A float32 learning rate may lie this far, relatively, beyond the float64 limit that it equals.
_FLOAT32_SLACK = 1e-6


def concrete(name: str, value: Any) -> np.ndarray | None:
    """`value` as a NumPy array, or `None` if it is traced."""
    if isinstance(value, jax.core.Tracer):
        return None
    array = np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"`{name}` must be numeric, but got {value!r}. Pass a number.")
    return array.astype(complex if np.iscomplexobj(array) else float)


def _array(name: str, value: Any, *, is_valid: Callable[[Any], Any], must_be: str, fix: str) -> Any:
    """Check each entry of `value`, and return its real part."""
    array = concrete(name, value)
    if array is not None and not np.all(is_valid(array.real)):
        raise ValueError(f"`{name}` must be {must_be}, but got {value}. {fix}")
    if isinstance(value, jax.Array):
        return jnp.real(value)  # `optax.inject_hyperparams` casts to the parameters' complex dtype.
    return np.real(value).astype(float) if np.ndim(value) else float(np.real(value))


def number(name: str, value: Any, *, is_valid: Callable[[Any], Any], must_be: str, fix: str) -> Any:
    """Check one real number, and return it.

    Args:
        name: The argument, as the user spells it.
        value: What the user passed.
        is_valid: The condition on the number. It must be false for NaN.
        must_be: That condition in words.
        fix: A sentence that says what to do about a mistake.
    """
    if np.ndim(value) != 0:
        raise ValueError(f"`{name}` must be one number, but got shape {np.shape(value)}. {fix}")
    return _array(name, value, is_valid=is_valid, must_be=must_be, fix=fix)


def non_negative(name: str, value: Any, *, fix: str) -> Any:
    """Check one finite number that is at least 0, and return it."""
    return number(
        name, value, is_valid=lambda x: 0 <= x < np.inf, must_be="finite and at least 0", fix=fix
    )


def count(name: str, value: Any, *, at_least: int) -> int:
    """Check an integer that must be known at compile time, and return it."""
    if not isinstance(value, int | np.integer) or value < at_least:
        raise ValueError(
            f"`{name}` must be a Python integer of at least {at_least}, but got {value!r}. "
            "It sets array sizes, so mark it static under `jit` or `inject_hyperparams`."
        )
    return int(value)


def learning_rate(rates: PyTree, *, min_step_size: Any = None, max_step_size: Any = None) -> PyTree:
    """Check the first step sizes, a number or a pytree, against their limits, and return them."""
    floor = None if min_step_size is None else concrete("min_step_size", min_step_size)
    ceiling = None if max_step_size is None else concrete("max_step_size", max_step_size)
    lowest = (floor or 0) * (1 - _FLOAT32_SLACK)
    highest = (ceiling or np.inf) * (1 + _FLOAT32_SLACK)

    def check(rate: Any) -> Any:
        if callable(rate) or rate is None:
            raise TypeError(
                f"`learning_rate` must be a positive number or a pytree of them, but got {rate!r}. "
                "It only sets the first step sizes, which then adapt, so a schedule has no meaning "
                "here. Pass a number such as 0.01."
            )
        _array(
            "learning_rate",
            rate,
            is_valid=lambda x: (x > 0) & (x < np.inf),
            must_be="finite and greater than 0",
            fix="It is the first step size: try 0.01.",
        )
        return _array(
            "learning_rate",
            rate,
            is_valid=lambda x: (x >= lowest) & (x <= highest),
            must_be=f"between min_step_size={min_step_size} and max_step_size={max_step_size}",
            fix="Change it, or widen the limits.",
        )

    # To JAX, `None` is a tree without leaves, which would pass unchecked.
    return check(None) if rates is None else jax.tree.map(check, rates)


def loss_value(optimizer: str, value: Any) -> Any:
    """Check the `value=` that was passed to the `update` of `optimizer`, and return it."""
    if value is None:
        raise ValueError(
            f"`{optimizer}` needs the loss at `params`, but got no `value`. Call "
            "`update(grads, state, params, value=loss)`. If a wrapper or training loop cannot "
            "pass it on, use `rpropx.with_value(optimizer, loss_fn)`."
        )
    is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    if not is_scalar or jnp.iscomplexobj(value):
        got = f"{value.dtype} of shape {value.shape}" if hasattr(value, "dtype") else repr(value)
        raise ValueError(
            f"`value` must be a real scalar, but got {got}. "
            "Pass the summed or averaged loss that the gradients belong to."
        )
    return value


def params_given(needed_by: str, params: PyTree) -> None:
    if params is None:
        raise ValueError(
            f"{needed_by} needs the current parameters, but got `params=None`. "
            "Call `update(grads, state, params)`."
        )
