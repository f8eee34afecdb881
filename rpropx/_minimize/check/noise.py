"""The first probes of a check: the noise of the loss, and the stiffness of each coordinate."""

import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either
from rpropx._minimize.check.scatter import scatter
from rpropx._minimize.check.state import Check, Noise, Sample, Site, Stage, nonzero

# The probes come in opposite pairs. An optimizer often ends right beside a jump of an adaptive
# solver, and then one probe of each pair crosses it.
_NOISE_PROBES = 4
_STIFFNESS_PROBES = 2
# With many parameters the stiffness preconditions the search, and so is worth more probes. They
# come in two rounds: relative to each coordinate, and equal for all.
_PROBES_PER_ROUND = 3
_MOST_SCATTER = 16  # By chance, two rounds differ by at most about this factor.
# The noise is this multiple of the largest irregularity that was seen.
_MARGIN = 4
# A probe moves by up to 8 eps. Rounding the parameters explains the effect of a quarter of that.
_ROUNDING_SHARE = 1 / 4
# Noise may blur the loss, or the parameters, in the third digit. Anything more is a jump.
_LARGEST_BLUR = 1e-3


def least_noise(site: Site) -> Array:
    """The noise that comes from rounding the value of the loss alone."""
    return _MARGIN * (site.value_eps * jnp.abs(site.value) + jnp.finfo(site.x.dtype).tiny)


def start(site: Site, check: Check) -> Check:
    least = least_noise(site)
    return check._replace(probe=_probe(site, check.tries), noise=check.noise._replace(level=least))


def absorb(site: Site, check: Check, sample: Sample) -> Check:
    """Learn from one probe, and name the next."""
    is_for_noise = check.tries < _NOISE_PROBES
    tries = check.tries + 1
    measured = either(
        is_for_noise, _with_noise(site, check, sample), _with_stiffness(site, check, sample)
    )
    measured = measured._replace(probe=_probe(site, tries), tries=tries)
    count = _NOISE_PROBES + (_STIFFNESS_PROBES if site.is_small else 2 * _PROBES_PER_ROUND)
    return either(tries < count, measured, _finished(site, measured))


def with_irregularity(noise: Noise, size: Array) -> Noise:
    """`noise`, raised to cover a change of the loss that its gradient does not account for."""
    is_noise = size <= noise.ceiling
    return noise._replace(level=jnp.maximum(noise.level, jnp.where(is_noise, _MARGIN * size, 0)))


def _probe(site: Site, number: Array) -> Array:
    is_paired = (number < _NOISE_PROBES) | site.is_small
    pattern = scatter(site, jnp.where(is_paired, number // 2, number))
    pattern = jnp.where(is_paired & (number % 2 == 1), -pattern, pattern)
    is_equal_round = number >= _NOISE_PROBES + _PROBES_PER_ROUND
    scale = jnp.where(is_equal_round, site.scale.mean(), site.scale)
    # The gradient changes far beyond its rounding over this distance, and still linearly.
    stretch = jnp.maximum(jnp.sqrt(site.eps) / 16 * scale, site.resolution)
    is_at_face = (site.x <= site.lower) | (site.x >= site.upper)
    nudge = jnp.where(is_at_face & (site.grad != 0), 0, site.resolution)
    return pattern * jnp.where(number < _NOISE_PROBES, nudge, stretch)


def _with_noise(site: Site, check: Check, sample: Sample) -> Check:
    by_slope = jnp.abs(sample.step * site.grad).sum() * _ROUNDING_SHARE
    by_curvature = jnp.abs(sample.step * sample.grad_change).sum() * _ROUNDING_SHARE**2
    level = jnp.maximum(check.noise.level, by_slope + by_curvature)
    irregularity = jnp.maximum(check.noise.irregularity, sample.misfit)
    return check._replace(noise=check.noise._replace(level=level, irregularity=irregularity))


def _with_stiffness(site: Site, check: Check, sample: Sample) -> Check:
    """Each coordinate's response overstates its second derivative, by what the others add.

    Within a round the highest response counts, since terms can cancel.
    """
    noise = check.noise
    response = jnp.abs(sample.grad_change)
    stiffness = response / nonzero(jnp.abs(check.probe))
    # A probe that crosses a kink or a jump overstates the blur, so the lowest estimate counts.
    blur = (stiffness * (_LARGEST_BLUR * site.x) ** 2).sum()
    ceiling = _LARGEST_BLUR * jnp.abs(site.value) + blur
    starts_round = check.tries == _NOISE_PROBES + _PROBES_PER_ROUND
    noise = noise._replace(
        ceiling=jnp.where(sample.is_usable, jnp.minimum(noise.ceiling, ceiling), noise.ceiling),
        stiffness=jnp.maximum(jnp.where(starts_round, 0, noise.stiffness), stiffness),
        first_stiffness=jnp.where(starts_round, noise.stiffness, noise.first_stiffness),
    )
    influence = (jnp.abs(site.grad) + response) * site.far
    return check._replace(noise=noise, influence=jnp.maximum(check.influence, influence))


def _finished(site: Site, check: Check) -> Check:
    noise = check.noise
    stiffness = noise.stiffness if site.is_small else _of_both_rounds(noise)
    noise = noise._replace(
        stiffness=jnp.minimum(stiffness, jnp.finfo(stiffness.dtype).max),
        ceiling=jnp.where(jnp.isfinite(noise.ceiling), noise.ceiling, 0),
    )
    noise = with_irregularity(noise, noise.irregularity)
    # A loss of exactly 0 may have swallowed the probes, as (exp(x) - 1)² does at 0. Then it
    # resolves each coordinate only at the size of its scale.
    is_deaf = (site.value == 0) & (noise.level <= least_noise(site))
    by_scale = (noise.stiffness * (site.eps * site.scale) ** 2).sum()
    noise = noise._replace(level=noise.level + jnp.where(is_deaf, by_scale, 0))
    decoy = scatter(site, check.probes) / nonzero(noise.units(site))
    model = check.model._replace(residual=site.grad, decoy=decoy)
    return check.entering(Stage.CHOOSE, noise=noise, model=model)


def _of_both_rounds(noise: Noise) -> Array:
    """The stiffness that is nearest to the typical one, between the estimates of the two rounds.

    Scatter among coordinates that are alike would slow conjugate gradients down. If the rounds are
    far apart, the higher one holds mostly what other coordinates add.
    """
    high = jnp.maximum(noise.first_stiffness, noise.stiffness)
    low = jnp.minimum(noise.first_stiffness, noise.stiffness)
    low = jnp.where(low > 0, low, high)
    is_known = (high > 0) & jnp.isfinite(high)
    typical = jnp.exp(jnp.mean(jnp.log(jnp.where(is_known, high, 1)), where=is_known))
    return jnp.where(is_known, jnp.clip(typical, low, jnp.minimum(high, _MOST_SCATTER * low)), high)
