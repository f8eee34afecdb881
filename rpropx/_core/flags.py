"""How a state keeps a truth value.

`optax.lookahead` resets a state by arithmetic, which would turn a boolean into an integer, and so
change the type that a loop carries.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array


def flag(is_set: Any) -> Array:
    return jnp.asarray(is_set).astype(jnp.int8)
