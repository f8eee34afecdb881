"""One update: judge the last trial, let a model learn from it, and go to the next.

`_update` follows the first numbered list in docs/accelerated.md.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated import held
from rpropx._accelerated.arithmetic import masked, ratio
from rpropx._accelerated.blocks import Blocks
from rpropx._accelerated.judge import Record, Verdict, judge
from rpropx._accelerated.models import Models
from rpropx._accelerated.state import VERSION, AcceleratedState
from rpropx._accelerated.trial import Origin, Trial
from rpropx._core.leaves import Layout
from rpropx._core.precision import clip_to_finite, largest_finite, resolution
from rpropx._core.rule import STATIC, Part, Rule
from rpropx._core.sharding import compiler_sharded
from rpropx._core.step_size import longest_step
from rpropx._core.vectors import all_of, dot, max_abs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Accelerated(Rule):
    """The rule of `accelerated_rprop`.

    Attributes:
        memory: The user's `memory`.
        dense: The user's `dense`.
        finds_units: Whether the user gave no `learning_rate`, so that it is only a fallback.
    """

    memory: int | None = dataclasses.field(metadata=STATIC)
    dense: bool | None = dataclasses.field(metadata=STATIC)
    finds_units: bool = dataclasses.field(metadata=STATIC)

    uses_value = True

    def init(self, layout: Layout, sizes: list[Array]) -> AcceleratedState:
        # Without parameters these are single leaves: Optax's probe of `init` must be a tree prefix.
        grads: Any = jnp.zeros(())
        models = Models(limited=jnp.zeros(()), dense=jnp.zeros(()))
        if sizes:
            blocks = Blocks(sizes)
            sizes_in_blocks = blocks.gather(sizes)
            grads = optax.tree.zeros_like(sizes_in_blocks)
            models = Models.start(sizes_in_blocks, blocks, memory=self.memory, dense=self.dense)
        return AcceleratedState(
            origins=layout.join(map(jnp.zeros_like, sizes)),
            grads=grads,
            drifts=optax.tree.zeros_like(grads),
            plans=optax.tree.zeros_like(grads, jnp.int8),
            record=Record.start(),
            limited=models.limited,
            dense=models.dense,
            version=jnp.full((), VERSION, jnp.int32),
        )

    def layout(self, state: AcceleratedState) -> Layout:
        return Layout(state.origins)

    def step(
        self, layout: Layout, parts: list[Part], state: AcceleratedState, value: Any
    ) -> tuple[list[Array], AcceleratedState]:
        if not parts:
            return [], state
        update = functools.partial(_update, layout, self.finds_units)
        with jax.default_matmul_precision("highest"):
            return compiler_sharded(update, (layout.parts, state))(parts, state, value)


def _update(
    layout: Layout, finds_units: bool, parts: list[Part], state: AcceleratedState, value: Any
) -> tuple[list[Array], AcceleratedState]:
    old_origins = layout.split(state.origins)
    blocks, evaluations = Blocks(old_origins), state.record.evaluations
    xs = [part.param.astype(origin.dtype) for part, origin in zip(parts, old_origins)]

    # 1. Judge the trial. Before the first finite one there is no point to go back to.
    trial, verdict = _judged(blocks, parts, xs, old_origins, state, value)
    origins = optax.tree.where(trial.accepted | (evaluations == 0), xs, old_origins)
    grads = optax.tree.where(trial.accepted, trial.grad, trial.old_grad)
    drifts = [
        jnp.where(
            verdict.measures_drift, new - old, jnp.where(verdict.record.drifting > 0, drift, 0)
        )
        for new, old, drift in zip(trial.grad, state.grads, state.drifts)
    ]

    # 2. Hold the coordinates that cannot move.
    part_grads = blocks.scatter(grads)
    stuck = list(map(held.is_stuck, blocks.scatter(state.plans), xs, old_origins))
    at_bound = list(map(held.is_at_bound, [part.box for part in parts], origins, part_grads))
    origin = Origin(
        params=blocks.gather(origins),
        # The step will be judged at the next call, after one more drift.
        grad=[_summable(g + drift) for g, drift in zip(grads, drifts)],
        free=blocks.gather([~a & ~b for a, b in zip(stuck, at_bound)], bool),
        resolution=blocks.gather(list(map(_resolution, parts, origins))),
        room_below=_room(blocks, parts, origins, side=-1),
        room_above=_room(blocks, parts, origins, side=1),
        loss_size=verdict.loss_size,
    )

    # 3. Let a model learn from the trial, and propose a step.
    models = Models(limited=state.limited, dense=state.dense)
    if finds_units:
        models = models.with_own_units(origin, is_first=trial.finite & (evaluations == 0))
    steps, models = models.step(trial, origin, evaluations)

    # 4. Go to the accepted point, and unless that is to be rechecked, take the step from there.
    moves, plans = [], []
    for i, step in enumerate(blocks.scatter(steps)):
        part, x, longest = parts[i], xs[i], longest_step(parts[i].param.dtype)
        sure = held.sure_move(part, origins[i])
        push = -jnp.sign(part_grads[i]).astype(x.dtype) * sure
        step = jnp.where(stuck[i], push, jnp.clip(step.astype(x.dtype), -longest, longest))
        step = jnp.where(verdict.record.returns > 0, 0, step)
        moves.append((origins[i] - x) + step)
        cut = part.box.cut(origins[i], step)
        plans.append(held.planned(cut, sure, stuck=stuck[i], at_bound=at_bound[i]))
    return moves, state._replace(
        origins=layout.join(origins),
        grads=grads,
        drifts=drifts,
        plans=blocks.gather(plans, jnp.int8),
        record=verdict.record,
        limited=models.limited,
        dense=models.dense,
    )


def _judged(
    blocks: Blocks,
    parts: list[Part],
    xs: list[Array],
    origins: list[Array],
    state: AcceleratedState,
    value: Any,
) -> tuple[Trial, Verdict]:
    """The current point `xs`, as a trial from `origins`."""
    grad, failed = _usable(blocks.gather([part.grad for part in parts]))
    old_grad = [_summable(g + drift) for g, drift in zip(state.grads, state.drifts)]
    ends, starts = blocks.gather(xs), blocks.gather(origins)
    free = list(map(held.took_part, state.plans, ends, starts))
    step = masked(
        free, [clip_to_finite(end - start, end.dtype) for end, start in zip(ends, starts)]
    )
    old_slope, slope = jnp.nan_to_num(dot(old_grad, step)), jnp.nan_to_num(dot(grad, step))
    at_origin = all_of(
        jnp.abs(x - origin) <= _resolution(part, origin)
        for part, x, origin in zip(parts, xs, origins)
    )
    verdict = judge(
        state.record,
        value,
        old_slope=old_slope,
        slope=slope,
        least_gain=0 if state.dense is None else state.dense.least_gain,
        failed=failed,
        at_origin=at_origin,
        grad_change=ratio(max_abs(map(jnp.subtract, grad, state.grads)), max_abs(grad), 1),
    )
    return Trial(
        step=step,
        free=free,
        old_grad=old_grad,
        grad=optax.tree.where(verdict.finite, grad, old_grad),
        old_slope=old_slope,
        slope=slope,
        rise=verdict.rise,
        is_step=verdict.is_step,
        finite=verdict.finite,
        accepted=verdict.accepted,
        comparable=verdict.comparable,
        loss_changed=verdict.loss_changed,
        is_drifting=state.record.drifting > 0,
    ), verdict


def _usable(grad: list[Array]) -> tuple[list[Array], Array]:
    """`grad` with finite differences, and whether it holds a NaN.

    An infinite entry keeps its sign, and becomes as large as the largest finite one.
    """
    # One pass finds both. It turns NaN into inf, because a maximum may drop a NaN.
    largest = max_abs(jnp.where(jnp.isnan(g), jnp.inf, jnp.where(jnp.isinf(g), 0, g)) for g in grad)
    limit = _summable(jnp.where(largest > 0, largest, 1))
    return [jnp.clip(g, -limit, limit) for g in grad], jnp.isinf(largest)


def _summable(x: Array) -> Array:
    """`x`, small enough that the sum or difference of two such numbers is finite."""
    limit = largest_finite(x.dtype) / 2
    return jnp.clip(x, -limit, limit)


def _resolution(part: Part, origin: Array) -> Array:
    return resolution(origin.astype(part.param.dtype))


def _room(blocks: Blocks, parts: list[Part], origins: list[Array], side: int) -> list[Array] | None:
    """The longest moves that the bounds allow, downwards or upwards."""
    if all(part.box.is_open for part in parts):
        return None
    return blocks.gather(
        [
            part.box.cut(origin, jnp.full_like(origin, side * longest_step(part.param.dtype)))
            for part, origin in zip(parts, origins)
        ]
    )
