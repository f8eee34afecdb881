"""Between the run's points, which are pytrees, and the check's vectors."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rpropx._core.box import boxes
from rpropx._core.branches import either
from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast, resolution, widen, widest_dtype
from rpropx._core.sharding import replicate
from rpropx._minimize.check.state import Sample, Site
from rpropx._minimize.objective import Objective, Point, layout_of, negligible_move, parts_of


def as_vector(parts: Iterable[Any], like: Point) -> Array:
    """One number, or one array that broadcasts, for each part of the parameters, as a vector."""
    xs = parts_of(like.params)
    dtype = widest_dtype([*xs, like.value])
    whole = (jnp.broadcast_to(replicate(cast(part, dtype)), x.shape) for part, x in zip(parts, xs))
    return jnp.concatenate([part.ravel() for part in whole])


def as_params(vector: Array, like: Point) -> PyTree:
    """The inverse of `as_vector`, as a tree like the parameters."""
    layout, xs = layout_of(like.params), parts_of(like.params)
    pieces = jnp.split(vector, np.cumsum([x.size for x in xs])[:-1])
    return layout.join(
        (_like(p, x).astype(x.dtype) for p, x in zip(pieces, xs)), others=like.params
    )


def site_of(objective: Objective, point: Point, reach: PyTree, *, seed: Array) -> Site:
    layout = layout_of(point.params)
    xs, reaches = layout.split(point.params), layout.split(reach)
    x, grad = as_vector(xs, point), gradient_of(point.grad, point)
    lower, upper = faces_of(objective, point)
    is_pressed = (x <= lower) & (grad > 0) | (x >= upper) & (grad < 0)
    is_pinned = jnp.isinf(x) | (lower >= upper) | is_pressed & jnp.isinf(grad)
    x = jnp.where(jnp.isinf(x), 0, x)

    # A coordinate that tends to 0 keeps the size that it once had, up to 1.
    scale = jnp.abs(x) + jnp.minimum(as_vector(reaches, point), 1)
    floors = (negligible_move(p, jnp.where(r > 0, r, 1)) for p, r in zip(xs, reaches))
    nudge = as_vector(map(jnp.add, map(resolution, xs), floors), point)
    return Site(
        x=x,
        value=cast(point.value, x.dtype),
        value_eps=cast(float(jnp.finfo(point.value.dtype).eps), x.dtype),
        grad=jnp.where(is_pinned, 0, grad),
        lower=jnp.where(is_pinned, x, lower),
        upper=jnp.where(is_pinned, x, upper),
        seed=seed,
        has_bounds=objective.bounds is not None,
        is_pinned=is_pinned,
        scale=jnp.where(scale > 0, scale, 1),
        resolution=jnp.where(is_pinned, 0, nudge),
        eps=as_vector((float(jnp.finfo(p.dtype).eps) for p in xs), point),
    )


def moved(objective: Objective, point: Point, site: Site, probe: Array) -> PyTree:
    """The parameters of a probe."""
    x = as_vector(parts_of(point.params), point)
    return objective.project(as_params(x + jnp.where(site.is_pinned, 0, probe), point))


def sample_of(site: Site, there: Point) -> Sample:
    step = jnp.where(site.is_pinned, 0, as_vector(parts_of(there.params), there) - site.x)
    grad = jnp.where(site.is_pinned, 0, gradient_of(there.grad, there))
    is_usable = there.is_usable & jnp.isfinite(step).all() & jnp.isfinite(grad).all()
    sample = Sample(
        step=step,
        change=cast(widen(there.value), step.dtype) - site.value,
        grad_change=grad - site.grad,
        first_slope=(site.grad * step).sum(),
        last_slope=(grad * step).sum(),
        is_usable=is_usable,
    )
    return either(is_usable, sample, optax.tree.zeros_like(sample))


def gradient_of(grad: PyTree, like: Point) -> Array:
    """`grad` as a vector, conjugated so that it points uphill."""
    return as_vector(layout_of(like.params).split(optax.tree.conj(grad)), like)


def faces_of(objective: Objective, point: Point) -> tuple[Array, Array]:
    """The lower and the upper bounds as vectors. An open side is infinite."""
    part_boxes = boxes(objective.bounds, layout_of(point.params), point.params)
    lower = as_vector((-np.inf if box.lower is None else box.lower for box in part_boxes), point)
    upper = as_vector((np.inf if box.upper is None else box.upper for box in part_boxes), point)
    return lower, upper


def _like(piece: Array, x: Array) -> Array:
    piece, sharding = piece.reshape(x.shape), jax.typeof(x).sharding
    return jax.sharding.reshard(piece, sharding) if any(sharding.spec) else piece
