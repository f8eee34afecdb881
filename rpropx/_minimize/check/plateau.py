"""Coordinates that the loss ignores: are they unused, or has the loss saturated or underflowed?

Near the site the two look the same. Far away, only a plateau comes to an end.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from rpropx._core.branches import either
from rpropx._minimize.check.state import Check, Sample, Site, Stage

# The probes first shrink the coordinates, which undoes most saturation. Then they go ever farther
# each way. Each row has the multiples of the coordinate itself, and of a long way along it.
_MOVES = np.array(
    [(-1 / 2, 0), (-15 / 16, 0), *((0, sign * 2**power) for power in range(8) for sign in (1, -1))]
)


def is_suspected(site: Site, check: Check) -> Array:
    return (check.is_ignored & ~site.is_pinned).any()


def start(site: Site, check: Check) -> Check:
    check = check.entering(Stage.PLATEAU)
    return check._replace(probe=_probe(site, check))


def absorb(site: Site, check: Check, sample: Sample) -> Check:
    """Learn from one probe, and name the next. After the last one, the stage is `CHOOSE`."""
    # The noise is larger so far out. So only a change of the size of a probe's rise counts.
    changed = jnp.abs(sample.change) > check.noise.rise
    woke_up = ((check.influence == 0) & (sample.grad_change != 0)).any()
    check = check.noting(fell=changed & (sample.change < 0))
    check = check._replace(
        signs=check.signs.adding(plateau=changed | woke_up), tries=check.tries + 1
    )
    is_over = check.signs.fell | (check.tries >= len(_MOVES))
    return either(is_over, check.entering(Stage.CHOOSE), check._replace(probe=_probe(site, check)))


def _probe(site: Site, check: Check) -> Array:
    own, far = jnp.asarray(_MOVES, site.x.dtype)[jnp.minimum(check.tries, len(_MOVES) - 1)]
    return jnp.where(check.is_ignored, own * site.x + far * site.far, 0)
