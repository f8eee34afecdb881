"""Rprop for noisy gradients. The numbers are those of the steps in docs/minibatch.md.

A *fast iterate* moves by the normalized gradient times a step size. Its running average cancels the
noise, as a decaying learning rate would, whenever the run ends (Defazio et al., "The road less
scheduled", 2024). Once per window of steps, Rprop's rule compares the sign of the fast iterate's
net movement with that of the window before.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._core.branches import when
from rpropx._core.leaves import Layout, PyTree
from rpropx._core.packing import Step, pack
from rpropx._core.precision import cast
from rpropx._core.rule import STATIC, Part, Rule
from rpropx._core.sharding import compiler_sharded
from rpropx._minibatch import averaging, direction, remainders, windows
from rpropx._minibatch.averaging import Motion
from rpropx._minibatch.bad_start import Watch
from rpropx._minibatch.bases import Storage
from rpropx._minibatch.decay import decay_rates
from rpropx._minibatch.direction import Statistics
from rpropx._minibatch.state import VERSION, MinibatchState
from rpropx._minibatch.windows import Window


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Minibatch(Rule):
    weight_decay: Any
    mask: PyTree
    learns_bases: bool = dataclasses.field(metadata=STATIC)

    def init(self, layout: Layout, sizes: list[Array]) -> MinibatchState:
        decay_rates(self.weight_decay, self.mask, layout, layout.parts)  # This checks the mask.
        storage = Storage(sizes, learns=self.learns_bases)
        return MinibatchState(
            packed=layout.join(pack(Step.at_rest(size)) for size in sizes),
            grad_rms=layout.join(map(jnp.zeros_like, sizes)),
            offsets=layout.join(map(jnp.zeros_like, sizes)),
            prev_updates=layout.join(map(jnp.zeros_like, sizes)),
            window_origins=layout.join(map(jnp.zeros_like, sizes)),
            remainders=remainders.zeros(layout),
            bases=storage.flattened(storage.first),
            watch=jnp.stack(Watch.start(sizes)),
            steps=jnp.zeros((), jnp.int32),
            window_start=jnp.zeros((), jnp.int32),
            version=jnp.full((), VERSION, jnp.int32),
        )

    def layout(self, state: MinibatchState) -> Layout:
        return Layout(state.packed)

    def step(
        self, layout: Layout, parts: list[Part], state: MinibatchState, value: Any
    ) -> tuple[list[Array], MinibatchState]:
        decays = decay_rates(self.weight_decay, self.mask, layout, [part.param for part in parts])
        update = functools.partial(_update, layout, self.learns_bases)
        with jax.default_matmul_precision("highest"):
            return compiler_sharded(update, (layout.parts, state))(parts, decays, state)


def _update(
    layout: Layout, learns_bases: bool, parts: list[Part], decays: list[Any], state: MinibatchState
) -> tuple[list[Array], MinibatchState]:
    # 6 to 9. If the last update ended a window, adapt the step sizes and forget a bad start.
    state = _after_window(layout, parts, state)
    state = state._replace(steps=optax.safe_increment(state.steps))
    # 1, 2 and 5. Normalize the gradient in the bases, and let them learn from it.
    directions, state = _directions(layout, learns_bases, parts, state)
    state = state._replace(watch=jnp.stack(Watch(*state.watch).seeing(directions)))
    # 3 and 4. Move the fast iterate, its average and the parameters.
    outcomes = [
        averaging.moved(part, motion, towards, decay=decay, count=state.steps)
        for part, motion, towards, decay in zip(parts, _motions(layout, state), directions, decays)
    ]
    moves, motions = [move for move, _ in outcomes], [motion for _, motion in outcomes]
    held_back = layout.join(motion.remainder for motion in motions)
    return moves, state._replace(
        packed=layout.join(motion.packed for motion in motions),
        offsets=layout.join(motion.offset for motion in motions),
        prev_updates=layout.join(motion.prev_update for motion in motions),
        remainders=remainders.filled(held_back, like=state.remainders),
    )


def _after_window(layout: Layout, parts: list[Part], state: MinibatchState) -> MinibatchState:
    count, length = cast((state.steps, state.steps - state.window_start), jnp.float32)
    current = layout.split_fields(Window(packed=state.packed, origin=state.window_origins))

    old = Watch(*state.watch)

    def following() -> tuple[list[Window], Array, Watch]:
        fast = map(averaging.fast_iterate, parts, _motions(layout, state))
        step = functools.partial(windows.next_window, length=length, count=count)
        factors, watch = old.next_window([x.param for x in parts], is_first=count == 0)
        return list(map(step, parts, current, fast)), factors, watch

    def unchanged() -> tuple[list[Window], Array, Watch]:
        return current, jnp.ones_like(old.peaks), old

    is_over = windows.is_over(length=length, count=count)
    new, factors, watch = lax.cond(is_over, following, unchanged)
    rms = [x * factors[i].astype(x.dtype) for i, x in enumerate(layout.split(state.grad_rms))]
    return state._replace(
        packed=layout.join(window.packed for window in new),
        grad_rms=layout.join(rms),
        window_origins=layout.join(window.origin for window in new),
        watch=jnp.stack(watch),
        window_start=jnp.where(is_over, state.steps, state.window_start),
    )


def _directions(
    layout: Layout, learns_bases: bool, parts: list[Part], state: MinibatchState
) -> tuple[list[Array], MinibatchState]:
    rms = layout.split(state.grad_rms)
    storage = Storage(rms, learns=learns_bases)
    bases = storage.unflattened(state.bases)
    directions, learning = [], {}
    for i, part in enumerate(parts):
        # A face would bend a step that mixes coordinates, and could hold it off the minimum.
        old = Statistics(rms=rms[i], bases=bases[i] if part.box.is_open else {})
        towards, new = direction.normalized(part.grad, old, count=state.steps)
        directions.append(towards)
        rms[i] = new.rms
        if new.bases:
            learning[i] = new

    def refresh(old: dict[int, Statistics]) -> dict[int, Statistics]:
        return {i: direction.refreshed(statistics) for i, statistics in old.items()}

    if learning:
        for i, new in when(direction.is_refresh_due(state.steps), refresh, learning).items():
            rms[i], bases[i] = new.rms, new.bases
    return directions, state._replace(grad_rms=layout.join(rms), bases=storage.flattened(bases))


def _motions(layout: Layout, state: MinibatchState) -> list[Motion]:
    return layout.split_fields(
        Motion(
            packed=state.packed,
            offset=state.offsets,
            prev_update=state.prev_updates,
            remainder=remainders.in_use(state.remainders),
        )
    )
