"""A check from its first probe to its finding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either, when_in_loop
from rpropx._minimize.check import directions, line, newton, noise, plateau
from rpropx._minimize.check.bundle import Bundle
from rpropx._minimize.check.state import Check, Sample, Site, Stage, blank
from rpropx._minimize.findings import Finding, first_that_holds, is_minimum

# A fall of so many times the noise is real progress. A kink can yield smaller ones without end.
_CLEAR_FALL = 64
# Where no parabola fits, the slope itself may promise only so many times the noise.
_MOST_DOUBT = 4
_ABSORB = {
    Stage.NOISE: noise.absorb,
    Stage.LINE: line.absorb,
    Stage.DIP: line.absorb_dip,
    Stage.PLATEAU: plateau.absorb,
    Stage.NEWTON: newton.absorb,
}


def advance(
    site: Site, bundle: Bundle, sample: Sample, *, begins: Array, budget: Array, is_last: Array
) -> Bundle:
    """Learn from the last probe, and name the next one or reach `Stage.DONE`.

    Args:
        begins: Whether to start a new check instead, for which `sample` means nothing.
        budget: About the most probes that one pass over many parameters may take.
        is_last: Whether the run ends anyway, so that a lower point is of no use.
    """
    stage = jnp.where(begins, int(Stage.DONE), bundle.opened().stage)
    if _may_repeat(site):
        is_repeat = bundle.opened().is_repeat & ~begins
        site, budget = either(is_repeat, (_reseeded(site), 2 * budget), (site, budget))
    bundle = _when(begins, lambda site, _: noise.start(site, blank(site.x)), site, bundle)
    for purpose, absorb in _ABSORB.items():
        learn = functools.partial(_absorbed, absorb)
        bundle = _when(stage == int(purpose), learn, site, bundle, sample, is_last)
    is_choosing = bundle.opened().stage == int(Stage.CHOOSE)
    bundle = _when(is_choosing, _chosen, site, bundle, budget, stage == int(Stage.PLATEAU))
    if not _may_repeat(site):
        return bundle
    check = bundle.opened()
    passed_among_faces = check.is_done & is_minimum(finding(site, check)) & (check.blocks > 0)
    return _when(passed_among_faces & ~check.is_repeat, _repeated, site, bundle)


def _may_repeat(site: Site) -> bool:
    """Whether a point has to pass twice if a face blocked one of its probes.

    In a narrow valley among many faces, float32 can misjudge which of them hold. That depends on
    the random probes, so a second check seldom makes the same mistake.
    """
    return site.has_bounds and not site.is_small and site.x.dtype == jnp.float32


def _reseeded(site: Site) -> Site:
    return dataclasses.replace(site, seed=~site.seed)


def _repeated(site: Site, check: Check) -> Check:
    """A new check of the same point. It goes on counting the probes of `check`."""
    fresh = blank(site.x)._replace(probes=check.probes, is_repeat=jnp.ones((), bool))
    return noise.start(_reseeded(site), fresh)


def _when(
    condition: Array, change: Callable[..., Check], site: Site, bundle: Bundle, *inputs: Any
) -> Bundle:
    """`change(site, check, *inputs)` if `condition` holds. Each such branch compiles on its own."""

    def on_bundle(bundle: Bundle, site: Site, *inputs: Any) -> Bundle:
        return Bundle.of(change(site, bundle.opened(), *inputs))

    return when_in_loop(on_bundle, condition, bundle, site, *inputs)


def _absorbed(
    absorb: Callable[..., Check], site: Site, check: Check, sample: Sample, is_last: Array
) -> Check:
    check = check._replace(probes=check.probes + 1, is_candidate=jnp.zeros((), bool))
    check = absorb(site, check, sample)
    lowest = jnp.minimum(check.lowest_change, jnp.where(check.is_candidate, sample.change, 0))
    check = check._replace(lowest_change=lowest)

    is_beyond_noise = check.promises_a_fall & (check.model.gain > check.noise.ceiling)
    is_beyond_noise &= not site.has_bounds  # A face may stand in the way.
    gives_up = is_last & (check.signs.fell | is_beyond_noise)
    # The probes need room above the noise, which a loss near overflow does not have.
    gives_up |= ~jnp.isfinite(check.noise.rise)
    return either(gives_up, check.entering(Stage.DONE), check)


def finding(site: Site, check: Check) -> Array:
    """The `Finding` of a check that is done."""
    signs = check.signs
    is_smooth = ~signs.rough & jnp.isfinite(check.noise.rise) & jnp.isfinite(check.model.gain)
    is_smooth &= check.doubt <= _MOST_DOUBT * check.noise.level
    return first_that_holds(
        (check.lowest_change < -_CLEAR_FALL * check.noise.level, Finding.LOWER),
        (signs.non_finite, Finding.NON_FINITE),
        (signs.fell, Finding.SLIGHTLY_LOWER),
        (~is_smooth | check.promises_a_fall, Finding.ROUGH),
        (signs.plateau | _is_all_flat(site, check), Finding.FLAT),
        (signs.unfinished, Finding.UNFINISHED),
        (signs.level, Finding.LEVEL_MINIMUM),
        otherwise=Finding.MINIMUM,
    )


def _is_all_flat(site: Site, check: Check) -> Array:
    """Whether the loss neither curves in any direction nor presses against a face."""
    presses = ((site.grad != 0) & ~check.is_explored).any()
    return (check.model.size == 0) & check.signs.level & ~presses


def _chosen(site: Site, check: Check, budget: Array, only_newton: Array) -> Check:
    """The next line if one is needed, or else the first of the closing probes."""
    choice = directions.choose(site, check, budget)
    has_line = choice.is_needed & ~check.signs.rough & ~only_newton
    closing = check._replace(signs=either(only_newton, check.signs, choice.check.signs))
    may_pass = ~check.signs.rough & ~check.signs.fell & ~_is_all_flat(site, check) & ~only_newton
    looks_far = may_pass & plateau.is_suspected(site, check)
    return either(
        has_line,
        line.start(site, choice.check, choice.direction, choice.length),
        either(looks_far, plateau.start(site, closing), newton.start(site, closing)),
    )
