"""Whether a state, such as a restored one, was made with the settings that it now meets."""

from typing import Any

import jax
import numpy as np

from rpropx._core.leaves import PyTree, dtype_of
from rpropx._core.precision import is_half
from rpropx._core.rule import Rule

_NEEDS_X64 = (
    "This state holds float64 numbers, which JAX would narrow without `jax_enable_x64`. Turn that "
    "on before you restore the state, or call `init` to start afresh in float32."
)


def check_not_narrowed(state: PyTree) -> None:
    """Find NumPy arrays that `jit` would narrow in silence."""
    for leaf in jax.tree.leaves(state):
        if type(leaf) is np.ndarray and leaf.dtype.kind in "fc" and dtype_of(leaf) != leaf.dtype:
            raise ValueError(_NEEDS_X64)


def fits_settings(rule: Rule, state: Any) -> bool:
    """Whether `state` has the shapes that `rule` would give it for its own parameters."""
    return not _misfits(rule, state)


def check_type(rule: Rule, state: Any) -> None:
    expected = type(jax.eval_shape(lambda: rule.first_state(())))
    if not isinstance(state, expected):
        raise ValueError(
            f"`{rule.name}` needs a state of type {expected.__name__}, but got a "
            f"{type(state).__name__}. Pass what its `init` or `update` returned. To open a "
            "checkpoint, use `rpropx.upgrade(saved, optimizer.init(params))`."
        )


def check_settings(rule: Rule, state: Any) -> None:
    if any(is_half(part.dtype) for part in rule.layout(state).parts):
        raise ValueError(
            f"The state of `{rule.name}` has been cast to half precision, which cannot hold it. "
            "Leave it in float32, also for half-precision parameters."
        )
    if misfits := _misfits(rule, state):
        raise ValueError(
            f"This state does not fit `{rule.name}` in {', '.join(misfits)}. It was made without "
            "`bounds`, or with another `basis`, `memory` or `dense`. Or it has been cast, as "
            "float64 is without `jax_enable_x64`. Use the settings that made it, or call `init` "
            "to start afresh."
        )


def _misfits(rule: Rule, state: Any) -> list[str]:
    """The fields whose shapes are not those of a fresh state."""
    fresh = jax.eval_shape(lambda state: rule.expected(state), state)

    def shapes(tree: PyTree) -> list[tuple[int, ...]]:
        return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

    return [
        f"`{name}`"
        for name, got, expected in zip(state._fields, state, fresh)
        if shapes(got) != shapes(expected)
    ]
