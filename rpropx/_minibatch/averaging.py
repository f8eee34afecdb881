"""One move of the fast iterate z, its average x, and the parameters between the two.

The state holds only the offset z − x, from which the parameters give both.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core.packing import RESTED, Step, pack, unpack
from rpropx._core.precision import cast, clip, clip_to_finite, rounded, widen
from rpropx._core.recovery import Recovery, input_failed
from rpropx._core.rule import Part
from rpropx._core.step_size import longest_step
from rpropx._minibatch.state import UNDOING, WAITING, is_running
from rpropx._minibatch.windows import ADAPTATION

_RECENCY = 8  # The average spans about the last eighth of the run.
_LEAD = 0.1  # The parameters are this share of the way from the average to the fast iterate.


class Motion(NamedTuple):
    """One part's share of the fields of the state that a move reads and writes."""

    packed: Array
    offset: Array
    prev_update: Array
    remainder: Any  # It is `None` unless the part has half precision.


def fast_iterate(param: Array, offset: Array, remainder: Array | None) -> Array:
    return widen(param) + (1 - _LEAD) * offset + (0 if remainder is None else remainder)


@jax.jit
def moved(
    part: Part, old: Motion, direction: Array, *, decay: Any, count: Array
) -> tuple[Array, Motion]:
    """The move of the parameters in update number `count`, and what it leaves behind."""
    decay, count = cast((decay, count), direction.dtype)
    packed = _recovered(part, old)
    step, longest = unpack(packed), longest_step(part.param.dtype)

    descent = step.size * direction
    if decay is not None:
        # However long the step, the decay takes no more than the whole parameter off.
        descent += jnp.minimum(step.size * decay, 1) * widen(part.param)

    pull = _RECENCY / (count + _RECENCY - 1)
    offset_share, descent_share = (1 - _LEAD) * pull, _LEAD + (1 - _LEAD) * pull
    drift = offset_share * old.offset
    move = part.box.cut(part.param, clip(drift - descent_share * descent, -longest, longest))
    move = jnp.where(is_running(step), move, jnp.where(step.kind == UNDOING, -old.prev_update, 0))

    # Reading the descent back from the move saves storing it, and leaves out what a face cut off.
    offset = (1 - pull) * (old.offset - (drift - move) * (1 / descent_share))
    # After a NaN the fast iterate retreats towards the average, where the loss was defined.
    offset = jnp.where(is_running(step), offset, ADAPTATION.eta_minus * old.offset)
    offset = -part.box.projected_gradient(part.param, -offset)
    new = old._replace(packed=packed, offset=offset, prev_update=move)
    return (move, new) if old.remainder is None else _in_half_precision(part, move, new)


def _recovered(part: Part, old: Motion) -> Array:
    """The packed step, whose kind now says whether a NaN makes the coordinate undo or wait."""
    last = unpack(old.packed)
    has_moved = is_running(last) & (old.prev_update != 0)
    recovery = Recovery(failed=input_failed(part.grad), moved=has_moved)
    kind = jnp.where(is_running(last), last.kind, RESTED)
    kind = jnp.where(recovery.undo, UNDOING, jnp.where(recovery.failed, WAITING, kind))
    size = ADAPTATION(last.size, shrink=recovery.undo)
    return pack(Step(size=size, downward=last.downward, kind=kind))


def _in_half_precision(part: Part, move: Array, motion: Motion) -> tuple[Array, Motion]:
    """Move as far as the parameter can show, and carry the rest forward."""
    x = widen(part.param)
    aim = clip_to_finite(part.box.clip(x + move + motion.remainder), part.param.dtype)
    end = rounded(aim, part.param.dtype)
    return end - x, motion._replace(remainder=aim - end)
