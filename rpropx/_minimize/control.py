"""Control flow inside the loop, which serves one run or, under `vmap`, a whole batch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rpropx._core import branches

# `when(change, condition, tree, *inputs)` is `change(tree, *inputs)` if `condition` holds, and
# otherwise `tree`. No derivative enters the loop, so this is the branch without its derivative
# rule. That rule would keep `change` alive, and with it the data of the loss.
when: Any = branches.when_in_place.fun


def either(condition: Array, if_true: Any, if_false: Any) -> Any:
    """One of two trees. Leaves that they share cost nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def in_any_run(condition: Array) -> Array:
    """`condition`, or under `vmap` one answer for the whole batch."""
    any_run, _ = branches._any_run_and_this(condition)
    return any_run
