"""From a rule's move to an update that stays finite and inside the box once it is added."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.box import Box
from rpropx._core.precision import clip_to_finite, largest_finite, rounded, widen
from rpropx._core.rule import Part


@jax.jit
def safe_update(move: Array, part: Part) -> Array:
    """`move` in the gradient's dtype, such that `param + update` is valid even after rounding."""
    dtype, box = part.grad.dtype, part.box
    # The factor 2 exempts bfloat16, whose largest number is only just below that of float32.
    if largest_finite(dtype) < largest_finite(move.dtype) / 2:
        move = clip_to_finite(move, dtype)
    if part.param is None:
        return move.astype(dtype)
    if part.param.dtype == jnp.float16:
        # Other dtypes cannot overflow, because their steps are capped: see `longest_step`.
        box = _closed_at(largest_finite(jnp.float16), box)
    if box.is_open:
        return move.astype(dtype)
    return _inside(box, part.param, move, dtype)


def _closed_at(limit: float, box: Box) -> Box:
    """`box`, with its open sides at ±`limit`."""
    return Box(
        lower=jnp.float32(-limit) if box.lower is None else box.lower,
        upper=jnp.float32(limit) if box.upper is None else box.upper,
    )


def _inside(box: Box, x: Array, move: Array, dtype: Any) -> Array:
    """`move`, cut by the box and rounded to `dtype`.

    `x + (face - x)` can round to just beyond the face. The update then stops just short of it, and
    from there the next move lands exactly.
    """
    update = rounded(box.cut(x, move), dtype)
    end = widen(x) + update
    overshoot = end - box.clip(end)

    coarser = min(jnp.finfo(dtype), jnp.finfo(move.dtype), key=lambda info: info.nmant)
    last_place = jnp.maximum(
        float(coarser.eps) * jnp.abs(update), float(coarser.smallest_subnormal)
    )
    shortened = rounded(update - jnp.sign(overshoot) * last_place, dtype)
    return jnp.where(overshoot == 0, update, shortened).astype(dtype)
