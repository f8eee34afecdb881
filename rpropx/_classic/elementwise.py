"""The four Rprops that treat each coordinate alone. They differ only in their answer to a flip."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.leaves import Layout, PyTree, by_parts
from rpropx._core.loss import no_value_yet, read_value
from rpropx._core.packing import (
    BACKTRACKED,
    RESTED,
    RETREATED,
    STEPPED,
    Move,
    displacement,
    pack,
    unpack,
)
from rpropx._core.rule import STATIC, Part, Rule, map_parts
from rpropx._core.step_size import Adaptation
from rpropx._core.xla import computed_once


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
        packed: One float per coordinate with its step size and last move. Never cast it.
        prev_updates: The last moves as `bounds` cut them, or `None` without bounds.
        prev_value: The last loss. Only `irprop_plus` updates it.
        due_shrink: η⁻ and the fixed floor. An undo needs the step size from before the shrink, so
            `packed` keeps that for one more call, and `step_sizes` applies these two.
    """

    packed: PyTree
    prev_updates: PyTree
    prev_value: Array
    due_shrink: Array

    @property
    @jax.jit
    def step_sizes(self) -> PyTree:
        def size(word: Array) -> Array:
            move = unpack(word)
            batch = self.due_shrink.shape[:-1]  # states stacked by `vmap` or `scan`
            eta_minus, floor = (
                self.due_shrink[..., i].reshape(batch + (1,) * (word.ndim - len(batch)))
                for i in range(2)
            )
            return Adaptation(eta_minus, 1, floor)(move.size, shrink=move.shrink_due)

        return by_parts(size, self.packed)

    @property
    def prev_grad_signs(self) -> PyTree:
        return by_parts(lambda word: unpack(word).grad_sign, self.packed)

    @property
    def undid(self) -> Array:
        """Whether the last update took back any coordinate's move."""
        words = Layout(self.packed).split(self.packed)
        return jnp.array([unpack(word).shrink_due.any() for word in words], bool).any()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Rule):
    adaptation: Adaptation
    grad_threshold: Any
    on_flip: Callable[[Any], Any] = dataclasses.field(metadata=STATIC)
    negated: bool = dataclasses.field(metadata=STATIC)

    needs_params = False

    def init(self, layout: Layout, sizes: list[Array]) -> RpropState:
        packed = layout.join(pack(Move.at_rest(size)) for size in sizes)
        prev_updates = None if self.bounds is None else jax.tree.map(jnp.zeros_like, packed)
        return RpropState(packed, prev_updates, no_value_yet(), self._due_shrink(float))

    def layout(self, state: RpropState) -> Layout:
        return Layout(state.packed)

    def step(
        self, layout: Layout, parts: list[Part], state: RpropState, value: Any
    ) -> tuple[list[Array], RpropState]:
        loss: tuple[Any, ...]
        if self.needs_value:
            value, failed = read_value(value, state.prev_value)
            loss = computed_once(failed, value > state.prev_value)
        else:
            value, loss = state.prev_value, (None, None)
        step = functools.partial(_step, self.on_flip, self.adaptation, self.grad_threshold, *loss)
        moves, words = map_parts(step, 2, parts, *map(layout.split, state[:2]))
        state = RpropState(
            packed=layout.join(words),
            prev_updates=None if state.prev_updates is None else layout.join(moves),
            prev_value=value,
            due_shrink=self._due_shrink(state.due_shrink.dtype),
        )
        return (moves if self.negated else [-move for move in moves]), state

    def _due_shrink(self, dtype: Any) -> Array:
        eta_minus, _, floor, _ = self.adaptation
        return jnp.stack([jnp.array(x, dtype) for x in (eta_minus, 0 if floor is None else floor)])


@functools.partial(jax.jit, static_argnums=0)
def _step(
    on_flip: Callable[[Any], Any],
    adapt: Adaptation,
    threshold: Any,
    loss_failed: Array | None,
    loss_rose: Array | None,
    part: Part,
    word: Array,
    prev_update: Array | None,
) -> tuple[Array, Array]:
    last = unpack(word)
    grad = part.box.projected_gradient(part.param, part.significant_grad(threshold))
    failed = jnp.isnan(grad) if loss_failed is None else jnp.isnan(grad) | loss_failed
    has_sign = (grad != 0) & ~failed
    compared = has_sign & (last.kind == STEPPED)
    flip = compared & ((grad > 0) != last.downward)

    kind = jnp.where(flip, on_flip(loss_rose), jnp.where(has_sign, STEPPED, RESTED))
    moved = (last.kind == STEPPED) | (last.kind == BACKTRACKED)
    kind = jnp.where(failed & moved, RETREATED, kind)
    undo = kind >= BACKTRACKED

    size = adapt(
        last.size, grow=compared & ~flip, shrink=(flip | last.shrink_due) & ~undo, param=part.param
    )
    word = pack(Move(size, jnp.where(undo, ~last.downward, grad > 0), kind))

    if prev_update is None:
        return displacement(word), word
    move = jnp.where(unpack(word).shrink_due, -prev_update, displacement(word))
    return part.box.cut(part.param, move), word
