"""The migrations of the classic rules' states. They read only the shapes of `like`."""

from typing import Any

import jax
import jax.numpy as jnp

from rpropx._classic.adpbp.state import AdpBPState
from rpropx._classic.full_backtracking import FullBacktrackingState
from rpropx._core.doubt import no_doubt
from rpropx._upgrade.fields import Fields, kept


def full_backtracking_from_1(saved: Fields, like: FullBacktrackingState) -> FullBacktrackingState:
    """Version 1 did not remember the parameters, so the next call takes them as they come."""
    return like._replace(
        **kept(saved, like, "packed", "offsets", "undos", "accepted_value", "undid"),
        **_no_evidence(),
        prev_params=jax.tree.map(jnp.zeros_like, like.prev_params),
        saw_params=jnp.zeros((), bool),
    )


def adpbp_from_1(saved: Fields, like: AdpBPState) -> AdpBPState:
    arrays = kept(saved, like, "step_sizes", "prev_grads", "velocities", "origins")
    scalars = kept(saved, like, "prev_value", "undid", "started")
    return like._replace(**arrays, **scalars, **_no_evidence(), lowest_value=scalars["prev_value"])


def _no_evidence() -> dict[str, Any]:
    return {
        "streak": jnp.zeros((), jnp.int32),
        "doubt": no_doubt(),
        "unchecked_calls": jnp.zeros((), jnp.int32),
    }
