"""Whether `value` can be believed: the one guard of all rules that undo a whole step.

Such a rule stalls for good if `value` is not the loss that the gradient belongs to. That happens
when the loss changes from call to call, when weight decay is chained before the rule, and when
`optax.MultiSteps` passes on the loss of the last chunk. The sign of it is a *contradiction*: the
value rose along a step, although the gradient at its end still points onwards. An unchanged loss
does that only if the step crossed a hill, and a shorter step ends it. After several contradictions
with no fall between them, the value is *doubted*, and the rule judges its steps by the gradient.

All of this is one int32, the `doubt` of a state. It counts the contradictions up to `_PATIENCE`.
Above that, it counts down the steps until the value is believed again.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

# Each rejection shortens the step, so that this many hills in a row are very unlikely.
_PATIENCE = 8
# A value that is not the gradient's own contradicts it every few steps, and so stays doubted.
_DURATION = 20


def no_doubt() -> Array:
    return jnp.zeros((), jnp.int32)


def is_doubted(doubt: Array) -> Array:
    """Whether steps are to be judged by the gradient."""
    return doubt > _PATIENCE


def reviewed(doubt: Array, *, contradicted: Array, fell: Array, changed: Any = False) -> Array:
    """The doubt after one more call.

    Args:
        doubt: The doubt before it.
        contradicted: Whether the value rose, although the gradient still points onwards.
        fell: Whether the value fell.
        changed: Whether the loss is known to have changed, which needs no further evidence.
    """
    counted = jnp.where(fell, 0, doubt + contradicted.astype(doubt.dtype))
    convinced = changed | contradicted & (doubt >= _PATIENCE)
    return jnp.where(
        convinced, _PATIENCE + _DURATION, jnp.where(is_doubted(doubt), doubt - 1, counted)
    )
