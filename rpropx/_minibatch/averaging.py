"""One move of the fast iterate z, its average x, and the parameters between the two.

The state holds only the offset z − x, from which the parameters give both.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.packing import RESTED, Step, pack, unpack
from rpropx._core.precision import cast, clip_to_finite, rounded, widen
from rpropx._core.recovery import Recovery, input_failed
from rpropx._core.rule import Part
from rpropx._core.step_size import longest_step
from rpropx._core.xla import after
from rpropx._minibatch.state import UNDOING, WAITING, is_running
from rpropx._minibatch.windows import ADAPTATION

_WARM_UP = 20  # The step sizes are phased in over this many steps, while the RMS is a rough guess.
_RECENCY = 8  # The average spans about the last eighth of the run.
_LEAD = 0.1  # The parameters are this share of the way from the average to the fast iterate.


class Motion(NamedTuple):
    """One part's share of the fields of the state that a move reads and writes."""

    packed: Array
    offset: Array
    prev_update: Array
    remainder: Any  # It is `None` unless the part has half precision.


def fast_iterate(part: Part, motion: Motion) -> Array:
    held_back = 0 if motion.remainder is None else motion.remainder
    return widen(part.param) + (1 - _LEAD) * motion.offset + held_back


@jax.jit
def moved(
    part: Part, old: Motion, direction: Array, *, decay: Any, count: Array
) -> tuple[Array, Motion]:
    """The move of the parameters in update number `count`, and what it leaves behind."""
    decay, count = cast((decay, count), direction.dtype)
    packed = _recovered(part, old)
    step, longest = unpack(packed), longest_step(part.param.dtype)

    # However long the step, the decay takes no more than the whole parameter off.
    size = jnp.minimum(count / _WARM_UP, 1) * step.size
    descent = size * direction + jnp.minimum(size * decay, 1) * widen(part.param)
    descent = jnp.where(is_running(step), jnp.clip(descent, -longest, longest), 0)

    pull = _RECENCY / (count + _RECENCY - 1)
    move = (1 - _LEAD) * pull * old.offset - (_LEAD + (1 - _LEAD) * pull) * descent
    move = part.box.cut(part.param, jnp.clip(move, -longest, longest))
    move = jnp.where(step.kind == WAITING, 0, move)
    move = jnp.where(step.kind == UNDOING, -old.prev_update, move)

    # After a NaN the fast iterate retreats towards the average, where the loss was defined.
    kept = jnp.where(is_running(step), 1 - pull, ADAPTATION.eta_minus)
    offset = -kept * part.box.projected_gradient(part.param, descent - old.offset)
    # The new offset overwrites the old one, which `move` has to read first.
    new = old._replace(packed=packed, offset=after(offset, move), prev_update=move)
    # The new parameter overwrites the old one, which the offset has to read first.
    move = after(move, new.offset)
    return (move, new) if old.remainder is None else _in_half_precision(part, move, new)


def _recovered(part: Part, old: Motion) -> Array:
    """The packed step, whose kind now says whether a NaN makes the coordinate undo or wait."""
    last = unpack(old.packed)
    has_moved = is_running(last) & (old.prev_update != 0)
    recovery = Recovery(failed=input_failed(part.grad), moved=has_moved)
    kind = jnp.where(is_running(last), last.kind, RESTED)
    kind = jnp.where(recovery.undo, UNDOING, jnp.where(recovery.failed, WAITING, kind))
    size = ADAPTATION(last.size, shrink=recovery.undo, param=part.param)
    return pack(Step(size=size, downward=last.downward, kind=kind))


def _in_half_precision(part: Part, move: Array, motion: Motion) -> tuple[Array, Motion]:
    """Move as far as the parameter can show, and carry the rest forward."""
    x = widen(part.param)
    aim = clip_to_finite(part.box.clip(x + move + motion.remainder), part.param.dtype)
    end = rounded(aim, part.param.dtype)
    return end - x, motion._replace(remainder=aim - end)
