"""The `bounds` argument as users write it, and its errors. The rules see it as a `box.Box`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._core import checks
from rpropx._core.leaves import PyTree, spread

type Bounds = tuple[PyTree, PyTree]


class Declared(NamedTuple):
    """The bounds of one optimizer, and the parameters that its `init` was given."""

    bounds: Bounds
    params: PyTree


_DECLARED: contextvars.ContextVar[list[Declared]] = contextvars.ContextVar("declared")


def check_bounds(bounds: Any) -> Bounds | None:
    """Check what can be checked before the parameters are known, and return `(lower, upper)`."""
    if bounds is None:
        return None
    lower, upper = _sides(bounds)
    lower = jax.tree.map(lambda bound: _check_bound(bound, open_side=-np.inf), lower)
    upper = jax.tree.map(lambda bound: _check_bound(bound, open_side=np.inf), upper)
    _check_order(lower, upper)
    return lower, upper


def check_bounds_fit(bounds: Bounds | None, params: PyTree) -> None:
    """Check that both sides have a structure and shapes that broadcast to `params`."""
    if bounds is None or not jax.tree.leaves(params):
        return
    _check_order(*spread_bounds(bounds, params))
    _DECLARED.get([]).append(Declared(bounds, params))


@contextlib.contextmanager
def declared_bounds() -> Iterator[list[Declared]]:
    """Collect the bounds of each optimizer whose `init` runs in this block.

    A chain hides its members in closures, and their states do not hold their bounds.
    """
    token = _DECLARED.set([])
    try:
        yield _DECLARED.get()
    finally:
        _DECLARED.reset(token)


def spread_bounds(bounds: Bounds, params: PyTree) -> Bounds:
    """Both sides, each with one entry per leaf of `params`."""
    lower, upper = bounds
    return (
        spread("bounds", _in_containers_of(params, lower, open_side=-np.inf), params),
        spread("bounds", _in_containers_of(params, upper, open_side=np.inf), params),
    )


def _sides(bounds: Any) -> Bounds:
    """`(lower, upper)`, also from a `scipy.optimize.Bounds` or from one pair per parameter."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        # SciPy turns a number into an array of length 1.
        return np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    is_table = isinstance(bounds, np.ndarray | jax.Array) and bounds.ndim > 0
    rows = list(bounds) if is_table or isinstance(bounds, tuple | list | zip) else []
    are_pairs = bool(rows) and all(_is_pair(row) for row in rows)
    if are_pairs and len(rows) != 2:
        return [low for low, _ in rows], [high for _, high in rows]
    if len(rows) != 2:
        raise ValueError(
            f"`bounds` must be a pair (lower, upper), but got {bounds!r}. Each side is a number, "
            "an array, a pytree like the parameters, or None."
        )
    if are_pairs and _may_be_a_pair_per_parameter(bounds, rows):
        (a, b), (c, d) = (np.asarray(row).tolist() if is_table else row for row in rows)
        raise ValueError(
            f"`bounds` has two readings, since it is two pairs: {bounds!r}.\n"
            f"For x[0] in [{a}, {b}] and x[1] in [{c}, {d}], as in SciPy's `minimize`, write "
            f"`bounds=([{a}, {c}], [{b}, {d}])`.\n"
            f"For x[0] in [{a}, {c}] and x[1] in [{b}, {d}], as (lower, upper), write "
            f"`bounds=([{a}, {b}], [{c}, {d}])`."
        )
    return rows[0], rows[1]


def _may_be_a_pair_per_parameter(bounds: Any, rows: list[Any]) -> bool:
    """Whether two pairs of numbers look like SciPy's form. A tuple of two lists never does."""
    if isinstance(bounds, zip) or (isinstance(bounds, list) and type(rows[0]) is tuple):
        return True
    if isinstance(bounds, tuple | list) and not all(type(row) in (tuple, list) for row in rows):
        return False
    if isinstance(bounds, tuple) and type(rows[0]) is list:
        return False
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(rows)):
        return False
    return all(low is None or high is None or np.real(low) < np.real(high) for low, high in rows)


def _is_pair(row: Any) -> bool:
    if isinstance(row, np.ndarray | jax.Array):
        return row.shape == (2,)
    return _is_sequence(row) and len(row) == 2 and all(map(_is_number, row))


def _is_sequence(node: Any) -> bool:
    return type(node) in (tuple, list)


def _is_number(node: Any) -> bool:
    return node is None or np.isscalar(node) or getattr(node, "shape", None) == ()


def _in_containers_of(params: PyTree, side: PyTree, *, open_side: float) -> PyTree:
    """`side`, with lists, tuples and arrays exchanged for whichever `params` has in their place."""

    def fitted(params: PyTree, side: PyTree) -> PyTree:
        if _is_sequence(side) and getattr(params, "ndim", 0) > 0:
            return jnp.asarray(_filled(side, open_side))
        if type(side) is dict and type(params) is dict and side.keys() == params.keys():
            return {name: fitted(params[name], side[name]) for name in side}
        if not isinstance(params, tuple | list):
            return side
        is_vector = getattr(side, "ndim", 0) == 1 and all(map(_is_number, params))
        if not (_is_sequence(side) or is_vector) or len(side) != len(params):
            return side
        return getattr(params, "_make", type(params))(map(fitted, params, side))

    return fitted(params, side)


def _filled(side: Any, open_side: float) -> Any:
    if _is_sequence(side):
        return [_filled(entry, open_side) for entry in side]
    return open_side if side is None else side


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
        # How an array pairs up with the entries of a list depends on the parameters.
        is_known = (path in lows and path in highs) or np.ndim(low) == np.ndim(high)
        if low is not None and high is not None and is_known:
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
