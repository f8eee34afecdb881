"""iRprop+ with full backtracking: a step that raises the loss is undone in every coordinate.

`_judge` and `_step` follow the numbered list under `irprop_plus_full` in docs/algorithms.md.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._classic.evidence import Suspicion, only_if, slope, was_displaced
from rpropx._classic.held import is_held, without_held_growth
from rpropx._core.doubt import no_doubt
from rpropx._core.flags import flag
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.loss import Loss, no_value_yet, read_value
from rpropx._core.packing import (
    RESTED,
    STEPPED,
    Step,
    grad_signs_of,
    pack,
    step_sizes_of,
    unpack,
    width_mark,
)
from rpropx._core.precision import widen
from rpropx._core.recovery import Recovery, input_failed
from rpropx._core.rule import Part, Rule
from rpropx._core.step_size import Adaptation, automatic_floor
from rpropx._core.vectors import all_of
from rpropx._core.xla import after, computed_once

# A step of up to this many automatic floors counts as the shortest possible. The floor follows the
# parameter, which has moved since the step size was set.
_FLOOR_MARGIN = 2
# A rejection shortens the step only in the coordinates that flipped, so the first few retries can
# still cross hills. This many contradictions in a row are no evidence against the value yet.
_HILLS = 5
# A parameter that is pushed back by more than this share of its move, as by weight decay, is not
# held. Its step size has to grow, until it makes up for the push.
_MOST_PUSH_BACK = 1 / 16


class FullBacktrackingState(NamedTuple):
    """State of `irprop_plus_full`. It also has the properties `step_sizes` and `prev_grad_signs`.

    Attributes:
        packed: One float per coordinate with its step size and its gradient's sign at the last
            accepted point.
        offsets: The current point minus the last accepted one.
        undos: The part of the last update that took a step back. Holding it lets XLA overwrite
            `offsets` in place.
        prev_params: The parameters of the last call, which show whether the caller has moved them.
        accepted_value: The loss at the last accepted point.
        undid_flag: Whether the last update took the step before it back. `undid` is a boolean.
        saw_params_flag: Whether the last call had `params`, so that `prev_params` holds them.
        streak: The contradictions in a row that have been put down to hills.
        doubt: The evidence that `value` is not the loss of the gradient.
        unchecked_calls: The calls that no look for held parameters has covered yet.
        width: The `width_mark` of `packed`.
        version: The number of this layout, for `rpropx.upgrade`.
    """

    packed: PyTree
    offsets: PyTree
    undos: PyTree
    prev_params: PyTree
    accepted_value: Array
    undid_flag: Array
    saw_params_flag: Array
    streak: Array
    doubt: Array
    unchecked_calls: Array
    width: Array
    version: Array

    @property
    def step_sizes(self) -> PyTree:
        return step_sizes_of(self.packed)

    @property
    def prev_grad_signs(self) -> PyTree:
        return grad_signs_of(self.packed)

    @property
    def undid(self) -> Array:
        return self.undid_flag != 0

    @property
    def saw_params(self) -> Array:
        return self.saw_params_flag != 0


class _Verdict(NamedTuple):
    """What is decided about the current point, for all coordinates at once.

    Attributes:
        loss_failed: Whether its loss is NaN or +inf.
        rejected: Whether it is worse than the last accepted point.
        would_repeat: Whether the step after the rejection would lead to it again.
    """

    loss_failed: Array
    rejected: Array
    would_repeat: Array


class _Rise(NamedTuple):
    """What the coordinates say about a rise of the loss. Without a rise, all of it is false.

    Attributes:
        displaced: Whether the caller moved the parameters, so that the step is not to blame.
        contradicted: Whether the gradient still points onwards.
        shortest: Whether the step was the shortest possible, so that the loss itself has changed.
        would_repeat: Whether the step after a rejection would lead to the same point again.
    """

    displaced: Array
    contradicted: Array
    shortest: Array
    would_repeat: Array


class _Memory(NamedTuple):
    """One part's share of the state. Its `offset` is the step that is being judged."""

    packed: Array
    offset: Array
    undo: Array
    prev_param: Array

    @property
    def move(self) -> Array:
        return self.undo + self.offset


class _Outcome(NamedTuple):
    """One part's move is its `undo`, back to the accepted point, and then its `step` from there."""

    undo: Array
    step: Array
    packed: Array
    prev_param: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FullBacktracking(Rule):
    """The rule of `irprop_plus_full`.

    Attributes:
        adaptation: The sign rule's factors and limits.
        grad_threshold: Smaller partial derivatives count as 0. `None` skips the comparison.
    """

    adaptation: Adaptation
    grad_threshold: Any

    needs_params = False

    def init(self, layout: Layout, sizes: list[Array]) -> FullBacktrackingState:
        return FullBacktrackingState(
            packed=layout.join(pack(Step.at_rest(size)) for size in sizes),
            offsets=layout.join(map(jnp.zeros_like, sizes)),
            undos=layout.join(map(jnp.zeros_like, sizes)),
            prev_params=layout.join(map(jnp.zeros_like, sizes)),
            accepted_value=no_value_yet(),
            undid_flag=flag(False),
            saw_params_flag=flag(False),
            streak=jnp.zeros((), jnp.int32),
            doubt=no_doubt(),
            unchecked_calls=jnp.zeros((), jnp.int32),
            width=width_mark(sizes),
            version=jnp.array(2, jnp.int32),
        )

    def layout(self, state: FullBacktrackingState) -> Layout:
        return Layout(state.packed)

    def step(
        self, layout: Layout, parts: list[Part], state: FullBacktrackingState, value: Any
    ) -> tuple[list[Array], FullBacktrackingState]:
        loss = read_value(value, state.accepted_value)
        memories = layout.split_fields(
            _Memory(
                packed=state.packed,
                offset=state.offsets,
                undo=state.undos,
                prev_param=state.prev_params,
            )
        )
        sees_params = all(part.param is not None for part in parts)
        if sees_params:
            memories, state = self._look_for_holds(state, parts, memories)
        verdict, state = self._judge(loss, state, parts, memories)

        flags = computed_once(verdict)
        step = functools.partial(_step, adapt=self.adaptation, grad_threshold=self.grad_threshold)
        outcomes = [step(part, memory, flags) for part, memory in zip(parts, memories)]

        # A failed loss is remembered as the largest number, so the point after it is accepted.
        keep_value = verdict.rejected & ~loss.failed
        # A move overwrites the parameters, which have to be remembered first.
        moves = [after(outcome.undo + outcome.step, outcome.prev_param) for outcome in outcomes]
        return moves, state._replace(
            packed=layout.join(outcome.packed for outcome in outcomes),
            offsets=layout.join(outcome.step for outcome in outcomes),
            undos=layout.join(outcome.undo for outcome in outcomes),
            prev_params=layout.join(outcome.prev_param for outcome in outcomes),
            accepted_value=jnp.where(keep_value, state.accepted_value, loss.value),
            undid_flag=flag(verdict.rejected | loss.failed),
            saw_params_flag=flag(sees_params),
        )

    def _look_for_holds(
        self, state: FullBacktrackingState, parts: list[Part], memories: list[_Memory]
    ) -> tuple[list[_Memory], FullBacktrackingState]:
        packed_steps, unchecked_calls = without_held_growth(
            [memory.packed for memory in memories],
            [functools.partial(_shrink_held, *pair) for pair in zip(parts, memories)],
            adaptation=self.adaptation,
            unchecked_calls=state.unchecked_calls,
            can_look=state.saw_params,
        )
        memories = [memory._replace(packed=new) for memory, new in zip(memories, packed_steps)]
        return memories, state._replace(unchecked_calls=unchecked_calls)

    def _judge(
        self, loss: Loss, state: FullBacktrackingState, parts: list[Part], memories: list[_Memory]
    ) -> tuple[_Verdict, FullBacktrackingState]:
        """The verdict, and `state` with the evidence against the value brought up to date."""
        # 1. Reject the point if its loss is above the accepted one. A tie is accepted.
        worse, fell = loss.value > state.accepted_value, loss.value < state.accepted_value
        rose = worse & ~loss.failed

        # 2. Guard against stalls. The guards read every coordinate, so they run only after a rise.
        no_rise = _Rise._make(False for _ in _Rise._fields)
        rise = only_if(rose, lambda: self._examine(parts, memories, state.saw_params), no_rise)
        suspicion = Suspicion(streak=state.streak, doubt=state.doubt).reviewed(
            contradicted=rise.contradicted,
            fell=fell,
            hills=_HILLS,
            interrupted=rose & ~rise.contradicted,
            changed=rise.shortest & rise.contradicted,
        )
        excused = rise.displaced | rise.shortest | suspicion.excuses(rise.contradicted)
        verdict = _Verdict(
            loss_failed=loss.failed,
            rejected=worse & ~excused,
            would_repeat=rise.would_repeat & ~excused,
        )
        return verdict, state._replace(**suspicion._asdict())

    def _examine(self, parts: list[Part], memories: list[_Memory], saw_params: Array) -> _Rise:
        offsets = [memory.offset for memory in memories]
        end_slope = slope((part.significant_grad(self.grad_threshold) for part in parts), offsets)
        repeats = functools.partial(
            _would_repeat, adapt=self.adaptation, grad_threshold=self.grad_threshold
        )
        shortest = all_of(map(_is_shortest, parts, offsets))
        return _Rise(
            displaced=saw_params & ~all_of(map(_has_arrived, parts, memories)),
            contradicted=end_slope < 0,
            shortest=only_if(shortest, lambda: ~all_of(offset == 0 for offset in offsets)),
            # A step is repeated only if no partial derivative points back.
            would_repeat=only_if(~(end_slope > 0), lambda: all_of(map(repeats, parts, memories))),
        )


@jax.jit
def _step(
    part: Part,
    memory: _Memory,
    verdict: _Verdict,
    *,
    adapt: Adaptation,
    grad_threshold: Any,
) -> _Outcome:
    accepted = unpack(memory.packed)
    grad = part.significant_grad(grad_threshold)
    recovery = Recovery(failed=input_failed(grad, verdict.loss_failed), moved=memory.offset != 0)
    grad = recovery.zero_where_failed(grad)

    # 3. Adapt the step size, against the sign at the accepted point. A rejected point grows none.
    signs = accepted.compared_with(grad)
    can_move = part.box.projected_gradient(part.param, grad) != 0
    size = adapt(
        accepted.size,
        grow=signs.agree & ~verdict.rejected & can_move,
        shrink=signs.flip | verdict.would_repeat | recovery.undo,
        param=part.param,
    )

    # 4. At an accepted point, remember the new sign. At a rejected one, keep the old, and go back.
    keep_sign = verdict.rejected & ~recovery.failed
    downward = jnp.where(keep_sign, accepted.downward, grad > 0)
    kind = jnp.where(keep_sign, accepted.kind, jnp.where(grad != 0, STEPPED, RESTED))
    packed = pack(Step(size=size, downward=downward, kind=kind))
    undo = jnp.where(verdict.rejected | recovery.failed, -memory.offset, 0)

    # 5. Step from the accepted point, against the gradient that was just received.
    step = _descend(part, grad, size=unpack(packed).size, undo=undo)
    # `step` overwrites the old offset, which `undo` has to read first.
    step = after(step, undo)
    # The parameters overwrite the old ones, which all of the above has to read first.
    prev_param = memory.prev_param if part.param is None else after(widen(part.param), step)
    return _Outcome(undo=undo, step=step, packed=packed, prev_param=prev_param)


def _descend(part: Part, grad: Array, *, size: Array, undo: Array) -> Array:
    """−sign(g)·Δ, taken from the point that `undo` leads to and cut by the bounds."""
    step = jnp.where(grad > 0, -size, jnp.where(grad < 0, size, 0))
    if part.box.is_open:
        return step
    return part.box.cut(part.param.astype(size.dtype) + undo, step)


@jax.jit
def _shrink_held(part: Part, memory: _Memory, packed: Array, adapt: Adaptation) -> Array:
    held, last = is_held(part, start=memory.prev_param, move=memory.move), unpack(packed)
    pushed_back = jnp.abs(widen(part.param) - memory.prev_param)
    held &= pushed_back <= _MOST_PUSH_BACK * jnp.abs(memory.move)
    return pack(last._replace(size=adapt(last.size, shrink=held, param=part.param)))


@jax.jit
def _would_repeat(part: Part, memory: _Memory, *, adapt: Adaptation, grad_threshold: Any) -> Array:
    """Whether the step that follows a rejection equals the rejected one."""
    accepted = unpack(memory.packed)
    grad = part.significant_grad(grad_threshold)
    flip = accepted.compared_with(grad).flip
    size = adapt(accepted.size, shrink=flip, param=part.param)
    # Packing rounds the size, and the rejected step was made with a rounded one.
    size = unpack(pack(Step.at_rest(size))).size
    return jnp.all(_descend(part, grad, size=size, undo=-memory.offset) == memory.offset)


@jax.jit
def _has_arrived(part: Part, memory: _Memory) -> Array:
    """Whether every parameter is where the last update sent it, as far as the rule can see."""
    if part.param is None:
        return jnp.ones((), bool)
    return ~jnp.any(was_displaced(part, start=memory.prev_param, move=memory.move))


@jax.jit
def _is_shortest(part: Part, offset: Array) -> Array:
    """Whether the step `offset` is at the resolution of the parameters in every coordinate."""
    floor = automatic_floor(part.param, offset.dtype)
    return jnp.all(jnp.abs(offset) <= _FLOOR_MARGIN * floor)
