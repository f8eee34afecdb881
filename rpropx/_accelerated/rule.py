"""One update: judge the last trial, learn from it, and choose the next."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated.blocks import Blocks
from rpropx._accelerated.design import Design
from rpropx._accelerated.model import Mask, Model, Trial, masked
from rpropx._accelerated.state import AcceleratedState
from rpropx._core.leaves import Layout
from rpropx._core.loss import no_value_yet, read_value
from rpropx._core.precision import cast, widen
from rpropx._core.rule import STATIC, Part, Rule
from rpropx._core.sharding import compiler_sharded
from rpropx._core.step_size import longest_step
from rpropx._core.vectors import max_abs

_MAX_REJECTIONS = 20  # If so many ever shorter trials are worse, the loss itself has changed.
_LARGEST = 1e6  # in the model's units, where 1 is the largest entry that matters


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Accelerated(Rule):
    memory: int = dataclasses.field(metadata=STATIC)
    variant: Design | None = None  # Without one the constants are compiled in, and not passed.

    @property
    def design(self) -> Design:
        return self.variant or Design()

    def init(self, layout: Layout, sizes: list[Array]) -> AcceleratedState:
        length = max_abs(sizes)
        # Without parameters the model is one leaf: Optax's probe of `init` must be a tree prefix.
        model: Any = jnp.zeros(())
        if sizes:
            blocks = Blocks(sizes)
            relative = [x / length for x in blocks.gather(sizes)]
            model = Model.start(relative, blocks, self.memory, self.design)
        return AcceleratedState(
            origins=layout.join(map(jnp.zeros_like, sizes)),
            model=model,
            accepted_value=no_value_yet(),
            length=length,
            evaluations=jnp.zeros((), jnp.int32),
            next_refresh=cast(self.design.first_refresh, jnp.int32),
            rejections=jnp.zeros((), jnp.int32),
        )

    def layout(self, state: AcceleratedState) -> Layout:
        return Layout(state.origins)

    def step(
        self, layout: Layout, parts: list[Part], state: AcceleratedState, value: Any
    ) -> tuple[list[Array], AcceleratedState]:
        if not parts:
            return [], state
        step = compiler_sharded(
            functools.partial(_step, layout), (layout.split(state.origins), state)
        )
        with jax.default_matmul_precision("highest"):
            return step(self.design, parts, state, value)


def _step(
    layout: Layout, design: Design, parts: list[Part], state: AcceleratedState, value: Array
) -> tuple[list[Array], AcceleratedState]:
    origins = layout.split(state.origins)
    blocks, model = Blocks(origins), state.model
    design = cast(design, blocks.dtype)
    xs = [part.param.astype(origin.dtype) for part, origin in zip(parts, origins)]

    trial, value, rise = _judge(blocks, parts, xs, origins, state, value)
    free = _free(blocks, parts, origins, blocks.scatter(model.gradient))
    refresh = trial.finite & (state.evaluations >= state.next_refresh)
    model, curved = model.learned(trial, free, refresh, design)
    origins = optax.tree.where(trial.accepted | ~trial.has_origin, xs, origins)
    free = optax.tree.where(trial.accepted, trial.free, free)

    direction, slopes = model.direction(free, state.length, design)
    promised = -slopes[state.model.memory.slot] * state.length * model.grad_unit
    radius = _radius(trial, promised, rise, design)
    # Without upward curvature the model has no minimum, so the step goes as far as it is trusted.
    natural, tiny = max_abs(direction), float(jnp.finfo(blocks.dtype).tiny)
    length = jnp.where(curved, jnp.minimum(natural * state.length, radius), radius)
    length = jnp.where(natural > tiny, length, jnp.minimum(state.length, radius))
    length = jnp.clip(length, tiny, min(longest_step(part.param.dtype) for part in parts))
    steps = blocks.scatter([-length * (d * (1 / jnp.maximum(natural, tiny))) for d in direction])

    wait = design.wait_share * cast(state.evaluations, blocks.dtype)
    wait = cast(jnp.clip(wait, 1, design.longest_wait), jnp.int32)
    moves = [(origin - x) + step.astype(x.dtype) for origin, x, step in zip(origins, xs, steps)]
    return moves, AcceleratedState(
        origins=layout.join(origins),
        model=model,
        accepted_value=jnp.where(trial.accepted, value, state.accepted_value),
        length=length,
        evaluations=jnp.where(
            trial.finite, optax.safe_increment(state.evaluations), state.evaluations
        ),
        next_refresh=jnp.where(refresh, state.evaluations + wait, state.next_refresh),
        rejections=jnp.where(
            trial.accepted | ~trial.has_origin, 0, optax.safe_increment(state.rejections)
        ),
    )


def _judge(
    blocks: Blocks,
    parts: list[Part],
    xs: list[Array],
    origins: list[Array],
    state: AcceleratedState,
    value: Array,
) -> tuple[Trial, Array, Array]:
    """The trial, its loss, and how far that is above the accepted one."""
    tiny, grads = float(jnp.finfo(blocks.dtype).tiny), [part.grad for part in parts]
    free, grad = _free(blocks, parts, xs, grads), blocks.gather(grads)
    # One pass finds both the gradient's unit and any NaN. An infinite entry keeps only its sign.
    sizes = [jnp.where(jnp.isinf(g), 0, g) for g in masked(free, grad)]
    unit = max_abs(jnp.where(jnp.isnan(g), 1 / tiny, size) for g, size in zip(grad, sizes))

    # Within the loss's rounding the gradient is the better guide.
    rounding = (
        2 * float(jnp.finfo(value.dtype).eps) if jnp.issubdtype(value.dtype, jnp.floating) else 0
    )
    value, failed = read_value(value, state.accepted_value)
    half_rise = value / 2 - state.accepted_value / 2
    no_worse = half_rise <= rounding / 2 * jnp.abs(value)
    finite = ~failed & (unit < 1 / tiny)

    unit = jnp.where(finite, jnp.maximum(unit, tiny), state.model.grad_unit)
    grad = [jnp.where(jnp.isinf(g), jnp.sign(g), _bounded(g * (1 / unit))) for g in grad]
    step = blocks.gather([*map(jnp.subtract, xs, origins)])
    trial = Trial(
        step=[_bounded(d * (1 / state.length)) for d in step],
        length=state.length,
        grad=optax.tree.where(finite, grad, state.model.gradient),
        grad_unit=unit,
        free=free,
        finite=finite,
        has_origin=state.evaluations > 0,
        accepted=finite & (no_worse | (state.rejections >= _MAX_REJECTIONS)),
    )
    return trial, value, 2 * cast(half_rise, blocks.dtype)


def _radius(trial: Trial, promised: Array, rise: Array, design: Design) -> Array:
    """The longest next step. After a rejection it is the minimum of a parabola along the trial."""
    share = promised / jnp.where(
        trial.accepted, 1, 2 * (promised + rise) + jnp.finfo(rise.dtype).tiny
    )
    share = jnp.where(trial.finite & (share > 0.1), jnp.minimum(share, 0.5), 0.1)
    factor = jnp.where(trial.accepted, design.radius_growth, share)
    return jnp.where(trial.has_origin, factor, 1) * trial.length


def _free(blocks: Blocks, parts: list[Part], points: list[Array], grads: list[Array]) -> Mask:
    if all(part.box.is_open for part in parts):
        return None
    movable = [
        part.box.projected_gradient(x, g) == g
        for part, x, g in zip(parts, points, map(widen, grads))
    ]
    return [m > 0 for m in blocks.gather(movable)]


def _bounded(x: Array) -> Array:
    return jnp.clip(x, -_LARGEST, _LARGEST)
