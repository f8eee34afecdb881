"""The sign rule that adapts step sizes, and the limits that keep them positive and finite."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rpropx._core import checks as _checks
from rpropx._core.leaves import cast, widen, working_dtype


class Adaptation(NamedTuple):
    """The factors η⁻ and η⁺, and the limits on a step size. A limit of `None` is automatic."""

    eta_minus: Any
    eta_plus: Any
    min_step_size: Any = None
    max_step_size: Any = None

    def __call__(self, size: Array, grow: Any, shrink: Any, param: Array | None = None) -> Array:
        """Multiply `size` by η⁺ where `grow` and by η⁻ where `shrink`, within the limits."""
        eta_minus, eta_plus, floor, ceiling = cast(self, size.dtype)
        longest = longest_step(size.dtype if param is None else param.dtype)
        ceiling = longest if ceiling is None else jnp.minimum(ceiling, longest)
        if floor is None:
            floor = automatic_floor(param, size.dtype)
        else:
            floor = jnp.maximum(floor, float(jnp.finfo(size.dtype).tiny))
        # Selects, because `maximum` and `minimum` spend instructions on NaN.
        shrunk = jnp.where(eta_minus * size > floor, eta_minus * size, floor)
        size = jnp.where(shrink, shrunk, jnp.where(grow, eta_plus * size, size))
        return jnp.where(size < ceiling, size, ceiling)


def compare_signs(a: Array, b: Array) -> tuple[Array, Array]:
    """Where `a` and `b` agree in sign, and where they are opposite. Their product may underflow."""
    return (a > 0) & (b > 0) | (a < 0) & (b < 0), (a > 0) & (b < 0) | (a < 0) & (b > 0)


def resolution(param: Array) -> Array:
    """The shortest step worth taking: a few units in the last place, or one in half precision."""
    info = jnp.finfo(param.dtype)
    if info.bits >= 32:
        return 8 * float(info.eps) * jnp.abs(param)
    return jnp.maximum(
        0.75 * float(info.eps) * jnp.abs(widen(param)), float(info.smallest_subnormal)
    )


def automatic_floor(param: Array | None, dtype: Any) -> Any:
    """The parameter's resolution, and never less than the smallest normal number."""
    tiny = float(jnp.finfo(dtype).tiny)
    return tiny if param is None else resolution(param) + tiny


def longest_step(dtype: Any) -> float:
    """A step below half a unit in the last place of the largest number can never overflow.

    For float16 that would be only 16, so its updates are clipped instead: see `as_update`.
    """
    info = jnp.finfo(dtype)
    if dtype == jnp.float16:
        return float(info.max)
    return float(info.max) * float(jnp.finfo(working_dtype(dtype)).eps) / 16


def checked(
    eta_minus: Any, eta_plus: Any, min_step_size: Any = None, max_step_size: Any = None
) -> Adaptation:
    eta_minus = _checks.number(
        "eta_minus",
        eta_minus,
        lambda x: 0 < x < 1,
        "between 0 and 1, exclusive",
        "It shrinks the step size: try 0.5.",
    )
    eta_plus = _checks.number(
        "eta_plus",
        eta_plus,
        lambda x: 1 < x < np.inf,
        "finite and greater than 1",
        "It grows the step size: try 1.2.",
    )
    highest = None
    if max_step_size is not None:
        max_step_size = _checks.number(
            "max_step_size", max_step_size, lambda x: x > 0, "greater than 0", "None sets no limit."
        )
        highest = _checks.concrete("max_step_size", max_step_size)
    if min_step_size is not None:
        min_step_size = _checks.number(
            "min_step_size",
            min_step_size,
            lambda x: 0 <= x < np.inf and (highest is None or x <= highest),
            f"finite, at least 0 and at most max_step_size={max_step_size}",
            "None gives a floor that follows the parameter's magnitude.",
        )
    return Adaptation(eta_minus, eta_plus, min_step_size, max_step_size)
