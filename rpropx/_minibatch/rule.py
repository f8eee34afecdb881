"""Rprop for noisy gradients. The numbers are those of the steps in docs/minibatch.md.

A *fast iterate* moves by the normalized gradient times a step size. Its running average cancels the
noise, as a decaying learning rate would, whenever the run ends (Defazio et al., "The road less
scheduled", 2024). Once per window of steps, Rprop's rule compares the sign of the fast iterate's
net movement with that of the window before.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._core.leaves import Layout, PyTree
from rpropx._core.packing import Step, pack, width_mark
from rpropx._core.precision import widest_dtype
from rpropx._core.rule import STATIC, Part, Rule
from rpropx._minibatch import averaging, direction, learning, remainders, review
from rpropx._minibatch.averaging import Motion
from rpropx._minibatch.bases import Storage
from rpropx._minibatch.decay import decay_rates
from rpropx._minibatch.direction import Statistics
from rpropx._minibatch.forgetting import PEAK_DTYPE
from rpropx._minibatch.review import Record, Window
from rpropx._minibatch.state import VERSION, MinibatchState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Minibatch(Rule):
    weight_decay: Any
    mask: PyTree
    learns_bases: bool = dataclasses.field(metadata=STATIC)

    def init(self, layout: Layout, sizes: list[Array]) -> MinibatchState:
        decay_rates(self.weight_decay, self.mask, layout, layout.parts)  # This checks the mask.
        return MinibatchState(
            packed=layout.join(pack(Step.at_rest(size)) for size in sizes),
            grad_rms=layout.join(map(jnp.zeros_like, sizes)),
            offsets=layout.join(map(jnp.zeros_like, sizes)),
            prev_updates=layout.join(map(jnp.zeros_like, sizes)),
            window_origins=layout.join(map(jnp.zeros_like, sizes)),
            remainders=remainders.zeros(layout),
            bases=Storage(sizes, learns=self.learns_bases).first(),
            peaks=layout.join(jnp.ones_like(size, PEAK_DTYPE) for size in sizes),
            first_rates=jnp.zeros(len(sizes) + 1, widest_dtype(sizes)),
            window_scales=jnp.zeros(len(sizes) + 1, widest_dtype(sizes)),
            peak_floor=jnp.ones((), widest_dtype(sizes)),
            steps=jnp.zeros((), jnp.int32),
            window_start=jnp.zeros((), jnp.int32),
            width=width_mark(sizes),
            version=jnp.full((), VERSION, jnp.int32),
        )

    def layout(self, state: MinibatchState) -> Layout:
        return Layout(state.packed)

    def step(
        self, layout: Layout, parts: list[Part], state: MinibatchState, value: Any
    ) -> tuple[list[Array], MinibatchState]:
        if not parts:
            return [], state
        params = [part.param for part in parts]
        decays = decay_rates(self.weight_decay, self.mask, layout, params)
        with jax.default_matmul_precision("highest"):
            return _update(layout, self.learns_bases, parts, decays, state)


def _update(
    layout: Layout,
    learns_bases: bool,
    parts: list[Part],
    decays: list[Any],
    state: MinibatchState,
) -> tuple[list[Array], MinibatchState]:
    # 6 to 10. In the first window, or if the last update ended one, review the steps and the RMS.
    state = _reviewed(layout, parts, state)
    state = state._replace(steps=optax.safe_increment(state.steps))
    # 1, 2 and 5. Normalize the gradient in the bases, and let them learn from it.
    directions, state = _directions(layout, learns_bases, parts, state)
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


def _reviewed(layout: Layout, parts: list[Part], state: MinibatchState) -> MinibatchState:
    fields = Window(
        packed=state.packed, origin=state.window_origins, rms=state.grad_rms, peak=state.peaks
    )
    old = Record(
        parts=layout.split_fields(fields),
        rates=state.first_rates[: len(parts)],
        scales=state.window_scales[: len(parts)],
        floor=state.peak_floor,
        start=state.window_start,
    )
    new = review.reviewed(old, parts, _motions(layout, state), steps=state.steps)
    return state._replace(
        packed=layout.join(window.packed for window in new.parts),
        window_origins=layout.join(window.origin for window in new.parts),
        grad_rms=layout.join(window.rms for window in new.parts),
        peaks=layout.join(window.peak for window in new.parts),
        first_rates=jnp.pad(new.rates, (0, 1)),
        window_scales=jnp.pad(new.scales, (0, 1)),
        peak_floor=new.floor,
        window_start=new.start,
    )


def _directions(
    layout: Layout, learns_bases: bool, parts: list[Part], state: MinibatchState
) -> tuple[list[Array], MinibatchState]:
    storage, vector = Storage(layout.parts, learns=learns_bases), state.bases
    # A face would bend a step that mixes coordinates, and could hold it off the minimum.
    learners = [i for i in storage.parts_with_bases if parts[i].box.is_open]
    rms = dict(enumerate(layout.split(state.grad_rms)))
    if learners:
        grads, in_bases = {i: parts[i].grad for i in learners}, {i: rms[i] for i in learners}
        vector, in_bases = learning.learned(storage, vector, in_bases, grads, count=state.steps)
        rms |= in_bases
    bases = storage.by_part(storage.unflattened(vector))
    outcomes = [
        direction.normalized(
            part.grad,
            Statistics(rms=rms[i], peak=peak),
            bases[i] if i in learners else {},
            count=state.steps,
        )
        for i, (part, peak) in enumerate(zip(parts, layout.split(state.peaks)))
    ]
    return [towards for towards, _ in outcomes], state._replace(
        grad_rms=layout.join(new.rms for _, new in outcomes),
        peaks=layout.join(new.peak for _, new in outcomes),
        bases=vector,
    )


def _motions(layout: Layout, state: MinibatchState) -> list[Motion]:
    return layout.split_fields(
        Motion(
            packed=state.packed,
            offset=state.offsets,
            prev_update=state.prev_updates,
            remainder=remainders.in_use(state.remainders),
        )
    )
