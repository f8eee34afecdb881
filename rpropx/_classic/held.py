"""Parameters that the caller holds in place, as a projection or a mask does.

Their gradients keep their signs, so their step sizes would grow without end, and throw them far
away on release. Looking for them at every call would cost a pass over the state. So a rule that
keeps its last parameters looks every few calls, and takes back what a held step size has grown
since the last look.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from rpropx._classic.evidence import is_visible
from rpropx._core.branches import when_on_cpu
from rpropx._core.precision import cast, rounded, widen
from rpropx._core.rule import Part
from rpropx._core.step_size import Adaptation

# In this many calls a step size grows about fourfold by default.
_CALLS_PER_LOOK = 8


def is_held(part: Part, *, start: Array, move: Array) -> Array:
    """Where the parameter is no further than `start`, although `move` was more than rounding."""
    x = widen(part.param)
    is_no_further = jnp.where(move > 0, x <= start, x >= start)
    return is_no_further & is_visible(rounded(move, part.grad.dtype), part)


def without_held_growth(
    sizes: list[Array],
    shrink_held: list[Callable[[Array, Adaptation], Array]],
    *,
    adaptation: Adaptation,
    unchecked_calls: Array,
    can_look: Any,
) -> tuple[list[Array], Array]:
    """`sizes` after a look, if one is due, and the new `unchecked_calls`.

    Args:
        sizes: The step sizes of each part, in the form in which the rule keeps them.
        shrink_held: For each part, a function that shrinks its held step sizes by an adaptation.
        adaptation: The factors and limits of the rule.
        unchecked_calls: The calls before this one whose growth no look has covered.
        can_look: Whether the parameters' places show what became of the last move.
    """
    calls = unchecked_calls + 1
    is_due = can_look & (calls >= _CALLS_PER_LOOK)

    def look(sizes: list[Array]) -> list[Array]:
        back = adaptation._replace(eta_minus=cast(adaptation.eta_plus, float) ** -_CALLS_PER_LOOK)
        return [shrink(size, back) for shrink, size in zip(shrink_held, sizes)]

    # After a look that was put off, the next one is due that much sooner.
    return when_on_cpu(is_due, look, sizes), jnp.where(is_due, calls - _CALLS_PER_LOOK, calls)
