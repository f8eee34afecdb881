"""What the later transformations of a chain do to an update, as the way back from a trial shows.

A return aims at the accepted point, so whatever it misses by is their doing. Two returns in a row
tell which of two things is at work.

- A *scale* takes the same share off the way each time. The next return is lengthened or shortened
  to make up for it. Otherwise the run would have to go on from near a rejected trial.
- *Weight decay* misses by the same share of each parameter, and in the end drags a trial further
  than its step can gain. All later updates make up for it, as the steps of Adam and of the classic
  rules do on a full batch.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import ratio
from rpropx._accelerated.point import Point
from rpropx._core.branches import when_on_cpu
from rpropx._core.vectors import dot

_SLACK = 0.2  # Measurements that differ by less than this share count as alike.
_LEAST_SCALE = 1e-3  # A smaller one cannot be told from a wall.
_LARGEST_DECAY = 0.25  # per call


class Way(NamedTuple):
    """The way from the accepted point to the point of one call.

    Attributes:
        slope: The accepted gradient times that way, which serves as its length with a sign.
        undone: The share by which that has shrunk since the call before.
    """

    slope: Array
    undone: Array

    @classmethod
    def none(cls, dtype: Any) -> Self:
        return cls(slope=jnp.zeros((), dtype), undone=jnp.zeros((), dtype))

    def then(self, slope: Array) -> Self:
        """The way of the next call, which has this `slope`."""
        return self._replace(slope=slope, undone=jnp.nan_to_num(1 - _share(slope, of=self.slope)))


def scale(before: Way, way: Way, *, has_returned_twice: Array) -> Array:
    """The factor that the last two returns met, or 1 if they show none."""
    is_alike = jnp.abs(way.undone - before.undone) <= _SLACK * before.undone
    return jnp.where(has_returned_twice & is_alike & (way.undone > _LEAST_SCALE), way.undone, 1)


def decays(
    old: list[Array], point: Point, origins: list[Array], way: Way, *, is_due: Array
) -> list[Array]:
    """The share of each parameter that a call takes off. If `is_due`, `point` may correct it."""

    def corrected(old: list[Array]) -> list[Array]:
        shares = [
            jnp.where(jnp.abs(origin - x) > least, _share(origin - x, of=origin), 0)
            for origin, x, least in zip(origins, point.params, point.resolution(origins))
        ]
        # A mask spares some parameters, so only those that were missed have to be alike.
        missed = [(share != 0).astype(share.dtype) for share in shares]
        count = dot(missed, missed)
        mean, mean_square = ratio(dot(shares, missed), count), ratio(dot(shares, shares), count)
        is_decay = (mean_square <= (1 + _SLACK**2) * mean**2) & (jnp.abs(mean) < _LARGEST_DECAY)
        return [
            jnp.where(is_decay, jnp.clip(decay + share, 0, _LARGEST_DECAY), decay)
            for decay, share in zip(old, shares)
        ]

    return when_on_cpu(is_due & (jnp.abs(way.undone) <= _SLACK), corrected, old)


def _share(x: Array, *, of: Array) -> Array:
    return ratio(x * jnp.sign(of), jnp.abs(of))
