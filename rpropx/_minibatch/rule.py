"""Rprop for noisy gradients: the sign rule on windows of steps, and an average as the schedule.

A *scout* z moves by the normalized gradient times a step size. Its running average x cancels the
noise, as a decaying learning rate would, whenever the run ends. The parameters are a tenth
of the way from x to z (Defazio et al., "The road less scheduled", 2024). Once per window, Rprop's
rule compares the sign of the scout's net movement with that of the window before.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._core.leaves import Layout
from rpropx._core.packing import RESTED, STEPPED, Step, pack, unpack
from rpropx._core.precision import cast, clip_to_finite, is_half, rounded, widen
from rpropx._core.recovery import Recovery, input_failed
from rpropx._core.rule import Part, Rule
from rpropx._core.step_size import Adaptation, automatic_floor, compare_signs, longest_step
from rpropx._core.xla import after
from rpropx._minibatch.state import UNDOING, WAITING, MinibatchState

_OUTLIER = 10  # A gradient counts for at most this many times the root mean square before it.
_ETA_MINUS, _ETA_PLUS = 0.75, 1.3
_FIRST_WINDOW = 70
_WINDOW_GROWTH = 0.03  # A window is longer than the first by this share of the steps so far.
_SHARING = 0.7  # the weight of the whole leaf's evidence against the coordinate's own
_STEADY_GAIN = 3  # for a coordinate that moved at over half its top speed all window
_RELATIVE_LIMIT = 0.08  # of a step size, against the root mean square of its leaf
_ROOT_GUARD = 1e-30  # It keeps the derivative of that root finite for a leaf of zeros.
_FIRST_CUT = 0.2  # how far that limit may cut the first step size of a matrix
_SQUARE_DECAY = 0.99
_WARM_UP = 40
_RECENCY = 8  # The average spans about the last eighth of the run.
_LEAD = 0.1  # how far the parameters are from the average towards the scout


class _Memory(NamedTuple):
    """One part's share of the fields of the state that every step writes."""

    packed: Array
    grad_rms: Array
    offset: Array
    prev_update: Array
    remainder: Array | None


class _Window(NamedTuple):
    """One part's share of the fields of the state that the end of a window writes."""

    packed: Array
    origin: Array


class _Outcome(NamedTuple):
    move: Array
    memory: _Memory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Minibatch(Rule):
    def init(self, layout: Layout, sizes: list[Array]) -> MinibatchState:
        return MinibatchState(
            packed=layout.join(pack(Step.at_rest(size)) for size in sizes),
            grad_rms=layout.join(map(jnp.zeros_like, sizes)),
            offsets=layout.join(map(jnp.zeros_like, sizes)),
            prev_updates=layout.join(map(jnp.zeros_like, sizes)),
            window_origins=layout.join(map(jnp.zeros_like, sizes)),
            remainders=layout.join(
                jnp.zeros_like(size) if is_half(param.dtype) else None
                for size, param in zip(sizes, layout.parts)
            ),
            steps=jnp.zeros((), jnp.int32),
            window_start=jnp.zeros((), jnp.int32),
        )

    def layout(self, state: MinibatchState) -> Layout:
        return Layout(state.packed)

    def step(
        self, layout: Layout, parts: list[Part], state: MinibatchState, value: Any
    ) -> tuple[list[Array], MinibatchState]:
        memories = layout.split_fields(
            _Memory(
                packed=state.packed,
                grad_rms=state.grad_rms,
                offset=state.offsets,
                prev_update=state.prev_updates,
                remainder=state.remainders,
            )
        )
        windows = layout.split_fields(_Window(packed=state.packed, origin=state.window_origins))
        count, elapsed = cast((state.steps, state.steps - state.window_start), jnp.float32)
        due = (elapsed >= _FIRST_WINDOW + _WINDOW_GROWTH * count) | (count == 0)

        def close_windows() -> list[_Window]:
            return [
                _close_window(
                    part, window, offset=memory.offset, remainder=memory.remainder, steps=elapsed
                )
                for part, window, memory in zip(parts, windows, memories)
            ]

        windows = lax.cond(due, close_windows, lambda: windows)
        this_step = count + 1
        outcomes = [
            _step(part, memory._replace(packed=window.packed), count=this_step)
            for part, window, memory in zip(parts, windows, memories)
        ]
        return [outcome.move for outcome in outcomes], MinibatchState(
            packed=layout.join(outcome.memory.packed for outcome in outcomes),
            grad_rms=layout.join(outcome.memory.grad_rms for outcome in outcomes),
            offsets=layout.join(outcome.memory.offset for outcome in outcomes),
            prev_updates=layout.join(outcome.memory.prev_update for outcome in outcomes),
            window_origins=layout.join(window.origin for window in windows),
            remainders=layout.join(outcome.memory.remainder for outcome in outcomes),
            steps=optax.safe_increment(state.steps),
            window_start=jnp.where(due, state.steps, state.window_start),
        )


@jax.jit
def _close_window(
    part: Part, window: _Window, *, offset: Array, remainder: Array | None, steps: Array
) -> _Window:
    """Adapt the step sizes to a window of so many `steps`. The first call closes one of none."""
    steps = cast(steps, window.packed.dtype)
    last, x = unpack(window.packed), widen(part.param)
    scout = x + (1 - _LEAD) * offset + (0 if remainder is None else remainder)
    descent = jnp.where(steps > 0, part.box.projected_gradient(x, window.origin - scout), 0)

    adapt = Adaptation(eta_minus=_ETA_MINUS, eta_plus=_ETA_PLUS)
    signs = compare_signs(descent, last.grad_sign)
    own = jnp.log(adapt(jnp.ones_like(x), grow=signs.agree, shrink=signs.flip))
    size = last.size * jnp.exp(own + jnp.where(descent != 0, _SHARING * (own.mean() - own), 0))
    size = jnp.where(jnp.abs(descent) > steps / 2 * last.size, _STEADY_GAIN * last.size, size)

    # Weight decay alone makes windows agree, and would grow the steps until they wreck the leaf.
    largest = jnp.abs(x).max() + jnp.finfo(x.dtype).tiny
    limit = _RELATIVE_LIMIT * largest * jnp.sqrt(jnp.mean((x / largest) ** 2) + _ROOT_GUARD)
    size = jnp.where(steps > 0, size, last.size)
    cut = jnp.where(steps > 0, _ETA_MINUS, _FIRST_CUT if x.ndim > 1 else 1)
    size = jnp.minimum(size, jnp.maximum(limit, cut * last.size))
    size = jnp.clip(size, automatic_floor(part.param, x.dtype), longest_step(part.param.dtype))
    kind = jnp.where(_is_running(last), jnp.where(descent != 0, STEPPED, RESTED), last.kind)
    packed = pack(Step(size=size, downward=descent > 0, kind=kind))
    # With `after`, XLA overwrites the origin in place. Without it, it copies it on every step.
    return _Window(packed=packed, origin=after(scout, packed))


@jax.jit
def _step(part: Part, memory: _Memory, *, count: Array) -> _Outcome:
    """Update number `count`, counted from 1."""
    count, grad = cast((count, part.grad), memory.packed.dtype)
    info, last = jnp.finfo(memory.packed.dtype), unpack(memory.packed)

    recovery = Recovery(
        failed=input_failed(grad), moved=_is_running(last) & (memory.prev_update != 0)
    )
    kind = jnp.where(recovery.failed, WAITING, jnp.where(_is_running(last), last.kind, RESTED))
    kind = jnp.where(recovery.undo, UNDOING, kind)
    adapt = Adaptation(eta_minus=_ETA_MINUS, eta_plus=_ETA_PLUS)
    size = adapt(last.size, shrink=recovery.undo, param=part.param)
    packed = pack(Step(size=size, downward=last.downward, kind=kind))
    new = unpack(packed)

    # Dividing by a mean square that includes this gradient would shrink the large ones, and so
    # pull the fit from the mean towards the median.
    rms, largest = memory.grad_rms, float(info.max) / (2 * _OUTLIER)
    first = jnp.where((jnp.abs(grad) > 0) & (jnp.abs(grad) < largest), jnp.abs(grad), 1)
    unit = jnp.where(rms > 0, rms, first)
    relative = recovery.zero_where_failed(jnp.clip(grad, -_OUTLIER * unit, _OUTLIER * unit)) / unit
    weight = jnp.maximum(1 - _SQUARE_DECAY, 1 / count)
    grown = rms * jnp.sqrt(1 - weight + weight * relative**2 + info.tiny)
    rms = jnp.where(rms > 0, jnp.minimum(grown, largest), jnp.where(relative == 0, 0, first))

    pull = _RECENCY / (count + _RECENCY - 1)
    rate = jnp.minimum(count / _WARM_UP, 1)
    move = (1 - _LEAD) * pull * memory.offset
    move -= (_LEAD + (1 - _LEAD) * pull) * rate * new.size * relative
    longest = longest_step(part.param.dtype)
    move = part.box.cut(part.param, jnp.clip(move, -longest, longest))
    move = jnp.where(
        new.kind == UNDOING, -memory.prev_update, jnp.where(new.kind == WAITING, 0, move)
    )
    ahead = -part.box.projected_gradient(part.param, rate * new.size * relative - memory.offset)
    # The new offset overwrites the old one, which `move` has to read first.
    offset = after(jnp.where(_is_running(new), 1 - pull, _ETA_MINUS) * ahead, move)

    memory = memory._replace(packed=packed, grad_rms=rms, offset=offset, prev_update=move)
    if memory.remainder is None:
        return _Outcome(move, memory)
    # In half precision, move as far as the parameter can show, and carry the rest forward.
    x = widen(part.param)
    aim = clip_to_finite(part.box.clip(x + move + memory.remainder), part.param.dtype)
    end = rounded(aim, part.param.dtype)
    return _Outcome(end - x, memory._replace(remainder=aim - end))


def _is_running(step: Step) -> Array:
    """Whether the coordinate's last gradient was a number: it is neither undoing nor waiting."""
    return step.kind < UNDOING
