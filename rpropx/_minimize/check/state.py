"""What a check knows. All parameters form one vector here, in the widest of their dtypes."""

import dataclasses
import enum
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

# A probe aims to raise the loss by so many times its noise, which measures a curvature to about
# 0.1%. It stays close enough for a smooth loss to be quadratic.
_RISE_IN_NOISE = 1024
# Up to so many parameters, each coordinate gets a direction of its own.
_FEW_PARAMETERS = 32
# Up to so many, no direction is forgotten. With more, as many are kept as fit in the same memory.
_MOST_REMEMBERED = 256


class Stage(enum.IntEnum):
    """The purpose of the probe that is being evaluated."""

    NOISE = 0
    LINE = 1
    DIP = 2
    PLATEAU = 3
    NEWTON = 4
    # These have no probe. They ask for the next direction, and end the check.
    CHOOSE = 5
    DONE = 6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Site:
    """The point that is being checked.

    Attributes:
        x: Its coordinates.
        value: Its loss.
        value_eps: The relative rounding of the loss.
        grad: Its gradient, which is 0 where `is_pinned`.
        lower, upper: The box. An open side is infinite.
        seed: It varies the random probes, so that one check does not repeat another's bad luck.
        has_bounds: Whether there is a box. Without one, the code for its faces is not compiled.
        is_pinned: Where no move is possible, or an infinite slope presses against a bound.
        scale: A positive size for each coordinate, also for one that is 0.
        resolution: A move of a few units in the last place.
        eps: The relative rounding of each coordinate.
    """

    x: Array
    value: Array
    value_eps: Array
    grad: Array
    lower: Array
    upper: Array
    seed: Array
    has_bounds: bool = dataclasses.field(metadata={"static": True})
    is_pinned: Array
    scale: Array
    resolution: Array
    eps: Array

    @property
    def is_small(self) -> bool:
        return self.x.size <= _FEW_PARAMETERS

    @property
    def far(self) -> Array:
        """A long way along each coordinate, for when the loss gives no hint of its units."""
        return jnp.maximum(self.scale, 1)


class Sample(NamedTuple):
    """The outcome of a probe, relative to the site. All of it is 0 unless `is_usable`.

    Attributes:
        step: The move that was made, after rounding and after the box.
        change: The change of the loss.
        grad_change: The change of the gradient.
        first_slope, last_slope: The changes of the loss that the gradient at the site and at the
            probe predict for the whole step.
        is_usable: Whether the loss and its gradient were finite.
    """

    step: Array
    change: Array
    grad_change: Array
    first_slope: Array
    last_slope: Array
    is_usable: Array

    @property
    def misfit(self) -> Array:
        """How far the change is from that of a parabola with the same two slopes."""
        return jnp.abs(self.change - (self.first_slope + self.last_slope) / 2)

    @property
    def unexplained(self) -> Array:
        """How far the change is from that of any curve that bends one way between the slopes."""
        least = jnp.minimum(self.first_slope, self.last_slope)
        most = jnp.maximum(self.first_slope, self.last_slope)
        return jnp.abs(self.change - jnp.clip(self.change, least, most))


class Noise(NamedTuple):
    """What the first probes tell about the loss.

    Attributes:
        level: The change of the loss that cannot be told from noise.
        ceiling: The most that an irregularity may count as noise. A larger one is a jump.
        irregularity: The largest one among the first probes.
        stiffness: For each coordinate, about its second derivative or more.
        first_stiffness: An earlier estimate of that, while a second one is made.
    """

    level: Array
    ceiling: Array
    irregularity: Array
    stiffness: Array
    first_stiffness: Array

    @property
    def rise(self) -> Array:
        """The rise of the loss that a probe aims for."""
        return _RISE_IN_NOISE * self.level

    def units(self, site: Site) -> Array:
        """For each coordinate, about the move that changes the loss by `rise`."""
        by_curvature = jnp.sqrt(self.rise) / jnp.sqrt(nonzero(self.stiffness))
        by_slope = jnp.where(site.grad == 0, site.far, self.rise / nonzero(jnp.abs(site.grad)))
        return jnp.where(self.stiffness > 0, by_curvature, by_slope)


class Model(NamedTuple):
    """A quadratic model of the loss, in the span of the directions so far.

    Attributes:
        steps: The latest directions as rows, scaled to have a curvature of 1.
        grad_changes: The Hessian times each of `steps`.
        size: The number of directions so far.
        newton_step: The move to the model's minimum.
        gain: The fall of the loss that the model predicts for that move.
        residual: The model's gradient there.
        decoy: The same for a random gradient. It leads to directions that the true one lacks.
    """

    steps: Array
    grad_changes: Array
    size: Array
    newton_step: Array
    gain: Array
    residual: Array
    decoy: Array


class Line(NamedTuple):
    """The search for the length at which one direction shows its curvature.

    Attributes:
        direction, length: Their product is the probe.
        too_short, too_long: The lengths that bracket the search.
        level_extent: How far the loss was seen to stay level, relative to the parameters.
        wall: How far the last probe was up the wall of a valley, or inf if it was on the floor.
        is_confined: Whether probes stop at the first face, or else slide along the faces.
        met_non_finite: Whether any probe failed.
        is_floor: Whether the line has ended, and was level, or as level as a curving valley allows.
    """

    direction: Array
    length: Array
    too_short: Array
    too_long: Array
    level_extent: Array
    wall: Array
    is_confined: Array
    met_non_finite: Array
    is_floor: Array


class Signs(NamedTuple):
    """What the probes have shown, besides curvature.

    Attributes:
        fell: The loss was lower than at the site, beyond its noise.
        level: It stayed level along some direction.
        plateau: It ignores some coordinates here, but not farther away.
        rough: It had no measurable curvature along some direction.
        non_finite: It failed where the check needed it.
        unfinished: The directions ran out before the model was complete.
    """

    fell: Array
    level: Array
    plateau: Array
    rough: Array
    non_finite: Array
    unfinished: Array

    def adding(self, **seen: Array) -> Self:
        return self._replace(**{name: getattr(self, name) | flag for name, flag in seen.items()})


class Check(NamedTuple):
    """A check in progress.

    Attributes:
        stage: A `Stage`.
        probe: The move from the site that is to be evaluated next.
        tries: The probes so far in this stage, or on this line.
        probes: The probes so far in all.
        is_candidate: Whether the run may go on from the last probe. A far probe that is lower
            only by its noise is no candidate.
        lowest_change: The lowest change of the loss among the candidates.
        doubt: The largest fall that a slope predicted along a line that fitted no parabola. A
            valley may curve away there, and go on falling.
        influence: For each coordinate, the most that its slope would change the loss if it moved
            a long way.
        is_explored: Which coordinates the directions have been free to move.
        blocked_side: For each coordinate, how often a face has blocked it, with the sign of
            the side on which that face lies.
        blocks: How often a face has blocked a move.
        decoys: The number of random directions so far.
        is_repeat: Whether the point has passed once, and is being checked with other probes.
    """

    stage: Array
    probe: Array
    tries: Array
    probes: Array
    is_candidate: Array
    lowest_change: Array
    doubt: Array
    influence: Array
    is_explored: Array
    blocked_side: Array
    blocks: Array
    decoys: Array
    is_repeat: Array
    noise: Noise
    model: Model
    line: Line
    signs: Signs

    def entering(self, stage: Any, **changes: Any) -> Self:
        return self._replace(
            stage=jnp.asarray(stage, jnp.int32), tries=jnp.zeros_like(self.tries), **changes
        )

    def noting(self, *, fell: Array) -> Self:
        """The check, after a probe that may have found the loss lower beyond its noise."""
        return self._replace(signs=self.signs.adding(fell=fell), is_candidate=fell)

    @property
    def is_done(self) -> Array:
        return self.stage == int(Stage.DONE)

    @property
    def promises_a_fall(self) -> Array:
        return self.model.gain > 2 * self.noise.level

    @property
    def is_ignored(self) -> Array:
        """The coordinates that, even all together, have no influence beyond the noise."""
        return self.influence <= self.noise.level / self.influence.size


def blank(x: Array) -> Check:
    """A check of the vector `x` that knows nothing yet."""
    vector, flags = jnp.zeros_like(x), jnp.zeros_like(x, bool)
    number, count, flag = jnp.zeros((), x.dtype), jnp.zeros((), jnp.int32), jnp.zeros((), bool)
    rows = jnp.broadcast_to(vector, (max(1, min(x.size, _MOST_REMEMBERED**2 // x.size)), x.size))
    return Check(
        stage=count + int(Stage.NOISE),
        probe=vector,
        tries=count,
        probes=count,
        lowest_change=number,
        doubt=number,
        influence=vector,
        is_explored=flags,
        blocked_side=vector,
        blocks=count,
        decoys=count,
        is_repeat=flag,
        is_candidate=flag,
        noise=Noise(
            level=number,
            ceiling=number + jnp.inf,
            irregularity=number,
            stiffness=vector,
            first_stiffness=vector,
        ),
        model=Model(
            steps=rows,
            grad_changes=rows,
            size=count,
            newton_step=vector,
            gain=number,
            residual=vector,
            decoy=vector,
        ),
        line=Line(
            direction=vector,
            length=number,
            too_short=number,
            too_long=number,
            level_extent=number,
            wall=number,
            is_confined=flag,
            met_non_finite=flag,
            is_floor=flag,
        ),
        signs=Signs._make([flag] * len(Signs._fields)),
    )


def nonzero(x: Array) -> Array:
    """A divisor in the place of `x`, which is at least 0."""
    return jnp.maximum(x, jnp.finfo(x.dtype).tiny)
