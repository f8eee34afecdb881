"""The loss as a state remembers it: always finite, and in the widest float dtype."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class Loss(NamedTuple):
    """The `value=` of one update.

    Attributes:
        value: The loss, made finite. A failed loss reads as the largest number.
        failed: Whether it was NaN or +inf.
    """

    value: Array
    failed: Array


def no_value_yet() -> Array:
    """What a state remembers before the first update. No finite loss is above it."""
    dtype = jnp.result_type(float)
    return jnp.full((), jnp.finfo(dtype).max, dtype)


def read_value(value: Any, remembered: Array) -> Loss:
    """The user's loss in the dtype of the `remembered` one, with which it will be compared."""
    value = jnp.asarray(value).astype(remembered.dtype)
    largest = jnp.finfo(remembered.dtype).max
    failed = ~(value <= largest)  # A comparison with NaN is false.
    return Loss(value=jnp.where(failed, largest, jnp.maximum(value, -largest)), failed=failed)
