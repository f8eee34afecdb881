"""One update: judge the last trial, let a model learn from it, and go to the next.

`_update` follows the first numbered list in docs/accelerated.md.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated import followers, held, rechecks
from rpropx._accelerated.arithmetic import masked, ratio
from rpropx._accelerated.blocks import Blocks
from rpropx._accelerated.judge import Record, Verdict, judge
from rpropx._accelerated.models import Models
from rpropx._accelerated.point import Point
from rpropx._accelerated.state import VERSION, AcceleratedState
from rpropx._accelerated.trial import Origin, Trial
from rpropx._core.leaves import Layout
from rpropx._core.precision import clip_to_finite, largest_finite
from rpropx._core.rule import STATIC, Part, Rule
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
        dtype = Blocks(sizes).dtype
        models = Models.start(layout, sizes, memory=self.memory, dense=self.dense)
        return AcceleratedState(
            origins=layout.join(map(jnp.zeros_like, sizes)),
            grads=layout.join(jnp.zeros_like(size, dtype) for size in sizes),
            drifts=layout.join(jnp.zeros_like(size, dtype) for size in sizes),
            decays=layout.join(jnp.zeros_like(size, dtype) for size in sizes),
            plans=layout.join(jnp.zeros_like(size, jnp.int8) for size in sizes),
            record=Record.start(),
            way=followers.Way.none(dtype),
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
        with jax.default_matmul_precision("highest"):
            return _update(layout, self.finds_units, parts, state, value)


class _Accepted(NamedTuple):
    """The fields of the state that describe the accepted point, in blocks."""

    origins: list[Array]
    grads: list[Array]
    drifts: list[Array]
    decays: list[Array]
    plans: list[Array]


def _update(
    layout: Layout, finds_units: bool, parts: list[Part], state: AcceleratedState, value: Any
) -> tuple[list[Array], AcceleratedState]:
    blocks, evaluations = Blocks(layout.parts), state.record.evaluations
    point, models = Point(blocks, parts), state.models.opened(layout, blocks)
    old = _Accepted(
        origins=blocks.gather(layout.split(state.origins)),
        grads=blocks.gather(layout.split(state.grads)),
        drifts=blocks.gather(layout.split(state.drifts)),
        decays=blocks.gather(layout.split(state.decays)),
        plans=blocks.gather(layout.split(state.plans), jnp.int8),
    )

    # 1. Judge the trial. Before the first finite one there is no point to go back to.
    trial, verdict = _judged(point, old, state.record, value, least_gain=models.least_gain)
    origins = optax.tree.where(trial.accepted | (evaluations == 0), point.params, old.origins)
    grads = optax.tree.where(trial.accepted, trial.grad, trial.old_grad)
    drifts = [
        jnp.where(
            verdict.measures_drift, new - last, jnp.where(verdict.record.drifting > 0, drift, 0)
        )
        for new, last, drift in zip(trial.grad, old.grads, old.drifts)
    ]

    # 2. Hold the coordinates that cannot move.
    stuck = list(map(held.is_stuck, old.plans, point.params, old.origins))
    at_bound = list(map(held.is_at_bound, point.boxes, origins, grads))
    origin = Origin(
        params=origins,
        # The step will be judged at the next call, after one more drift.
        grad=[_summable(g + drift) for g, drift in zip(grads, drifts)],
        free=[~a & ~b for a, b in zip(stuck, at_bound)],
        resolution=point.resolution(origins),
        room_below=point.room(origins, side=-1),
        room_above=point.room(origins, side=1),
        loss_size=verdict.loss_size,
    )

    # 3. Let a model learn from the trial, and propose a step.
    if finds_units:
        models = models.with_own_units(origin, is_first=trial.finite & (evaluations == 0))
    steps, models = models.step(trial, origin, evaluations)
    models = models.stored(layout, blocks, before=state.models)

    # 4. Go to the accepted point, and unless that is to be rechecked, take the step from there.
    way, scale, decays = _followers(point, old, state, trial)
    moves, plans, sure = [], [], held.sure_moves(point, origins)
    for i, (step, longest) in enumerate(zip(steps, point.longest_steps)):
        step = jnp.where(stuck[i], -jnp.sign(grads[i]) * sure[i], jnp.clip(step, -longest, longest))
        step = jnp.where(verdict.record.returns > 0, 0, step)
        way_back = (origins[i] - point.params[i]) * (1 / scale)
        moves.append(way_back + step + decays[i] * point.params[i])
        cut = point.boxes[i].cut(origins[i], step)
        plans.append(held.planned(cut, sure[i], stuck=stuck[i], at_bound=at_bound[i]))

    def in_own_dtypes(vector: list[Array]) -> list[Array]:
        return [x.astype(like.dtype) for x, like in zip(blocks.scatter(vector), layout.parts)]

    return in_own_dtypes(moves), state._replace(
        origins=layout.join(in_own_dtypes(origins)),
        grads=layout.join(blocks.scatter(grads)),
        drifts=layout.join(blocks.scatter(drifts)),
        decays=layout.join(blocks.scatter(decays)),
        plans=layout.join(blocks.scatter(plans)),
        record=verdict.record,
        way=way,
        limited=models.limited,
        dense=models.dense,
    )


def _judged(
    point: Point, old: _Accepted, record: Record, value: Any, *, least_gain: Any
) -> tuple[Trial, Verdict]:
    """`point`, as a trial from the accepted one."""
    grad, failed = _usable(point.grad)
    old_grad = [_summable(g + drift) for g, drift in zip(old.grads, old.drifts)]
    ways = [clip_to_finite(x - origin, x.dtype) for x, origin in zip(point.params, old.origins)]
    free = list(map(held.took_part, old.plans, point.params, old.origins))
    step = masked(free, ways)
    old_slope, slope = jnp.nan_to_num(dot(old_grad, step)), jnp.nan_to_num(dot(grad, step))
    resolutions = point.resolution(old.origins)
    verdict = judge(
        record,
        value,
        old_slope=old_slope,
        slope=slope,
        least_gain=least_gain,
        failed=failed,
        at_origin=all_of(jnp.abs(way) <= least for way, least in zip(ways, resolutions)),
        grad_change=ratio(max_abs(map(jnp.subtract, grad, old.grads)), max_abs(grad), 1),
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
        is_drifting=record.drifting > 0,
    ), verdict


def _followers(
    point: Point, old: _Accepted, state: AcceleratedState, trial: Trial
) -> tuple[followers.Way, Array, list[Array]]:
    """The way to `point`, and the scale and the weight decay that this update makes up for."""
    way, record = state.way.then(trial.old_slope), state.record
    twice = (record.returns >= rechecks.RETURNS - 1) & (record.evaluations > 0)
    scale = followers.scale(state.way, way, has_returned_twice=twice)
    decays = followers.decays(old.decays, point, old.origins, way, is_due=twice & (scale == 1))
    return way, scale, decays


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
