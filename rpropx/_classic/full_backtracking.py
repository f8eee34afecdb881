"""iRprop+ with full backtracking: a step that raises the loss is undone in every coordinate."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rpropx._core.leaves import Layout, PyTree, by_parts
from rpropx._core.loss import no_value_yet, read_value
from rpropx._core.packing import RESTED, STEPPED, Move, pack, unpack
from rpropx._core.rule import Part, Rule, map_parts
from rpropx._core.step_size import Adaptation, automatic_floor, compare_signs
from rpropx._core.vectors import all_of
from rpropx._core.xla import after, computed_once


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
        return by_parts(lambda word: unpack(word).size, self.packed)

    @property
    def prev_grad_signs(self) -> PyTree:
        return by_parts(lambda word: unpack(word).grad_sign, self.packed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FullBacktracking(Rule):
    adaptation: Adaptation
    grad_threshold: Any

    needs_params = False

    def init(self, layout: Layout, sizes: list[Array]) -> FullBacktrackingState:
        return FullBacktrackingState(
            packed=layout.join(pack(Move.at_rest(size)) for size in sizes),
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
        value, failed = read_value(value, state.accepted_value)
        worse = value > state.accepted_value
        offsets = layout.split(state.offsets)
        columns = parts, layout.split(state.packed), offsets
        settings = self.adaptation, self.grad_threshold

        def review() -> tuple[Array, Array]:
            repeat = all_of(map(functools.partial(_repeats, *settings), *columns))
            # If the shortest possible step is rejected, the loss itself has changed: accept it.
            stale = all_of(map(_is_shortest, parts, offsets)) & ~all_of(x == 0 for x in offsets)
            return ~stale, repeat & ~stale

        worse, repeat = lax.cond(worse & ~failed, review, lambda: (worse, jnp.zeros((), bool)))
        step = functools.partial(_step, *settings, *computed_once(failed, worse, repeat))
        words, offsets, undos = map_parts(step, 3, *columns)
        return [*map(jnp.add, undos, offsets)], FullBacktrackingState(
            packed=layout.join(words),
            offsets=layout.join(offsets),
            undos=layout.join(undos),
            # A failed value reads as the largest number, so the point after it is accepted.
            accepted_value=jnp.where(worse & ~failed, state.accepted_value, value),
            undid=worse | failed,
        )


def _descend(part: Part, grad: Array, size: Array, back: Array) -> Array:
    """−sign(g)·Δ, taken from the point that `back` leads to and cut by the bounds."""
    step = jnp.where(grad > 0, -size, jnp.where(grad < 0, size, 0))
    return step if part.box.is_open else part.box.cut(part.param.astype(size.dtype) + back, step)


@jax.jit
def _is_shortest(part: Part, offset: Array) -> Array:
    shortest = automatic_floor(part.param, offset.dtype)
    return jnp.all(jnp.abs(offset) <= 2 * shortest)


@jax.jit
def _repeats(adapt: Adaptation, threshold: Any, part: Part, word: Array, offset: Array) -> Array:
    """Whether the step that follows a rejection equals the rejected one."""
    accepted, grad = unpack(word), part.significant_grad(threshold)
    size = adapt(
        accepted.size, shrink=compare_signs(grad, accepted.grad_sign).flip, param=part.param
    )
    size = unpack(pack(Move.at_rest(size))).size
    return jnp.all(_descend(part, grad, size, -offset) == offset)


@jax.jit
def _step(
    adapt: Adaptation,
    threshold: Any,
    loss_failed: Array,
    worse: Array,
    repeat: Array,
    part: Part,
    word: Array,
    offset: Array,
) -> tuple[Array, Array, Array]:
    accepted = unpack(word)
    grad = part.significant_grad(threshold)
    failed = jnp.isnan(grad) | loss_failed
    grad = jnp.where(failed, 0, grad)
    agree, flip = compare_signs(grad, accepted.grad_sign)

    grow = agree & ~worse & (part.box.projected_gradient(part.param, grad) != 0)
    shrink = flip | repeat | failed & (offset != 0)
    size = adapt(accepted.size, grow=grow, shrink=shrink, param=part.param)
    keep_sign = worse & ~failed
    word = pack(
        Move(
            size,
            jnp.where(keep_sign, accepted.downward, grad > 0),
            jnp.where(keep_sign, accepted.kind, jnp.where(grad != 0, STEPPED, RESTED)),
        )
    )

    back = jnp.where(worse | failed, -offset, 0)
    step = _descend(part, grad, unpack(word).size, back)
    return word, after(step, back), back
