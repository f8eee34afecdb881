"""Argument errors. Concrete numbers and arrays are checked; traced ones pass unseen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._core.leaves import PyTree


def concrete(name: str, value: Any) -> np.ndarray | None:
    """`value` as a NumPy array, or `None` if it is traced."""
    if isinstance(value, jax.core.Tracer):
        return None
    array = np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"`{name}` must be numeric, but got {value!r}. Pass a number.")
    return array.astype(complex if np.iscomplexobj(array) else float)


def _require(name: str, value: Any, ok: Callable[[Any], Any], valid: str, fix: str) -> Any:
    array = concrete(name, value)
    if array is not None and not np.all(ok(array.real)):
        raise ValueError(f"`{name}` must be {valid}, but got {value}. {fix}")
    if isinstance(value, jax.Array):
        return jnp.real(value)  # `optax.inject_hyperparams` casts to the parameters' complex dtype.
    return np.real(value).astype(float) if np.ndim(value) else float(np.real(value))


def number(name: str, value: Any, ok: Callable[[Any], Any], valid: str, fix: str) -> Any:
    """Check one real number. `ok` must be false for NaN."""
    if np.ndim(value) != 0:
        raise ValueError(f"`{name}` must be one number, but got shape {np.shape(value)}. {fix}")
    return _require(name, value, ok, valid, fix)


def count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(
            f"`{name}` must be a Python integer of at least {least}, but got {value!r}. "
            "It sets array sizes, so mark it static under `jit` or `inject_hyperparams`."
        )
    return int(value)


def first_steps(learning_rate: PyTree, smallest: Any = None, largest: Any = None) -> PyTree:
    """Check `learning_rate`, a number or a pytree, against the step limits."""
    low = None if smallest is None else concrete("min_step_size", smallest)
    high = None if largest is None else concrete("max_step_size", largest)

    def check(rate: Any) -> Any:
        if callable(rate) or rate is None:
            raise TypeError(
                f"`learning_rate` must be a positive number or a pytree of them, but got {rate!r}. "
                "It is only the first step size, which then adapts, so a schedule has no meaning "
                "here. Pass a number such as 0.01."
            )
        _require(
            "learning_rate",
            rate,
            lambda x: (x > 0) & (x < np.inf),
            "finite and greater than 0",
            "It is the first step size: try 0.01.",
        )
        return _require(
            "learning_rate",
            rate,
            # The margin lets a float32 rate equal a float64 limit.
            lambda x: (x >= (low or 0) * (1 - 1e-6)) & (x <= (high or np.inf) * (1 + 1e-6)),
            f"between min_step_size={smallest} and max_step_size={largest}",
            "Change it, or widen the limits.",
        )

    return check(None) if learning_rate is None else jax.tree.map(check, learning_rate)


def loss_value(optimizer: str, value: Any) -> Any:
    if value is None:
        raise ValueError(
            f"`{optimizer}` needs the loss at `params`, but got no `value`. Call "
            "`update(grads, state, params, value=loss)`. If a wrapper or training loop cannot "
            "pass it on, use `rpropx.with_value(optimizer, loss_fn)`; in place of "
            "`optax.MultiSteps`, use `rpropx.accumulate`."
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
