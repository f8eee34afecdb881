"""iRprop+ with full backtracking: a step that raises the loss is undone in every coordinate.

`_judge` and `_step` follow the numbered list under `irprop_plus_full` in docs/algorithms.md.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.leaves import Layout, PyTree
from rpropx._core.loss import Loss, no_value_yet, read_value
from rpropx._core.packing import RESTED, STEPPED, Step, grad_signs_of, pack, step_sizes_of, unpack
from rpropx._core.recovery import Recovery, input_failed
from rpropx._core.rule import Part, Rule
from rpropx._core.step_size import Adaptation, automatic_floor, compare_signs
from rpropx._core.vectors import all_of
from rpropx._core.xla import after, computed_once

# A step of up to this many automatic floors counts as the shortest possible. The floor follows the
# parameter, which has moved since the step size was set.
_FLOOR_MARGIN = 2


class FullBacktrackingState(NamedTuple):
    """State of `irprop_plus_full`. It also has the properties `step_sizes` and `prev_grad_signs`.

    Attributes:
        packed: One float per coordinate with its step size and its gradient's sign at the last
            accepted point. Never cast it.
        offsets: The current point minus the last accepted one.
        undos: The part of the last update that took a step back. Holding it lets XLA overwrite
            `offsets` in place.
        accepted_value: The loss at the last accepted point.
        undid: Whether the last update took the step before it back.
    """

    packed: PyTree
    offsets: PyTree
    undos: PyTree
    accepted_value: Array
    undid: Array

    @property
    def step_sizes(self) -> PyTree:
        return step_sizes_of(self.packed)

    @property
    def prev_grad_signs(self) -> PyTree:
        return grad_signs_of(self.packed)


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


class _Memory(NamedTuple):
    """One part's share of the state. Its `offset` is the step that is being judged."""

    packed: Array
    offset: Array


class _Outcome(NamedTuple):
    """One part's move is its `undo`, back to the accepted point, and then its `step` from there."""

    undo: Array
    step: Array
    packed: Array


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
            accepted_value=no_value_yet(),
            undid=jnp.zeros((), bool),
        )

    def layout(self, state: FullBacktrackingState) -> Layout:
        return Layout(state.packed)

    def step(
        self, layout: Layout, parts: list[Part], state: FullBacktrackingState, value: Any
    ) -> tuple[list[Array], FullBacktrackingState]:
        loss = read_value(value, state.accepted_value)
        memories = layout.split_fields(_Memory(packed=state.packed, offset=state.offsets))
        verdict = self._judge(loss, state.accepted_value, parts, memories)

        flags = computed_once(verdict)
        step = functools.partial(_step, adapt=self.adaptation, grad_threshold=self.grad_threshold)
        outcomes = [step(part, memory, flags) for part, memory in zip(parts, memories)]

        # A failed loss is remembered as the largest number, so the point after it is accepted.
        keep_value = verdict.rejected & ~loss.failed
        return [outcome.undo + outcome.step for outcome in outcomes], FullBacktrackingState(
            packed=layout.join(outcome.packed for outcome in outcomes),
            offsets=layout.join(outcome.step for outcome in outcomes),
            undos=layout.join(outcome.undo for outcome in outcomes),
            accepted_value=jnp.where(keep_value, state.accepted_value, loss.value),
            undid=verdict.rejected | loss.failed,
        )

    def _judge(
        self, loss: Loss, accepted_value: Array, parts: list[Part], memories: list[_Memory]
    ) -> _Verdict:
        # 1. Reject the point if its loss is above the accepted one. A tie is accepted.
        worse = loss.value > accepted_value

        # 2. Make sure that a rejection does not stall the run.
        def guard_against_stalls() -> tuple[Array, Array]:
            repeats = functools.partial(
                _would_repeat, adapt=self.adaptation, grad_threshold=self.grad_threshold
            )
            would_repeat = all_of(map(repeats, parts, memories))
            # If even the shortest possible step is worse, the loss itself has changed.
            offsets = [memory.offset for memory in memories]
            moved = ~all_of(offset == 0 for offset in offsets)
            loss_changed = all_of(map(_is_shortest, parts, offsets)) & moved
            return ~loss_changed, would_repeat & ~loss_changed

        # The guards read every coordinate, so they run only when they can matter.
        rejected, would_repeat = lax.cond(
            worse & ~loss.failed, guard_against_stalls, lambda: (worse, jnp.zeros((), bool))
        )
        return _Verdict(loss_failed=loss.failed, rejected=rejected, would_repeat=would_repeat)


@jax.jit
def _step(
    part: Part, memory: _Memory, verdict: _Verdict, *, adapt: Adaptation, grad_threshold: Any
) -> _Outcome:
    accepted = unpack(memory.packed)
    grad = part.significant_grad(grad_threshold)
    recovery = Recovery(failed=input_failed(grad, verdict.loss_failed), moved=memory.offset != 0)
    grad = recovery.zero_where_failed(grad)

    # 3. Adapt the step size, against the sign at the accepted point. A rejected point grows none.
    signs = compare_signs(grad, accepted.grad_sign)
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
    return _Outcome(undo=undo, step=after(step, undo), packed=packed)


def _descend(part: Part, grad: Array, *, size: Array, undo: Array) -> Array:
    """−sign(g)·Δ, taken from the point that `undo` leads to and cut by the bounds."""
    step = jnp.where(grad > 0, -size, jnp.where(grad < 0, size, 0))
    if part.box.is_open:
        return step
    return part.box.cut(part.param.astype(size.dtype) + undo, step)


@jax.jit
def _would_repeat(part: Part, memory: _Memory, *, adapt: Adaptation, grad_threshold: Any) -> Array:
    """Whether the step that follows a rejection equals the rejected one."""
    accepted = unpack(memory.packed)
    grad = part.significant_grad(grad_threshold)
    flip = compare_signs(grad, accepted.grad_sign).flip
    size = adapt(accepted.size, shrink=flip, param=part.param)
    # Packing rounds the size, and the rejected step was made with a rounded one.
    size = unpack(pack(Step.at_rest(size))).size
    return jnp.all(_descend(part, grad, size=size, undo=-memory.offset) == memory.offset)


@jax.jit
def _is_shortest(part: Part, offset: Array) -> Array:
    """Whether the step `offset` is at the resolution of the parameters in every coordinate."""
    floor = automatic_floor(part.param, offset.dtype)
    return jnp.all(jnp.abs(offset) <= _FLOOR_MARGIN * floor)
