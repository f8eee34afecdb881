"""`MinibatchState` from version 1, which had no bases, and remainders only in half precision."""

import optax

from rpropx._core.leaves import Layout
from rpropx._minibatch import bases, remainders
from rpropx._minibatch.state import MinibatchState
from rpropx._upgrade.fields import Fields, kept


def from_1(saved: Fields, like: MinibatchState) -> MinibatchState:
    """Each basis starts as its leaf's own axes, along which the saved `grad_rms` was measured."""
    arrays = kept(saved, like, "packed", "grad_rms", "offsets", "prev_updates", "window_origins")
    old_layout = like._replace(remainders=remainders.in_use(like.remainders))
    held_back = kept(saved, old_layout, "remainders")["remainders"]
    storage = bases.Storage(Layout(arrays["packed"]).parts, learns=bases.holds_any(like.bases))
    return like._replace(
        **arrays,
        **kept(saved, like, "steps", "window_start"),
        remainders=remainders.filled(held_back, like=optax.tree.zeros_like(like.remainders)),
        bases=storage.first(),
        width=optax.tree.zeros_like(like.width),
        # Peaks of 1 say that the RMS fits, so the rest of this window forgets nothing.
        peaks=optax.tree.ones_like(like.peaks),
        first_rates=optax.tree.zeros_like(like.first_rates),
        window_scales=optax.tree.zeros_like(like.window_scales),
        peak_floor=optax.tree.ones_like(like.peak_floor),
    )
