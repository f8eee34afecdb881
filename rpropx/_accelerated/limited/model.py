"""The limited-memory model: what it remembers, how it learns, and the step that it proposes.

Lists have one entry per block. Each coordinate is measured in its own unit, the gradient in units
of its largest entry, and a step in units of its length. So all scales drop out.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.arithmetic import masked
from rpropx._accelerated.limited.balance import Imbalance
from rpropx._accelerated.limited.preconditioner import SIZE_RANGE, Preconditioner
from rpropx._accelerated.limited.secant import LARGEST_LOG, Memory
from rpropx._accelerated.trial import Origin, Trial
from rpropx._core.basis import Basis
from rpropx._core.branches import when
from rpropx._core.precision import cast, smallest_normal
from rpropx._core.step_size import longest_step
from rpropx._core.vectors import dot, max_abs

# Between refreshes the bases wait this share of the evaluations so far, up to a limit.
FIRST_REFRESH, _WAIT_SHARE, _LONGEST_WAIT = 4, 0.25, 10
# A derivative below eps times the steepest so far may be all rounding. The start may have been
# far steeper than the rest, so this share of the present gradient is always believed.
_MOST_ROUNDING = 0.01
_WILD = 1e6  # The curvature of an overshoot by this factor would stop the run for many steps.
_SMALLEST_LOG = -60  # A smaller gain would underflow in float32.
_LARGEST = 1e6  # in the model's units, where 1 is the largest entry that matters


class Limited(NamedTuple):
    """The model, and the length of the step that it last proposed.

    Attributes:
        units: Each coordinate's unit, at first its first step size.
        is_uneven: 1 if the units adapt, because the problem is badly scaled.
        grad_unit: The largest entry of the accepted gradient times `units`.
        steepest: The largest that it has been.
        preconditioner: The bases of each block, and the step sizes in them.
        log_gain: The logarithm of the factor that fits the preconditioner to the last pair.
        memory: The secant pairs.
        length: The largest entry of the step, in `units`.
        next_refresh: The number of evaluations at which the bases are next refreshed.
    """

    units: list[Array]
    is_uneven: Array
    grad_unit: Array
    steepest: Array
    preconditioner: Preconditioner
    log_gain: Array
    memory: Memory
    length: Array
    next_refresh: Array

    @property
    def step_sizes(self) -> list[Array]:
        """The step sizes averaged onto the parameters' axes. The largest is `length` units."""
        sizes = self.preconditioner.per_axis(Basis.per_coordinate, self.preconditioner.sizes)
        largest = max_abs(sizes)
        return [self.length * (size / largest) * unit for size, unit in zip(sizes, self.units)]

    @property
    def log_ratio(self) -> Array:
        """The logarithm of the unit of a step over that of the gradient."""
        return jnp.log(self.length) - jnp.log(self.grad_unit)

    @property
    def gain(self) -> Array:
        """The factor on the preconditioner, in those units."""
        gain = jnp.exp(jnp.clip(self.log_gain - self.log_ratio, _SMALLEST_LOG, LARGEST_LOG))
        return jnp.where(self.memory.is_empty, 1, gain)

    def in_units(self, grad: list[Array], grad_unit: Array) -> list[Array]:
        return [_bounded(g * unit * (1 / grad_unit)) for g, unit in zip(grad, self.units)]


def learned(
    model: Limited, trial: Trial, origin: Origin, evaluations: Array
) -> tuple[Limited, Array]:
    """`model` after `trial`, and whether the loss curved upwards along that.

    A rejected trial teaches as much as an accepted one. `evaluations` is the number before it.
    """
    refreshes = trial.finite & (evaluations >= model.next_refresh)
    model = _balanced(model, refreshes, is_first=evaluations == FIRST_REFRESH)
    tiny = smallest_normal(model.length.dtype)
    effects = masked(origin.free, [g * unit for g, unit in zip(trial.grad, model.units)])
    trial_unit = jnp.clip(max_abs(effects), tiny, 1 / tiny)

    # 1. Remember the step s and the change y of the gradient.
    pair_unit = jnp.maximum(trial_unit, model.grad_unit)
    log_ratio = jnp.log(model.length) - jnp.log(pair_unit) - jnp.log(trial.curvature_correction)
    s = [_bounded(step / unit * (1 / model.length)) for step, unit in zip(trial.step, model.units)]
    new, old = model.in_units(trial.grad, pair_unit), model.in_units(trial.old_grad, pair_unit)
    y = masked(trial.free, list(map(jnp.subtract, new, old)))
    is_tame = trial.accepted | (trial.slope <= _WILD * jnp.abs(trial.old_slope))
    memory, curvature = model.memory.pushed(s, y, log_ratio, trial.comparable & is_tame)

    # 2. From time to time, turn the bases.
    before, log_gain = when(
        refreshes,
        lambda old: _refreshed(*old, memory),
        (model.preconditioner, model.log_gain),
    )
    before = when(
        refreshes | trial.is_drifting, lambda old: _with_gradient(old, model, trial), before
    )
    wait = jnp.clip(_WAIT_SHARE * cast(evaluations, log_gain.dtype), 1, _LONGEST_WAIT)

    # 3. Adapt the step sizes along their directions.
    grad = masked(origin.free, model.in_units(trial.grad, trial_unit))
    steepest = jnp.maximum(model.steepest, jnp.where(trial.accepted, trial_unit, 0))
    rounding = jnp.minimum(jnp.finfo(steepest.dtype).eps * steepest / trial_unit, _MOST_ROUNDING)
    turned = before.per_axis(Basis.into, grad)
    adapted = before.adapted(turned, trial, rounding)

    # 4. The gain s·y / y·Py makes the preconditioner P fit the new pair, as in L-BFGS.
    squares = [
        (new * (trial_unit / pair_unit) - old * (model.grad_unit / pair_unit)) ** 2
        for new, old in zip(turned, before.gradient)
    ]
    spread = dot(adapted.diagonal, squares)
    curved = (curvature > 0) & (spread > tiny)
    log_fit = jnp.log(jnp.where(curved, curvature, 1)) - jnp.log(jnp.where(curved, spread, 1))
    return model._replace(
        grad_unit=jnp.where(trial.accepted, trial_unit, model.grad_unit),
        steepest=steepest,
        preconditioner=adapted,
        log_gain=jnp.where(curved, log_fit + log_ratio, log_gain),
        memory=memory,
        next_refresh=jnp.where(refreshes, evaluations + cast(wait, jnp.int32), model.next_refresh),
    ), curved


def _balanced(model: Limited, refreshes: Array, *, is_first: Array) -> Limited:
    """`model` with better units, if its first refresh found the problem uneven."""

    def balance(old: tuple[list[Array], Memory, Array]) -> tuple[list[Array], Memory, Array]:
        old_units, memory, _ = old
        imbalance = Imbalance.of(memory, model.preconditioner.member_ndims)
        is_uneven = (model.is_uneven > 0) | imbalance.is_uneven
        factors = [jnp.where(is_uneven, factor, 1) for factor in imbalance.unit_factors]
        tiny, longest = smallest_normal(model.length.dtype), longest_step(model.length.dtype)
        units = [jnp.clip(unit * factor, tiny, longest) for unit, factor in zip(old_units, factors)]
        return units, memory.remeasured(factors), is_uneven.astype(jnp.int32)

    units, memory, is_uneven = when(
        refreshes & (is_first | (model.is_uneven > 0)),
        balance,
        (model.units, model.memory, model.is_uneven),
    )
    return model._replace(units=units, memory=memory, is_uneven=is_uneven)


def _with_gradient(old: Preconditioner, model: Limited, trial: Trial) -> Preconditioner:
    """`old`, with the gradient before `trial` turned into its bases anew."""
    grad = masked(trial.free, model.in_units(trial.old_grad, model.grad_unit))
    return old._replace(gradient=old.per_axis(Basis.into, grad))


def _refreshed(
    old: Preconditioner, log_gain: Array, memory: Memory
) -> tuple[Preconditioner, Array]:
    """New bases. The step sizes get a geometric mean of 1, which `log_gain` makes up for."""
    new = old.refreshed(memory.differences, memory.equal_weights)
    live = [(g != 0).astype(g.dtype) for g in new.gradient]
    mean = dot(live, map(jnp.log, new.sizes)) / jnp.maximum(dot(live, live), 1)
    sizes = [jnp.clip(size * jnp.exp(-mean), 1 / SIZE_RANGE, SIZE_RANGE) for size in new.sizes]
    return new._replace(sizes=sizes), log_gain + mean


def proposed(
    model: Limited, trial: Trial, origin: Origin, curved: Array
) -> tuple[list[Array], Limited]:
    """The step from `origin` in the user's units, and `model` with its length."""
    # Once the loss has changed, a step may be as long as the first one again.
    last_length = model.length
    reset = jnp.maximum(last_length, 1)
    model = model._replace(length=jnp.where(trial.loss_changed, reset, last_length))
    direction = _direction(model, origin)
    natural, tiny = max_abs(direction), smallest_normal(model.length.dtype)

    radius = model.length * trial.trust
    # Without upward curvature the model has no minimum, and the step goes as far as it is trusted.
    has_minimum = jnp.where(trial.comparable, curved, ~model.memory.is_empty)
    length = jnp.where(has_minimum, jnp.minimum(natural * model.length, radius), radius)
    length = jnp.where(natural > tiny, length, jnp.minimum(last_length, radius))
    length = jnp.clip(length, tiny, longest_step(length.dtype))

    per_natural = 1 / jnp.maximum(natural, tiny)
    steps = [-length * (d * per_natural) * unit for d, unit in zip(direction, model.units)]
    return steps, model._replace(length=length)


def _direction(model: Limited, origin: Origin) -> list[Array]:
    """The quasi-Newton step, negated, in units of the last step's length."""
    gain, free = model.gain, origin.free

    def precondition(vector: list[Array]) -> list[Array]:
        return masked(free, model.preconditioner.times(masked(free, vector), gain))

    grad = masked(free, model.in_units(origin.grad, model.grad_unit))
    direction = model.memory.apply(grad, precondition, model.log_ratio)
    return [jnp.where(jnp.isfinite(d), d, 0) for d in masked(free, direction)]


def _bounded(x: Array) -> Array:
    return jnp.clip(x, -_LARGEST, _LARGEST)
