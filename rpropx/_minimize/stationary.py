"""Whether a point is stationary as far as its precision can tell, at any scale of loss or point.

A tolerance on the gradient cannot say: an absolute one depends on the loss's units, and a
relative one on the start. So this test measures. Rounding hides a certain decrease of the loss. The
test walks downhill 16 times as far as that decrease needs, and asks that the slope has turned and
grown 8-fold, as it does just past a smooth minimum. On a slope, or across a kink, it has not.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._leaves import cast, widen
from rpropx._minimize.problem import Point, Problem
from rpropx._step_size import resolution
from rpropx._vectors import dot, max_abs

_WALK, _STEEPER = 16, 8
_NOISE_MARGIN = 8
_LONGEST_WALK = 0.1  # as a fraction of the parameters' scale


def is_stationary(
    problem: Problem, point: Point, scales: list[Array], count_noise: Array
) -> tuple[Array, Array]:
    """The verdict, and whether the loss and gradient were finite just downhill of the point.

    Args:
        scales: The size of each coordinate, against which its rounding is measured.
        count_noise: Whether the loss's own rounding counts too, or only that of the coordinates.
    """
    layout, xs, _ = problem.parts(point.params)
    # Slopes are in units of the largest partial derivative, so that nothing underflows.
    unit = jnp.where(point.grad_norm > 0, point.grad_norm, 1)

    def in_units(at: Point) -> list[Array]:
        parts = map(widen, layout.split(jax.tree.map(jnp.conj, at.grad)))
        return [g / cast(unit, g.dtype) for g in parts]

    free = [
        widen(g) / cast(unit, widen(g).dtype) for g in problem.free_grad(point.params, point.grad)
    ]
    rounding = [2 * resolution(scale.astype(x.dtype)) for scale, x in zip(scales, xs)]
    hidden = dot(map(jnp.abs, free), rounding)
    longest = jnp.maximum(_LONGEST_WALK, _WALK * max_abs(r / s for r, s in zip(rounding, scales)))

    def downhill(weights: list[Array]) -> list[Array]:
        """Steepest descent in coordinates divided by `weights`, of length 1 in those."""
        scaled = [g * w for g, w in zip(free, weights)]
        length = jnp.maximum(max_abs(scaled), jnp.finfo(unit.dtype).tiny)
        return [-w * (g / cast(length, g.dtype)) for g, w in zip(scaled, weights)]

    def probe(noise: Array, walk: tuple[Array, list[Array]]) -> tuple[Array, tuple[Array, Array]]:
        measures_noise, direction = walk
        slope = jnp.maximum(-dot(free, direction), jnp.finfo(unit.dtype).tiny)
        length = jnp.where(
            measures_noise, 1, jnp.minimum(_WALK * (hidden + noise) / slope, longest)
        )
        moved = [
            (widen(x) + cast(length, d.dtype) * d).astype(x.dtype) for x, d in zip(xs, direction)
        ]
        there = problem.evaluate(problem.project(layout.join(moved, others=point.params)))
        step = [widen(y) - widen(x) for y, x in zip(layout.split(there.params), xs)]
        before, after = dot(free, step), dot(in_units(there), step)
        change, size = cast((there.value - point.value, jnp.abs(point.value)), unit.dtype)
        unexplained = jnp.abs(change / unit - (before + after) / 2)
        measured = _NOISE_MARGIN * (
            unexplained + float(jnp.finfo(point.value.dtype).eps) * size / unit
        )
        noise = jnp.where(measures_noise & count_noise & there.is_usable, measured, noise)
        return noise, ((after > -_STEEPER * before) & there.is_usable, there.is_usable)

    largest = max_abs(scales)
    directions = zip(
        [-jnp.sign(g) * r for g, r in zip(free, rounding)],
        downhill([cast(largest, g.dtype) for g in free]),
        downhill(scales),
    )
    walks = jnp.array([True, False, False]), [jnp.stack(three) for three in directions]
    _, (turned, usable) = lax.scan(probe, jnp.zeros_like(unit), walks)
    return turned[1] & turned[2], usable[0]
