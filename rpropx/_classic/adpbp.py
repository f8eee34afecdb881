"""Silva and Almeida's adaptive backpropagation: momentum descent with one rate per coordinate.

`AdpBP90a` with `_step_90a`, and `AdpBP90b` with `_step_90b`, follow the numbered list under "AdpBP"
in docs/algorithms.md.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._classic.evidence import Suspicion, held_in_place, slope
from rpropx._core.doubt import is_doubted, no_doubt
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.loss import Loss, no_value_yet, read_value
from rpropx._core.precision import cast, clip_to_finite, widen
from rpropx._core.recovery import Recovery, input_failed
from rpropx._core.rule import Part, Rule
from rpropx._core.step_size import Adaptation, compare_signs, longest_step
from rpropx._core.vectors import max_abs
from rpropx._core.xla import after, computed_once

# A rejected step can be followed by a longer one, so on a rugged loss many in a row cross hills.
# This many contradictions are no evidence against the value yet.
_HILLS = 16
# A rate has run away if it has grown by this factor, which takes at least 76 steps by default,
_RUNAWAY_GROWTH = 1e6
# and if its step would be this many times as long as the largest parameter.
_RUNAWAY_STEP = 100


class AdpBPState(NamedTuple):
    """State of `adpbp90a` and `adpbp90b`.

    Attributes:
        step_sizes: The rate η of each coordinate.
        prev_grads: The last gradient, with 0 where it was not finite or pushed against a bound.
        velocities: The momentum term v.
        origins: The point from which the last step was taken. A rejected step can be so long that
            subtracting it again would lose the parameter to rounding.
        prev_value: The last loss in `adpbp90a`, the last accepted loss in `adpbp90b`.
        undid: Whether the last update took the step before it back.
        started: Whether `origins` holds a point yet.
        streak: The contradictions that `adpbp90b` has put down to hills since the loss last fell.
        doubt: Its evidence that `value` is not the loss of the gradient.
        version: The number of this layout, for `rpropx.upgrade`.
    """

    step_sizes: PyTree
    prev_grads: PyTree
    velocities: PyTree
    origins: PyTree
    prev_value: Array
    undid: Array
    started: Array
    streak: Array
    doubt: Array
    version: Array


class _Verdict(NamedTuple):
    """What is decided about the current point, for all coordinates at once.

    Attributes:
        loss_failed: Whether its loss is NaN or +inf.
        rejected: Whether its loss rose, so that the step to it is undone.
        follows_undo: Whether the update that led to it contained an undo.
        has_origin: Whether there is a point to go back to. On the first call there is none.
    """

    loss_failed: Array
    rejected: Array
    follows_undo: Array
    has_origin: Array


class _Rise(NamedTuple):
    """What the coordinates say about a rise of the loss. Without a rise, all of it is false.

    Attributes:
        onwards: Whether the gradient at the end of the step still points onwards.
        steeper: Whether it does so more steeply than at the start, as it does behind a hill.
        runaways: For each part, where the rate has run away.
    """

    onwards: Array
    steeper: Array
    runaways: list[Array]


class _Memory(NamedTuple):
    """One part's share of the state."""

    rate: Array
    prev_grad: Array
    velocity: Array
    origin: Array


def _memories(layout: Layout, state: AdpBPState) -> list[_Memory]:
    return layout.split_fields(
        _Memory(
            rate=state.step_sizes,
            prev_grad=state.prev_grads,
            velocity=state.velocities,
            origin=state.origins,
        )
    )


class _Outcome(NamedTuple):
    move: Array
    memory: _Memory


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _AdpBP(Rule):
    """What the two rules share: their state, and the loop over the parts.

    Attributes:
        adaptation: The sign rule's factors.
        momentum: The weight of the old velocity.
    """

    adaptation: Adaptation
    momentum: Any

    def init(self, layout: Layout, sizes: list[Array]) -> AdpBPState:
        return AdpBPState(
            step_sizes=layout.join(sizes),
            prev_grads=layout.join(map(jnp.zeros_like, sizes)),
            velocities=layout.join(map(jnp.zeros_like, sizes)),
            origins=layout.join(map(jnp.zeros_like, sizes)),
            prev_value=no_value_yet(),
            undid=jnp.zeros((), bool),
            started=jnp.zeros((), bool),
            streak=jnp.zeros((), jnp.int32),
            doubt=no_doubt(),
            version=jnp.array(2, jnp.int32),
        )

    def layout(self, state: AdpBPState) -> Layout:
        return Layout(state.step_sizes)

    def _step_each_part(
        self,
        steps: Sequence[Callable[..., _Outcome]],
        layout: Layout,
        parts: list[Part],
        state: AdpBPState,
        *,
        loss_failed: Array,
        rejected: Array,
        value_to_remember: Array,
    ) -> tuple[list[Array], AdpBPState]:
        verdict = computed_once(
            _Verdict(loss_failed, rejected, follows_undo=state.undid, has_origin=state.started)
        )
        memories = _memories(layout, state)
        # A call that follows an undo shows no hold, because the undo was rounded.
        holds = held_in_place(
            parts,
            starts=[memory.origin for memory in memories],
            moves=lambda: list(map(_last_step, parts, memories)),
            known=~state.undid,
        )
        outcomes = [
            step(part, memory, held, verdict, adapt=self.adaptation, momentum=self.momentum)
            for step, part, memory, held in zip(steps, parts, memories, holds)
        ]
        return [outcome.move for outcome in outcomes], state._replace(
            step_sizes=layout.join(outcome.memory.rate for outcome in outcomes),
            prev_grads=layout.join(outcome.memory.prev_grad for outcome in outcomes),
            velocities=layout.join(outcome.memory.velocity for outcome in outcomes),
            origins=layout.join(outcome.memory.origin for outcome in outcomes),
            prev_value=value_to_remember,
            undid=rejected | loss_failed,
            started=jnp.ones_like(state.started),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AdpBP90a(_AdpBP):
    """Undo a step that raised the loss, and step on in the same update."""

    def step(
        self, layout: Layout, parts: list[Part], state: AdpBPState, value: Any
    ) -> tuple[list[Array], AdpBPState]:
        # 1. Reject the point if its loss is above that of the last call.
        loss = read_value(value, state.prev_value)
        return self._step_each_part(
            [_step_90a] * len(parts),
            layout,
            parts,
            state,
            loss_failed=loss.failed,
            rejected=loss.value > state.prev_value,
            value_to_remember=loss.value,
        )


@jax.jit
def _step_90a(
    part: Part, last: _Memory, held: Array, verdict: _Verdict, *, adapt: Adaptation, momentum: Any
) -> _Outcome:
    x, grad = cast((part.param, part.grad), last.rate.dtype)
    failed = input_failed(grad, verdict.loss_failed, needs_finite_grad=True)

    # 2. Choose the origin. The last update aimed at one step from the last origin.
    aim = last.origin + _last_step(part, last)
    origin = _origin(x, last, verdict, failed=failed, held=held, aim=aim)
    recovery = Recovery(failed=failed, moved=_moved(x, last, verdict, origin=origin))

    # 3. Adapt the rate.
    projected_grad = jnp.where(held, 0, part.box.projected_gradient(x, grad))
    rate = _adapted_rate(adapt, projected_grad, last, recovery)

    # 4. Update the velocity. It overwrites the old one, which `origin` has to read first.
    velocity = _accelerate(part, grad, last, origin=origin, momentum=momentum)
    velocity = recovery.zero_where_failed(after(velocity, origin))

    # 5. Go to the origin, and step from there.
    step = _descend(part, origin=origin, rate=rate, velocity=velocity)
    prev_grad = _gradient_to_remember(projected_grad, recovery, rate=rate)
    return _Outcome(move=(origin - x) + step, memory=_Memory(rate, prev_grad, velocity, origin))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AdpBP90b(_AdpBP):
    """Undo a step that raised the loss, and wait for the gradient at the point before it.

    Attributes:
        tolerance: The rise of the loss that is still accepted.
    """

    tolerance: Any

    def step(
        self, layout: Layout, parts: list[Part], state: AdpBPState, value: Any
    ) -> tuple[list[Array], AdpBPState]:
        # 1. Reject the point if its loss is more than `tolerance` above the last accepted one,
        # unless an undo led to it.
        loss = read_value(value, state.prev_value)
        tolerance = cast(self.tolerance, loss.value.dtype)
        above = loss.value > state.prev_value + tolerance
        too_high = above & ~state.undid

        # A doubted value rejects no point at which the gradient contradicts it.
        rise = self._examine_rise(loss, layout, parts, state)
        contradicted = too_high & rise.onwards & ~loss.failed
        # An undo returns to the same point, so only a changed loss is very different there.
        fell = loss.value < state.prev_value - jnp.where(state.undid, tolerance, 0)
        suspicion = Suspicion(streak=state.streak, doubt=state.doubt).reviewed(
            contradicted=contradicted,
            fell=fell,
            hills=_HILLS,
            interrupted=contradicted & rise.steeper,
            rose_in_place=above & state.undid & ~loss.failed,
        )
        rejected = too_high & ~(contradicted & is_doubted(suspicion.doubt))

        steps = [
            functools.partial(_step_90b, runaway=runaway, rate_limit=self._rate_limit())
            for runaway in rise.runaways
        ]
        return self._step_each_part(
            steps,
            layout,
            parts,
            state._replace(**suspicion._asdict()),
            loss_failed=loss.failed,
            rejected=rejected,
            value_to_remember=jnp.where(rejected & ~loss.failed, state.prev_value, loss.value),
        )

    def _examine_rise(
        self, loss: Loss, layout: Layout, parts: list[Part], state: AdpBPState
    ) -> _Rise:
        """Read every coordinate, but only if the loss rose, or if its last rise was just undone."""
        memories = _memories(layout, state)
        rates = [memory.rate for memory in memories]

        def examine() -> _Rise:
            steps = list(map(_step_as_taken, parts, memories))
            at_start = slope((memory.prev_grad for memory in memories), steps)
            at_end = slope((part.grad for part in parts), steps)

            # While a gradient fades without a flip, its rate grows without limit. A rise that
            # `tolerance` lets pass can then bring the gradient back, many powers of ten larger.
            longest = _RUNAWAY_STEP * max_abs(memory.origin for memory in memories)
            runaways = [
                (rate > cast(self._rate_limit(), rate.dtype))
                & (rate * cast(jnp.abs(part.grad), rate.dtype) > cast(longest, rate.dtype))
                for part, rate in zip(parts, rates)
            ]
            return _Rise(onwards=at_end < 0, steeper=at_end < at_start, runaways=runaways)

        def no_rise() -> _Rise:
            no = jnp.zeros((), bool)
            nowhere = [jnp.zeros_like(rate, bool) for rate in rates]
            return _Rise(onwards=no, steeper=no, runaways=nowhere)

        return lax.cond((loss.value > state.prev_value) | state.undid, examine, no_rise)

    def _rate_limit(self) -> Array:
        """No rate up to this one counts as having run away."""
        return _RUNAWAY_GROWTH * max_abs(cast(jax.tree.leaves(self.learning_rate), float))


@jax.jit
def _step_90b(
    part: Part,
    last: _Memory,
    held: Array,
    verdict: _Verdict,
    *,
    adapt: Adaptation,
    momentum: Any,
    runaway: Array,
    rate_limit: Array,
) -> _Outcome:
    x, grad = cast((part.param, part.grad), last.rate.dtype)
    failed = input_failed(grad, verdict.loss_failed, needs_finite_grad=True)

    # 2. Choose the origin. An undo aims at the last origin itself, because no step follows it.
    origin = _origin(x, last, verdict, failed=failed, held=held, aim=last.origin)
    recovery = Recovery(failed=failed, moved=_moved(x, last, verdict, origin=origin))

    # 3. Adapt the rate, and cut it back if it has run away.
    projected_grad = jnp.where(held, 0, part.box.projected_gradient(x, grad))
    rate = _adapted_rate(adapt, projected_grad, last, recovery)
    rate = jnp.where(runaway & ~verdict.rejected & ~failed, cast(rate_limit, rate.dtype), rate)

    # 4. Update the velocity, but not with the gradient of a rejected point.
    velocity = _accelerate(part, grad, last, origin=origin, momentum=momentum)
    velocity = jnp.where(verdict.rejected, last.velocity, velocity)
    velocity = recovery.zero_where_failed(after(velocity, origin))

    # 5. Go to the origin, and step from there unless the point was rejected.
    step = _descend(part, origin=origin, rate=rate, velocity=velocity)
    step = jnp.where(verdict.rejected, 0, step)
    prev_grad = _gradient_to_remember(projected_grad, recovery, rate=rate)
    return _Outcome(move=(origin - x) + step, memory=_Memory(rate, prev_grad, velocity, origin))


def _origin(
    x: Array, last: _Memory, verdict: _Verdict, *, failed: Array, held: Array, aim: Array
) -> Array:
    """The point to step from: the last origin after a bad step, and otherwise the current point.

    An undo is rounded when it is added to a far-away point. After one, the current point is
    therefore taken to be the `aim` of that update, and not `x`, where it landed.
    """
    # A held parameter is at its last origin anyway, but XLA has to read that before overwriting it.
    go_back = (verdict.rejected | failed | held) & verdict.has_origin
    return jnp.where(go_back, last.origin, jnp.where(verdict.follows_undo, aim, x))


def _moved(x: Array, last: _Memory, verdict: _Verdict, *, origin: Array) -> Array:
    """Where the last update made a move that a failure takes back, to `origin`."""
    # A failure leaves a remembered gradient of 0. So does a coordinate that coasts on its velocity,
    # but that one has left its origin.
    coasted = (x != origin) & ~verdict.follows_undo
    return (last.prev_grad != 0) | coasted


def _adapted_rate(adapt: Adaptation, grad: Array, last: _Memory, recovery: Recovery) -> Array:
    """η after the sign rule. Where the input failed, it shrinks only together with an undo."""
    signs = compare_signs(grad, last.prev_grad)
    grow = signs.agree & ~recovery.failed
    return adapt(last.rate, grow=grow, shrink=recovery.shrink(otherwise=signs.flip))


def _accelerate(part: Part, grad: Array, last: _Memory, *, origin: Array, momentum: Any) -> Array:
    """v ← g + momentum·v, with 0 where that would push `origin` against a face."""
    dtype = last.velocity.dtype
    velocity = clip_to_finite(grad + cast(momentum, dtype) * last.velocity, dtype)
    return part.box.projected_gradient(origin, velocity)


def _descend(part: Part, *, origin: Array, rate: Array, velocity: Array) -> Array:
    """d = −η·v from `origin`, too short to overflow, and cut by the bounds."""
    longest = longest_step(part.param.dtype)
    return part.box.cut(origin, jnp.clip(-rate * velocity, -longest, longest))


@jax.jit
def _last_step(part: Part, last: _Memory) -> Array:
    return _descend(part, origin=last.origin, rate=last.rate, velocity=last.velocity)


@jax.jit
def _step_as_taken(part: Part, last: _Memory) -> Array:
    """As much of the last step as the caller let stand, and none of the caller's own moves."""
    step = _last_step(part, last)
    return jnp.clip(widen(part.param) - last.origin, jnp.minimum(step, 0), jnp.maximum(step, 0))


def _gradient_to_remember(grad: Array, recovery: Recovery, *, rate: Array) -> Array:
    # It overwrites the old gradient, which `rate` has to read first.
    return after(recovery.zero_where_failed(grad), rate)
