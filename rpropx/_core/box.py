"""The geometry of box constraints: what they do to a point, a gradient and a move."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._core.bounds import Bounds, spread_bounds
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.precision import (
    clip_to_finite,
    distance_to_neighbour,
    is_half,
    rounded,
    widen,
    working_dtype,
)


class Box(NamedTuple):
    """The bounds of one part, in its working dtype. `None` is an open side.

    An open box never reads the point `x`, which may then be `None`.
    """

    lower: Array | None = None
    upper: Array | None = None

    @property
    def is_open(self) -> bool:
        return self.lower is None and self.upper is None

    def clip(self, x: Array) -> Array:
        """The point of the box that is nearest to `x`."""
        if self.is_open:
            return x
        return jnp.clip(widen(x), self.lower, self.upper).astype(x.dtype)

    def projected_gradient(self, x: Any, grad: Array) -> Array:
        """`grad`, with 0 where descent would push `x` against a face."""
        if self.lower is not None:
            grad = jnp.where((widen(x) <= self.lower) & (grad > 0), 0, grad)
        if self.upper is not None:
            grad = jnp.where((widen(x) >= self.upper) & (grad < 0), 0, grad)
        return grad

    def cut(self, x: Any, move: Array) -> Array:
        """`move` from `x`, shortened so that it ends on the face that it would cross."""
        if self.is_open:
            return move
        to_lower = None if self.lower is None else self.lower - widen(x)
        to_upper = None if self.upper is None else self.upper - widen(x)
        return jnp.clip(move, to_lower, to_upper)


def boxes(bounds: Bounds | None, layout: Layout, params: PyTree) -> list[Box]:
    """One box for each part of `params`."""
    parts = layout.split(params)
    if bounds is None:
        return [Box()] * len(parts)
    lowers, uppers = map(layout.split, spread_bounds(bounds, params))
    return [
        Box(lower=_face(lower, x.dtype, inward=1), upper=_face(upper, x.dtype, inward=-1))
        for x, lower, upper in zip(parts, lowers, uppers)
    ]


def _face(bound: Any, dtype: Any, *, inward: int) -> Array | None:
    """`bound` as a finite number that `dtype` can hold. `inward` is the sign towards the inside."""
    if bound is None:
        return None
    face = clip_to_finite(jnp.asarray(bound).astype(working_dtype(dtype)), dtype)
    if not is_half(dtype):
        return face
    # In half precision the nearest number can lie well outside the box. Then take its neighbour.
    nearest = rounded(face, dtype)
    is_outside = inward * (nearest - face) < 0
    neighbour = rounded(nearest + inward * distance_to_neighbour(nearest, dtype), dtype)
    return jnp.where(is_outside, neighbour, nearest)
