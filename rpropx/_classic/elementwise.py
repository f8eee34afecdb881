"""The four Rprops that treat each coordinate alone. They differ only in their answer to a flip.

`_step` follows the numbered list under "The four elementwise Rprops" in docs/algorithms.md.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.leaves import Layout, PyTree, by_parts
from rpropx._core.loss import no_value_yet, read_value
from rpropx._core.packing import RESTED, STEPPED, Step, displacement, grad_signs_of, pack, unpack
from rpropx._core.recovery import Recovery, input_failed
from rpropx._core.rule import STATIC, Part, Rule
from rpropx._core.step_size import Adaptation
from rpropx._core.xla import computed_once

# Besides resting and stepping, a coordinate can undo its last move, for one of two reasons.
BACKTRACKED = 2  # The gradient flipped.
RETREATED = 3  # The input was not finite.


def _is_undo(kind: Array) -> Array:
    return kind >= BACKTRACKED


def keep_stepping(loss_rose: Any) -> Any:
    """Rprop−: step on, with the shrunken step size."""
    return STEPPED


def rest(loss_rose: Any) -> Any:
    """iRprop−: stay, and forget the sign."""
    return RESTED


def backtrack(loss_rose: Any) -> Any:
    """Rprop+: take the last step back, and forget the sign."""
    return BACKTRACKED


def backtrack_if_worse(loss_rose: Any) -> Any:
    """iRprop+: take the last step back only if the loss rose, and forget the sign."""
    return jnp.where(loss_rose, BACKTRACKED, RESTED)


class RpropState(NamedTuple):
    """State of `rprop_minus`, `rprop_plus`, `irprop_minus` and `irprop_plus`.

    Read it through the properties `step_sizes` and `prev_grad_signs`.

    Attributes:
        packed: One float per coordinate with its step size and last move.
        prev_updates: The last moves as `bounds` cut them, or `None` without bounds.
        prev_value: The last loss. Only `irprop_plus` updates it.
        due_shrink: η⁻ and the fixed floor. An undo needs the step size from before the shrink, so
            `packed` keeps that for one more call, and `step_sizes` applies these two. Beside
            float64 steps a third entry, 0, serves as a `width_mark`.
    """

    packed: PyTree
    prev_updates: PyTree
    prev_value: Array
    due_shrink: Array

    @property
    @jax.jit
    def step_sizes(self) -> PyTree:
        """The step sizes, with any shrink that is still due after an undo."""

        def step_size(packed: Array) -> Array:
            # A state that `vmap` or `scan` stacked has leading axes, which the settings share.
            batch = self.due_shrink.shape[:-1]
            shape = batch + (1,) * (packed.ndim - len(batch))
            eta_minus, floor, *_ = (x.reshape(shape) for x in jnp.unstack(self.due_shrink, axis=-1))
            adapt = Adaptation(eta_minus=eta_minus, eta_plus=1, min_step_size=floor)
            last = unpack(packed)
            return adapt(last.size, shrink=_is_undo(last.kind))

        return by_parts(step_size, self.packed)

    @property
    def prev_grad_signs(self) -> PyTree:
        return grad_signs_of(self.packed)

    @property
    def undid(self) -> Array:
        """Whether the last update took back any coordinate's move."""
        undos = [_is_undo(unpack(packed).kind).any() for packed in Layout(self.packed).parts]
        return jnp.array(undos, bool).any()


class _LossFlags(NamedTuple):
    """What the loss tells all coordinates. Both are `None` for a rule that does not see it."""

    failed: Array | None = None
    rose: Array | None = None


class _Memory(NamedTuple):
    """One part's share of the state."""

    packed: Array
    prev_update: Array | None


class _Outcome(NamedTuple):
    move: Array
    packed: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Rule):
    """Rprop−, Rprop+, iRprop− or iRprop+.

    Attributes:
        adaptation: The sign rule's factors and limits.
        grad_threshold: Smaller partial derivatives count as 0. `None` skips the comparison.
        on_flip: One of the four functions above, which gives the kind of move after a flip.
        uphill: Whether the updates point uphill, as Optax expects of a `scale_by_*`.
    """

    adaptation: Adaptation
    grad_threshold: Any
    on_flip: Callable[[Any], Any] = dataclasses.field(metadata=STATIC)
    uphill: bool = dataclasses.field(default=False, metadata=STATIC)

    needs_params = False
    is_local = True

    def init(self, layout: Layout, sizes: list[Array]) -> RpropState:
        packed = layout.join(pack(Step.at_rest(size)) for size in sizes)
        is_wide = any(size.dtype == jnp.float64 for size in sizes)
        return RpropState(
            packed=packed,
            prev_updates=None if self.bounds is None else jax.tree.map(jnp.zeros_like, packed),
            prev_value=no_value_yet(),
            due_shrink=self._due_shrink(jnp.zeros(3 if is_wide else 2, float)),
        )

    def expected(self, state: RpropState) -> RpropState:
        # A run can go on without the bounds that it had, and a state of 0.1.0 has no third entry.
        fresh = super().expected(state)
        return fresh._replace(
            prev_updates=state.prev_updates if self.bounds is None else fresh.prev_updates,
            due_shrink=fresh.due_shrink[: state.due_shrink.size],
        )

    def layout(self, state: RpropState) -> Layout:
        return Layout(state.packed)

    def step(
        self, layout: Layout, parts: list[Part], state: RpropState, value: Any
    ) -> tuple[list[Array], RpropState]:
        if self.needs_value:
            loss = read_value(value, state.prev_value)
            value = loss.value
            flags = computed_once(_LossFlags(failed=loss.failed, rose=value > state.prev_value))
        else:
            value, flags = state.prev_value, _LossFlags()

        step = functools.partial(
            _step, adapt=self.adaptation, grad_threshold=self.grad_threshold, on_flip=self.on_flip
        )
        memories = layout.split_fields(_Memory(packed=state.packed, prev_update=state.prev_updates))
        outcomes = [step(part, memory, flags) for part, memory in zip(parts, memories)]

        moves = [outcome.move for outcome in outcomes]
        state = RpropState(
            packed=layout.join(outcome.packed for outcome in outcomes),
            prev_updates=None if state.prev_updates is None else layout.join(moves),
            prev_value=value,
            due_shrink=self._due_shrink(state.due_shrink),
        )
        return ([-move for move in moves] if self.uphill else moves), state

    def _due_shrink(self, like: Array) -> Array:
        floor = 0 if self.adaptation.min_step_size is None else self.adaptation.min_step_size
        entries = (self.adaptation.eta_minus, floor, 0)[: len(like)]
        return jnp.stack([jnp.array(entry, like.dtype) for entry in entries])


@functools.partial(jax.jit, static_argnames="on_flip")
def _step(
    part: Part,
    memory: _Memory,
    loss: _LossFlags,
    *,
    adapt: Adaptation,
    grad_threshold: Any,
    on_flip: Callable[[Any], Any],
) -> _Outcome:
    last = unpack(memory.packed)
    grad = part.box.projected_gradient(part.param, part.significant_grad(grad_threshold))
    recovery = Recovery(
        failed=input_failed(grad, loss.failed),
        moved=(last.kind == STEPPED) | (last.kind == BACKTRACKED),
    )

    # 1. Compare the gradient's sign with the remembered one. Only a step leaves one behind, and a
    # downward step means that the gradient was positive.
    has_sign = (grad != 0) & ~recovery.failed
    both_have_signs = has_sign & (last.kind == STEPPED)
    flip = both_have_signs & ((grad > 0) != last.downward)
    agree = both_have_signs & ~flip

    # 2. Choose the kind of move. This is the only line in which the four rules differ.
    kind = jnp.where(flip, on_flip(loss.rose), jnp.where(has_sign, STEPPED, RESTED))
    kind = jnp.where(recovery.undo, RETREATED, kind)
    undo = _is_undo(kind)

    # 3. Adapt the step size. An undo has to be as long as the move that it takes back, so its
    # shrink waits for the next call.
    shrink = (flip | _is_undo(last.kind)) & ~undo
    size = adapt(last.size, grow=agree, shrink=shrink, param=part.param)

    # 4. Move: against the gradient, or for an undo, against the last move.
    downward = jnp.where(undo, ~last.downward, grad > 0)
    packed = pack(Step(size=size, downward=downward, kind=kind))
    return _Outcome(move=_move(part, packed, memory.prev_update), packed=packed)


def _move(part: Part, packed: Array, prev_update: Array | None) -> Array:
    """The move that `packed` describes. It reads no older packed step, which XLA would copy."""
    if prev_update is None:
        return displacement(packed)
    # A bound may have cut the last move short, so an undo takes back what really happened.
    move = jnp.where(_is_undo(unpack(packed).kind), -prev_update, displacement(packed))
    return part.box.cut(part.param, move)
