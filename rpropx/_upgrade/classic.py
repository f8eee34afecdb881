"""The migrations of the classic rules' states. They read only the shapes of `like`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpropx._classic.adpbp.state import AdpBPState
from rpropx._classic.elementwise import RpropState
from rpropx._classic.full_backtracking import FullBacktrackingState
from rpropx._core.doubt import no_doubt
from rpropx._core.flags import flag
from rpropx._core.leaves import PyTree
from rpropx._upgrade.fields import Fields, kept
from rpropx._upgrade.nodes import contents, is_array, unboxed


def full_backtracking_from_1(saved: Fields, like: FullBacktrackingState) -> FullBacktrackingState:
    """Version 1 did not remember the parameters, so the next call takes them as they come."""
    return like._replace(
        **kept(saved, like, "packed", "offsets", "undos", "accepted_value"),
        **_no_evidence(),
        prev_params=jax.tree.map(jnp.zeros_like, like.prev_params),
        undid_flag=flag(saved["undid"]),
        saw_params_flag=flag(False),
        width=jnp.zeros_like(like.width),
    )


def adpbp_from_1(saved: Fields, like: AdpBPState) -> AdpBPState:
    arrays = kept(saved, like, "step_sizes", "prev_grads", "velocities", "origins")
    value = kept(saved, like, "prev_value")["prev_value"]
    return like._replace(
        **arrays,
        **_no_evidence(),
        prev_value=value,
        lowest_value=value,
        undid_flag=flag(saved["undid"]),
        started_flag=flag(saved["started"]),
    )


def marked(saved: PyTree, like: RpropState) -> PyTree:
    """`saved`, with the third entry of `due_shrink` that a float64 state of 0.1.0 lacks."""
    fields = contents(saved)
    old, fresh = unboxed(fields.get("due_shrink")), unboxed(like.due_shrink)
    if not is_array(old) or (np.shape(old)[-1:], fresh.shape[-1]) != ((2,), 3):
        return saved
    return fields | {"due_shrink": np.pad(old, [(0, 0)] * (old.ndim - 1) + [(0, 1)])}


def _no_evidence() -> dict[str, Any]:
    return {
        "streak": jnp.zeros((), jnp.int32),
        "doubt": no_doubt(),
        "unchecked_calls": jnp.zeros((), jnp.int32),
    }
