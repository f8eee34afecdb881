"""`accelerated_rprop` as users call it."""

import optax

from rpropx._accelerated.rule import Accelerated
from rpropx._core import checks
from rpropx._core.bounds import Bounds, check_bounds
from rpropx._core.leaves import PyTree
from rpropx._core.optimizer import Optimizer


def accelerated_rprop(
    learning_rate: PyTree = 0.01, *, memory: int | None = None, bounds: Bounds | None = None
) -> optax.GradientTransformationExtraArgs:
    """Rprop in a learned basis, with a secant correction. Needs `params` and the loss as `value=`.

    Rprop's sign rule adapts step sizes along the eigenvectors of the recent gradient differences.
    They precondition a limited-memory BFGS step. There is no line search: each update costs one
    evaluation of the loss and gradient, and a trial that raises the loss is undone. So the current
    parameters are a trial; `minimize` returns the best point. Keep it last in a chain.

    For full batches only: it compares losses and gradients between calls. For mini-batches use
    `minibatch_rprop`; docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The largest entry of the first step. A pytree like the parameters also gives
            their relative step sizes.
        memory: The number of secant pairs kept, at 8 bytes per float32 parameter each. `None` is 5.
            Under `optax.inject_hyperparams`, name a given number in `static_args`.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, rpropx
        >>> def loss(x):
        ...     return (x[0] + x[1] - 2) ** 2 + 1000 * (x[0] - x[1]) ** 2
        >>> optimizer, x = rpropx.accelerated_rprop(), jnp.array([-1.0, 0.0])
        >>> state = optimizer.init(x)
        >>> for _ in range(30):
        ...     value, grad = jax.value_and_grad(loss)(x)
        ...     update, state = optimizer.update(grad, state, x, value=value)
        ...     x = optax.apply_updates(x, update)
        >>> print(f"{x[0]:.4f} {x[1]:.4f}")
        1.0000 1.0000

    References:
        docs/accelerated.md has the algorithm, what it borrows, and where it loses.
    """
    rule = Accelerated(
        name="accelerated_rprop",
        needs_value=True,
        learning_rate=checks.learning_rate(learning_rate),
        bounds=check_bounds(bounds),
        memory=checks.count("memory", 5 if memory is None else memory, at_least=1),
    )
    return Optimizer.of(rule)
