"""Box constraints, and updates that stay inside the box and the dtype once they are added."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rpropx._core import checks as _checks
from rpropx._core.leaves import Layout, PyTree, spread, widen, working_dtype

Bounds = tuple[PyTree, PyTree]


class Box(NamedTuple):
    """The bounds of one part, in its working dtype. `None` is an open side."""

    lower: Array | None = None
    upper: Array | None = None

    @property
    def is_open(self) -> bool:
        return self.lower is None and self.upper is None

    def clip(self, x: Array) -> Array:
        return x if self.is_open else jnp.clip(widen(x), self.lower, self.upper).astype(x.dtype)

    def free(self, x: Any, grad: Array) -> Array:
        """The projected gradient: zero where descent pushes `x` against a face."""
        if self.lower is not None:
            grad = jnp.where((widen(x) <= self.lower) & (grad > 0), 0, grad)
        if self.upper is not None:
            grad = jnp.where((widen(x) >= self.upper) & (grad < 0), 0, grad)
        return grad

    def cut(self, x: Any, move: Array) -> Array:
        """`move`, shortened so that it ends on the face that it would cross."""
        if self.is_open:
            return move
        lower, upper = (None if face is None else face - widen(x) for face in self)
        return jnp.clip(move, lower, upper)


def checked(bounds: Any) -> Bounds | None:
    """Check what can be checked of `bounds` before the parameters are known."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(
            f"`bounds` must be a pair (lower, upper), but got {bounds!r}. Each side is a number, "
            "an array, a pytree like the parameters, or None."
        )

    def side(tree: PyTree, empty: float) -> PyTree:
        def face(value: Any) -> Any:
            array = _checks.concrete("bounds", value)
            if array is None:
                return value
            if np.any(np.isnan(array) | (array == empty)):
                raise ValueError(
                    f"`bounds` must hold no NaN, no lower bound of inf and no upper bound of -inf, "
                    f"but got {value}. Use None to leave a side open."
                )
            if array.ndim == 0:
                return None if array == -empty else array.item()
            return value

        return jax.tree.map(face, tree)

    lower, upper = side(bounds[0], np.inf), side(bounds[1], -np.inf)
    _check_order(lower, upper)
    return lower, upper


def _check_order(lower: PyTree, upper: PyTree) -> None:
    """Compare the sides wherever they meet. Either may be a prefix of the other."""
    lows, highs = (dict(jax.tree.leaves_with_path(side)) for side in (lower, upper))

    def covering(side: dict[Any, Any], path: Any) -> Any:
        return next((side[path[:n]] for n in range(len(path) + 1) if path[:n] in side), None)

    for path in lows | highs:
        low, high = covering(lows, path), covering(highs, path)
        if low is not None and high is not None:
            _check_pair(low, high)


def _check_pair(lower: Any, upper: Any) -> None:
    low, high = _checks.concrete("bounds", lower), _checks.concrete("bounds", upper)
    if low is None or high is None:
        return
    low_imag, high_imag = (x.imag if np.iscomplexobj(x) else x for x in (low, high))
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


def check_fit(bounds: Bounds | None, params: PyTree) -> None:
    for side in bounds or ():
        spread("bounds", side, params)


def boxes(bounds: Bounds | None, layout: Layout, params: PyTree) -> list[Box]:
    """One box per part of `params`."""
    parts = layout.split(params)
    if bounds is None:
        return [Box()] * len(parts)
    lower, upper = (layout.split(spread("bounds", side, params)) for side in bounds)
    return [
        Box(_face(low, x.dtype, 1), _face(high, x.dtype, -1))
        for x, low, high in zip(parts, lower, upper)
    ]


def _face(bound: Any, dtype: Any, inward: int) -> Array | None:
    """`bound` as a finite number that `dtype` can hold."""
    if bound is None:
        return None
    info = jnp.finfo(dtype)
    face = jnp.clip(
        jnp.asarray(bound).astype(working_dtype(dtype)), -float(info.max), float(info.max)
    )
    if info.bits >= 32:
        return face
    nearest = rounded(face, dtype)
    unit = jnp.maximum(0.75 * float(info.eps) * jnp.abs(nearest), float(info.smallest_subnormal))
    return jnp.where(
        inward * (nearest - face) < 0, rounded(nearest + inward * unit, dtype), nearest
    )


def rounded(x: Array, dtype: Any) -> Array:
    """`x` rounded to `dtype`. XLA may drop a cast down and up again, but not `reduce_precision`."""
    if jnp.finfo(dtype).bits >= jnp.finfo(x.dtype).bits:
        return x
    exponent_bits = jnp.finfo(x.dtype).nexp
    return (
        lax.reduce_precision(x, exponent_bits, jnp.finfo(dtype).nmant).astype(dtype).astype(x.dtype)
    )


def as_update(move: Array, x: Array | None, box: Box, dtype: Any) -> Array:
    """`move` in `dtype`, such that `x + update` is finite and inside the box after rounding."""
    if jnp.finfo(dtype).max < jnp.finfo(move.dtype).max / 2:
        move = jnp.clip(move, -float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max))
    if x is not None and x.dtype == jnp.float16:
        # Wider types cannot overflow, because steps are capped: see `longest_step`.
        limit = float(jnp.finfo(x.dtype).max)
        box = Box(*(jnp.float32(s * limit) if f is None else f for s, f in zip((-1, 1), box)))
    if x is None or box.is_open:
        return move.astype(dtype)
    # `x + (face - x)` can round to just beyond the face. Then stop just short of it instead; from
    # there the next move lands exactly.
    update = rounded(box.cut(x, move), dtype)
    end = widen(x) + update
    excess = end - box.clip(end)
    info = min(jnp.finfo(dtype), jnp.finfo(move.dtype), key=lambda info: info.nmant)
    unit = jnp.maximum(float(info.eps) * jnp.abs(update), float(info.smallest_subnormal))
    nudged = update - jnp.sign(excess) * unit
    return jnp.where(excess == 0, update, rounded(nudged, dtype)).astype(dtype)
