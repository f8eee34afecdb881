"""One update: judge the last trial, learn from it, and choose the next."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._accelerated.basis import Basis
from rpropx._accelerated.blocks import Blocks
from rpropx._accelerated.preconditioner import Preconditioner
from rpropx._accelerated.secant import Memory
from rpropx._leaves import Layout, PyTree, cast
from rpropx._sharding import compiler_sharded
from rpropx._step_size import Adaptation, longest_step
from rpropx._transform import Part, Rule, no_value_yet, read_value, static
from rpropx._vectors import dot, max_abs

_SIZE_RANGE = 1e12  # Step sizes stay within this factor of their geometric mean.
_MAX_REJECTIONS = 20  # After so many shorter trials the loss itself must have changed.


class Design(NamedTuple):
    """The constants of the algorithm. benchmarks/ablation.py varies them."""

    eta_minus: Any = 0.8
    eta_plus: Any = 1.25
    square_decay: Any = 0.85
    square_prior: Any = 0.03  # fades the preconditioner in while its statistics are few
    damping: Any = 1e-4
    gain_decay: Any = 0.6
    growth: Any = 3.0  # of the trust radius, over the last step
    radius_decay: Any = 0.5
    covariance_decay: Any = 0.4
    first_refresh: Any = 3.0
    refresh_growth: Any = 0.4  # the wait for the next refresh, over the steps so far
    longest_wait: Any = 20.0


class Model(NamedTuple):
    """What is known of the loss around the accepted point. Lists have one entry per block.

    Attributes:
        grad: The gradient there, in units of `grad_unit`, its largest entry.
        log_gain: The logarithm of the factor that fits the preconditioner to the last pairs.
    """

    grad: list[Array]
    grad_unit: Array
    preconditioners: list[Preconditioner]
    log_gain: Array
    memory: Memory


class AcceleratedState(NamedTuple):
    """State of `accelerated_rprop`. It also has the property `step_sizes`.

    Attributes:
        origins: The last accepted point, from which each trial starts.
        model: The bases, step sizes and secant pairs.
        accepted_value: The loss at `origins`.
        length: The largest entry of the last trial step.
        radius: The limit on `length`.
        count: The number of finite evaluations so far.
        next_refresh: The count at which the bases are next refreshed.
        rejections: The number of trials rejected since the last accepted one.
    """

    origins: PyTree
    model: Any
    accepted_value: Array
    length: Array
    radius: Array
    count: Array
    next_refresh: Array
    rejections: Array

    @property
    def undid(self) -> Array:
        return self.rejections > 0

    @property
    def step_sizes(self) -> PyTree:
        """The step sizes averaged onto the parameters' axes, and scaled to the last step's length."""
        if self.count.ndim:  # states stacked by `vmap` or `scan`
            return jax.vmap(lambda state: state.step_sizes)(self)
        layout = Layout(self.origins)
        origins = layout.split(self.origins)
        return layout.join(compiler_sharded(_step_sizes, origins)(self, origins) if origins else [])


@jax.jit
@jax.default_matmul_precision("highest")
def _step_sizes(state: AcceleratedState, origins: list[Array]) -> list[Array]:
    sizes = [p.per_axis(Basis.per_coordinate, p.sizes) for p in state.model.preconditioners]
    sizes = Blocks(origins).scatter([state.length * (x / max_abs(sizes)) for x in sizes])
    return [size.astype(x.dtype) for size, x in zip(sizes, origins)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Accelerated(Rule):
    design: Design
    memory: int = static()

    def init(self, layout: Layout, sizes: list[Array]) -> AcceleratedState:
        length = max_abs(sizes)
        # Without parameters the model is one leaf: Optax's probe of `init` must be a tree prefix.
        model: Any = jnp.zeros(())
        if sizes:
            blocks = Blocks(sizes)
            relative = [jnp.maximum(x / length, _SIZE_RANGE**-2) for x in blocks.gather(sizes)]
            model = Model(
                grad=[*map(jnp.zeros_like, relative)],
                grad_unit=jnp.ones_like(length),
                preconditioners=[
                    Preconditioner.start(x, blocks.ranks(x), self.design.square_prior)
                    for x in relative
                ],
                log_gain=jnp.zeros_like(length),
                memory=Memory.empty(relative, self.memory),
            )
        return AcceleratedState(
            origins=layout.join(map(jnp.zeros_like, sizes)),
            model=model,
            accepted_value=no_value_yet(),
            length=length,
            radius=jnp.copy(length),
            count=jnp.zeros((), jnp.int32),
            next_refresh=cast(self.design.first_refresh, jnp.int32),
            rejections=jnp.zeros((), jnp.int32),
        )

    def step(
        self, layout: Layout, parts: list[Part], state: AcceleratedState, value: Any
    ) -> tuple[list[Array], AcceleratedState]:
        if not parts:
            return [], state
        step = functools.partial(_step, layout)
        with jax.default_matmul_precision("highest"):
            like = layout.split(state.origins), state
            return compiler_sharded(step, like)(self.design, parts, state, value)


def _step(
    layout: Layout, design: Design, parts: list[Part], state: AcceleratedState, value: Any
) -> tuple[list[Array], AcceleratedState]:
    old_origins: list[Array] = layout.split(state.origins)
    blocks, old = Blocks(old_origins), state.model
    design = cast(design, blocks.dtype)
    xs = [part.param.astype(origin.dtype) for part, origin in zip(parts, old_origins)]
    tiny = float(jnp.finfo(blocks.dtype).tiny)
    bounded = not all(part.box.is_open for part in parts)

    # Judge the trial.
    grad = blocks.gather([part.grad for part in parts])
    unit = max_abs(jnp.where(jnp.isfinite(g), g, 1 / tiny) for g in grad)
    rounding = (
        4 * float(jnp.finfo(jnp.result_type(value, 1.0)).eps)
        if isinstance(value, Array) and jnp.issubdtype(value.dtype, jnp.floating)
        else 0.0
    )
    value, failed = read_value(value, state.accepted_value)
    finite, first = ~failed & (unit < 1 / tiny), state.count == 0
    rise = value / 2 - state.accepted_value / 2
    accepted = finite & (
        (rise <= rounding / 2 * jnp.abs(value)) | (state.rejections >= _MAX_REJECTIONS)
    )
    unit = jnp.where(finite, jnp.maximum(unit, tiny), old.grad_unit)
    grad = [jnp.where(finite, g * (1 / unit), g0) for g, g0 in zip(grad, old.grad)]
    origins = [jnp.where(accepted | first, x, origin) for x, origin in zip(xs, old_origins)]
    kept = [jnp.where(accepted, g, g0) for g, g0 in zip(grad, old.grad)]
    kept_unit = jnp.where(accepted, unit, old.grad_unit)

    def free(points: list[Array], grad: list[Array], x: list[Array]) -> list[Array]:
        if not bounded:
            return x
        movable = [p.box.free(at, g) == g for p, at, g in zip(parts, points, blocks.scatter(grad))]
        return [m * v for m, v in zip(blocks.gather(movable), x)]

    # Learn from it.
    pair_unit = jnp.maximum(unit, old.grad_unit)
    paired = finite & ~first

    def difference(new: Array, earlier: Array) -> Array:
        return jnp.where(
            paired, new * (unit / pair_unit) - earlier * (old.grad_unit / pair_unit), 0
        )

    s = [
        jnp.clip(d * (1 / state.length), -1e6, 1e6)
        for d in blocks.gather([*map(jnp.subtract, xs, old_origins)])
    ]
    y = [*map(difference, grad, old.grad)]
    if bounded:
        y = [jnp.where(a == 0, c, b) for a, b, c in zip(s, y, free(xs, grad, y))]
    log_ratio = jnp.log(state.length) - jnp.log(pair_unit)
    memory, curvature = old.memory.pushed(s, y, log_ratio)

    def refresh() -> tuple[list[Preconditioner], Array]:
        norms = sum(jnp.sum(d**2, range(1, d.ndim)) for d in memory.differences)
        weights = lax.rsqrt(norms + 1e-30)
        new = [
            p.refreshed(d * jnp.expand_dims(weights, range(1, d.ndim)), g, design.covariance_decay)
            for p, d, g in zip(
                old.preconditioners, memory.differences, free(old_origins, old.grad, old.grad)
            )
        ]
        live = [(p.grad != 0).astype(blocks.dtype) for p in new]
        mean = dot(live, [jnp.log(p.sizes) for p in new]) / jnp.maximum(dot(live, live), 1)
        return [
            p._replace(sizes=jnp.clip(p.sizes * jnp.exp(-mean), 1 / _SIZE_RANGE, _SIZE_RANGE))
            for p in new
        ], old.log_gain + mean

    due = finite & (state.count >= state.next_refresh)
    before, log_gain = lax.cond(due, refresh, lambda: (old.preconditioners, old.log_gain))
    wait = jnp.clip(design.refresh_growth * cast(state.count, blocks.dtype), 1, design.longest_wait)

    adapt = Adaptation(design.eta_minus, design.eta_plus, 1 / _SIZE_RANGE, _SIZE_RANGE)
    turned = [p.per_axis(Basis.into, g) for p, g in zip(before, free(xs, grad, grad))]
    preconditioners = [
        p.adapted(
            jnp.where(finite, g, 0), accepted, adapt, jnp.where(finite, design.square_decay, 1)
        )
        for p, g in zip(before, turned)
    ]
    diagonals = [p.diagonal(design.damping) for p in preconditioners]
    spread = dot(diagonals, [difference(g, p.grad) ** 2 for g, p in zip(turned, before)])
    curved = (curvature > 0) & (spread > tiny)
    fit = (
        jnp.log(jnp.where(curved, curvature, 1)) - jnp.log(jnp.where(curved, spread, 1)) + log_ratio
    )
    had_pairs = jnp.any(old.memory.inverse != 0)
    log_gain = jnp.where(
        curved, fit + jnp.where(had_pairs, design.gain_decay, 0) * (log_gain - fit), log_gain
    )

    # Choose the next trial.
    out_ratio = jnp.log(state.length) - jnp.log(kept_unit)
    gain = jnp.where(curved | had_pairs, jnp.exp(jnp.clip(log_gain - out_ratio, -60, 40)), 1)

    def precondition(vector: list[Array]) -> list[Array]:
        return free(
            origins,
            kept,
            [
                p.per_axis(Basis.out_of, gain * d * p.per_axis(Basis.into, x))
                for p, d, x in zip(preconditioners, diagonals, free(origins, kept, vector))
            ],
        )

    direction, slopes = memory.apply(free(origins, kept, kept), precondition, out_ratio)
    direction = [jnp.where(jnp.isfinite(d), d, 0) for d in free(origins, kept, direction)]
    natural = max_abs(direction)

    descent = -slopes[old.memory.slot] * state.length * kept_unit
    shrink = descent / jnp.maximum(2 * descent + 4 * cast(rise, blocks.dtype), tiny)
    shrink = jnp.where(finite & (shrink > 0.1), jnp.minimum(shrink, 0.5), 0.1)
    radius = jnp.where(
        accepted,
        jnp.maximum(design.growth * state.length, design.radius_decay * state.radius),
        shrink * state.length,
    )
    longest = min(longest_step(part.param.dtype) for part in parts)
    radius = jnp.where(first, state.radius, jnp.clip(radius, tiny, longest))
    length = jnp.where(curved, jnp.clip(natural * state.length, tiny, radius), radius)
    length = jnp.where(natural > tiny, length, jnp.minimum(state.length, radius))
    steps = blocks.scatter([-length * (d * (1 / jnp.maximum(natural, tiny))) for d in direction])
    moves = [(origin - x) + step.astype(x.dtype) for origin, x, step in zip(origins, xs, steps)]
    return moves, AcceleratedState(
        origins=layout.join(origins),
        model=Model(kept, kept_unit, preconditioners, log_gain, memory),
        accepted_value=jnp.where(accepted, value, state.accepted_value),
        length=length,
        radius=radius,
        count=jnp.where(finite, optax.safe_increment(state.count), state.count),
        next_refresh=jnp.where(due, state.count + cast(wait, jnp.int32), state.next_refresh),
        rejections=jnp.where(accepted | first, 0, optax.safe_increment(state.rejections)),
    )
