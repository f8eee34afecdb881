"""The one box that a run stays in: where the `bounds` of `minimize` and of its optimizer meet."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpropx._core.bounds import Bounds, Declared, declared_bounds, spread_bounds
from rpropx._core.leaves import PyTree
from rpropx._core.precision import cast, widen, working_dtype
from rpropx._minimize.frozen import Frozen
from rpropx._minimize.objective import layout_of


def resolve(
    bounds: Bounds | None, optimizer: optax.GradientTransformation, params: PyTree
) -> Bounds | None:
    """The intersection of `bounds` with those of each rpropx optimizer in any chain or wrapper."""
    with declared_bounds() as declared:
        optimizer.init(params)
    every = [_for_all_of(params, inner) for inner in declared]
    if bounds is not None:
        every.append(spread_bounds(bounds, params))
    if not every:
        return None
    lowers, uppers = zip(*every)
    return _tightest(jnp.maximum, lowers, params), _tightest(jnp.minimum, uppers, params)


def _for_all_of(params: PyTree, inner: Declared) -> Bounds:
    """The bounds of an optimizer that sees only some of `params`, or sees them flattened."""
    shapes = {path: np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(params)}
    inner_shapes = {path: np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(inner.params)}
    sizes = [int(np.prod(shape)) for shape in shapes.values()]

    def side_for_all(side: PyTree) -> PyTree:
        if inner_shapes.items() <= shapes.items():
            by_path = dict(jax.tree.leaves_with_path(side))
            return jax.tree.map_with_path(lambda path, _: by_path.get(path), params)
        if inner_shapes != {(): (sum(sizes),)}:
            raise ValueError(
                "`optimizer` has `bounds` inside a wrapper that rearranges the parameters, so "
                "`minimize` cannot tell which parameters they limit. Pass them to `minimize`."
            )
        if side is None:
            return jax.tree.map(lambda _: None, params)
        pieces = jnp.split(jnp.broadcast_to(side, sum(sizes)), np.cumsum(sizes)[:-1])
        return jax.tree.unflatten(
            jax.tree.structure(params), map(jnp.reshape, pieces, shapes.values())
        )

    lower, upper = spread_bounds(inner.bounds, inner.params)
    return side_for_all(lower), side_for_all(upper)


def _tightest(pick: Callable[..., Any], sides: tuple[PyTree, ...], params: PyTree) -> PyTree:
    layout = layout_of(params)

    def of_part(x: Any, *bounds: Any) -> Any:
        tightest = None
        for bound in cast(bounds, working_dtype(x.dtype)):
            if bound is not None:
                tightest = bound if tightest is None else pick(tightest, bound)
        return tightest

    return layout.join(map(of_part, layout.split(params), *map(layout.split, sides)))


def with_frozen(bounds: Bounds | None, frozen: Frozen | None, params: PyTree) -> Bounds | None:
    """`bounds`, with both sides at the value of each frozen entry, even outside the box."""
    if frozen is None:
        return bounds
    layout = layout_of(params)

    def pinned(side: PyTree, open_side: float) -> PyTree:
        def of_part(bound: Any, mask: Any, x: Any) -> Any:
            if mask is None:
                return bound
            # An infinite entry stays as it is anyway.
            return jnp.where(
                mask & jnp.isfinite(x), widen(x), open_side if bound is None else bound
            )

        return layout.join(map(of_part, *map(layout.split, (side, frozen.masks, frozen.values))))

    lower, upper = bounds or (None, None)
    return pinned(lower, -np.inf), pinned(upper, np.inf)
