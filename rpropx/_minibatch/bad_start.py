"""Forgetting the huge gradients of a bad start, which the RMS would otherwise keep for good.

Gradients also fall by orders of magnitude when a model fits its data, and then the RMS must not
follow them. The weights tell the two cases apart: a fit grows them, and a bad start shrinks them.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._core.precision import cast, clip_to_finite, widen
from rpropx._minibatch.scale import root_mean_square


class Watch(NamedTuple):
    """What shows a bad start. Each field has an entry per part, and a spare 0 for Orbax's sake.

    Attributes:
        first_scales: The root mean square of the parameters at the first update.
        peaks: The largest entry of a direction in this window.
    """

    first_scales: Array
    peaks: Array

    @classmethod
    def start(cls, parts: list[Array]) -> "Watch":
        return cls(first_scales=_stacked([0] * len(parts)), peaks=_stacked([0] * len(parts)))

    def seeing(self, directions: list[Array]) -> "Watch":
        peaks = _stacked([jnp.abs(x).max() for x in directions])
        return self._replace(peaks=jnp.maximum(self.peaks, peaks))

    def next_window(self, params: list[Array], *, is_first: Array) -> tuple[Array, "Watch"]:
        """The factor for each part's RMS, and the watch over the next window."""
        scales = _stacked([root_mean_square(widen(x)) for x in params])
        # Each part votes with its size, because a bias may well grow to make up for the weights.
        votes = _stacked([float(x.size) for x in params])
        has_shrunk = jnp.where(scales < self.first_scales, votes, -votes).sum() >= 0
        # A peak below 1 means that every gradient of the window was below the RMS.
        is_stale = has_shrunk & (self.peaks > 0) & (self.peaks < 1)
        return jnp.where(is_stale, self.peaks, 1), Watch(
            first_scales=jnp.where(is_first, scales, self.first_scales),
            peaks=jnp.zeros_like(self.peaks),
        )


def _stacked(numbers: list[Any]) -> Array:
    return clip_to_finite(jnp.stack(cast([*numbers, 0], jnp.float32)), jnp.float32)
