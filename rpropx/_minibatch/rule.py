"""Rprop for noisy gradients: the sign rule on windows of steps, and an average as the schedule.

A *scout* z moves by the normalized gradient times a step size. Its running average x cancels the
noise, as a decaying learning rate would, whenever the run ends. The parameters are a tenth
of the way from x to z (Defazio et al., "The road less scheduled", 2024). Once per window, Rprop's
rule compares the sign of the scout's net movement with that of the window before.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._core import checks
from rpropx._core.bounds import Bounds, check_bounds
from rpropx._core.leaves import Layout, PyTree, by_parts
from rpropx._core.optimizer import Optimizer
from rpropx._core.packing import BACKTRACKED, RESTED, RETREATED, STEPPED, Move, pack, unpack
from rpropx._core.precision import cast, rounded, widen
from rpropx._core.rule import Part, Rule, map_parts
from rpropx._core.step_size import Adaptation, automatic_floor, compare_signs, longest_step
from rpropx._core.xla import after

_OUTLIER = 10  # A gradient counts for at most this many times the root mean square before it.
_ETA_MINUS, _ETA_PLUS = 0.75, 1.3
_FIRST_WINDOW = 70
_WINDOW_GROWTH = 0.03  # A window is longer than the first by this share of the steps so far.
_SHARING = 0.7  # the weight of the whole leaf's evidence against the coordinate's own
_STEADY_GAIN = 3  # for a coordinate that moved at over half its top speed all window
_RELATIVE_LIMIT = 0.08  # of a step size, against the root mean square of its leaf
_FIRST_CUT = 0.2  # how far that limit may cut the first step size of a matrix
_SQUARE_DECAY = 0.99
_WARM_UP = 40
_RECENCY = 8  # The average spans about the last eighth of the run.
_LEAD = 0.1  # how far the parameters are from the average towards the scout


class MinibatchState(NamedTuple):
    """State of `minibatch_rprop`. It also has the properties `step_sizes` and `prev_grad_signs`.

    Attributes:
        packed: One float per coordinate with its step size and the direction of its last window.
            Never cast it.
        grad_rms: The running root mean square of the gradient.
        offsets: The scout minus its average.
        prev_updates: The last update, to take back after a NaN.
        window_origins: The scout at the start of this window.
        remainders: At half-precision leaves, the movement that rounding has held back so far.
        steps: The number of updates.
        window_start: The number at which this window began.
    """

    packed: PyTree
    grad_rms: PyTree
    offsets: PyTree
    prev_updates: PyTree
    window_origins: PyTree
    remainders: PyTree
    steps: Array
    window_start: Array

    @property
    def step_sizes(self) -> PyTree:
        return by_parts(lambda word: unpack(word).size, self.packed)

    @property
    def prev_grad_signs(self) -> PyTree:
        """The sign of the last window's mean gradient."""
        return by_parts(lambda word: unpack(word).grad_sign, self.packed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Minibatch(Rule):
    def init(self, layout: Layout, sizes: list[Array]) -> MinibatchState:
        zeros = [layout.join(map(jnp.zeros_like, sizes)) for _ in range(4)]
        is_half = [x.dtype.itemsize < 4 for x in layout.parts]
        remainders = layout.join(
            jnp.zeros_like(x) if half else None for x, half in zip(sizes, is_half)
        )
        packed = layout.join(pack(Move.at_rest(size)) for size in sizes)
        counts = [jnp.zeros((), jnp.int32) for _ in range(2)]
        return MinibatchState._make([packed, *zeros, remainders, *counts])

    def layout(self, state: MinibatchState) -> Layout:
        return Layout(state.packed)

    def step(
        self, layout: Layout, parts: list[Part], state: MinibatchState, value: Any
    ) -> tuple[list[Array], MinibatchState]:
        words, rms, offsets, updates, origins, remainders = map(layout.split, state[:6])
        count, elapsed = cast((state.steps, state.steps - state.window_start), jnp.float32)
        due = (elapsed >= _FIRST_WINDOW + _WINDOW_GROWTH * count) | (count == 0)

        close = functools.partial(_close_window, elapsed)
        words, origins = lax.cond(
            due,
            lambda: map_parts(close, 2, parts, words, offsets, origins, remainders),
            lambda: [words, origins],
        )
        step = functools.partial(_step, count + 1)
        moves, *new = map_parts(step, 6, parts, words, rms, offsets, updates, remainders)
        trees = map(layout.join, [*new[:4], origins, new[4]])
        start = jnp.where(due, state.steps, state.window_start)
        return moves, MinibatchState._make([*trees, optax.safe_increment(state.steps), start])


@jax.jit
def _close_window(
    steps: Array,
    part: Part,
    word: Array,
    offset: Array,
    origin: Array,
    remainder: Array | None,
) -> tuple[Array, Array]:
    steps = cast(steps, word.dtype)
    last, x = unpack(word), widen(part.param)
    scout = x + (1 - _LEAD) * offset + (0 if remainder is None else remainder)
    descent = jnp.where(steps > 0, part.box.projected_gradient(x, origin - scout), 0)

    adapt = Adaptation(_ETA_MINUS, _ETA_PLUS)
    signs = compare_signs(descent, last.grad_sign)
    own = jnp.log(adapt(jnp.ones_like(x), grow=signs.agree, shrink=signs.flip))
    size = last.size * jnp.exp(own + jnp.where(descent != 0, _SHARING * (own.mean() - own), 0))
    size = jnp.where(jnp.abs(descent) > steps / 2 * last.size, _STEADY_GAIN * last.size, size)

    # Weight decay alone makes windows agree, and would grow the steps until they wreck the leaf.
    largest = jnp.abs(x).max() + jnp.finfo(x.dtype).tiny
    limit = _RELATIVE_LIMIT * largest * jnp.sqrt(jnp.mean((x / largest) ** 2) + 1e-30)
    size = jnp.where(steps > 0, size, last.size)
    cut = jnp.where(steps > 0, _ETA_MINUS, _FIRST_CUT if x.ndim > 1 else 1)
    size = jnp.minimum(size, jnp.maximum(limit, cut * last.size))
    size = jnp.clip(size, automatic_floor(part.param, x.dtype), longest_step(part.param.dtype))
    kind = jnp.where(last.kind < BACKTRACKED, jnp.where(descent != 0, STEPPED, RESTED), last.kind)
    word = pack(Move(size, descent > 0, kind))
    return word, after(scout, word)


@jax.jit
def _step(
    count: Array,
    part: Part,
    word: Array,
    rms: Array,
    offset: Array,
    prev_update: Array,
    remainder: Array | None,
) -> tuple[Any, ...]:
    count, grad = cast((count, part.grad), word.dtype)
    info, failed = jnp.finfo(word.dtype), jnp.isnan(grad)
    # The first NaN in a row takes the last update back and shrinks the step. Further ones wait.
    last = unpack(word)
    undo = failed & (last.kind < BACKTRACKED) & (prev_update != 0)
    kind = jnp.where(failed, RETREATED, jnp.where(last.kind < BACKTRACKED, last.kind, RESTED))
    size = Adaptation(_ETA_MINUS, 1)(last.size, shrink=undo, param=part.param)
    word = pack(Move(size, last.downward, jnp.where(undo, BACKTRACKED, kind)))
    new = unpack(word)

    # Dividing by a mean square that includes this gradient would shrink the large ones, and so
    # pull the fit from the mean towards the median.
    largest = float(info.max) / (2 * _OUTLIER)
    first = jnp.where((jnp.abs(grad) > 0) & (jnp.abs(grad) < largest), jnp.abs(grad), 1)
    unit = jnp.where(rms > 0, rms, first)
    relative = jnp.where(failed, 0, jnp.clip(grad, -_OUTLIER * unit, _OUTLIER * unit)) / unit
    weight = jnp.maximum(1 - _SQUARE_DECAY, 1 / count)
    grown = rms * jnp.sqrt(1 - weight + weight * relative**2 + info.tiny)
    rms = jnp.where(rms > 0, jnp.minimum(grown, largest), jnp.where(relative == 0, 0, first))

    pull = _RECENCY / (count + _RECENCY - 1)
    rate = jnp.minimum(count / _WARM_UP, 1)
    move = (1 - _LEAD) * pull * offset
    move -= (_LEAD + (1 - _LEAD) * pull) * rate * new.size * relative
    longest = longest_step(part.param.dtype)
    move = part.box.cut(part.param, jnp.clip(move, -longest, longest))
    move = jnp.where(
        new.kind == BACKTRACKED, -prev_update, jnp.where(new.kind == RETREATED, 0, move)
    )
    ahead = -part.box.projected_gradient(part.param, rate * new.size * relative - offset)
    offset = after(jnp.where(new.kind < BACKTRACKED, 1 - pull, _ETA_MINUS) * ahead, move)
    prev_update = move

    if remainder is not None:
        x = widen(part.param)
        aim = part.box.clip(x + move + remainder)
        aim = jnp.clip(
            aim, -float(jnp.finfo(part.param.dtype).max), float(jnp.finfo(part.param.dtype).max)
        )
        end = rounded(aim, part.param.dtype)
        move, remainder = end - x, aim - end
    return move, word, rms, offset, prev_update, remainder


def minibatch_rprop(
    learning_rate: PyTree = 0.02, *, bounds: Bounds | None = None
) -> optax.GradientTransformationExtraArgs:
    """Rprop for mini-batches and other noisy gradients. Needs `params`, and no `value=`.

    It needs no rate search, no schedule and no run length. Rprop's sign rule adapts the step sizes
    from the net movement over windows of 70 steps and more, which noise rarely flips. The
    parameters follow a running average, so they are ready to use at any step.

    For full batches use `accelerated_rprop`; docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The first step size: a number, or a pytree like the parameters. It is reached
            over the first 40 steps. A matrix of small entries starts with less, down to a fifth.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        One row at a time, it finds the mean of nine zeros and a ten, and not their median.

        >>> import jax, jax.numpy as jnp, rpropx
        >>> optimizer, x = rpropx.minibatch_rprop(), jnp.zeros(())
        >>> def step(carry, row):
        ...     x, state = carry
        ...     update, state = optimizer.update(2 * (x - row), state, x)
        ...     return (x + update, state), None
        >>> rows = jnp.tile(jnp.zeros(10).at[9].set(10), 500)
        >>> (x, _), _ = jax.lax.scan(step, (x, optimizer.init(x)), rows)
        >>> print(f"{x:.1f}")
        1.0

    References:
        docs/minibatch.md has the algorithm and its measurements.
    """
    rule = Minibatch(
        name="minibatch_rprop",
        needs_value=False,
        learning_rate=checks.learning_rate(learning_rate),
        bounds=check_bounds(bounds),
    )
    return Optimizer.of(rule)
