"""What is known of the loss around the accepted point, how it learns, and the step it proposes.

Lists have one entry per block. Gradients are kept in units of their largest entry, and steps in
units of the last step's length, so that the scales of the loss and of the parameters drop out.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rpropx._accelerated.basis import Basis
from rpropx._accelerated.blocks import Blocks
from rpropx._accelerated.design import Design
from rpropx._accelerated.preconditioner import Preconditioner
from rpropx._accelerated.secant import Memory
from rpropx._core.step_size import Adaptation
from rpropx._core.vectors import dot

_SIZE_RANGE = 1e12  # Step sizes stay within this factor of their geometric mean.

Mask = list[Array] | None  # the coordinates that no bound holds, or None without bounds


class Trial(NamedTuple):
    """An evaluated trial point. If it is not `finite`, `grad` repeats the accepted gradient."""

    step: list[Array]
    length: Array
    grad: list[Array]
    grad_unit: Array
    free: Mask
    finite: Array
    has_origin: Array
    accepted: Array


class Model(NamedTuple):
    """The model of the loss.

    Attributes:
        gradient: The gradient at the accepted point, in units of `grad_unit`.
        log_gain: The logarithm of the factor that fits the preconditioners to the last pairs.
    """

    gradient: list[Array]
    grad_unit: Array
    preconditioners: list[Preconditioner]
    log_gain: Array
    memory: Memory

    @classmethod
    def start(cls, sizes: list[Array], blocks: Blocks, memory: int, design: Design) -> "Model":
        sizes = [jnp.maximum(x, 1 / _SIZE_RANGE) for x in sizes]
        return cls(
            gradient=[*map(jnp.zeros_like, sizes)],
            grad_unit=jnp.ones((), blocks.dtype),
            preconditioners=[
                Preconditioner.start(x, blocks.ranks(x), design.square_prior) for x in sizes
            ],
            log_gain=jnp.zeros((), blocks.dtype),
            memory=Memory.empty(sizes, memory),
        )

    def learned(
        self, trial: Trial, free: Mask, refresh: Array, design: Design
    ) -> tuple["Model", Array]:
        """The model after a trial, and whether the loss curved upwards along it.

        A rejected trial teaches as much as an accepted one.
        """
        unit = jnp.maximum(trial.grad_unit, self.grad_unit)
        log_ratio = jnp.log(trial.length) - jnp.log(unit)

        def change(new: Array, old: Array) -> Array:
            return new * (trial.grad_unit / unit) - old * (self.grad_unit / unit)

        y = [*map(change, trial.grad, self.gradient)]
        if trial.free is not None:  # A coordinate that a bound holds is not part of the problem.
            y = [jnp.where((s == 0) & ~m, 0, d) for s, m, d in zip(trial.step, trial.free, y)]
        memory, curvature = self.memory.pushed(
            trial.step, y, log_ratio, trial.finite & trial.has_origin
        )

        old, log_gain = lax.cond(
            refresh,
            lambda: self._refreshed(memory.differences, free, design),
            lambda: (self.preconditioners, self.log_gain),
        )
        adapt = Adaptation(design.eta_minus, design.eta_plus, 1 / _SIZE_RANGE, _SIZE_RANGE)
        turned = [p.per_axis(Basis.into, g) for p, g in zip(old, masked(trial.free, trial.grad))]
        new = [
            p.adapted(g, trial.finite, trial.accepted, adapt, design.square_decay)
            for p, g in zip(old, turned)
        ]

        # The gain s·y / y·Py makes the preconditioner P fit the new pair, as in L-BFGS.
        squares = [change(g, p.gradient) ** 2 for g, p in zip(turned, old)]
        spread = dot([p.diagonal(design.damping) for p in new], squares)
        curved = (curvature > 0) & (spread > jnp.finfo(spread.dtype).tiny)
        fit = (
            jnp.log(jnp.where(curved, curvature, 1))
            - jnp.log(jnp.where(curved, spread, 1))
            + log_ratio
        )
        smoothed = fit + jnp.where(self.memory.is_empty, 0, design.gain_decay) * (log_gain - fit)
        return Model(
            gradient=[
                jnp.where(trial.accepted, g, kept) for g, kept in zip(trial.grad, self.gradient)
            ],
            grad_unit=jnp.where(trial.accepted, trial.grad_unit, self.grad_unit),
            preconditioners=new,
            log_gain=jnp.where(curved, smoothed, log_gain),
            memory=memory,
        ), curved

    def _refreshed(
        self, differences: list[Array], free: Mask, design: Design
    ) -> tuple[list[Preconditioner], Array]:
        """New bases. The step sizes get a geometric mean of 1, which the gain makes up for."""
        weights = lax.rsqrt(sum(jnp.sum(d**2, range(1, d.ndim)) for d in differences) + 1e-30)
        new = [
            p.refreshed(d, weights, g, design.covariance_decay)
            for p, d, g in zip(self.preconditioners, differences, masked(free, self.gradient))
        ]
        live = [(p.gradient != 0).astype(weights.dtype) for p in new]
        mean = dot(live, [jnp.log(p.sizes) for p in new]) / jnp.maximum(dot(live, live), 1)
        sizes = [jnp.clip(p.sizes * jnp.exp(-mean), 1 / _SIZE_RANGE, _SIZE_RANGE) for p in new]
        return [p._replace(sizes=x) for p, x in zip(new, sizes)], self.log_gain + mean

    def direction(self, free: Mask, length: Array, design: Design) -> tuple[list[Array], Any]:
        """The quasi-Newton step, negated, and the gradient's slope along each stored step."""
        log_ratio = jnp.log(length) - jnp.log(self.grad_unit)
        gain = jnp.exp(jnp.clip(self.log_gain - log_ratio, -60, 40))
        gain = jnp.where(self.memory.is_empty, 1, gain)

        def precondition(vector: list[Array]) -> list[Array]:
            pairs = zip(self.preconditioners, masked(free, vector))
            return masked(free, [p.times(x, gain, design.damping) for p, x in pairs])

        direction, slopes = self.memory.apply(masked(free, self.gradient), precondition, log_ratio)
        return [jnp.where(jnp.isfinite(d), d, 0) for d in masked(free, direction)], slopes


def masked(mask: Mask, vector: list[Array]) -> list[Array]:
    return vector if mask is None else [jnp.where(m, x, 0) for m, x in zip(mask, vector)]
