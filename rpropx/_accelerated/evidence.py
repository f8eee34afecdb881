"""What the user's `value` says of a trial, before it is weighed against the gradient."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import ratio
from rpropx._core.loss import read_value
from rpropx._core.precision import cast, clip_to_finite

_ROUNDING_IN_EPS = 2  # Losses that differ by less are tied.
_RESOLVED_IN_ROUNDINGS = 1000  # A change of the loss this large has three digits to learn from.
_JUMP_IN_SLOPES = 100  # A loss that changes this much more than its slopes explain has jumped.


class Evidence(NamedTuple):
    """What `value` says of a trial. Without a `value` it says nothing.

    Attributes:
        value: The loss, made finite.
        failed: Whether it was NaN or +inf.
        rise: How far it is above the accepted loss.
        share: The size of that, as a share of the larger of the two losses.
        rose: Whether that is more than rounding.
        fell: Likewise downwards.
        jumped: Whether it changed far more than the slopes explain.
        resolved: Whether `rise` is exact enough to learn from.
    """

    value: Array
    failed: Array
    rise: Array
    share: Array
    rose: Array
    fell: Array
    jumped: Array
    resolved: Array


def evidence(value: Any, accepted_value: Array, slopes: Array) -> Evidence:
    if value is None:
        no, zero = jnp.zeros((), bool), jnp.zeros_like(slopes)
        return Evidence(
            accepted_value, no, zero, share=zero, rose=no, fell=no, jumped=no, resolved=no
        )
    eps, loss = eps_of(value), read_value(value, accepted_value)
    rise = clip_to_finite(loss.value - accepted_value, accepted_value.dtype)
    rounding = _ROUNDING_IN_EPS * eps * jnp.abs(loss.value)
    # A long computation can lose half of the loss's digits to rounding, and that is no jump.
    half_of_the_digits = eps**0.5 * jnp.abs(loss.value)
    return Evidence(
        value=loss.value,
        failed=loss.failed,
        rise=narrowed(rise, slopes.dtype),
        share=ratio(jnp.abs(rise), jnp.maximum(jnp.abs(loss.value), jnp.abs(accepted_value))),
        rose=rise > rounding,
        fell=rise < -rounding,
        jumped=jnp.abs(rise) > _JUMP_IN_SLOPES * cast(slopes, rise.dtype) + half_of_the_digits,
        resolved=jnp.abs(rise) > _RESOLVED_IN_ROUNDINGS * rounding,
    )


def eps_of(x: Array) -> float:
    """An integer is exact, and a float is as coarse as the dtype that it came in."""
    return float(jnp.finfo(x.dtype).eps) if jnp.issubdtype(x.dtype, jnp.floating) else 0.0


def narrowed(x: Array, dtype: Any) -> Array:
    return clip_to_finite(x.astype(dtype), dtype)
