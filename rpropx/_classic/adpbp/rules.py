"""Step 1 under "AdpBP" in docs/algorithms.md, in which the two rules differ: the verdict."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._classic.adpbp.runaway import without_runaways
from rpropx._classic.adpbp.state import AdpBPState, Memory, memories_of, with_memories, with_rates
from rpropx._classic.adpbp.step import Verdict, last_step, step, step_as_taken
from rpropx._classic.evidence import Suspicion, only_if, slope
from rpropx._classic.held import is_held, without_held_growth
from rpropx._core.doubt import is_doubted, no_doubt
from rpropx._core.flags import flag
from rpropx._core.leaves import Layout
from rpropx._core.loss import no_value_yet, read_value
from rpropx._core.precision import cast
from rpropx._core.rule import Part, Rule
from rpropx._core.step_size import Adaptation
from rpropx._core.xla import computed_once

# In `adpbp90b` a rejected step can be followed by a longer one from the same point, so on a rugged
# loss many in a row cross hills. This many contradictions are no evidence against the value yet.
_HILLS = 16


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _AdpBP(Rule):
    """What the two rules share: their state, and all that follows the verdict.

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
            lowest_value=no_value_yet(),
            undid_flag=flag(False),
            started_flag=flag(False),
            streak=jnp.zeros((), jnp.int32),
            doubt=no_doubt(),
            unchecked_calls=jnp.zeros((), jnp.int32),
            version=jnp.array(2, jnp.int32),
        )

    def layout(self, state: AdpBPState) -> Layout:
        return Layout(state.step_sizes)

    def _look_for_holds(
        self, layout: Layout, parts: list[Part], state: AdpBPState
    ) -> tuple[list[Memory], AdpBPState]:
        memories = memories_of(layout, state)
        rates, unchecked_calls = without_held_growth(
            [memory.rate for memory in memories],
            [functools.partial(_shrink_held, *pair) for pair in zip(parts, memories)],
            adaptation=self.adaptation,
            unchecked_calls=state.unchecked_calls,
            can_look=~state.undid,  # An undo is rounded.
        )
        return with_rates(memories, rates), state._replace(unchecked_calls=unchecked_calls)

    def _follow(
        self,
        verdict: Verdict,
        layout: Layout,
        parts: list[Part],
        memories: list[Memory],
        state: AdpBPState,
    ) -> tuple[list[Array], AdpBPState]:
        """The moves, and `state` with all that does not depend on the loss brought up to date."""
        step_part = functools.partial(step, adapt=self.adaptation, momentum=self.momentum)
        flags = computed_once(verdict)
        outcomes = [step_part(part, memory, flags) for part, memory in zip(parts, memories)]
        state = with_memories(layout, state, [outcome.memory for outcome in outcomes])
        return [outcome.move for outcome in outcomes], state._replace(
            undid_flag=flag(verdict.rejected | verdict.loss_failed), started_flag=flag(True)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AdpBP90a(_AdpBP):
    """Undo a step that raised the loss, and step on in the same update."""

    def step(
        self, layout: Layout, parts: list[Part], state: AdpBPState, value: Any
    ) -> tuple[list[Array], AdpBPState]:
        loss = read_value(value, state.prev_value)
        memories, state = self._look_for_holds(layout, parts, state)

        # 1. Reject the point if its loss is above that of the last call.
        follows_wait = state.undid & is_doubted(state.doubt)
        rose = (loss.value > state.prev_value) & ~follows_wait

        # A doubted value rejects no point at which the gradient contradicts it. The way back from
        # a spike is a fall whatever the value is, so only a new lowest one counts in its favour.
        contradicted = only_if(rose & ~loss.failed, lambda: _points_onwards(parts, memories))
        suspicion = Suspicion(streak=state.streak, doubt=state.doubt).reviewed(
            contradicted=contradicted, fell=loss.value < state.lowest_value, hills=0
        )
        rejected = rose & ~suspicion.excuses(contradicted)

        # A step on the rejected point's gradient can end in a spike, from which only a true value
        # leads back. So with a doubted one the rule waits after an undo, as `adpbp90b` does.
        verdict = Verdict(
            loss_failed=loss.failed,
            rejected=rejected,
            waits=rejected & is_doubted(suspicion.doubt),
            follows_undo=state.undid,
            follows_wait=follows_wait,
            has_origin=state.started,
        )
        state = state._replace(
            prev_value=loss.value,
            lowest_value=jnp.minimum(state.lowest_value, loss.value),
            **suspicion._asdict(),
        )
        return self._follow(verdict, layout, parts, memories, state)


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
        loss = read_value(value, state.prev_value)
        memories, state = self._look_for_holds(layout, parts, state)

        # 1. Reject the point if its loss is more than `tolerance` above the last accepted one,
        # unless an undo led to it.
        tolerance = cast(self.tolerance, loss.value.dtype)
        above = loss.value > state.prev_value + tolerance
        too_high = above & ~state.undid

        # A doubted value rejects no point at which the gradient contradicts it.
        def examine() -> tuple[Array, Array]:
            onwards = _points_onwards(parts, memories)
            return onwards, only_if(onwards, lambda: _has_steepened(parts, memories))

        contradicted, crossed_a_hill = only_if(
            too_high & ~loss.failed, examine, otherwise=(False, False)
        )
        suspicion = Suspicion(streak=state.streak, doubt=state.doubt).reviewed(
            contradicted=contradicted,
            # An undo returns to the same point, so only a changed loss is very different there.
            fell=loss.value < state.prev_value - jnp.where(state.undid, tolerance, 0),
            hills=_HILLS,
            interrupted=crossed_a_hill,
            rose_in_place=above & state.undid & ~loss.failed,
        )
        rejected = too_high & ~suspicion.excuses(contradicted)

        follows_rise = (loss.value > state.prev_value) | state.undid
        is_due = follows_rise & ~rejected & ~loss.failed
        memories = without_runaways(
            parts, memories, learning_rate=self.learning_rate, is_due=is_due
        )

        verdict = Verdict(
            loss_failed=loss.failed,
            rejected=rejected,
            waits=rejected,
            follows_undo=state.undid,
            follows_wait=state.undid,
            has_origin=state.started,
        )
        state = state._replace(
            prev_value=jnp.where(rejected & ~loss.failed, state.prev_value, loss.value),
            **suspicion._asdict(),
        )
        return self._follow(verdict, layout, parts, memories, state)


@jax.jit
def _shrink_held(part: Part, last: Memory, rate: Array, adapt: Adaptation) -> Array:
    move = last_step(part, last._replace(rate=rate))
    return adapt(rate, shrink=is_held(part, start=last.origin, move=move))


def _points_onwards(parts: list[Part], memories: list[Memory]) -> Array:
    """Whether the loss still falls at the end of the last step, by its gradient."""
    return slope((part.grad for part in parts), map(step_as_taken, parts, memories)) < 0


def _has_steepened(parts: list[Part], memories: list[Memory]) -> Array:
    """Whether it falls more steeply there than at the start, as it does behind a hill."""
    changes = (
        part.grad.astype(memory.prev_grad.dtype) - memory.prev_grad
        for part, memory in zip(parts, memories)
    )
    return slope(changes, map(step_as_taken, parts, memories)) < 0
