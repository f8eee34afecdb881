"""Whether a point is stationary as far as its precision can tell, at any scale of loss or point.

A tolerance on the gradient cannot say: an absolute one depends on the loss's units, and a
relative one on the start. So this test measures. Rounding hides a certain decrease of the loss. The
test walks downhill 16 times as far as that decrease needs, and asks that the slope has turned and
grown 8-fold, as it does just past a smooth minimum. On a slope, or across a kink, it has not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._core.precision import cast, resolution, widen
from rpropx._core.vectors import dot, max_abs, scaled
from rpropx._minimize.objective import Objective, Point, layout_of

_WALK, _STEEPER = 16, 8
_NOISE_MARGIN = 8
_LONGEST_WALK = 0.1  # as a fraction of the parameters' scale
# A walk may leave the basin and so fail, and is then tried again at a shorter length. That does not
# loosen the test, because the slope has to turn within less distance.
_TRIES, _SHORTENING = 3, 16

# The stages: measure the noise, walk in the coordinates as they are, walk in relative ones.
_NOISE, _PLAIN, _RELATIVE, _PASSED = range(4)


class _Test(NamedTuple):
    stage: Array
    misses: Array
    noise: Array
    finite_ahead: Array


class Finding(NamedTuple):
    """Whether the point passed, and whether the loss and gradient were finite just downhill."""

    stationary: Array
    finite_ahead: Array


def check_stationary(
    objective: Objective, point: Point, scales: list[Array], *, count_noise: Array
) -> Finding:
    """Test `point` by evaluating the objective at a few points downhill of it.

    Args:
        scales: The size of each coordinate, against which its rounding is measured.
        count_noise: Whether the loss's own rounding counts too, or only that of the coordinates.
    """
    layout = layout_of(point.params)
    xs = layout.split(point.params)
    tiny = jnp.finfo(point.grad_norm.dtype).tiny
    # Slopes are in units of the largest partial derivative, so that nothing underflows.
    per_unit = 1 / jnp.clip(point.grad_norm, tiny, 1 / tiny)
    slopes = scaled(per_unit, objective.projected_gradient(point.params, point.grad))
    rounding = [2 * resolution(scale.astype(x.dtype)) for scale, x in zip(scales, xs)]
    hidden = dot(map(jnp.abs, slopes), rounding)
    longest = jnp.maximum(_LONGEST_WALK, _WALK * max_abs(map(jnp.divide, rounding, scales)))

    def walk(test: _Test) -> list[Array]:
        largest = max_abs(scales)
        weights = [jnp.where(test.stage == _PLAIN, cast(largest, s.dtype), s) for s in scales]
        weighted = [*map(jnp.multiply, slopes, weights)]
        weighted = scaled(-1 / jnp.maximum(max_abs(weighted), tiny), weighted)
        downhill = [*map(jnp.multiply, weighted, weights)]
        needed = (hidden + test.noise) / jnp.maximum(-dot(slopes, downhill), tiny)
        length = jnp.minimum(_WALK * needed, longest) / _SHORTENING ** cast(
            test.misses, needed.dtype
        )
        nudge = [-jnp.sign(g) * r for g, r in zip(slopes, rounding)]
        return optax.tree.where(test.stage == _NOISE, nudge, scaled(length, downhill))

    def probe(test: _Test) -> _Test:
        moved = [(widen(x) + d).astype(x.dtype) for x, d in zip(xs, walk(test))]
        there = objective.evaluate(objective.project(layout.join(moved, others=point.params)))
        step = [widen(y) - widen(x) for y, x in zip(layout.split(there.params), xs)]
        before = dot(slopes, step)
        after = dot(scaled(per_unit, layout.split(jax.tree.map(jnp.conj, there.grad))), step)

        eps = float(jnp.finfo(point.value.dtype).eps)
        change, size = scaled(
            per_unit, cast([there.value - point.value, point.value], before.dtype)
        )
        noise = _NOISE_MARGIN * (jnp.abs(change - (before + after) / 2) + eps * jnp.abs(size))
        measuring = test.stage == _NOISE
        passed = measuring | (after > -_STEEPER * before) & there.is_usable
        return _Test(
            stage=jnp.where(passed, test.stage + 1, test.stage),
            misses=jnp.where(passed, 0, test.misses + 1),
            noise=jnp.where(measuring & count_noise & there.is_usable, noise, test.noise),
            finite_ahead=jnp.where(measuring, there.is_usable, test.finite_ahead),
        )

    zero = jnp.zeros((), jnp.int32)
    test = lax.while_loop(
        lambda test: (test.stage < _PASSED) & (test.misses < _TRIES),
        probe,
        _Test(
            stage=zero + _NOISE,
            misses=zero,
            noise=jnp.zeros_like(hidden),
            finite_ahead=jnp.ones((), bool),
        ),
    )
    return Finding(stationary=test.stage == _PASSED, finite_ahead=test.finite_ahead)
