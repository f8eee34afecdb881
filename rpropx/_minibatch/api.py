"""`minibatch_rprop` as users call it."""

from collections.abc import Callable

import optax
from jax.typing import ArrayLike

from rpropx._core import checks
from rpropx._core.bounds import Bounds, check_bounds
from rpropx._core.leaves import PyTree
from rpropx._core.optimizer import Optimizer
from rpropx._minibatch.decay import check_mask
from rpropx._minibatch.rule import Minibatch


def minibatch_rprop(
    learning_rate: PyTree = 0.02,
    *,
    weight_decay: ArrayLike = 0.0,
    mask: PyTree | Callable[[PyTree], PyTree] = None,
    basis: bool = True,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rprop for mini-batches and other noisy gradients. Needs `params`, and no `value=`.

    It needs no rate search, no schedule and no run length. Rprop's sign rule adapts the step sizes
    from the net movement over windows of 70 steps and more, which noise rarely flips. The
    parameters follow a running average, so they are ready to use at any step.

    For full batches use `accelerated_rprop`; docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The step size that the first window works up to, from a tenth of it: a
            number, or a pytree like the parameters. A leaf whose entries are far below or above 1
            gets one in proportion to them. Lower it to fine-tune more gently.
        weight_decay: Decoupled weight decay, on the scale of `optax.adamw`'s: each step also takes
            its step size times `weight_decay` times the parameter off.
        mask: Which leaves decay, as in `optax.adamw`: a pytree of booleans like the parameters, a
            prefix of one, or a function from the parameters to one. By default all do.
        basis: Whether matrices and convolution kernels step in a learned basis. That takes fewer
            steps, at the price of a few matrix products in each.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`. A leaf with a bound steps
            along its own axes.

    Examples:
        One row at a time, it finds the mean of nine zeros and a ten, and not their median.

        >>> import jax, jax.numpy as jnp, rpropx
        >>> optimizer, x = rpropx.minibatch_rprop(), jnp.zeros(())
        >>> def step(carry, row):
        ...     x, state = carry
        ...     update, state = optimizer.update(2 * (x - row), state, x)
        ...     return (x + update, state), None
        >>> rows = jnp.tile(jnp.zeros(10).at[9].set(10), 500)
        >>> (x, _), _ = jax.lax.scan(step, (x, optimizer.init(x)), rows)
        >>> print(f"{x:.1f}")
        1.0

    References:
        docs/minibatch.md has the algorithm and its measurements.
    """
    if not isinstance(basis, bool):
        raise TypeError(f"`basis` must be True or False, but got {basis!r}.")
    weight_decay = checks.non_negative("weight_decay", weight_decay, fix="Try 0.01, or 0.")
    is_plain_zero = isinstance(weight_decay, int | float) and weight_decay == 0
    rule = Minibatch(
        name="minibatch_rprop",
        needs_value=False,
        learning_rate=checks.learning_rate(learning_rate),
        bounds=check_bounds(bounds),
        weight_decay=None if is_plain_zero else weight_decay,  # Without it, a step reads less.
        mask=check_mask(mask),
        learns_bases=basis,
    )
    return Optimizer.of(rule)
