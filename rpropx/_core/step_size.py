"""The sign rule that adapts step sizes, and the limits that keep them positive and finite."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rpropx._core import checks
from rpropx._core.precision import cast, largest_finite, resolution, smallest_normal, working_dtype

# Half a unit in the last place of the largest number is max·eps/4. A step stays four times below
# that, which leaves room for an undo and a new step in one update.
_LONGEST_STEP_IN_EPS = 1 / 16


class Signs(NamedTuple):
    """Where two arrays agree in sign, and where the sign flips. At a zero it does neither."""

    agree: Array
    flip: Array


def compare_signs(a: Array, b: Array) -> Signs:
    """The papers test the sign of a·b. That product can underflow, so this compares directly."""
    along_b, b_has_sign = jnp.where(b < 0, -a, a), (b < 0) | (b > 0)
    return Signs(agree=b_has_sign & (along_b > 0), flip=b_has_sign & (along_b < 0))


class Adaptation(NamedTuple):
    """The factors η⁻ and η⁺, and the limits on a step size. A limit of `None` is automatic."""

    eta_minus: Any
    eta_plus: Any
    min_step_size: Any = None
    max_step_size: Any = None

    def __call__(
        self, size: Array, *, grow: Any = False, shrink: Any = False, param: Array | None = None
    ) -> Array:
        """Multiply `size` by η⁻ where `shrink`, and otherwise by η⁺ where `grow`.

        The automatic limits follow `param`, if it is given.
        """
        own = cast(self, size.dtype)
        ceiling: Any = longest_step(size.dtype if param is None else param.dtype)
        if own.max_step_size is not None:
            ceiling = jnp.minimum(own.max_step_size, ceiling)
        if own.min_step_size is None:
            floor = automatic_floor(param, size.dtype)
        else:
            floor = jnp.maximum(own.min_step_size, smallest_normal(size.dtype))

        # The limits are selects, because `maximum` and `minimum` spend instructions on NaN.
        shrunk = own.eta_minus * size
        shrunk = jnp.where(shrunk > floor, shrunk, floor)
        size = jnp.where(shrink, shrunk, jnp.where(grow, own.eta_plus * size, size))
        return jnp.where(size < ceiling, size, ceiling)


def automatic_floor(param: Array | None, dtype: Any) -> Any:
    """The parameter's resolution, and never less than the smallest normal number of `dtype`."""
    if param is None:
        return smallest_normal(dtype)
    return resolution(param) + smallest_normal(dtype)


def longest_step(dtype: Any) -> float:
    """A step so short that adding it to any finite parameter of `dtype` rounds to a finite one.

    For float16 that would be only 16, so its updates are clipped instead: see `safe_update`.
    """
    if dtype == jnp.float16:
        return largest_finite(dtype)
    eps = float(jnp.finfo(working_dtype(dtype)).eps)
    return largest_finite(dtype) * eps * _LONGEST_STEP_IN_EPS


def check_adaptation(
    eta_minus: Any, eta_plus: Any, min_step_size: Any = None, max_step_size: Any = None
) -> Adaptation:
    """An `Adaptation` from a user's arguments."""
    eta_minus = checks.number(
        "eta_minus",
        eta_minus,
        is_valid=lambda x: 0 < x < 1,
        must_be="between 0 and 1, exclusive",
        fix="It shrinks the step size: try 0.5.",
    )
    eta_plus = checks.number(
        "eta_plus",
        eta_plus,
        is_valid=lambda x: 1 < x < np.inf,
        must_be="finite and greater than 1",
        fix="It grows the step size: try 1.2.",
    )
    ceiling = None
    if max_step_size is not None:
        max_step_size = checks.number(
            "max_step_size",
            max_step_size,
            is_valid=lambda x: x > 0,
            must_be="greater than 0",
            fix="None sets no limit.",
        )
        ceiling = checks.concrete("max_step_size", max_step_size)
    if min_step_size is not None:
        min_step_size = checks.number(
            "min_step_size",
            min_step_size,
            is_valid=lambda x: 0 <= x < np.inf and (ceiling is None or x <= ceiling),
            must_be=f"finite, at least 0 and at most max_step_size={max_step_size}",
            fix="None gives a floor that follows the parameter's magnitude.",
        )
    return Adaptation(eta_minus, eta_plus, min_step_size, max_step_size)
