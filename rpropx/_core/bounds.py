"""The `bounds` argument as users write it, and its errors. The rules see it as a `box.Box`."""

from typing import Any

import jax
import numpy as np

from rpropx._core import checks
from rpropx._core.leaves import PyTree, spread

Bounds = tuple[PyTree, PyTree]


def check_bounds(bounds: Any) -> Bounds | None:
    """Check what can be checked before the parameters are known, and return `(lower, upper)`."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(
            f"`bounds` must be a pair (lower, upper), but got {bounds!r}. Each side is a number, "
            "an array, a pytree like the parameters, or None."
        )
    lower, upper = bounds
    lower = jax.tree.map(lambda bound: _check_bound(bound, open_side=-np.inf), lower)
    upper = jax.tree.map(lambda bound: _check_bound(bound, open_side=np.inf), upper)
    _check_order(lower, upper)
    return lower, upper


def check_bounds_fit(bounds: Bounds | None, params: PyTree) -> None:
    """Check that both sides have a structure and shapes that broadcast to `params`."""
    for side in bounds or ():
        spread("bounds", side, params)


def _check_bound(bound: Any, *, open_side: float) -> Any:
    """One leaf of one side. A scalar becomes a Python number, or `None` if it is `open_side`."""
    array = checks.concrete("bounds", bound)
    if array is None:
        return bound
    if np.any(np.isnan(array) | (array == -open_side)):
        raise ValueError(
            f"`bounds` must hold no NaN, no lower bound of inf and no upper bound of -inf, "
            f"but got {bound}. Use None to leave a side open."
        )
    if array.ndim > 0:
        return bound
    return None if array == open_side else array.item()


def _check_order(lower: PyTree, upper: PyTree) -> None:
    """Compare the sides wherever they meet. Either may be a prefix of the other."""
    lows, highs = dict(jax.tree.leaves_with_path(lower)), dict(jax.tree.leaves_with_path(upper))
    for path in lows | highs:
        low, high = _bound_at(path, lows), _bound_at(path, highs)
        if low is not None and high is not None:
            _check_pair(low, high)


def _bound_at(path: tuple[Any, ...], side: dict[Any, Any]) -> Any:
    """The leaf of `side` that lies at `path` or above it, or `None` if there is none."""
    for depth in range(len(path) + 1):
        if path[:depth] in side:
            return side[path[:depth]]
    return None


def _check_pair(lower: Any, upper: Any) -> None:
    low, high = checks.concrete("bounds", lower), checks.concrete("bounds", upper)
    if low is None or high is None:
        return
    # A real bound applies to the imaginary part too.
    low_imag = low.imag if np.iscomplexobj(low) else low
    high_imag = high.imag if np.iscomplexobj(high) else high
    try:
        crossed = np.any((low.real > high.real) | (low_imag > high_imag))
    except ValueError:
        raise ValueError(
            f"`bounds` has sides of shapes {low.shape} and {high.shape}, which cannot both fit "
            "one parameter. Give each side the parameter's shape."
        ) from None
    if crossed:
        raise ValueError(
            f"`bounds` must have lower <= upper, but got lower={lower} and upper={upper}. "
            "Pass them as (lower, upper)."
        )
