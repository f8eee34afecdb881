"""The review of the step sizes and the RMS: at each step of the first window, and after a window.

It is one branch, in which each array is overwritten in place, so the other steps pay nothing.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.branches import either, when_in_place
from rpropx._core.packing import pack, unpack
from rpropx._core.precision import cast, widen
from rpropx._core.rule import Part
from rpropx._core.step_size import automatic_floor, longest_step
from rpropx._core.xla import unstacked
from rpropx._minibatch import averaging, forgetting, opening, windows
from rpropx._minibatch.averaging import Motion
from rpropx._minibatch.direction import LARGEST_DIRECTION
from rpropx._minibatch.scale import mean_log, root, root_mean_square


class Window(NamedTuple):
    """One part's share of the fields of the state that a review writes."""

    packed: Array
    origin: Array
    rms: Array
    peak: Array


class Record(NamedTuple):
    """All that a review writes. `rates` and `scales` have an entry for each part."""

    parts: list[Window]
    rates: Array
    scales: Array
    floor: Array
    start: Array


class _Clock(NamedTuple):
    steps: Array
    length: Array
    is_over: Array

    @classmethod
    def at(cls, steps: Array, old: Record) -> Self:
        count, length = cast((steps, steps - old.start), old.floor.dtype)
        return cls(steps=count, length=length, is_over=windows.is_over(length=length, count=count))

    @property
    def begins_window(self) -> Array:
        return self.is_over | (self.steps == 0)


def reviewed(old: Record, parts: list[Part], motions: list[Motion], *, steps: Array) -> Record:
    """`old` after a review, if one is due after this many `steps`."""
    is_due = _Clock.at(steps, old).is_over | (old.start == 0)
    # The branch must not be given an array that it overwrites, or XLA would copy that at each step.
    leads = [(motion.offset, motion.remainder) for motion in motions]
    return when_in_place(_review, is_due, old, parts, leads, steps)


def _review(old: Record, parts: list[Part], leads: list[Any], steps: Array) -> Record:
    clock, params = _Clock.at(steps, old), [part.param for part in parts]
    scales = jnp.stack(cast([root_mean_square(widen(x)) for x in params], old.scales.dtype))
    old_scales = jnp.where(steps == 0, scales, old.scales)
    # As in every rule, only the first value of a scheduled learning rate counts.
    longest = cast([unpack(window.packed).size.max() for window in old.parts], old.rates.dtype)
    rates = jnp.where(steps == 0, jnp.stack(longest), old.rates)
    slopes = cast([jnp.abs(widen(part.grad)).mean() for part in parts], scales.dtype)
    guesses = opening.guessed_scales(old_scales, jnp.stack(slopes), params)

    new, squared_speeds = [], jnp.zeros_like(old.floor)
    for part, window, lead, (rate, old_scale, scale, guess) in zip(
        parts, old.parts, leads, unstacked((rates, old_scales, scales, guesses))
    ):
        fast = averaging.fast_iterate(part.param, *lead)
        window, squares = _with_new_steps(
            window,
            part,
            fast,
            clock,
            rate=rate,
            scale=scale,
            old_scale=old_scale,
            guess=guess,
        )
        new.append(window)
        squared_speeds += squares.astype(squared_speeds.dtype)

    verdict = forgetting.verdict(
        [window.peak for window in old.parts],
        floor=old.floor,
        growth=mean_log(scales, params) - mean_log(old_scales, params),
        squared_speeds=squared_speeds,
    )
    return Record(
        parts=[_with_new_rms(window, verdict, clock) for window in new],
        rates=rates,
        scales=jnp.where(clock.is_over, scales, old_scales),
        floor=jnp.where(clock.is_over, verdict.floor, old.floor),
        start=jnp.where(clock.is_over, steps, old.start),
    )


@jax.jit
def _with_new_steps(
    old: Window,
    part: Part,
    fast: Array,
    clock: _Clock,
    *,
    rate: Array,
    scale: Array,
    old_scale: Array,
    guess: Array,
) -> tuple[Window, Array]:
    """The window with new step sizes, and the sum of its coordinates' squared speeds."""
    count, length, scale, peak = cast((clock.steps, clock.length, scale, old.peak), fast.dtype)
    last = unpack(old.packed)
    descent = part.box.projected_gradient(part.param, old.origin - fast)
    # A coordinate that had no gradient has moved only by decay and rounding, which are no evidence.
    descent = jnp.where((count > 0) & (peak > 0), descent, 0)
    # Only parameters that were changed from outside move by more than the longest direction.
    speed = jnp.clip(
        descent / jnp.maximum(length, 1) / last.size, -LARGEST_DIRECTION, LARGEST_DIRECTION
    )
    squares = jnp.sum(speed**2)

    early = opening.step_sizes(
        last.size,
        rate=rate,
        first_scale=old_scale,
        scale=scale,
        guess=guess,
        distance=length * root(squares / float(speed.size)),
        grad=part.grad,
        count=count,
    )
    later = windows.adapted(last, speed, peak=peak, scale=scale, length=length, count=count)
    step = either(clock.is_over, later, last._replace(size=early))
    shortest, longest = automatic_floor(part.param, fast.dtype), longest_step(part.param.dtype)
    packed = pack(step._replace(size=jnp.clip(step.size, shortest, longest)))
    origin = jnp.where(clock.begins_window, fast, old.origin)
    return old._replace(packed=packed, origin=origin), squares


@jax.jit
def _with_new_rms(old: Window, verdict: forgetting.Verdict, clock: _Clock) -> Window:
    share = clock.length / jnp.maximum(clock.steps, 1)
    factors = forgetting.factors(old.peak, verdict, share_of_run=share).astype(old.rms.dtype)
    return old._replace(
        rms=jnp.where(clock.is_over, factors * old.rms, old.rms),
        peak=jnp.where(clock.begins_window, 0, old.peak),
    )
