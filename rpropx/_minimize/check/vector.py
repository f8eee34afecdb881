"""Between the run's points, which are pytrees, and the check's vectors."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rpropx._core.box import boxes
from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast, resolution, widen, working_dtype
from rpropx._core.sharding import replicate
from rpropx._minimize.check.state import Sample, Site
from rpropx._minimize.control import either
from rpropx._minimize.objective import Objective, Point, layout_of, negligible_move, parts_of


def as_vector(parts: Iterable[Any], like: Point) -> Array:
    """One number, or one array that broadcasts, for each part of the parameters, as a vector."""
    xs = parts_of(like.params)
    dtypes = [working_dtype(x.dtype) for x in (*xs, like.value)]
    dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
    whole = (jnp.broadcast_to(replicate(cast(part, dtype)), x.shape) for part, x in zip(parts, xs))
    return jnp.concatenate([part.ravel() for part in whole])


def site_of(objective: Objective, point: Point, reach: PyTree, *, seed: Array) -> Site:
    layout = layout_of(point.params)
    xs, reaches = layout.split(point.params), layout.split(reach)
    part_boxes = boxes(objective.bounds, layout, point.params)
    x, grad = as_vector(xs, point), _gradient(point)
    lower = as_vector((-np.inf if box.lower is None else box.lower for box in part_boxes), point)
    upper = as_vector((np.inf if box.upper is None else box.upper for box in part_boxes), point)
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
    layout = layout_of(point.params)
    xs = layout.split(point.params)
    ends = np.cumsum([x.size for x in xs])
    moves = jnp.split(jnp.where(site.is_pinned, 0, probe), ends[:-1])
    parts = [(cast(x, m.dtype) + _like(m, x)).astype(x.dtype) for x, m in zip(xs, moves)]
    return objective.project(layout.join(parts, others=point.params))


def sample_of(site: Site, there: Point) -> Sample:
    step = jnp.where(site.is_pinned, 0, as_vector(parts_of(there.params), there) - site.x)
    grad = jnp.where(site.is_pinned, 0, _gradient(there))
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


def _gradient(point: Point) -> Array:
    """The gradient, conjugated so that it points uphill."""
    return as_vector(layout_of(point.params).split(optax.tree.conj(point.grad)), point)


def _like(piece: Array, x: Array) -> Array:
    piece, sharding = piece.reshape(x.shape), jax.typeof(x).sharding
    return jax.sharding.reshard(piece, sharding) if any(sharding.spec) else piece
